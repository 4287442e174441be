"""Reads the tensors of a Hugging Face folder one at a time, so that loading needs no second copy."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import ml_dtypes  # noqa: F401  (teaches NumPy, and so safetensors, about bfloat16)
import numpy as np
import safetensors

from ..models.errors import HeadwiseError
from .hub import Source
from .pickled import open_pickled, require_torch

Tensors = dict[str, Callable[[], np.ndarray]]

_SINGLE_FILES = ("model.safetensors", "pytorch_model.bin")
_DTYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}


def weight_files(source: Source) -> list[str]:
    for single in _SINGLE_FILES:
        index = f"{single}.index.json"
        if source.has(single):
            return [single]
        if source.has(index):
            shards = source.json(index).get("weight_map")
            if not isinstance(shards, dict) or not all(
                isinstance(file, str) and Path(file).name == file for file in shards.values()
            ):
                raise HeadwiseError(f"{source.name}: {index} must map tensors to files beside it")
            return sorted(set(shards.values()))
    raise source.missing("model.safetensors")


def open_tensors(source: Source) -> Tensors:
    """Each tensor's name, and a function that reads it."""
    files = weight_files(source)
    if any(file.endswith(".bin") for file in files):
        require_torch(source.name)  # before a long download
    tensors: Tensors = {}
    for path in [source.path(file) for file in files]:
        tensors |= open_pickled(path) if path.suffix == ".bin" else _open_safetensors(path)
    return tensors


def stored_dtype(source: Source) -> str | None:
    """The type of the largest tensor in the first safetensors file at hand. A config may be wrong."""
    with suppress(safetensors.SafetensorError, OSError, ValueError):  # loading will give the reason
        file = safetensors.safe_open(min(source.folder.glob("model*.safetensors")), "numpy", backend="pread")
        tensors = map(file.get_slice, file.keys())
        return _DTYPES.get(max(tensors, key=lambda each: math.prod(each.get_shape())).get_dtype())
    return None


def _open_safetensors(path: Path) -> Tensors:
    try:
        # Not mapped: pages that a mapping has touched count as the process's memory.
        file = safetensors.safe_open(path, "numpy", backend="pread")
    except (safetensors.SafetensorError, OSError) as error:
        raise HeadwiseError(f"{path} is truncated or damaged ({error}); fetch it again") from None

    def read(name: str) -> np.ndarray:
        if (dtype := file.get_slice(name).get_dtype()) not in _DTYPES:
            raise HeadwiseError(f"{path}: {name} has type {dtype}; only 16- and 32-bit floats are supported")
        return file.get_tensor(name)

    return {name: partial(read, name) for name in file.keys()}  # noqa: SIM118  (not a dict)
