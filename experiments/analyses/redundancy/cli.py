"""The options of `headwise redundancy`."""

from typing import Annotated

from typer import Option

from ...cli import options as opt
from ...cli.commands import run_command
from ...cli.help import LOOK


@run_command(LOOK)
def redundancy(
    model: opt.Model,
    texts: opt.Texts = None,
    column: opt.Column = None,
    sheet: opt.Sheet = None,
    encoding: opt.Encoding = None,
    layers: opt.Layers = "0",
    lengths: opt.Lengths = None,
    site: opt.Sites = "head,channels",
    replace: Annotated[str, Option(metavar="zero|mean|resample", help=opt.REPLACE_HELP)] = "zero",
    bos: opt.Bos = True,
    baselines: Annotated[
        str | None,
        Option(
            metavar="LIST",
            help="Controls to measure too: untrained (random weights), shuffled (tokens in random order).",
        ),
    ] = None,
    revision: opt.Revision = None,
) -> None:
    """Compare removing all of a layer's heads with removing one.

    The ratio of the two effects is the redundancy R. It is measured at each input length.
    """
