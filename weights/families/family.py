"""What a checkpoint family is: a translation of `config.json` and a table of tensor names."""

from collections.abc import Callable
from dataclasses import dataclass

from ...models.config import LayerConfig, ModelConfig
from ..files.tensor_files import Tensors
from . import usual
from .keys import Settings


@dataclass(frozen=True)
class Stored:
    """A module or tensor in the files, and the decoder's modules or parameters that it holds.

    `{layer}` and `{expert}` stand for numbers. Several `parts` are fused along the output axis, and
    interleaved if the layer's size named by `groups` says so: all of group 0's parts, then group 1's.
    """

    name: str
    parts: str  # separated by spaces; `.x` is short for `blocks.{layer}.x`
    transposed: bool = False
    groups: str | None = None
    only_if: Callable[[ModelConfig], object] = lambda _: True
    mixer: str | None = None  # of the layers that have it; by default, a mixer's parts are attention's

    def is_in(self, layer: LayerConfig) -> bool:
        usual = "attention" if self.parts.startswith(".attention.") else layer.mixer
        return layer.mixer == (self.mixer or usual)


@dataclass(frozen=True, kw_only=True)
class Family:
    model_type: str
    architecture: str
    # Every key that changes this family's arithmetic, with the value that it has when absent.
    # `read` sees no other key, and no other key is exported.
    defaults: Settings
    read: Callable[[Settings], ModelConfig] = usual.read
    write: Callable[[ModelConfig], Settings] = usual.write
    heads_divide_width: bool = False  # whether transformers insists on it
    prefix: str = "model."  # of the base model's tensors; some files leave it out
    # Where two entries hold the same parameter, either may be in a file, and exports use the first.
    tensors: tuple[Stored, ...]
    aliases: tuple[tuple[str, str], ...] = ()  # (another spelling, the key in `defaults`)
    # Renames, drops or expands a file's tensors, before `tensors` is applied.
    prepare: Callable[[Tensors, ModelConfig], Tensors] = lambda tensors, _: tensors
    quantisation: str | None = None  # the format that `prepare` expands
    # The `model_type` of checkpoints that hold this text model beside others, and how to get its settings.
    part_of: tuple[str, Callable[[Settings], Settings]] | None = None
