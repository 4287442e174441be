"""The garden-path measure: scores the sentences, and makes every table that applies."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from ....metrics.reading.choices import require_experts, strongest_neuron_blocks
from ....models.config import ModelConfig
from ....models.decoder import Decoder
from ....models.errors import HeadwiseError, naming
from ....weights.tokenizers.tokenizer import Tokenizer
from ...inputs import Texts
from ...inputs.stimuli import Stimuli
from ...report.section import Section
from ...runs.stages import Measured
from ..measure import Arms, Label, Material, Measure, Reading
from ..words import Spelled
from .ablation import ablation_table
from .costs import accuracy_tables, contrasts_table, cost_tables, curves_table, sentence_tables
from .fixation import fixation_table
from .human import human_tables
from .pairs import POOLED, Pairs

_NEURON_BLOCKS = 8  # in a dense model, which stand in for experts


def spell(stimuli: Stimuli, tokenizer: Tokenizer, context: int, *, prefix_space: bool, bos: bool) -> Spelled:
    """Tokenises the stimuli, and refuses a sentence that the model's context cannot hold."""
    texts, rows = zip(*((each.text, each.row) for each in stimuli.sentences), strict=True)
    given, spans = Texts(stimuli.source, texts, rows, {}), [each.spans for each in stimuli.sentences]
    spelled = Spelled(given, tokenizer, prefix_space=prefix_space, bos=bos, spans=spans)
    for row, tokens in zip(rows, spelled.tokens, strict=True):
        if len(tokens) > (room := context - bos):
            raise HeadwiseError(
                f"{stimuli.source}, row {row}: the sentence has {len(tokens)} tokens, and the model's "
                f"context holds {room}; shorten it"
            )
    return spelled


def _score(model: Measured, spelled: Spelled) -> tuple[Sequence[np.ndarray], Sequence[np.ndarray]]:
    """Returns each sentence's surprisals by word, and in a mixture its tokens' experts."""
    return spelled.score_and_route(model) if model.config.sparse_layers else (spelled.score(model)[1], [])


def measure_garden_path(
    model: Measured, spelled: Spelled, pairs: Pairs, *, layers: list[int], human: np.ndarray | None, seed: int
) -> dict[str, pd.DataFrame]:
    """Returns the tables that `garden_path` lists. `spelled` holds the sentences of `pairs`.

    `layers` are those to ablate, and `human` holds human effects by pair and region.
    """
    by_word, choices = _score(model, spelled)
    tables = cost_tables(pairs, by_word, seed) | sentence_tables(pairs, spelled.texts, by_word)
    tables["curves"] = curves_table(pairs, by_word, seed)
    if layers:
        intact = tables["items"].cost.to_numpy()
        tables["ablation"] = ablation_table(model, spelled, pairs, intact, layers)
    if model.config.sparse_layers:
        tables["fixation"] = fixation_table(
            choices, model.config.sparse_layers, require_experts(model.config).count, pairs, spelled, seed
        )
    if pairs.stimuli.contrasts:
        tables["contrasts"] = contrasts_table(pairs.stimuli, by_word, seed)
    if pairs.stimuli.predictions:
        tables |= accuracy_tables(pairs.stimuli, by_word)
    if human is not None:
        tables |= human_tables(human, pairs, by_word)
    return tables


def _spelled(config: ModelConfig, material: Material) -> Spelled:
    with naming("the measure garden_path"):
        return spell(
            material.stimuli(), material.corpus.tokenizer, config.context, prefix_space=False, bos=True
        )


def _read(model: Decoder, material: Material) -> Reading:
    """Fixation is garden path minus control, on the critical tokens, averaged over the layers."""
    config, pairs, spelled = model.config, Pairs(material.stimuli()), _spelled(model.config, material)
    by_word, choices = _score(model, spelled)
    summary = cost_tables(pairs, by_word, material.seed)["summary"]
    numbers = {
        "reanalysis_cost" + ("" if kind == POOLED else f"_{kind}"): cost
        for kind, cost in zip(summary["type"], summary.cost, strict=True)
    }
    if config.experts and config.sparse_layers:
        layers, count = config.sparse_layers, config.experts.count
    else:
        layers, count = (
            range(config.layers),
            min(_NEURON_BLOCKS, *(own.ffn_width for own in config.each_layer)),
        )
        choices = list(strongest_neuron_blocks(model, spelled.tokens, count, bos=spelled.bos))
    fixation = fixation_table(choices, layers, count, pairs, spelled, material.seed)
    for measure, rows in fixation[fixation.window == "critical"].groupby("measure"):
        numbers[f"fixation_{measure}"] = rows.difference.mean()
    return Reading(numbers, {"garden_path": summary, "fixation": fixation})


_LABELS = {
    "reanalysis_cost": Label("reanalysis cost", "bits"),
    "reanalysis_cost_?*": Label(),  # of one type
    "fixation_entropy": Label("routing entropy, garden path − control", "bits"),
    "fixation_persistence": Label("routing persistence, garden path − control", "tokens"),
}


def _sections(arms: Arms) -> list[Section]:
    text = (
        "The reanalysis cost is the surprisal of the critical word in a garden path minus that in its "
        "control, in bits. Fixation would be a lower entropy of the tokens' first-choice experts, from that "
        f"word on. In a dense model the most active of {_NEURON_BLOCKS} blocks of FFN neurons stands in for "
        "the first choice."
    )
    return [
        Section(
            "Garden paths", text, table=arms.means({name: each.heading for name, each in _LABELS.items()})
        ),
        arms.between("reanalysis_cost", "Reanalysis cost between arms"),
        arms.between("fixation_entropy", "Fixation between arms"),
    ]


MEASURE = Measure("garden_path", _read, _spelled, _LABELS, _sections)
