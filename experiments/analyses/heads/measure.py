"""The measure of head scores: one row for each head, with intervals."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from ....metrics.reading.head_scores import (
    SINK,
    RepeatScores,
    TextScores,
    favours,
    repeat_scores,
    text_induction,
    text_scores,
    uniform_sink_share,
)
from ....metrics.statistics.intervals import mean_with_interval
from ...runs.stages import Measured, run_metric
from ..corpus import Corpus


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
    layer, head = np.indices(on_texts.shape[2:]).reshape(2, -1)
    uniform = uniform_sink_share(model.config, [len(text) + (corpus.bos is not None) for text in texts])
    sink = favours(means["first_token"] + means.get("learned_sink", 0), uniform[layer], SINK)
    return {"heads": pd.DataFrame({"layer": layer, "head": head, **means, "sink": sink, **bounds})}
