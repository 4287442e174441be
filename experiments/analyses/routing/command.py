"""`headwise routing`, and the function of that name."""

from ...runs.commands import LOOK, Result, command
from ...runs.options import ModelOptions, RunOptions
from ..options import Bos, Lengths, TextOptions


@command(LOOK)
def routing(
    model: ModelOptions, texts: TextOptions, *, lengths: Lengths = None, bos: Bos = True, run: RunOptions
) -> Result:
    """See which experts a mixture of experts chooses, beside chance.
    \f
    It measures every layer that has experts. The options mean what they do in `redundancy`. The tables are
    `routing`, `summary`, `transitions`, `load`, `choices` and `texts`.
    """
    from .analysis import analyse

    given = texts.read(model.model)
    return analyse(model.open(), given, run, lengths, bos)
