"""The options of `headwise heads`."""

from typing import Annotated

from typer import Option

from ...cli import options as opt
from ...cli.commands import run_command
from ...cli.help import LOOK


@run_command(LOOK)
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
    """See what each attention head attends to.

    Finds induction heads, which copy from earlier in a text, and sinks, which attend to the first token. The
    report has a viewer for every head's attention.
    """
