"""`headwise heads`, and the function of that name."""

from numbers import Integral
from typing import Annotated

from ....models.errors import HeadwiseError
from ...runs.commands import LOOK, Option, Result, command
from ...runs.options import ModelOptions, RunOptions
from ..options import Bos, MaxLength, Numbers, TextOptions


@command(LOOK)
def heads(
    model: ModelOptions,
    texts: TextOptions,
    *,
    max_length: MaxLength = 64,
    show: Annotated[
        Numbers | None,
        Option(
            "The texts whose attention the report's viewer shows, counted from 0.",
            "LIST",
            "the first 8, as far as they fit",
        ),
    ] = None,
    bos: Bos = True,
    run: RunOptions,
) -> Result:
    """See what each attention head attends to.

    Finds induction heads, which copy from earlier in a text, and sinks, which attend to the first token. The
    report has a viewer for every head's attention.
    \f
    Every head is scored on random repeated tokens, and on `texts`. A model that was trained on a task is
    also scored for induction on that task's whole sequences. The viewer needs `out`. The tables are `heads`
    and `texts`.
    """
    from .analysis import analyse

    if not isinstance(max_length, Integral) or max_length < 1:
        raise HeadwiseError(f"--max-length must be 1 or more, and a whole number; not {max_length!r:.40}")
    given = texts.read(model.model)
    return analyse(model.open(), given, run, int(max_length), show, bos)
