"""What every layout of stimuli is read into."""

from collections.abc import Mapping
from dataclasses import dataclass

from .formulas import Prediction

UNTYPED = "untyped"  # the type where a file gives none


@dataclass(frozen=True)
class Sentence:
    item: str
    type: str
    condition: str  # its levels of the factors, parted by "/"
    text: str  # without markers; its words are text.split()
    row: int  # in the file, from 1; in a suite, the item's place
    critical: range  # word indices from 0; empty only in a sentence that is in no pair or contrast
    columns: Mapping[str, str]  # the user's other columns and factors, with the same keys in every sentence
    regions: Mapping[int, range]  # a suite's regions by number, as word indices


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
