"""The options of `headwise redundancy`."""

from typing import Annotated

from typer import Option

from ...cli import options as opt
from ...cli.commands import run_command


@run_command()
def redundancy(
    model: opt.Model,
    texts: opt.Texts = None,
    column: opt.Column = None,
    sheet: opt.Sheet = None,
    encoding: opt.Encoding = None,
    layers: opt.Layers = "0",
    lengths: opt.Lengths = None,
    site: opt.Sites = "head,channels",
    replace: Annotated[
        str, Option(metavar="zero|mean|resample", help="What replaces an ablated unit.")
    ] = "zero",
    bos: opt.Bos = True,
    baselines: Annotated[
        str | None,
        Option(metavar="LIST", help="Controls to add: untrained, shuffled. Each repeats the sweep."),
    ] = None,
    revision: opt.Revision = None,
) -> None:
    """Measure how a layer's heads, neurons or experts share their work at each length."""
