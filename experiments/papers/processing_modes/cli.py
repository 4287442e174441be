"""The options of `headwise compare`."""

from typing import Annotated

from typer import Argument

from ...cli import options as opt
from ...cli.commands import run_command
from ...cli.help import LOOK


@run_command(LOOK, has_failed=lambda result: any(result["models"].error))
def compare(
    models: Annotated[
        list[str],
        Argument(
            metavar="MODEL...",
            help="Models on the Hugging Face hub, each perhaps with @revision, or folders.",
        ),
    ],
    texts: opt.Texts = None,
    column: opt.Column = None,
    sheet: opt.Sheet = None,
    encoding: opt.Encoding = None,
    stimuli: opt.Stimuli = None,
    layers: opt.Layers = "0",
    lengths: opt.Lengths = None,
    prefix_space: opt.PrefixSpace = False,
    bos: opt.Bos = True,
    factors: opt.Factors = None,
    contrast: opt.Contrast = None,
    region: opt.Region = None,
) -> None:
    """Test nine published claims about heads and experts on several models.

    The claims are those of Ichikawa (2026). Runs redundancy, cooperation, routing and garden-path on each
    model, and gives a verdict on each claim.
    """
