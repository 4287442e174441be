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
    from ...runs.stages import start_analysis
    from ..corpus import MINIMAL_PAIRS_FILE, own_samples
    from . import report
    from .measure import encode_minimal_pairs, measure_minimal_pairs

    source = own_samples(model.model, MINIMAL_PAIRS_FILE) if pairs is None else pairs
    given, subject = read_minimal_pairs(source, **vars(layout)), model.open()
    encoded = encode_minimal_pairs(
        given, subject.tokenizer, subject.config.context, prefix_space=prefix_space, bos=bos
    )
    subject.require_memory(max(map(len, encoded.tokens)), rows=2 * len(encoded.tokens), distributions=False)

    options = {"prefix_space": prefix_space, "bos": bos}
    inputs = {"pairs": (given.source, [given.content(), encoded.tokens, encoded.bos])}
    with start_analysis("minimal-pairs", subject, run, options, inputs, ["items", "summary"]) as staged:
        tables = measure_minimal_pairs(staged, given, encoded)
        return staged.finish(report, tables, encoded.notes + report.notes(tables) + given.notes)
