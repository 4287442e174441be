"""A sentence's critical words, from asterisks or from a position."""

from typing import NamedTuple

from ....models.errors import HeadwiseError
from ..cells import quoted, span
from ..scripts import has_unspaced
from .records import word_spans

MARKER_FIX = "put the critical words between one pair of asterisks, as in 'the deer *ran* away'"


class Marked(NamedTuple):
    """The fields of a `Sentence` with these names."""

    text: str
    critical: range
    cuts: tuple[int, ...] = ()


def read_markers(cell: str, where: str) -> Marked:
    """The text without its asterisks, and the words between them: none if it has no asterisk."""
    count = cell.count("*")
    if not count:
        return Marked(cell, range(0))
    if count != 2:
        cause = "a marker is missing (1 asterisk)" if count == 1 else f"doubled markers ({count} asterisks)"
        raise HeadwiseError(f"{where}: {cause}; {MARKER_FIX}")
    before, inside, after = cell.split("*")
    if not inside.strip():
        raise HeadwiseError(f"{where}: there is no word between the markers; {MARKER_FIX}")
    # In "deer * ran * away" the inner spaces go with the asterisks: left in, they would become tokens.
    inside = inside if before[-1:].strip() else inside.lstrip()
    inside = inside if after[:1].strip() else inside.rstrip()
    text, start, end = before + inside + after, len(before), len(before + inside)

    def critical(cuts: tuple[int, ...]) -> range:
        touched = [at for at, (low, high) in enumerate(word_spans(text, cuts)) if low < end and high > start]
        return range(touched[0], touched[-1] + 1)

    whole = critical(())
    cuts = ()
    for word, part in zip(text.split()[whole.start : whole.stop], inside.split(), strict=True):
        if word != part and has_unspaced(word):
            cuts = (start, end)
        elif sum(map(str.isalnum, word)) > sum(map(str.isalnum, part)):
            raise HeadwiseError(f"{where}: a marker is inside the word {quoted(word)}; mark the whole word")
    return Marked(text, critical(cuts), cuts)


def read_position(cell: str, base: int, text: str, where: str) -> range:
    """The words at a position such as `7` or `7-8`, counted from `base`: none if the cell is empty."""
    if not cell:
        return range(0)
    positions, count = span(cell), len(text.split())
    if positions is None:
        raise HeadwiseError(f"{where}: {quoted(cell)} is not a word's position; write one such as 7 or 7-8")
    if positions.start < base:
        raise HeadwiseError(
            f"{where}: position 0, but this column counts from 1; mend it, or name the column "
            "'position_from_0'"
        )
    if positions.stop - base > count:
        raise HeadwiseError(
            f"{where}: position {positions[-1]} is past the end of a sentence of {count} words; count its "
            f"words from {base}"
        )
    return range(positions.start - base, positions.stop - base)
