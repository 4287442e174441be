"""Scores the edges, runs circuits of several sizes beside random ones, and checks the largest scores."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from ....metrics.causal.circuits.graph import Circuit, Graph, circuit_graph
from ....metrics.causal.circuits.runs import CircuitMetrics, run_circuits
from ....metrics.causal.circuits.scores import edge_scores
from ....metrics.statistics.intervals import ratio_of_means
from ....models.config import ModelConfig
from ....models.decoder import Decoder
from ....models.errors import naming
from ...report.section import Section
from ...runs.stages import Measured, run_metric
from ..measure import POSITIVE, SHARE, Arms, Label, Material, Measure, Reading
from ..pair_metrics import ROUNDING, has_gap, scored_pairs, to_check
from .command import CircuitOptions
from .plan import MOST_EDGES, SAMPLED, SHARES, Plan, make_plan, shares_kv_heads, with_split_kv

Scores = Float[np.ndarray, " edge"]


class Found(NamedTuple):
    tables: dict[str, pd.DataFrame]
    scores: Scores
    circuit: Circuit  # the one that is drawn and saved


class _Runs:
    """Runs circuits on some of the pairs."""

    def __init__(self, model: Measured, plan: Plan, rows: list[int]) -> None:
        self._model, self._arguments, self._groups = model, plan.scored.arguments(rows), plan.groups[rows]

    def __call__(self, stage: str, circuits: Sequence[Circuit]) -> CircuitMetrics:
        return CircuitMetrics(
            *run_metric(self._model, stage, run_circuits, circuits=circuits, **self._arguments)
        )

    def ratios(self, values: np.ndarray, scales: np.ndarray) -> Float[np.ndarray, "3 column"]:
        """Ratios of means, with intervals in which pairs that have the same two prompts are one item."""
        sums = (pd.DataFrame(each).groupby(self._groups).sum().to_numpy() for each in (values, scales))
        return ratio_of_means(*sums) + 0.0  # no −0

    def faithfulness(self, found: CircuitMetrics) -> Float[np.ndarray, "3 circuit"]:
        gaps = found.clean - found.corrupted
        ratios = self.ratios(found.circuits - found.corrupted[:, None], gaps)
        return ratios if has_gap(gaps) else np.full_like(ratios, np.nan)


def find_circuit(model: Measured, plan: Plan) -> Found:
    graph, runs, tables = plan.graph, _Runs(model, plan, plan.testing), {}
    scores, of_sample = (plan.given.scores, None) if plan.given else _scores(model, plan)
    by_share = [int(share * graph.size) for share in SHARES]
    circuits, by_size = {}, {}

    def run_sizes(stage: str, sizes: list[int]) -> tuple[pd.DataFrame, CircuitMetrics]:
        own = plan.given.circuit if plan.given and plan.runs_given else None
        chosen = [
            graph.largest(scores, size) if own is None else graph.pruned(np.flatnonzero(own))
            for size in sizes
        ]
        found = runs(stage, chosen)
        circuits.update(zip(sizes, chosen, strict=True))
        by_size.update(zip(sizes, found.circuits.T, strict=True))
        counts = {
            "edges": [each.sum() for each in chosen],
            "nodes": [len(graph.nodes(each)) for each in chosen],
        }
        ratios = dict(zip(("faithfulness", "ci_low", "ci_high"), runs.faithfulness(found), strict=True))
        return pd.DataFrame({"size": sizes, **counts, "metric": found.circuits.mean(0), **ratios}), found

    sizes = plan.sizes or ([int(plan.given.circuit.sum())] if plan.given else by_share)
    curve, intact = run_sizes("running circuits", sizes)
    if "areas" in plan.table_names():
        areas = {"cmd": np.trapezoid(np.abs(1 - curve.faithfulness), SHARES)}
        if plan.has_cpr:
            order = np.argsort(-scores, kind="stable")
            helping = runs("running the helping edges", [graph.pruned(order[:size]) for size in by_share])
            areas["cpr"] = np.trapezoid(runs.faithfulness(helping)[0], SHARES)
        tables["areas"] = pd.DataFrame([areas])
        if finer := _finer_sizes(curve, plan):
            curve = pd.concat([curve, run_sizes("running more sizes", finer)[0]])
        curve = curve[curve["size"] > 0].drop_duplicates("size").sort_values("size", ignore_index=True)
    if plan.asked.random:
        curve = curve.assign(**_of_random(_Runs(model, plan, plan.testing[:SAMPLED]), plan, curve.edges))
    size = _chosen_size(curve, plan.asked.target)
    tables["faithfulness"] = curve.assign(chosen=curve["size"] == size)

    order = np.argsort(-np.abs(scores), kind="stable")
    listed = order[circuits[size][order]] if plan.runs_given else order[:MOST_EDGES]
    tables["edges"] = _named(graph, listed).assign(score=scores[listed], in_circuit=circuits[size][listed])
    by_pair = {
        "clean_metric": intact.clean,
        "corrupted_metric": intact.corrupted,
        "circuit_metric": by_size[size],
    }
    every = np.arange(len(plan.groups))
    sides = {"chooses": np.isin(every, plan.choosing), "tests": np.isin(every, plan.testing)}
    tables["pairs"] = pd.DataFrame(sides).join(pd.DataFrame(by_pair, plan.testing))
    if of_sample is not None and plan.asked.check:
        tables["checks"] = _checks(_Runs(model, plan, plan.choosing[:SAMPLED]), plan, scores, of_sample)
    return Found({name: tables[name] for name in plan.table_names()}, scores, circuits[size])


def _scores(model: Measured, plan: Plan) -> tuple[Scores, Scores]:
    """Returns those on all the pairs that choose, and on the ones that checks are run on."""
    cut = SAMPLED if plan.asked.check else len(plan.choosing)
    parts = {"scoring edges": plan.choosing[:cut], "scoring on more pairs": plan.choosing[cut:]}
    parts = {stage: rows for stage, rows in parts.items() if rows}
    scores = [
        run_metric(model, stage, edge_scores, steps=plan.steps, **plan.scored.arguments(rows))
        for stage, rows in parts.items()
    ]
    return np.average(scores, 0, list(map(len, parts.values()))) + 0.0, scores[0]


def reaches(curve: pd.DataFrame, target: float) -> pd.Series:
    return curve.faithfulness >= target - ROUNDING


def _finer_sizes(curve: pd.DataFrame, plan: Plan) -> list[int]:
    """Returns sizes between the first that reaches the target and the one before. Some may be equal."""
    if not (reached := curve["size"][reaches(curve, plan.asked.target)]).size:
        return []
    low = max(curve["size"][curve["size"] < reached.min()], default=0) or max(reached.min() // 4, 1)
    return np.geomspace(low, reached.min(), plan.finer_sizes + 2)[1:-1].round().astype(int).tolist()


def _chosen_size(curve: pd.DataFrame, target: float) -> int:
    """The smallest that reaches the target; else the most faithful; with no gap, the first with edges."""
    merit = (
        reaches(curve, target)
        if reaches(curve, target).any()
        else curve.faithfulness.fillna(curve.edges.clip(upper=1))
    )
    return int(curve["size"].iloc[np.argmax(merit)])


def _of_random(runs: _Runs, plan: Plan, edges: pd.Series) -> dict[str, np.ndarray]:
    """Returns the mean over the random circuits of each size, and the range of their faithfulness."""
    draws = [
        np.random.default_rng([plan.seed, count, draw])
        for count in edges
        for draw in range(plan.asked.random)
    ]
    circuits = list(map(plan.graph.random, edges.repeat(plan.asked.random), draws))
    found = runs.faithfulness(runs("running random circuits", circuits))[0].reshape(len(edges), -1)
    counts = np.sum(circuits, 1).reshape(found.shape)
    columns = {
        "edges": counts.mean(1),
        "faithfulness": found.mean(1),
        "low": found.min(1),
        "high": found.max(1),
    }
    return {f"random_{name}": values for name, values in columns.items()}


def _named(graph: Graph, edges: np.ndarray) -> pd.DataFrame:
    names = (np.array([each.name for each in parts], object) for parts in (graph.senders, graph.receivers))
    ends = (each[numbers] for each, numbers in zip(names, graph.ends[:, edges], strict=True))
    return pd.DataFrame(dict(zip(("sender", "receiver"), ends, strict=True)), dtype=str)


def _checks(runs: _Runs, plan: Plan, scores: Scores, of_sample: Scores) -> pd.DataFrame:
    """An edge's exact effect is what the clean run loses when that edge alone is cut."""
    why = to_check(pd.Series(scores), plan.asked.check, plan.seed)
    edges = why.index.to_numpy(int)
    found = runs("checking scores", list(np.arange(plan.graph.size) != edges[:, None]))
    losses = (found.clean[:, None] - found.circuits) * (-1 if plan.scored.metric == "kl" else 1)
    exact = dict(zip(("exact", "ci_low", "ci_high"), runs.ratios(losses, np.ones(len(losses))), strict=True))
    return _named(plan.graph, edges).assign(checked=why.to_numpy(), score=of_sample[edges], **exact)


def _plan(config: ModelConfig, material: Material, *, split_kv: bool = True) -> Plan:
    with naming("the measure circuit"):
        graph = circuit_graph(with_split_kv(config, split_kv)[0])
        scored = scored_pairs(
            material.prompt_pairs(), material.corpus.tokenizer, "logit-diff", needs_equal="circuits"
        )
        plan = make_plan(CircuitOptions(random=0, check=0), graph, scored, material.seed)
    return replace(plan, finer_sizes=len(SHARES), has_cpr=False)


def _read(model: Decoder, material: Material) -> Reading:
    """A model that tells the prompts apart no better than chance has no circuit."""

    def chosen(split_kv: bool) -> tuple[Plan, dict[str, pd.DataFrame], pd.Series]:
        plan = _plan(model.config, material, split_kv=split_kv)
        tables = find_circuit(with_split_kv(model.config, split_kv)[1](model), plan).tables
        curve, pairs = tables["faithfulness"], tables["pairs"].iloc[plan.testing]
        gaps = (pairs.clean_metric - pairs.corrupted_metric).to_numpy()
        gap, low, _ = _Runs(model, plan, plan.testing).ratios(gaps, np.ones(len(gaps)))[:, 0]
        row = curve[curve.chosen].iloc[0][["edges", "nodes"]].astype(float)
        row["cmd"] = tables["areas"].cmd.item()
        return plan, tables, row if has_gap(gaps) and gap > 0 and not low <= 0 else row * np.nan

    plan, tables, row = chosen(split_kv=True)
    by_kv_head = chosen(split_kv=False)[2] if shares_kv_heads(model.config) else row
    numbers = {**row, "share": row.edges / plan.graph.size, "edges_by_kv_head": by_kv_head.edges}
    return Reading(
        {f"circuit_{name}": value for name, value in numbers.items()},
        {"faithfulness": tables["faithfulness"]},
    )


def _sections(arms: Arms) -> list[Section]:
    alike = (
        f"The edges of the smallest circuit that has a faithfulness of {CircuitOptions.target} on held-out "
        "pairs. Each head has edges into keys and values of its own, even where it shares them, so that arms "
        "count alike."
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
