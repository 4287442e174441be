"""The options of `headwise curvature`."""

from typing import Annotated

from typer import Option

from ...cli import options as opt
from ...cli.commands import run_command
from ...cli.help import LOOK


@run_command(LOOK)
def curvature(
    model: opt.Model,
    texts: opt.Texts = None,
    column: opt.Column = None,
    sheet: opt.Sheet = None,
    encoding: opt.Encoding = None,
    layers: opt.Layers = "all",
    planes: Annotated[
        int, Option(metavar="N", help="How many random planes to move the input in, for each text.")
    ] = 4,
    max_length: opt.MaxLength = 256,
    bos: opt.Bos = True,
    revision: opt.Revision = None,
) -> None:
    """Measure how much each layer's representation bends as the input changes."""
