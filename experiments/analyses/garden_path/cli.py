"""The options of `headwise garden-path`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from ...cli import options as opt
from ...cli.commands import run_command
from ...cli.help import SCORE


@run_command(SCORE)
def garden_path(
    model: opt.Model,
    stimuli: opt.Stimuli = None,
    prefix_space: opt.PrefixSpace = False,
    bos: opt.Bos = True,
    ablate_layers: Annotated[
        str,
        Option(
            metavar="LIST",
            help="Remove the attention of these layers, one at a time, to see if the effect goes: such as "
            "0,5,11 or all or none.",
        ),
    ] = "0",
    human: Annotated[
        Path | None,
        opt.input_file(
            "A table of each item's effect on people, such as a slowdown in reading, to correlate with."
        ),
    ] = None,
    factors: opt.Factors = None,
    contrast: opt.Contrast = None,
    region: opt.Region = None,
    sheet: opt.Sheet = None,
    encoding: opt.Encoding = None,
    revision: opt.Revision = None,
) -> None:
    """Measure how surprising misleading sentences are where their reading must change.

    Compares each garden-path sentence with its control at the critical word. Also runs SyntaxGym suites.
    """
