"""Reads the tensors of a Hugging Face folder one at a time, so that loading needs no second copy."""

import fnmatch
import json
import math
import mmap
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import ml_dtypes  # noqa: F401  (teaches NumPy about bfloat16)
import numpy as np
import safetensors
from numpy.typing import DTypeLike

from ...models.errors import HeadwiseError
from .hub import Source
from .pickled import open_pickled, require_torch

Tensors = dict[str, Callable[[], np.ndarray]]

PACKED_SUFFIXES = ("_blocks", "_scales")  # of MXFP4 tensors, which are bytes
_SINGLE_FILES = ("model.safetensors", "pytorch_model.bin")
_DTYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_READERS, _PIECE_BYTES = 4, 2**22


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


def weight_paths(source: Source) -> list[Path]:
    """Downloads those that are on the hub and not in the cache."""
    files = weight_files(source)
    if any(file.endswith(".bin") for file in files):
        require_torch(source.name)  # before a long download
    return [source.path(file) for file in files]


def open_tensors(source: Source) -> Tensors:
    """Each tensor's name, and a function that reads it."""
    tensors: Tensors = {}
    for path in weight_paths(source):
        tensors |= open_pickled(path) if path.suffix == ".bin" else _open_safetensors(path)
    source.keep_for_offline_use()
    # `torch.compile` and TRL wrap a model or its modules, and the wrapper's name is saved with the weights.
    return {
        re.sub(r"(?<![^.])(_orig_mod|pretrained_model)\.", "", name): read for name, read in tensors.items()
    }


def stored_dtype(source: Source) -> str | None:
    """The type of the largest tensor in the first safetensors file at hand. A config may be wrong."""
    with suppress(safetensors.SafetensorError, OSError, ValueError):  # loading will give the reason
        file = safetensors.safe_open(min(source.folder.glob("model*.safetensors")), "numpy", backend="pread")
        tensors = map(file.get_slice, file.keys())
        return _DTYPES.get(max(tensors, key=lambda each: math.prod(each.get_shape())).get_dtype())
    return None


def listed_dtype(source: Source, parameters: int, stated: object) -> str | None:
    """The weights' type by the hub's listing, or by the size of their files. `stated` is the config's."""
    if types := source.parameter_types:
        return _DTYPES.get(max(types, key=types.__getitem__))
    for pattern in ("model*.safetensors", "pytorch_model*.bin"):
        sizes = {path.name: path.stat().st_size for path in source.folder.glob(pattern) if path.is_file()}
        sizes |= {name: source.remote[name] or 0 for name in fnmatch.filter(source.remote, pattern)}
        whole = [size for name, size in sizes.items() if re.fullmatch(r"\w+(-\d+-of-\d+)?\.\w+", name)]
        if sum(whole) >= 4 * parameters:
            return "float32"
        if sum(whole) >= 2 * parameters:
            return "bfloat16" if stated == "bfloat16" else "float16"
    return None


def aligned_empty(shape: Sequence[int], dtype: DTypeLike) -> np.ndarray:
    """An array on pages of its own: a CPU device takes it without a copy, and it leaves no gap once freed."""
    count = math.prod(shape)
    memory = mmap.mmap(-1, max(count * np.dtype(dtype).itemsize, 1), access=mmap.ACCESS_COPY)
    with suppress(AttributeError, OSError):  # only Linux has large pages, which fill several times as fast
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, dtype, count).reshape(shape)


def _version(file: BinaryIO) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns


def _fill(memory: np.ndarray, path: Path, version: tuple[int, int], offset: int) -> None:
    """Reads bytes of a file in several threads. Most of the time goes to the first touch of each page."""

    def read(start: int) -> None:
        with path.open("rb") as file:
            file.seek(offset + start)
            file.readinto(memory[start : start + _PIECE_BYTES].data)
            if _version(file) != version:
                raise HeadwiseError(f"{path} changed while it was being read; try again")

    try:
        if len(memory) <= _PIECE_BYTES:
            return read(0)
        with ThreadPoolExecutor(_READERS) as pool:
            list(pool.map(read, range(0, len(memory), _PIECE_BYTES)))
    except OSError as error:
        raise HeadwiseError(f"{path} could no longer be read: {error.strerror}") from None


def _open_safetensors(path: Path) -> Tensors:
    """The library checks the file. Its own reader would fill each tensor's memory three times over.

    The file is not mapped: pages that a mapping has touched count as the process's memory.
    """
    try:
        names = safetensors.safe_open(path, "numpy", backend="pread").keys()
    except (safetensors.SafetensorError, OSError) as error:
        raise HeadwiseError(f"{path} is truncated or damaged ({error}); fetch it again") from None
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start, version = file.tell(), _version(file)

    def read(name: str) -> np.ndarray:
        dtype = header[name]["dtype"]
        if dtype not in _DTYPES and not (dtype == "U8" and name.endswith(PACKED_SUFFIXES)):
            kind = f"{dtype}, which is FP8" if dtype.startswith("F8") else dtype
            raise HeadwiseError(f"{path}: {name} has type {kind}; only 16- and 32-bit floats are supported")
        tensor = aligned_empty(header[name]["shape"], _DTYPES.get(dtype, "uint8"))
        _fill(tensor.reshape(-1).view(np.uint8), path, version, start + header[name]["data_offsets"][0])
        return tensor

    return {name: partial(read, name) for name in names}


def in_parts(arrays: Iterable[tuple[str, Any]], most_bytes: int) -> Iterator[dict[str, Any]]:
    """Groups named arrays for writing. Each part is emptied before the next is gathered, to spare memory."""
    part: dict[str, Any] = {}
    for name, array in arrays:
        if part and sum(each.nbytes for each in part.values()) + array.nbytes > most_bytes:
            yield part
            part.clear()
        part[name] = array
    yield part
