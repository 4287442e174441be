"""The options of `headwise cooperation`."""

from typing import Annotated

from typer import Option

from ...cli import options as opt
from ...cli.commands import run_command
from ...cli.help import LOOK


@run_command(LOOK)
def cooperation(
    model: opt.Model,
    texts: opt.Texts = None,
    column: opt.Column = None,
    sheet: opt.Sheet = None,
    encoding: opt.Encoding = None,
    layers: opt.Layers = "0",
    lengths: opt.Lengths = None,
    site: opt.Sites = "head",
    replace: Annotated[str, Option(metavar="mean,zero,resample", help=opt.REPLACE_HELP)] = "mean,zero",
    orders: Annotated[
        str,
        Option(
            metavar="N|all",
            help="How many random orders to remove the heads in, for each text. They show which heads matter "
            "(Shapley values) and how many are spare. 0 skips those and is much faster; all is exact, for up "
            "to 12 heads.",
        ),
    ] = "1",
    interactions: Annotated[
        bool, Option("--interactions", help="Also remove every pair of heads, to see which two interact.")
    ] = False,
    bos: opt.Bos = True,
    revision: opt.Revision = None,
) -> None:
    """Find out whether a layer's heads work alone, need each other, or stand in for each other.

    Compares the damage of removing all of them with what their single effects add up to.
    """
