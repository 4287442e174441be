"""Applies a family's table of tensor names: files to parameters, and back."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter

import numpy as np
from jax.sharding import Mesh

from ...models.config import ModelConfig
from ...models.decoder import Decoder, parameters
from ...models.devices.placement import putting
from ...models.errors import HeadwiseError
from ...models.layers import is_matrix
from ..files.tensor_files import Tensors, aligned_empty
from .family import Family

Shapes = Mapping[str, tuple[int, ...]]

_COLUMNS_IN_CACHE = 64
# Causal masks and rotary frequencies, which old files hold although they follow from the config.
_BUFFER = re.compile(r"\.(attn|attention)\.(masked_)?bias$|\.inv_freq$")
VALUE_HEAD = re.compile(r"^v_head\.")  # which TRL trains beside a model, and which no logit reads


@dataclass(frozen=True)
class _Entry:
    """One tensor of a file, or one for each expert, and the parameters that it holds."""

    names: tuple[str, ...]
    parts: tuple[str, ...]
    by_expert: bool
    transposed: bool
    groups: int
    taps: int  # if not 0, the files have [channel, 1, tap] for what is flat in the decoder

    def _output_axis(self, shape: tuple[int, ...]) -> int:
        return len(shape) - (2 if is_matrix(self.parts[0], len(shape)) else 1)

    def _as_stored(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Swaps the last two entries of a matrix's shape, or of its axes, if the file has it transposed."""
        return (*shape[:-2], *shape[-2:][::-1]) if self.transposed else shape

    def split(self, tensors: Tensors, shapes: Shapes) -> list[np.ndarray]:
        shape = shapes[self.parts[0]][self.by_expert :]
        axis = self._output_axis(shape)
        sizes = [shapes[part][self.by_expert + axis] for part in self.parts]
        expected = self._as_stored((*shape[:axis], sum(sizes), *shape[axis + 1 :]))
        if self.taps:
            expected = (sum(sizes) // self.taps, 1, self.taps)
        values = [tensors[name]() for name in self.names]
        for name, value in zip(self.names, values, strict=True):
            if value.shape != expected:
                raise HeadwiseError(f"tensor {name} has shape {value.shape}; the config implies {expected}")
        if self.by_expert:
            return [np.stack(values, out=aligned_empty(shapes[self.parts[0]], np.result_type(*values)))]
        value = (
            values[0].ravel() if self.taps else values[0].transpose(self._as_stored(tuple(range(len(shape)))))
        )
        grouped = value.reshape(*shape[:axis], self.groups, -1, *shape[axis + 1 :])
        pieces = np.split(grouped, np.cumsum(sizes[:-1], dtype=int) // self.groups, axis=axis + 1)
        return [piece.reshape(shapes[part]) for part, piece in zip(self.parts, pieces, strict=True)]

    def join(self, values: Sequence[np.ndarray]) -> Iterable[np.ndarray]:
        """The inverse of `split`: a tensor for each of `names`."""
        if self.by_expert:
            return list(values[0])
        shape = values[0].shape
        axis = self._output_axis(shape)
        grouped = [each.reshape(*shape[:axis], self.groups, -1, *shape[axis + 1 :]) for each in values]
        value = np.concatenate(grouped, axis=axis + 1).reshape(*shape[:axis], -1, *shape[axis + 1 :])
        if self.taps:
            return [value.reshape(-1, 1, self.taps)]
        return [value.transpose(self._as_stored(tuple(range(len(shape)))))]


def _entries(family: Family, config: ModelConfig, shapes: Shapes) -> Iterator[_Entry]:
    layers = config.each_layer
    for stored in (each for each in family.tensors if each.only_if(config)):
        by_expert = "{expert}" in stored.name
        experts = range(config.experts.count if by_expert and config.experts else 1)
        for layer, own in enumerate(layers if "{layer}" in stored.name else layers[:1]):
            for suffix in ("", ".weight", ".bias"):
                parts = tuple(
                    (f"blocks.{layer}{part}" if part[0] == "." else part) + suffix
                    for part in stored.parts.split()
                )
                if all(part in shapes for part in parts) and stored.is_in(own):
                    names = tuple(stored.name.format(layer=layer, expert=each) + suffix for each in experts)
                    groups = attrgetter(stored.groups)(own) if stored.groups else 1
                    taps = own.taps * parts[0].endswith("convolution.weight")
                    yield _Entry(names, parts, by_expert, stored.transposed, groups, taps)


def _resolve_tying(family: Family, config: ModelConfig, tensors: Tensors) -> ModelConfig:
    """A tied model's files may hold the embedding, the head or both. Leaves `tensors` with one."""
    embedding = next(stored.name for stored in family.tensors if stored.parts == "embedding.tokens")
    head = next((each.name for each in family.tensors if each.parts == "head" and each.name in tensors), None)
    if not config.tied_embeddings or head is None:
        return config
    if embedding in tensors and not np.array_equal(tensors[embedding](), tensors[head]()):
        return replace(config, tied_embeddings=False)  # as transformers does
    tensors.setdefault(embedding, tensors.pop(head))
    return config


def _with_full_names(family: Family, config: ModelConfig, tensors: Tensors) -> Tensors:
    unprefixed = {stored.name for stored in family.tensors if not stored.name.startswith(family.prefix)}
    return {
        name if name.startswith(family.prefix) or name in unprefixed else family.prefix + name: read
        for name, read in family.prepare(tensors, config).items()
        if not (_BUFFER.search(name) or VALUE_HEAD.search(name))
    }


def stored_config(family: Family, config: ModelConfig, tensors: Tensors) -> ModelConfig:
    """The config of the model that `assemble` would build."""
    return _resolve_tying(family, config, _with_full_names(family, config, tensors))


def assemble(
    family: Family,
    config: ModelConfig,
    tensors: Tensors,
    mesh: Mesh | None = None,
    *,
    over_data: bool = False,
) -> Decoder:
    """Builds a decoder from a family's tensors. One that is missing or unused is an error."""
    tensors = _with_full_names(family, config, tensors)
    config = _resolve_tying(family, config, tensors)
    model = Decoder(config, rngs=None)
    slots = parameters(model)
    shapes = {name: slot.shape for name, slot in slots.items()}

    entries = list(_entries(family, config, shapes))
    chosen = {
        part: entry
        for entry in reversed(entries)
        if any(name in tensors for name in entry.names)
        for part in entry.parts
    }
    for entry in entries:
        chosen.setdefault(entry.parts[0], entry)
    needed = dict.fromkeys(chosen.values())
    names = {name for entry in needed for name in entry.names}
    _refuse("missing from the files", names - tensors.keys())
    _refuse("in the files but not in the model that the config describes", tensors.keys() - names)

    put = putting(model, mesh, over_data=over_data)
    for entry in needed:
        for part, value in zip(entry.parts, entry.split(tensors, shapes), strict=True):
            slots[part].set_value(put(part, _contiguous(value)))
    return model


def _contiguous(value: np.ndarray) -> np.ndarray:
    """Copies a transposed or sliced tensor to aligned memory, which a CPU device then takes as it is."""
    if value.flags.c_contiguous:
        return value
    copy = aligned_empty(value.shape, value.dtype)
    step = value.shape[-1] if value.strides[-1] == value.itemsize else _COLUMNS_IN_CACHE
    for column in range(0, value.shape[-1], step):
        copy[..., column : column + step] = value[..., column : column + step]
    return copy


def disassemble(family: Family, model: Decoder) -> Iterator[tuple[str, np.ndarray]]:
    """A model's tensors under a family's names, one at a time."""
    left = parameters(model)
    for entry in _entries(family, model.config, {name: each.shape for name, each in left.items()}):
        if entry.parts[0] in left:
            values = [np.asarray(left.pop(part)[...]) for part in entry.parts]
            yield from zip(entry.names, map(np.ascontiguousarray, entry.join(values)), strict=True)


def _refuse(fault: str, names: set[str]) -> None:
    if names:
        more = f" and {len(names) - 1} more are" if len(names) > 1 else " is"
        raise HeadwiseError(f"tensor {min(names)}{more} {fault}")
