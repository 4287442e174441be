"""`headwise train` and the function of that name, with the options that `study` shares."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from ..runs.commands import TEST, Option, Result, command
from ..runs.options import SEED_HELP, Code, Mesh, Out, Overwrite, PathName, Precision, RunOptions

if TYPE_CHECKING:
    from ..inputs.configs import ConfigSource


@dataclass(frozen=True, kw_only=True)
class TrainingOptions:
    tensorboard: Annotated[
        PathName | None,
        Option("Also write the learning curves there, for TensorBoard.", "DIR", parsed_as=Path),
    ] = None
    callback: Callable[[dict[str, Any]], object] | None = None
    seed: Annotated[int | None, Option(SEED_HELP, "N", "the config's, or 0")] = None
    code: Code = None
    precision: Precision = "highest"
    mesh: Mesh = None
    out: Out = True
    overwrite: Overwrite = False
    progress: bool = False
    input_files: Sequence[object] = ()

    def run(self, configs_seed: int) -> RunOptions:
        seed = configs_seed if self.seed is None else self.seed
        return RunOptions(
            seed, self.precision, self.out or True, self.overwrite, self.progress, self.input_files
        )


@command(TEST, keeps_buffers=True)
def train(
    config: Annotated[
        "ConfigSource",
        Option(
            "A TOML file that describes the model, the data and the training.", "CONFIG.toml", parsed_as=Path
        ),
    ],
    *,
    options: TrainingOptions,
) -> Result:
    """Train one model, from scratch or from a checkpoint.
    \f
    `config` is a TOML file or a dict, and the model is saved as `result.folder / "model"`. `code` defines the
    functions and classes that the config names. Each row of the learning curve goes to the folder
    `tensorboard` and to `callback`, as a dict. The tables are `metrics`, `summary` and, for a mixture of
    experts, `load`.
    """
    from .single import train_one

    return train_one(config, options)
