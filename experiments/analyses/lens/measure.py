"""The logit lens and direct attribution, as tables."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from jaxtyping import Float

from ....metrics.engine.passes import EMBEDDING
from ....metrics.reading.attribution import Part, attributed_parts, direct_attribution
from ....metrics.reading.lens import Lens, Targeted, logit_lens
from ....metrics.statistics.intervals import ratio_of_means
from ....weights.tokenizers.tokenizer import Tokenizer
from ...runs.stages import Measured, run_metric


def measure_lens(
    model: Measured, texts: Sequence[Targeted], tokenizer: Tokenizer, unit: str
) -> dict[str, pd.DataFrame]:
    """Returns the tables of `lens`, and each text's attributed difference as `totals`.

    The `unit` is `text`, which counts at all its positions, or `pair`, which counts at its last. Copies
    of one count once in a mean.
    """
    lengths, layers = [len(text.tokens) for text in texts], np.arange(EMBEDDING, model.config.layers)
    is_first = ~pd.Series([repr(text) for text in texts]).duplicated().to_numpy()
    values = np.concatenate(run_metric(model, "lens", logit_lens, texts), axis=1)
    places = pd.DataFrame(
        {
            unit: np.arange(len(texts)).repeat(lengths),
            "position": np.concatenate([np.arange(length) for length in lengths]),
            "token": _spelled(np.concatenate([text.tokens for text in texts]), tokenizer),
            "target": _spelled(np.concatenate([text.targets for text in texts]), tokenizer),
        }
    )
    lens = places.merge(pd.DataFrame({"layer": layers}), how="cross")
    lens = lens.assign(**dict(zip(Lens._fields, values.reshape(len(values), -1), strict=True)))
    lens = lens.assign(
        rank=lens["rank"].astype(int), top_token=_spelled(lens.top_token.to_numpy(int), tokenizer)
    )
    lens = lens if lens.logit_diff.notna().any() else lens.drop(columns="logit_diff")

    counted = lens if unit == "text" else lens[lens.position == lens.groupby(unit).position.transform("max")]
    counted = counted.assign(top_1=counted["rank"] == 1)
    by_layer = [
        _means(
            counted.pivot_table(name, unit, "layer", dropna=False).to_numpy(float)[is_first], "mean"
        ).assign(layer=layers, measure=name)
        for name in ("log_prob", "top_1", "kl", "logit_diff")
        if name in counted
    ]

    by_part = run_metric(model, "attributing", direct_attribution, texts, last_only=unit == "pair")
    parts = pd.DataFrame(attributed_parts(model.config), columns=Part._fields).rename(
        columns={"name": "part"}
    )
    parts = parts.astype({"unit": "Int64"})
    contributions = pd.DataFrame({unit: range(len(texts))}).merge(parts, how="cross")
    return {
        "lens": lens,
        "layers": pd.concat(by_layer, ignore_index=True)[["measure", "layer", "mean", "ci_low", "ci_high"]],
        "attribution": parts.join(_means(by_part[is_first, :-1], "attribution")),
        "contributions": contributions.assign(attribution=by_part[:, :-1].ravel()),
        "totals": pd.DataFrame({"total": by_part[:, -1]}),
    }


def _spelled(ids: np.ndarray, tokenizer: Tokenizer) -> np.ndarray:
    distinct, places = np.unique(ids, return_inverse=True)
    return np.array([tokenizer.decode([each]) for each in distinct], object)[places]


def _means(values: Float[np.ndarray, "text column"], name: str) -> pd.DataFrame:
    means = ratio_of_means(values, np.ones((len(values), 1)))
    return pd.DataFrame(means.T, columns=[name, "ci_low", "ci_high"])
