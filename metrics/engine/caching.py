"""Keeps a job's finished parts in a store that the caller gives, apart from those of any other job."""

import hashlib
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from ...models.custom import model_digest
from ...models.decoder import Decoder
from ...models.devices.backend import matmul_precision
from .packing import Tokens


class Cache(Protocol):
    """Keeps finished parts. A dict will do, and any number of jobs may share one."""

    def get(self, key: str, /) -> np.ndarray | None: ...
    def __setitem__(self, key: str, value: np.ndarray, /) -> None: ...


class _Prefixed:
    def __init__(self, cache: Cache, prefix: str) -> None:
        self._cache, self._prefix = cache, prefix

    def get(self, key: str, /) -> np.ndarray | None:
        return self._cache.get(f"{self._prefix}-{key}")

    def __setitem__(self, key: str, value: np.ndarray, /) -> None:
        self._cache[f"{self._prefix}-{key}"] = value


class ByRow:
    """Stores each row of a part under a key of its own, so that calls of any size can reuse it.

    A part's key is its rows' keys, with spaces between.
    """

    def __init__(self, cache: Cache) -> None:
        self._cache = cache

    def get(self, key: str, /) -> np.ndarray | None:
        rows = [row for each in key.split() if (row := self._cache.get(each)) is not None]
        is_whole = len(rows) == len(key.split()) and len({row.shape for row in rows}) == 1
        return np.stack(rows) if is_whole else None

    def __setitem__(self, key: str, value: np.ndarray, /) -> None:
        for row, each in enumerate(key.split()):
            self._cache[each] = value[row]


def for_job(cache: Cache | None, model: Decoder, texts: Sequence[Tokens], *settings: object) -> Cache | None:
    """The part of `cache` that belongs to this model, these texts and the metric's other `settings`.

    A cache whose owner vouches for that, with `holds_one_job = True`, saves reading every weight.
    """
    if cache is None or getattr(cache, "holds_one_job", False):
        return cache
    digest = hashlib.sha256(f"{model_digest(model)} {matmul_precision()} {len(texts)}".encode())
    for part in (*texts, *settings):
        digest.update(repr(np.asarray(part).tolist()).encode())
    return _Prefixed(cache, digest.hexdigest()[:32])
