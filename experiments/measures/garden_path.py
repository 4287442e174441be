"""Reanalysis cost and fixation as a few numbers, so that a mixture can be set against its dense twin."""

from ...metrics.reading.choices import chosen_experts, strongest_neuron_blocks
from ...models.config import ModelConfig
from ...models.decoder import Decoder
from ..analyses.garden_path.costs import cost_tables
from ..analyses.garden_path.fixation import fixation_table
from ..analyses.garden_path.pairs import POOLED, Pairs
from ..analyses.garden_path.spelling import spell
from ..inputs.configs import naming
from .measure import Material, Reading

NEURON_BLOCKS = 8  # in a dense model, which stand in for experts


def check_garden_paths(config: ModelConfig, material: Material) -> None:
    with naming("the measure garden_path"):
        spell(material.stimuli(), material.corpus.tokenizer, config.context, prefix_space=False, bos=True)


def read_garden_paths(model: Decoder, material: Material) -> Reading:
    """Fixation is garden path minus control, on the critical tokens, averaged over the layers."""
    config, stimuli = model.config, material.stimuli()
    pairs = Pairs(stimuli)
    spelled = spell(stimuli, material.corpus.tokenizer, config.context, prefix_space=False, bos=True)
    summary = cost_tables(pairs, spelled.score(model)[1], material.seed)["summary"]
    numbers = {
        "reanalysis_cost" + ("" if kind == POOLED else f"_{kind}"): cost
        for kind, cost in zip(summary["type"], summary.cost, strict=True)
    }
    if config.experts and config.sparse_layers:
        layers, count = config.sparse_layers, config.experts.count
        choices = chosen_experts(model, spelled.tokens, bos=spelled.bos)
    else:
        layers, count = range(config.layers), min(NEURON_BLOCKS, config.ffn_width)
        choices = strongest_neuron_blocks(model, spelled.tokens, count, bos=spelled.bos)
    fixation = fixation_table(choices, layers, count, pairs, spelled, material.seed)
    for measure, rows in fixation[fixation.window == "critical"].groupby("measure"):
        numbers[f"fixation_{measure}"] = rows.difference.mean()
    return Reading(numbers, {"garden_path": summary, "fixation": fixation})
