"""Percentile bootstraps over texts or items, in float64 on the host."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Float

DRAWS = 2000
# A percentile interval from fewer texts is too narrow to be worth printing.
MIN_FOR_INTERVAL = 5
# Weights made at once, which bounds memory however many texts there are.
_BLOCK = 2**22


def _resampling_weights(count: int, seed: int) -> Iterator[Float[np.ndarray, "draw text"]]:
    rng = np.random.default_rng(seed)
    step = max(_BLOCK // count, 1)
    for start in range(0, DRAWS, step):
        yield rng.multinomial(count, np.full(count, 1 / count), size=min(step, DRAWS - start)) / count


def bootstrap_means(values: Float[np.ndarray, "text ..."], seed: int) -> Float[np.ndarray, "draw ..."]:
    """Means of resampled texts. Every column sees the same draws; with too few texts they are NaN."""
    if len(values) < MIN_FOR_INTERVAL:
        return np.full((DRAWS, *values.shape[1:]), np.nan)
    flat = values.reshape(len(values), -1).astype(np.float64)
    means = np.concatenate([weights @ flat for weights in _resampling_weights(len(values), seed)])
    return means.reshape(DRAWS, *values.shape[1:])


def interval(draws: Float[np.ndarray, "draw ..."]) -> Float[np.ndarray, "2 ..."]:
    """The central 95% of the draws."""
    with np.errstate(invalid="ignore"):  # between two infinite draws
        return np.percentile(draws, [2.5, 97.5], axis=0)


def by_reach(present: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Groups the columns of a bool [text, length] by the texts that they have: (texts, columns).

    Columns that no text reaches are left out.
    """
    patterns, group = np.unique(present, axis=1, return_inverse=True)
    for index, texts in enumerate(patterns.T):
        if texts.any():
            yield np.flatnonzero(texts), np.flatnonzero(group.reshape(-1) == index)


def mean_with_interval(values: Float[np.ndarray, "text column"], seed: int) -> tuple[np.ndarray, ...]:
    """Each column's count, mean and interval, over the texts that are not NaN there."""
    present = ~np.isnan(values)
    mean, low, high = found = np.full((3, values.shape[1]), np.nan)
    for texts, columns in by_reach(present):
        group = values[texts][:, columns]
        found[0, columns] = group.mean(0, dtype=np.float64)
        found[1:, columns] = interval(bootstrap_means(group, seed))
    return present.sum(0), mean, low, high
