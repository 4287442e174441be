"""What every layout of stimuli is read into."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

from ..remarks import excerpt, what_was_read
from .formulas import Prediction

UNTYPED = "untyped"  # the type where a file gives none


def word_spans(text: str, cuts: Collection[int] = ()) -> list[tuple[int, int]]:
    """Where each word lies: words are runs of non-space characters, which are also split at `cuts`."""
    runs = (match.span() for match in re.finditer(r"\S+", text))
    return [
        span
        for start, end in runs
        for span in pairwise([start, *(at for at in cuts if start < at < end), end])
    ]


@dataclass(frozen=True)
class Sentence:
    item: str
    type: str
    condition: str  # its levels of the factors, parted by "/"
    text: str  # without markers
    row: int  # in the file, from 1; in a suite, the item's place
    critical: range  # word indices from 0; empty only in a sentence that is in no pair or contrast
    columns: Mapping[str, str]  # the user's other columns and factors, with the same keys in every sentence
    regions: Mapping[int, range]  # a suite's regions by number, as word indices
    # Where a word ends although no space does: around a span of an unspaced script, or scored punctuation.
    cuts: tuple[int, ...] = ()

    @cached_property
    def spans(self) -> list[tuple[int, int]]:
        return word_spans(self.text, self.cuts)

    def phrase(self, start: int, stop: int | None = None) -> str:
        """The words from `start` to `stop`, with single spaces where the text has any."""
        spans = self.spans[start:stop]
        return " ".join(self.text[spans[0][0] : spans[-1][1]].split()) if spans else ""

    @property
    def critical_words(self) -> str:
        return self.phrase(self.critical.start, self.critical.stop)


@dataclass(frozen=True)
class Pair:
    item: str
    type: str  # the sentences' type and their levels of the other factors; unique within the item
    garden_path: int  # an index into the sentences
    control: int


@dataclass(frozen=True)
class Contrast:
    """A main effect or an interaction within one item."""

    name: str  # says what is subtracted from what
    item: str
    type: str  # the sentences' type
    weights: Mapping[int, float]  # on critical-region surprisal, by index into the sentences


@dataclass(frozen=True)
class Stimuli:
    source: str  # the file's name
    layout: str
    sentences: tuple[Sentence, ...]
    pairs: tuple[Pair, ...]
    contrasts: tuple[Contrast, ...]  # of a factorial design
    comparison: str  # in words, what the cost subtracts from what
    predictions: tuple[Prediction, ...]  # of a suite
    notes: tuple[str, ...]  # what was inferred or left out, for the user to see
    file_notes: tuple[str, ...] = field(default=(), compare=False)  # on the encoding, and on skipped rows

    @property
    def reading(self) -> list[str]:
        """The notes that show what was read."""
        first = excerpt(self.sentences[0].text)
        read = what_was_read(len(self.sentences), "sentence", self.source, self.layout, first)
        return [read, *self.file_notes]
