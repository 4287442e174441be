"""The measure of head scores: one row for each head, with intervals."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from ....metrics.engine.units import UNITS
from ....metrics.reading.head_scores import (
    SINK,
    RepeatScores,
    TextScores,
    favours,
    is_recurrent,
    random_runs,
    repeat_scores,
    scored_heads,
    text_induction,
    text_scores,
    uniform_sink_share,
)
from ....metrics.statistics.intervals import mean_with_interval
from ....models.config import ModelConfig
from ....models.decoder import Decoder
from ...report.section import Section
from ...runs.stages import Measured, run_metric
from ..corpus import Corpus
from ..measure import POSITIVE, SHARE, Arms, Label, Material, Measure, Reading


def _distinct(texts: Sequence[Sequence[int]]) -> list[list[int]]:
    return list(map(list, dict.fromkeys(map(tuple, texts))))


def measure_heads(
    model: Measured, corpus: Corpus, sequences: Sequence[Sequence[int]], *, seed: int
) -> dict[str, pd.DataFrame]:
    """Returns the table `heads`. `sequences` are those of `text_induction`. Copies of a text count once."""
    texts = _distinct(corpus.in_order())
    on_repeats = run_metric(model, "random tokens", repeat_scores, seed=seed)
    on_texts = run_metric(model, "texts", text_scores, texts, bos=corpus.bos)
    copying = run_metric(
        model, "repeats in texts", text_induction, sorted(_distinct(sequences)), bos=corpus.bos
    )
    names = (*RepeatScores._fields, *TextScores._fields, "text_induction", "uniform_text_induction")
    means, bounds = {}, {}
    for name, values in zip(names, [*on_repeats, *on_texts, *copying], strict=True):
        if name == "learned_sink" and not model.config.attention_sinks:
            continue
        _, means[name], low, high = mean_with_interval(values.reshape(len(values), -1), seed)
        if not name.startswith("uniform"):
            bounds |= {f"{name}_low": low, f"{name}_high": high}
    layer, head = np.indices(on_texts[0].shape[1:]).reshape(2, -1)
    uniform = uniform_sink_share(model.config, [len(text) + (corpus.bos is not None) for text in texts])
    sink = favours(means["first_token"] + means.get("learned_sink", 0), uniform[layer], SINK)
    table = pd.DataFrame({"layer": layer, "head": head, **means, "sink": sink, **bounds})
    if (recurrent := is_recurrent(model.config)).any():
        table["sink"] = table.sink.astype("boolean").mask(recurrent[layer])
    return {"heads": table[scored_heads(model.config).ravel()].reset_index(drop=True)}


def _read(model: Decoder, material: Material) -> Reading:
    """The numbers are the score of the best head of each kind, the share of sinks, and the mean entropy."""
    if not UNITS["pattern"].layers_in(model.config):
        return Reading(dict.fromkeys(_LABELS, np.nan))
    sequences = material.sequences[: len(material.corpus.tokens), : model.config.context - 1].tolist()
    heads = measure_heads(model, material.corpus, sequences, seed=material.seed)["heads"]
    best = {f"best_{score}": heads[score].max() for score in (*RepeatScores._fields, "text_induction")}
    overall = {"sink_share": heads.sink.astype(float).mean(), "attention_entropy": heads.entropy.mean()}
    return Reading(best | overall, {"heads": heads})


def _check(config: ModelConfig, material: Material) -> None:
    if UNITS["pattern"].layers_in(config):
        random_runs(config, material.seed)  # refuses a model that cannot be scored


_OF_ATTENTION = "share of attention"
_LABELS = {
    "best_induction": Label("best induction score", _OF_ATTENTION, SHARE, figure="induction"),
    "best_text_induction": Label("best induction score on held-out texts", _OF_ATTENTION, SHARE),
    "best_duplicate_token": Label("best duplicate-token score", _OF_ATTENTION, SHARE),
    "best_previous_token": Label("best previous-token score", _OF_ATTENTION, SHARE),
    "sink_share": Label("heads that are sinks", "share", SHARE),
    "attention_entropy": Label("entropy of attention", "bits", POSITIVE),
}


def _sections(arms: Arms) -> list[Section]:
    headings = {
        name: each.title if each.unit == _OF_ATTENTION else each.heading for name, each in _LABELS.items()
    }
    text = (
        "The best head's score of each kind, which is its attention to that token on random tokens that "
        "come twice, or on the repeats in held-out texts; the share of heads that give the first token over "
        "30% of their attention, and well over an equal share; and the mean entropy of attention. "
        "The last two leave out recurrent layers, and all are empty for a model without heads."
    )
    return [
        Section("Kinds of head", text, table=arms.means(headings)),
        arms.between("best_induction", "Induction heads"),
    ]


MEASURE = Measure("heads", _read, _check, _LABELS, _sections)
