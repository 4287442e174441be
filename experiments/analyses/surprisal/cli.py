"""The options of `headwise surprisal`."""

from typing import Annotated

from typer import Option

from ...cli import options as opt
from ...cli.commands import run_command


@run_command()
def surprisal(
    model: opt.Model,
    texts: opt.Texts = None,
    column: opt.Column = None,
    prefix_space: opt.PrefixSpace = False,
    bos: opt.Bos = True,
    window: Annotated[
        int | None,
        Option(
            metavar="N",
            help="The most tokens read at once; it slides over longer texts.",
            show_default="the model's context",
        ),
    ] = None,
    revision: opt.Revision = None,
) -> None:
    """Score each word's surprisal, plain and corrected for word boundaries."""
