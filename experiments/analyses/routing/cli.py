"""The options of `headwise routing`."""

from ...cli import options as opt
from ...cli.commands import run_command
from ...cli.help import LOOK


@run_command(LOOK)
def routing(
    model: opt.Model,
    texts: opt.Texts = None,
    column: opt.Column = None,
    sheet: opt.Sheet = None,
    encoding: opt.Encoding = None,
    lengths: opt.Lengths = None,
    bos: opt.Bos = True,
    revision: opt.Revision = None,
) -> None:
    """See which experts a mixture of experts chooses, beside chance."""
