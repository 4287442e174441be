"""The measure `circuit`: the size of a model's circuit, counted alike in every architecture."""

from dataclasses import replace

import numpy as np
import pandas as pd

from ....metrics.causal.circuits.graph import circuit_graph
from ....models.config import ModelConfig
from ....models.decoder import Decoder
from ....models.errors import naming
from ....models.own_parts import own_parts
from ...inputs.prompt_pairs import PromptPairs
from ...report.section import Section
from ..measure import POSITIVE, SHARE, Arms, Label, Material, Measure, Reading
from ..pair_metrics import ScoredPairs, scored_pairs
from .command import CircuitOptions
from .plan import SHARES, Plan, make_plan, shares_kv_heads, with_split_kv
from .search import find_circuit


def _plan(config: ModelConfig, material: Material) -> Plan:
    with naming("the measure circuit"):
        if isinstance(pairs := material.prompt_pairs(), PromptPairs):
            scored = scored_pairs(pairs, material.corpus.tokenizer, "logit-diff", needs_equal="circuits")
        else:
            scored = ScoredPairs(PromptPairs("the task", ()), pairs, material.corpus.bos, "logit-diff", {})
        plan = make_plan(CircuitOptions(random=0, check=0), circuit_graph(config), scored, material.seed)
    return replace(plan, finer_sizes=len(SHARES), has_cpr=False)


def _found(model: Decoder, material: Material) -> tuple[dict[str, float], pd.DataFrame]:
    """A model that tells the prompts apart no better than chance has no circuit."""
    plan = _plan(model.config, material)
    tables = find_circuit(model, plan).tables
    curve, pairs = tables["faithfulness"], tables["pairs"]
    row, whole = curve[curve.chosen].iloc[0], curve.edges_by_head.max()
    numbers = {"edges": row.edges_by_head, "nodes": row.nodes, "cmd": tables["areas"].cmd.item()}
    numbers |= {"share": row.edges_by_head / whole, "edges_by_kv_head": row.edges}
    does_task = pd.notna(row.ci_low) and pairs.clean_metric.mean() > pairs.corrupted_metric.mean()
    return {f"circuit_{name}": value if does_task else np.nan for name, value in numbers.items()}, curve


def _read(model: Decoder, material: Material) -> Reading:
    numbers, curve = _found(model, material)
    if shares_kv_heads(model.config) and not own_parts(model.config):
        as_built = {"circuit_edges_by_kv_head": numbers["circuit_edges_by_kv_head"]}
        numbers, curve = _found(with_split_kv(model.config, True)[1](model), material)
        numbers |= as_built
    return Reading(numbers, {"faithfulness": curve})


def _sections(arms: Arms) -> list[Section]:
    alike = (
        f"The edges of the smallest circuit that has a faithfulness of {CircuitOptions.target} on held-out "
        "pairs. Edges into keys and values are counted for each head, even where heads share them, so that "
        "arms count alike."
    )
    area = "How far faithfulness is from 1, averaged over circuits of all sizes. Lower is more concentrated."
    return [
        arms.between("circuit_edges", "The circuit's size", alike),
        arms.between("circuit_cmd", "Circuits of all sizes", area),
    ]


_LABELS = {
    "circuit_edges": Label("size of the circuit", "edges", POSITIVE, in_table=True, in_finding=True),
    "circuit_nodes": Label("nodes of the circuit", "nodes", POSITIVE),
    "circuit_share": Label("share of all edges in the circuit", "share", SHARE),
    "circuit_cmd": Label("distance of circuits from the model", "CMD", POSITIVE),
    "circuit_edges_by_kv_head": Label(
        "size of the circuit, with a KV head as one receiver", "edges", POSITIVE
    ),
}
MEASURE = Measure("circuit", _read, _plan, _LABELS, _sections)
