"""Refuses held-out data that is a copy of training data, wherever in that the copy stands."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ....models.errors import HeadwiseError

PASSAGE = 32  # tokens, or characters without white space
_PASSAGES = 512  # about so many are looked for, from each held-out file
_MOST_SHARED = 1 / 3  # honest splits share licences and quotations
_TEMPLATE = 8  # a passage that training meets so often is a template, such as a system prompt
_ALL = 0.99
_BLOCK, _TABLE_BITS = 2**16, 22
_MULTIPLIER = 0x9E3779B97F4A7C15


def passages(blocks: Iterable[np.ndarray], size: int, width: int) -> np.ndarray:
    """Returns runs of `width` ids, evenly spread over `blocks` that have about `size` ids in all.

    A block is a stream or has a sequence a row. Runs that are mostly padding are left out.
    """
    stride, skipped, found = size // _PASSAGES + 1, 0, [np.empty((0, width), int)]
    for block in blocks:
        if block.shape[-1] >= width:
            runs = sliding_window_view(block, width, axis=-1)
            count = runs.size // width
            found.append(runs[np.unravel_index(np.arange(skipped, count, stride), runs.shape[:-1])])
            skipped = (skipped - count) % stride
    runs = np.concatenate(found, dtype=int, casting="unsafe")
    return runs[(runs[:, 1:] == runs[:, :-1]).mean(1) < 0.75]


def _hashes(ids: np.ndarray, width: int) -> np.ndarray:
    """Returns a hash of each run of `width` ids along the last axis, by joining runs of doubling length."""
    hashes, covered = ids.astype(np.uint64), 1
    while covered < width:
        step = min(covered, width - covered)
        hashes = hashes[..., :-step] * np.uint64(pow(_MULTIPLIER, covered, 2**64)) + hashes[..., step:]
        covered += step
    return hashes.ravel() * np.uint64(_MULTIPLIER)


def refuse_copies(held_out: Sequence[tuple[str, np.ndarray]], training: Iterable[np.ndarray]) -> None:
    """`held_out` has each file's name and `passages`, and `training` has streams, or rows of sequences."""
    width, shift = held_out[0][1].shape[1], np.uint64(64 - _TABLE_BITS)
    sought = [_hashes(runs, width) for _, runs in held_out]
    might_be_sought, wanted = np.zeros(2**_TABLE_BITS, bool), np.unique(np.concatenate(sought))
    might_be_sought[wanted >> shift] = True
    times_met = np.zeros(len(wanted), int)
    for array in training:
        rows, overlap = (_BLOCK, width - 1) if array.ndim == 1 else (_BLOCK // array.shape[1] + 1, 0)
        for start in range(0, len(array), rows):
            hashes = _hashes(array[start : start + rows + overlap], width)
            hashes = hashes[might_be_sought[(hashes >> shift).view(np.int64)]]
            places = wanted.searchsorted(hashes) % max(len(wanted), 1)
            np.add.at(times_met, places[wanted[places] == hashes], 1)
    for (name, _), hashes in zip(held_out, sought, strict=True):
        times = times_met[wanted.searchsorted(hashes)]
        share, rare = np.count_nonzero(times) / max(len(times), 1), times[times < _TEMPLATE]
        if share > _ALL or np.count_nonzero(rare) > _MOST_SHARED * len(rare):
            raise HeadwiseError(
                f"data: {name} is held out, but is a copy of training data: {share:.0%} of its passages are "
                "both trained on and held out; remove the copy, or give other data as held_out"
            )
