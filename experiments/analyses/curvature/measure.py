"""The curvature measure: differentiates on random planes, and turns the curvatures into tidy tables."""

import numpy as np
import pandas as pd

from ....metrics.reading.slices import SITES, Slices, slice_curvature
from ....metrics.statistics.intervals import mean_with_interval
from ...runs.stages import Measured, run_metric
from ..corpus import Corpus


def measure_curvature(
    model: Measured, corpus: Corpus, *, layers: list[int], planes: int, seed: int
) -> dict[str, pd.DataFrame]:
    """Returns the tables `curvature` and `summary`, on planes through each text's last token."""
    options = {"bos": corpus.bos, "planes": planes, "layers": layers, "seed": seed}
    slices = Slices(*run_metric(model, "differentiating", slice_curvature, corpus.tokens, **options))
    keys = pd.MultiIndex.from_product(
        [range(len(corpus.tokens)), range(planes), layers, SITES], names=["text", "plane", "layer", "site"]
    )
    points = pd.DataFrame({name: values.ravel() for name, values in slices._asdict().items()}, keys)
    return {"curvature": points.reset_index(), "summary": _summary_table(slices, corpus, layers, seed)}


def _summary_table(slices: Slices, corpus: Corpus, layers: list[int], seed: int) -> pd.DataFrame:
    """Returns means over texts. A text's planes and its copies are averaged first: texts are resampled."""
    slices, first_copy = Slices(*(each[corpus.order] for each in slices)), {}
    copies = np.array([[first_copy.setdefault(tuple(text), at)] for at, text in enumerate(corpus.in_order())])
    singular = np.isnan(slices.curvature)
    measures = {
        "curvature": slices.curvature,
        "curvature_size": np.abs(slices.curvature),
        "scale_free": slices.scale_free,
        "scale_free_size": np.abs(slices.scale_free),
        "positive": np.where(singular, np.nan, slices.curvature > 0),
        "proxy": slices.proxy,
    }
    keys = pd.MultiIndex.from_product([layers, SITES], names=["layer", "site"]).to_frame(index=False)
    parts = []
    for name, values in measures.items():
        by_text = np.ma.masked_invalid(values).mean(1).filled(np.nan).reshape(len(values), -1)
        texts, mean, low, high = mean_with_interval(by_text, seed, copies.repeat(len(keys), axis=1))
        median = pd.DataFrame(values.reshape(-1, len(keys))).median()
        means = keys.assign(measure=name, texts=texts, mean=mean, ci_low=low, ci_high=high)
        parts.append(means.assign(median=median, singular=singular.sum((0, 1)).ravel()))
    return pd.concat(parts, ignore_index=True)
