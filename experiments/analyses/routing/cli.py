"""The options of `headwise routing`."""

from ...cli import options as opt
from ...cli.commands import run_command


@run_command()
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
    """Measure how a mixture of experts routes tokens."""
