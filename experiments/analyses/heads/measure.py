"""The measure of head scores: one row for each head, with intervals."""

import numpy as np
import pandas as pd

from ....metrics.head_scores import SINK, RepeatScores, TextScores, repeat_scores, text_scores
from ....metrics.statistics import mean_with_interval
from ...runs.stages import Measured, run_metric
from ..corpus import Corpus


def measure_heads(model: Measured, corpus: Corpus, *, seed: int) -> dict[str, pd.DataFrame]:
    """Returns the table `heads`. Copies of a text count once."""
    distinct = list(map(list, dict.fromkeys(map(tuple, corpus.in_order()))))
    on_repeats = run_metric(model, "random tokens", repeat_scores, seed=seed)
    on_texts = run_metric(model, "texts", text_scores, distinct, bos=corpus.bos)
    means, bounds = {}, {}
    for name, values in zip(RepeatScores._fields + TextScores._fields, [*on_repeats, *on_texts], strict=True):
        if name == "learned_sink" and not model.config.attention_sinks:
            continue
        _, means[name], low, high = mean_with_interval(values.reshape(len(values), -1), seed)
        if not name.startswith("uniform"):
            bounds |= {f"{name}_low": low, f"{name}_high": high}
    layer, head = np.indices(on_texts.shape[2:]).reshape(2, -1)
    sink = means["first_token"] + means.get("learned_sink", 0) > SINK
    return {"heads": pd.DataFrame({"layer": layer, "head": head, **means, "sink": sink, **bounds})}
