"""`headwise minimal-pairs`, and the function of that name."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from ...runs.commands import SCORE, Option, Result, command, input_file
from ...runs.options import ModelOptions, RunOptions
from ..options import Bos, FileOptions, PrefixSpace

if TYPE_CHECKING:
    from ...inputs.minimal_pairs import MinimalPairSource


@dataclass(frozen=True, kw_only=True)
class LayoutOptions(FileOptions):
    """Where a file holds each pair's sentences."""

    good: Annotated[
        str | None, Option("The column of acceptable sentences.", "NAME", "good or sentence_good")
    ] = None
    bad: Annotated[
        str | None, Option("The column of unacceptable sentences.", "NAME", "bad or sentence_bad")
    ] = None
    paradigm: Annotated[
        str | None, Option("The column by which accuracy is broken down.", "NAME", "paradigm or UID")
    ] = None
    good_line: Annotated[
        int | None, Option("For a text file with each pair on two lines: which is the good one.", "1|2")
    ] = None


@command(SCORE)
def minimal_pairs(
    model: ModelOptions,
    pairs: Annotated[
        "MinimalPairSource",
        input_file(
            "A table of good and bad sentences, such as a BLiMP file; or a folder of such tables.",
            "96 packaged, model-written pairs",
        ),
    ] = None,
    *,
    layout: LayoutOptions,
    prefix_space: PrefixSpace = False,
    bos: Bos = True,
    run: RunOptions,
) -> Result:
    """Count how often the model prefers the good sentence of a pair to the bad one.
    \f
    `pairs` may also be a DataFrame, or a list of (good, bad) or (good, bad, paradigm). Copies of a pair
    count once. The tables are `items` and `summary`.
    """
    from ...inputs.minimal_pairs import read_minimal_pairs
    from ..corpus import MINIMAL_PAIRS_FILE, own_samples
    from .analysis import analyse

    source = own_samples(model.model, MINIMAL_PAIRS_FILE) if pairs is None else pairs
    given = read_minimal_pairs(source, **vars(layout))
    return analyse(model.open(), given, run, prefix_space, bos)
