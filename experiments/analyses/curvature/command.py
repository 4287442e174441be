"""`headwise curvature`, and the function of that name."""

from typing import Annotated

from ....models.errors import HeadwiseError
from ...runs.commands import LOOK, Option, Result, command
from ...runs.options import ModelOptions, RunOptions
from ..options import Bos, Layers, MaxLength, TextOptions

_MOST_PLANES = 1024


@command(LOOK)
def curvature(
    model: ModelOptions,
    texts: TextOptions,
    *,
    layers: Layers = "all",
    planes: Annotated[int, Option("How many random planes to move the input in, for each text.", "N")] = 4,
    max_length: MaxLength = 256,
    bos: Bos = True,
    run: RunOptions,
) -> Result:
    """Measure how much each layer's representation bends as the input changes.
    \f
    The planes go through the embedding of each text's last token. The tables are `curvature`, `summary`
    and `texts`.
    """
    from .analysis import analyse

    if not 1 <= planes <= _MOST_PLANES or max_length < 1:
        raise HeadwiseError(
            f"--planes must be 1 to {_MOST_PLANES:,} and --max-length 1 or more, not {planes} and "
            f"{max_length}"
        )
    given, subject = texts.read(model.model), model.open()
    return analyse(subject, given, run, subject.layers(layers), planes, max_length, bos)
