"""The options of `headwise inspect`."""

from typing import Annotated

import typer

from .... import experiments
from ...cli import options as opt
from ...cli.commands import plain_command
from ...cli.help import FILES


@plain_command(FILES)
def inspect(
    model: opt.Model,
    revision: opt.Revision = None,
    mesh: opt.Mesh = None,
    code: opt.Code = None,
    device_memory: Annotated[
        float | None,
        typer.Option(
            metavar="GB",
            help="Also estimate the memory that a job takes on each GPU or TPU chip of this size.",
        ),
    ] = None,
) -> None:
    """Print a model's architecture, size and memory need."""
    print(experiments.inspect_model(**locals()))
