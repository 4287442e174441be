"""The options of `headwise cooperation`."""

from typing import Annotated

from typer import Option

from ...cli import options as opt
from ...cli.commands import run_command


@run_command()
def cooperation(
    model: opt.Model,
    texts: opt.Texts = None,
    column: opt.Column = None,
    sheet: opt.Sheet = None,
    encoding: opt.Encoding = None,
    layers: opt.Layers = "0",
    lengths: opt.Lengths = None,
    site: opt.Sites = "head",
    replace: Annotated[
        str, Option(metavar="mean,zero,resample", help="What replaces an ablated unit.")
    ] = "mean,zero",
    orders: Annotated[
        str,
        Option(
            metavar="N|all",
            help="Random orders of removal for each text, each also run in reverse, for Shapley values and "
            "the damage curve. 0 skips those and is much faster; all is exact, for up to 12 units.",
        ),
    ] = "1",
    interactions: Annotated[
        bool, Option("--interactions", help="Also remove every pair of units, for the pair terms.")
    ] = False,
    bos: opt.Bos = True,
    revision: opt.Revision = None,
) -> None:
    """Find out whether a layer's heads work alone, need each other, or stand in for each other."""
