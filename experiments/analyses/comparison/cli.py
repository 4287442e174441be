"""The options of `headwise compare`."""

from typing import Annotated

from typer import Argument

from ...cli import options as opt
from ...cli.commands import run_command


@run_command(has_failed=lambda result: any(result["models"].error))
def compare(
    models: Annotated[
        list[str], Argument(metavar="MODEL...", help="Hub names, each perhaps with @revision, or folders.")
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
    """Run the processing-mode study on several models, and judge its claims."""
