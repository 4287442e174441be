"""`headwise inspect`, and the function of that name."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated

from ....models.errors import HeadwiseError
from ...runs.commands import FILES, Option, command
from ...runs.options import MESH, MODEL, Code, PathName, Revision

if TYPE_CHECKING:
    from .analysis import Inspection


@command(FILES, name="inspect")
def inspect_model(
    model: Annotated[PathName, MODEL],
    *,
    revision: Revision = None,
    mesh: Annotated[str | Mapping[str, int] | None, MESH] = None,
    code: Code = None,
    device_memory: Annotated[
        float | None,
        Option("Also estimate the memory that a job takes on each GPU or TPU chip of this size.", "GB"),
    ] = None,
) -> "Inspection":
    """Print a model's architecture, size and memory need.
    \f
    No weights are downloaded. With `mesh`, whose devices need not be present, it also gives the need of each
    device. With `device_memory`, that is for a GPU or TPU, whose calls are larger than a CPU's.
    """
    from ....weights.checkpoint import Checkpoint
    from ....weights.files.hub import locate
    from .analysis import inspect_checkpoint

    if device_memory is not None and not 0.1 <= device_memory <= 10_000:
        raise HeadwiseError(f"a device's memory is given in GB, such as 16 or 80, not {device_memory:g}")
    return inspect_checkpoint(Checkpoint(locate(model, revision), code), mesh, device_memory)
