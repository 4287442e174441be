"""`headwise surprisal`, and the function of that name."""

from dataclasses import dataclass
from typing import Annotated

from ...runs.commands import SCORE, Option, Result, command
from ...runs.options import ModelOptions, RunOptions
from ..options import Bos, Names, PrefixSpace, TextOptions


@dataclass(frozen=True, kw_only=True)
class WordRowOptions:
    """How the rows of a file with a word in each make texts."""

    group: Annotated[
        Names | None,
        Option("For a file with a word in each row: the columns that label a text, such as item.", "LIST"),
    ] = None
    position: Annotated[
        str | None,
        Option(
            "With --group: the column that numbers a text's words. Rows that share a number are one word.",
            "NAME",
            "a column such as zone or word_number, or else the order of the rows",
        ),
    ] = None
    allow_gaps: Annotated[
        bool, Option("With --group: score a text although some of its positions have no row.")
    ] = False


@command(SCORE)
def surprisal(
    model: ModelOptions,
    texts: TextOptions,
    *,
    rows: WordRowOptions,
    prefix_space: PrefixSpace = False,
    bos: Bos = True,
    window: Annotated[
        int | None,
        Option("The most tokens read at once; it slides over longer texts.", "N", "the model's context"),
    ] = None,
    run: RunOptions,
) -> Result:
    """Score how unexpected each word is, in bits (its surprisal).

    Gives each word's plain surprisal, and the one corrected for word boundaries.
    \f
    With `group`, the file has a word in each row, and rows that agree in those columns form a text, in the
    order of the column `position`. The tables are `words`, `texts`, `positions` and `tokens`.
    """
    from .analysis import analyse, load_word_rows

    by_row = load_word_rows(texts, rows)
    given = by_row.texts if by_row else texts.read(model.model)
    return analyse(model.open(), given, run, by_row, window, prefix_space, bos)
