"""Cuts a job into calls of one shape that suit the devices, and collects their results."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
from jaxtyping import Array, Shaped

from ...models.backend import backend, device_bytes
from ...models.config import ModelConfig
from ...models.decoder import Decoder
from ...models.placement import fetch, shards
from .caching import Cache
from .packing import Pack, Packing

T = TypeVar("T")
Progress = Callable[[float], None]  # called with the share of the work that is done


def token_bytes(config: ModelConfig, slots: int) -> int:
    """The activations that one token of a row of `slots` needs at once."""
    stream = 8 * max(config.width, config.heads * config.head_size)
    hidden = 3 * config.ffn_width
    if config.experts:
        hidden += config.experts.top_k * (2 * config.width + 3 * config.experts.width)
    return 4 * (stream + max(hidden, 3 * backend().vocabulary_chunk) + 3 * config.heads * slots)


def tokens_per_call(config: ModelConfig, slots: int) -> int:
    """On each device. An accelerator takes what fills a quarter of its memory.

    A CPU takes enough for matmuls to run at full speed and no more, so that activations stay in
    cache. Wide weights take longer to fetch, and each expert sees only its share of the tokens.
    """
    if memory := device_bytes():
        return min(memory // 4 // token_bytes(config, slots), 2**16)
    return 4096 if config.experts else 2048 if config.width > 1024 else 1024


def even_split(count: int, limit: int) -> int:
    """The size of the fewest equal calls, of at most `limit`, that cover `count`."""
    calls = -(-count // max(limit, 1))
    return -(-count // calls)


def rows_per_call(model: Decoder, count: int, slots: int) -> int:
    """For `count` rows of `slots` tokens: a multiple of the mesh's data axis."""
    devices = shards(model.unembedding, "batch")
    return devices * even_split(-(-count // devices), tokens_per_call(model.config, slots) // slots)


def collect(
    calls: Iterable[tuple[T, str, Callable[[], Any]]], cache: Cache | None
) -> Iterator[tuple[T, np.ndarray]]:
    """Each call is a label, a cache key, and a function that starts work on the devices.

    Results are fetched a call late, so that the devices never wait for the host.
    """
    started: deque[tuple[T, str | None, Any]] = deque()

    def finish() -> tuple[T, np.ndarray]:
        label, key, result = started.popleft()
        result = np.asarray(fetch(result))
        if cache is not None and key is not None:
            cache[key] = result
        return label, result

    for label, key, start in calls:
        kept = None if cache is None else cache.get(key)
        started.append((label, key, start()) if kept is None else (label, None, kept))
        if len(started) > 1:
            yield finish()
    if started:
        yield finish()


def map_packs(
    compute: Callable[[Sequence[Pack]], Shaped[Array, "pack slot ..."]],
    packing: Packing,
    model: Decoder,
    cache: Cache | None,
    progress: Progress | None,
) -> Iterator[tuple[int, Shaped[np.ndarray, "position ..."]]]:
    """Computes on batches of packs, of one shape a band. Yields each text with its values, BOS included."""

    def calls() -> Iterator[tuple[list[Pack], str, Callable[[], Array]]]:
        for band in packing.bands:
            size = rows_per_call(model, len(band), len(packing[band.start].tokens))
            for start in band[::size]:
                packs = [packing[index] for index in range(start, min(start + size, band.stop))]
                key = f"{start}-{size}-{packs[-1].checksum}"
                yield (
                    packs,
                    key if len(packing.bands) == 1 else f"{key}-band-{band.start}",
                    partial(compute, packs + packs[-1:] * (size - len(packs))),
                )

    done = 0
    for packs, values in collect(calls(), cache):
        for pack, own in zip(packs, values, strict=False):
            yield from ((text, own[slots]) for text, slots in pack.slots.items())
            done += len(pack.tokens)
        if progress is not None:
            progress(done / packing.total_slots)
