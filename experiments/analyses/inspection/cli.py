"""The options of `headwise inspect`."""

from typing import Annotated

import typer

from .... import experiments
from ...cli import options as opt
from ...cli.commands import app


@app.command()
def inspect(
    model: opt.Model,
    revision: opt.Revision = None,
    mesh: opt.Mesh = None,
    code: opt.Code = None,
    device_memory: Annotated[
        float | None,
        typer.Option(
            metavar="GB", help="Also give the need of each GPU or TPU chip, if it has this much memory."
        ),
    ] = None,
) -> None:
    """Print a model's architecture, size and memory need."""
    print(experiments.inspect_model(**locals()))
