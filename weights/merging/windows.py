"""Cuts calibration texts into windows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from ...models.config import ModelConfig
from ...models.decoder import check_tokens
from ...models.errors import HeadwiseError
from .repeats import check_repeats, with_repeats

DEFAULT_TOKENS = 8192
# The fit holds only for positions and distances that it has seen. This is also the most in a batch.
LONGEST_WINDOW = 1024
_FEW_TOKENS = 1000
_ENOUGH = 0.8  # of the tokens that could be used


class Windows(NamedTuple):
    tokens: Int[np.ndarray, "window position"]
    mask: Bool[np.ndarray, "window position"]  # false at padding


def check_max_tokens(max_tokens: int) -> None:
    if not isinstance(max_tokens, int | np.integer) or max_tokens < 2:
        raise HeadwiseError(f"calibration needs at least 2 tokens, not {max_tokens!r:.40}")


def cut_windows(
    texts: Sequence[Sequence[int] | np.ndarray],
    config: ModelConfig,
    bos: int | None,
    max_tokens: int,
    window: int = LONGEST_WINDOW,
    repeats: float = 0.0,
) -> list[Windows]:
    """Returns batches of one shape, which hold at most `max_tokens`, from evenly spread places in the texts.

    A window starts with BOS, and takes whole texts while they fit. A longer text is cut. Where that would
    waste much of `max_tokens`, the texts are cut as one stream. That share of a window is then `repeats`.
    """
    check_repeats(repeats)
    check_max_tokens(max_tokens)
    if not len(texts):
        raise HeadwiseError("there are no calibration texts")
    opening = [] if bos is None else check_tokens([bos], config).tolist()
    size = min(window, LONGEST_WINDOW, config.context, max_tokens)
    if size <= len(opening):
        raise HeadwiseError(f"a context or window of {size} leaves no room for text")
    checked = [check_tokens(text, config) for text in texts]
    if any(text.ndim != 1 for text in checked):
        raise HeadwiseError("texts must be a list of lists of token ids")
    rows = _spread_rows(checked, opening, size, max_tokens // size)
    if sum(map(len, rows)) < _ENOUGH * min(max_tokens, sum(map(len, checked))):
        count = min(-(-max_tokens // size), max_tokens // 2)
        size = min(max_tokens // count, size)
        rows = _spread_rows([np.concatenate(checked)], opening, size, count)
    planted = with_repeats([row[len(opening) :] for row in rows], repeats, size - len(opening), config)
    rows = [np.concatenate([opening, text]) for text in planted]
    size, count = max(map(len, rows)), len(rows)
    batch = min(LONGEST_WINDOW // size, count)
    tokens = np.zeros((-(-count // batch) * batch, size), np.int32)
    mask = np.zeros(tokens.shape, bool)
    for number, row in enumerate(rows):
        tokens[number, : len(row)], mask[number, : len(row)] = row, True
    return [Windows(tokens[at : at + batch], mask[at : at + batch]) for at in range(0, len(tokens), batch)]


def _spread_rows(texts: list[np.ndarray], opening: list[int], size: int, most: int) -> list[np.ndarray]:
    filled: list[list[np.ndarray]] = []
    room, left = size - len(opening), 0
    for tokens in texts:
        for start in range(0, len(tokens), room):
            if len(piece := tokens[start : start + room]) > left:
                filled.append([])
                left = room
            filled[-1].append(piece)
            left -= len(piece)
    count = min(len(filled), most)
    return [np.concatenate([opening, *filled[each * len(filled) // count]]) for each in range(count)]


def token_count(batches: Sequence[Windows]) -> int:
    return sum(int(each.mask.sum()) for each in batches)


def window_notes(batches: Sequence[Windows], config: ModelConfig) -> list[str]:
    """Says where a fit on these windows may not hold."""
    notes, longest = [], batches[0].mask.shape[1]
    if token_count(batches) < _FEW_TOKENS:
        notes.append("The fit had little text; several thousand tokens do better.")
    if longest < 0.9 * config.context:
        notes.append(
            f"The fit saw windows of up to {longest:,} tokens. On longer input, up to the model's context of "
            f"{config.context:,}, it may lose more."
        )
    return notes
