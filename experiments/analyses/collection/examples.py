"""Reads stored arrays back: each unit's statistics, and the tokens at which a unit or a direction peaks."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from ....metrics.engine.interventions import as_numbers
from ....models.errors import HeadwiseError
from ....weights.tokenizers.tokenizer import Tokenizer
from ...report.passages import Passage, Word
from .corpus import TokenRows
from .store import ArrayFile

_BEFORE, _AFTER = 20, 6  # tokens that are shown around a peak
MOST_FEATURES = 200  # of a site, in one report


class Features(NamedTuple):
    """What to find examples of, at one site."""

    units: list[int]
    directions: Float[np.ndarray, "direction size"]

    @property
    def names(self) -> list[tuple[str, int]]:
        return [("unit", each) for each in self.units] + [
            ("direction", at) for at in range(len(self.directions))
        ]

    def of(self, values: np.ndarray) -> Float[np.ndarray, "row feature"]:
        along = values.reshape(len(values), -1) @ self.directions.T
        return np.hstack([_by_unit(values[:, self.units]), along])


def _by_unit(values: np.ndarray) -> Float[np.ndarray, "row unit"]:
    """A unit that is a vector, as a head is, counts by its length."""
    return values if values.ndim == 2 else np.sqrt(np.square(values).sum(tuple(range(2, values.ndim))))


def read_directions(given: Any, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, np.ndarray]:
    """For each site, the directions as rows: all of them if they have its shape, and else none."""
    by_site = {site: np.zeros((0, np.prod(shape)), np.float32) for site, shape in shapes.items()}
    if given is None:
        return by_site
    if isinstance(given, str | os.PathLike):
        with open(path := os.path.expanduser(given), "rb") as stream:
            try:
                given = np.lib.format.read_array(stream, allow_pickle=False)
            except (ValueError, EOFError):
                raise HeadwiseError(f"{path} is not an array of numbers; write it with numpy.save") from None
    array = as_numbers(given, "a direction")
    fitting = [site for site, shape in shapes.items() if shape in (array.shape, array.shape[1:])]
    if not fitting or not array.size:
        site, shape = next(iter(shapes.items()))
        raise HeadwiseError(
            f"a direction needs the shape of a site at one token, as {shape} at {site}, with one more axis "
            f"in front for several; it has shape {array.shape}"
        )
    if np.iscomplexobj(array) or not np.isfinite(array := array.astype(np.float32)).all():
        raise HeadwiseError("a direction must hold real numbers, and no NaN or infinity")
    return by_site | {site: array.reshape(-1, by_site[site].shape[1]) for site in fitting}


def unit_statistics(file: ArrayFile) -> pd.DataFrame:
    """Over all rows. Chunks are joined by their means, which keeps a small spread beside a large mean."""
    count, mean, squares, least, most = 0, 0.0, 0.0, np.inf, -np.inf
    with np.errstate(invalid="ignore"):  # some scores of experts are -inf
        for _, values in file.chunks():
            values = _by_unit(values).astype(np.float64)
            step, share = values.mean(0) - mean, len(values) / (count + len(values))
            squares = squares + len(values) * values.var(0) + step**2 * count * share
            count, mean = count + len(values), mean + step * share
            least, most = np.minimum(least, values.min(0)), np.maximum(most, values.max(0))
    columns = {"mean": mean, "sd": np.sqrt(squares / count), "min": least, "max": most}
    return pd.DataFrame({"unit": range(file.shape[1])} | columns)


def _peaks(file: ArrayFile, corpus: TokenRows, features: Features, top: int) -> pd.DataFrame:
    """For each feature, the highest row of each of the `top` texts. A shared opening counts in one text."""
    copied, best = corpus.copied_rows(), []
    for start, values in file.chunks():
        rows = start + np.arange(len(values))
        texts, places = corpus.places(rows)
        if not (is_own := places >= copied[texts]).any():
            continue
        scores = pd.DataFrame(features.of(values[is_own]), rows[is_own]).groupby(texts[is_own])
        found = pd.concat({"index": scores.idxmax().stack(), "value": scores.max().stack()}, axis=1)
        joined = pd.concat([*best, found.rename_axis(["text", "feature"]).reset_index()])
        joined = joined.sort_values(["feature", "value", "index"], ascending=[True, False, True])
        best = [joined.drop_duplicates(["feature", "text"]).groupby("feature").head(top)]
    return best[0]


def top_examples(
    file: ArrayFile, corpus: TokenRows, features: Features, tokenizer: Tokenizer, top: int
) -> tuple[pd.DataFrame, dict[tuple[str, int], list[Passage]]]:
    """Returns the table, and for each feature its passages, whose tokens are shaded by their values."""
    records, passages, highest = [], {}, {}
    for text, feature, row, value in _peaks(file, corpus, features, top).itertuples(index=False):
        start, stop = max(row - _BEFORE, corpus.starts[text]), min(row + _AFTER + 1, corpus.starts[text + 1])
        ids, at, name = corpus.ids[start:stop], row - start, features.names[feature]
        labels, values = tokenizer.labels(ids), features.of(file.read(start, stop - start))[:, feature]
        shown, peak = passages.setdefault(name, []), highest.setdefault(name, value)
        words = [
            Word(label.replace("␣", " "), f"{each:.3g}", _shade(each, peak), place == at)
            for place, (label, each) in enumerate(zip(labels, values, strict=True))
        ]
        shown.append(Passage(f"{value:.3g}, in text {text}", words, is_spaced=False))
        position = row - corpus.starts[text] + (corpus.bos is not None)
        context = tokenizer.decode(ids[:at]), labels[at], tokenizer.decode(ids[at + 1 :])
        records.append((*name, len(shown), value, row, text, position, *context))
    columns = ["kind", "number", "rank", "value", "index", "text", "position", "before", "token", "after"]
    return pd.DataFrame(records, columns=columns), passages


def _shade(value: float, peak: float) -> float:
    return round(float(np.clip(value / peak, 0, 1)), 2) if peak > 0 else 0
