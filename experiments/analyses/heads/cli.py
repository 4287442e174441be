"""The options of `headwise heads`."""

from typing import Annotated

from typer import Option

from ...cli import options as opt
from ...cli.commands import run_command


@run_command()
def heads(
    model: opt.Model,
    texts: opt.Texts = None,
    column: opt.Column = None,
    sheet: opt.Sheet = None,
    encoding: opt.Encoding = None,
    max_length: opt.MaxLength = 64,
    show: Annotated[
        str | None,
        Option(
            metavar="LIST",
            help="The texts whose attention the report's viewer shows, counted from 0.",
            show_default="the first 8, as far as they fit",
        ),
    ] = None,
    bos: opt.Bos = True,
    revision: opt.Revision = None,
) -> None:
    """Find induction heads, attention sinks and the like, and view every head's attention."""
