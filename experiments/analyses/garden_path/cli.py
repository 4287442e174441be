"""The options of `headwise garden-path`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from ...cli import options as opt
from ...cli.commands import run_command


@run_command()
def garden_path(
    model: opt.Model,
    stimuli: opt.Stimuli = None,
    prefix_space: opt.PrefixSpace = False,
    bos: opt.Bos = True,
    ablate_layers: Annotated[
        str, Option(metavar="LIST", help="Layers to ablate: 0,5,11 or all or none.")
    ] = "0",
    human: Annotated[Path | None, opt.input_file("Human effects by item, to correlate with.")] = None,
    factors: opt.Factors = None,
    contrast: opt.Contrast = None,
    region: opt.Region = None,
    sheet: opt.Sheet = None,
    encoding: opt.Encoding = None,
    revision: opt.Revision = None,
) -> None:
    """Measure the cost of reanalysis in garden-path sentences."""
