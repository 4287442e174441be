"""The options of `headwise train`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from ..cli import options as opt
from ..cli.commands import run_command
from ..cli.help import TEST


@run_command(TEST, has_short_steps=True)
def train(
    config: Annotated[
        Path,
        Argument(
            metavar="CONFIG.toml",
            readable=False,
            help="A TOML file that describes the model, the data and the training.",
        ),
    ],
    tensorboard: opt.TensorBoard = None,
    seed: opt.ConfigSeed = None,
) -> None:
    """Train one model, from scratch or from a checkpoint."""
