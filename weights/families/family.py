"""What a checkpoint family is: a translation of `config.json` and a table of tensor names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ...models.config import Activation, ModelConfig
from ...models.errors import HeadwiseError
from ..files.tensor_files import Tensors

Settings = Mapping[str, Any]


@dataclass(frozen=True)
class Stored:
    """A module or tensor in the files, and the decoder's modules or parameters that it holds.

    `{layer}` and `{expert}` stand for numbers. Several `parts` are fused along the output axis, and
    interleaved if the config field named by `groups` says so: all of group 0's parts, then group 1's.
    """

    name: str
    parts: str  # separated by spaces; `.x` is short for `blocks.{layer}.x`
    transposed: bool = False
    groups: str | None = None
    only_if: Callable[[ModelConfig], object] = lambda _: True


@dataclass(frozen=True, kw_only=True)
class Family:
    model_type: str
    architecture: str
    # Every key that changes this family's arithmetic, with the value that it has when absent.
    # `read` sees no other key, and no other key is exported.
    defaults: Settings
    read: Callable[[Settings], ModelConfig]
    write: Callable[[ModelConfig], Settings]
    heads_divide_width: bool = False  # whether transformers insists on it
    prefix: str  # of the base model's tensors; some files leave it out
    # Where two entries hold the same parameter, either may be in a file, and exports use the first.
    tensors: tuple[Stored, ...]
    aliases: tuple[tuple[str, str], ...] = ()  # (another spelling, the key in `defaults`)
    # Renames, drops or expands a file's tensors, before `tensors` is applied.
    prepare: Callable[[Tensors, ModelConfig], Tensors] = lambda tensors, _: tensors
    quantisation: str | None = None  # the format that `prepare` expands
    # The `model_type` of checkpoints that hold this text model beside others, and how to get its settings.
    part_of: tuple[str, Callable[[Settings], Settings]] | None = None


_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}


def read_activation(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise HeadwiseError(f"the activation {name!r} is not supported; these are: {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def write_activation(activation: Activation) -> str:
    return next(name for name, ours in _ACTIVATIONS.items() if ours == activation)
