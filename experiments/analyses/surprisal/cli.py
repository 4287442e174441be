"""The options of `headwise surprisal`."""

from typing import Annotated

from typer import Option

from ...cli import options as opt
from ...cli.commands import run_command
from ...cli.help import SCORE


@run_command(SCORE)
def surprisal(
    model: opt.Model,
    texts: opt.Texts = None,
    column: opt.Column = None,
    group: Annotated[
        str | None,
        Option(
            metavar="LIST",
            help="For a file with a word in each row: the columns that label a text, such as item.",
        ),
    ] = None,
    position: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="With --group: the column that numbers a text's words. Rows that share a number are one "
            "word.",
            show_default="a column such as zone or word_number, or else the order of the rows",
        ),
    ] = None,
    allow_gaps: Annotated[
        bool,
        Option("--allow-gaps", help="With --group: score a text although some of its positions have no row."),
    ] = False,
    sheet: opt.Sheet = None,
    encoding: opt.Encoding = None,
    prefix_space: opt.PrefixSpace = False,
    bos: opt.Bos = True,
    window: Annotated[
        int | None,
        Option(
            metavar="N",
            help="The most tokens read at once; it slides over longer texts.",
            show_default="the model's context",
        ),
    ] = None,
    revision: opt.Revision = None,
) -> None:
    """Score how unexpected each word is, in bits (its surprisal).

    Gives each word's plain surprisal, and the one corrected for word boundaries.
    """
