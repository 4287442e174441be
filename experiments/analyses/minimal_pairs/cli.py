"""The options of `headwise minimal-pairs`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from ...cli import options as opt
from ...cli.commands import run_command
from ...cli.help import SCORE


@run_command(SCORE)
def minimal_pairs(
    model: opt.Model,
    pairs: Annotated[
        Path | None,
        opt.input_file(
            "A table of good and bad sentences, such as a BLiMP file; or a folder of such tables.",
            "96 packaged, model-written pairs",
        ),
    ] = None,
    good: Annotated[
        str | None,
        Option(
            metavar="NAME", help="The column of acceptable sentences.", show_default="good or sentence_good"
        ),
    ] = None,
    bad: Annotated[
        str | None,
        Option(
            metavar="NAME", help="The column of unacceptable sentences.", show_default="bad or sentence_bad"
        ),
    ] = None,
    paradigm: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="The column by which accuracy is broken down.",
            show_default="paradigm or UID",
        ),
    ] = None,
    good_line: Annotated[
        int | None,
        Option(metavar="1|2", help="For a text file with each pair on two lines: which is the good one."),
    ] = None,
    sheet: opt.Sheet = None,
    encoding: opt.Encoding = None,
    prefix_space: opt.PrefixSpace = False,
    bos: opt.Bos = True,
    revision: opt.Revision = None,
) -> None:
    """Count how often the model prefers the good sentence of a pair to the bad one."""
