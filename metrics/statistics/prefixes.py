"""Finds the texts that open alike, so that statistics do not count them as independent.

A causal model's output at length n depends on the first n tokens alone. Texts that share those tokens
are therefore one observation at that length, and duplicates are one at every length.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from ...models.errors import HeadwiseError
from ..engine.packing import canonical_order, common_length

# For each text and length, the number of the first text that has the same prefix.
Prefixes = Int[np.ndarray, "text length"]


def shared_prefixes(texts: Sequence[Any], lengths: Sequence[int]) -> Prefixes:
    """For each text and length n, the number of the first text that has the same first n tokens.

    A text of fewer than n tokens shares with no other.
    """
    rows = [tuple(text) for text in texts]
    if not rows:
        return np.empty((0, len(lengths)), np.int32)
    order = np.array(canonical_order(rows))
    in_common = np.array([0, *(common_length(rows[a], rows[b]) for a, b in pairwise(order))])
    prefixes = np.empty((len(rows), len(lengths)), np.int32)
    for column, length in enumerate(lengths):
        starts_group = in_common < length
        firsts = np.minimum.reduceat(order, np.flatnonzero(starts_group))
        prefixes[order, column] = firsts[np.cumsum(starts_group) - 1]
    return prefixes


def all_distinct(texts: int, lengths: int) -> Prefixes:
    """The prefixes of texts of which no two open alike."""
    return np.broadcast_to(np.arange(texts)[:, None], (texts, lengths))


def alike_exactly(
    effects: Float[np.ndarray, "text ... length"], texts: Sequence[Any], *, only_copies: bool = False
) -> Float[np.ndarray, "text ... length"]:
    """Gives the texts that share a prefix the effects of one of them. The lengths are 1, 2, 3 and so on.

    Their effects differ by rounding, which would hide from `checked_prefixes` that they are one observation.
    With `only_copies`, they differ by a random draw as well, and only whole copies are made alike.
    """
    order = np.array(canonical_order(texts))
    ordered, count = [texts[text] for text in order], effects.shape[-1]
    if only_copies:
        ordered = [[tuple(text)] * count for text in ordered]
    firsts = order[shared_prefixes(ordered, range(1, count + 1))][np.argsort(order)]
    return np.take_along_axis(effects, np.expand_dims(firsts, tuple(range(1, effects.ndim - 1))), 0)


def _prefixes_in(effects: Float[np.ndarray, "text ... length"]) -> Prefixes:
    """Texts open alike as far as their effects are exactly equal. To have no effect shows no likeness."""
    count, lengths = len(effects), effects.shape[-1]
    by_length = np.nan_to_num(effects).reshape(count, -1, lengths).swapaxes(1, 2)
    prefixes = shared_prefixes(
        [[each.tobytes() for each in text] for text in by_length], range(1, lengths + 1)
    )
    has_shown = by_length.any(2).cumsum(1) > 0
    copies = np.where(has_shown[:, -1], prefixes[:, -1], np.arange(count))
    return np.where(has_shown, prefixes, copies[:, None])


def checked_prefixes(prefixes: Prefixes | None, effects: Float[np.ndarray, "text ... length"]) -> Prefixes:
    """The caller's `prefixes` for these `effects`. Without any, those that the effects show."""
    shape = (len(effects), effects.shape[-1])
    if prefixes is None:
        return _prefixes_in(effects)
    if np.shape(prefixes) != shape:
        raise HeadwiseError(
            f"prefixes must be shared_prefixes(texts, lengths), of shape {shape} like the effects' texts "
            "and lengths"
        )
    return np.asarray(prefixes)


def count_distinct(
    prefixes: Prefixes, among: Bool[np.ndarray, "text length"] | bool = True
) -> Int[np.ndarray, " length"]:
    """How many different prefixes the texts marked in `among` have at each length."""
    labels = np.sort(np.where(among, prefixes, -1), axis=0)
    return np.count_nonzero(np.diff(labels, axis=0, prepend=-1), axis=0)


def _sum_by(values: Float[np.ndarray, "text ..."], labels: np.ndarray) -> Float[np.ndarray, "label ..."]:
    order = np.argsort(labels, kind="stable")
    starts = np.unique(labels[order], return_index=True)[1]
    return np.add.reduceat(values[order], starts, dtype=np.float64)


def observations(
    values: Float[np.ndarray, "text ... length"], prefixes: Prefixes | None
) -> Iterator[tuple[Float[np.ndarray, "prefix ... length"], Int[np.ndarray, " length"]]]:
    """Yields the mean of `values` for each distinct prefix, and the lengths' places on the last axis.

    Lengths at which the texts are grouped alike come together. A text is left out where it has a NaN,
    and so is a length that no text reaches.
    """
    count, lengths = len(values), values.shape[-1]
    absent = np.isnan(values).reshape(count, -1, lengths).any(1)
    labels = np.where(absent, -1, all_distinct(count, lengths) if prefixes is None else prefixes)
    groupings, grouping_of = np.unique(labels, axis=1, return_inverse=True)
    for index, grouping in enumerate(groupings.T):
        if len(texts := np.flatnonzero(grouping >= 0)):
            columns = np.flatnonzero(grouping_of.reshape(-1) == index)
            sums = _sum_by(values[texts][..., columns], grouping[texts])
            yield (sums.T / np.unique(grouping[texts], return_counts=True)[1]).T, columns


def cluster_sums(
    values: Float[np.ndarray, "text measure length"], prefixes: Prefixes, clusters: np.ndarray | None = None
) -> Float[np.ndarray, "cluster measure length"]:
    """Sums over distinct prefixes, within each cluster of texts that must be resampled together.

    By default a cluster is the texts that share a prefix at the first length, which is the shortest.
    """
    sharing = np.stack([np.bincount(labels)[labels] for labels in prefixes.T], axis=1)
    return _sum_by(values / sharing[:, None], prefixes[:, 0] if clusters is None else clusters)
