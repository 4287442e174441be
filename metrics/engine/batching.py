"""Cuts a job into calls of one shape that suit the devices, and collects their results."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
from jaxtyping import Array, Shaped

from ...models.config import LayerConfig, ModelConfig
from ...models.decoder import Decoder
from ...models.devices.backend import backend, device_bytes
from ...models.devices.mesh import WEIGHTS_SHARE
from ...models.devices.placement import fetch, shards
from ...models.errors import HeadwiseError
from ...models.mixers.scoring import PAIR_SITES, needs_blocks
from ...models.own_parts import own_parts
from .caching import Cache
from .lanes import Call, has_room_for_two, in_two_lanes
from .packing import Pack, Packing
from .vocabulary import keeps_distributions

T = TypeVar("T")
Progress = Callable[[float], None]  # called with the share of the work that is done
_MOST_INTACT_BYTES = 2**30


def scored_keys(config: ModelConfig, slots: int) -> int:
    """For how many keys a token of a row of `slots` has scores at once, in the mean.

    The user's own attention, or an edit of the scores, may need them all.
    """
    places = {place.rpartition(".")[2] for place in own_parts(config)}
    if places & {"attention", "mixer", *PAIR_SITES} or not needs_blocks(slots, slots):
        return slots
    return 4 * backend().attention_block ** 2 // slots


def token_bytes(config: ModelConfig, slots: int) -> int:
    """The activations that one token of a row of `slots` needs at once."""
    keys = scored_keys(config, slots)

    def of_layer(layer: LayerConfig) -> int:
        stream, hidden = 8 * max(config.width, layer.heads * layer.head_size), 3 * layer.ffn_width
        if layer.taps:  # a convolution's inputs and outputs, and the recurrence's in chunks
            stream = 12 * max(config.width, layer.heads * layer.value_size)
        stream += 2 * config.layers * (config.layer_embedding or 0)
        if layer.experts:
            hidden += layer.experts.top_k * (2 * config.width + 3 * layer.experts.width)
        return stream + max(hidden, 3 * backend().vocabulary_chunk) + 3 * layer.heads * keys

    return 4 * max(map(of_layer, set(config.each_layer)))


def tokens_per_call(config: ModelConfig, slots: int) -> int:
    """How many tokens one call may hold on each device.

    An accelerator takes what fills a quarter of its memory. A CPU takes enough for matmuls to run at
    full speed and no more, so that activations stay in cache. Wide weights take longer to fetch, and
    each expert sees only its share of the tokens.
    """
    if memory := device_bytes():
        return min(memory // 4 // token_bytes(config, slots), 2**16)
    return 4096 if config.sparse_layers else 2048 if config.width > 1024 else 1024


def even_split(count: int, limit: int) -> int:
    """The batch size, of at most `limit`, that splits `count` most evenly into the fewest calls."""
    calls = -(-count // max(limit, 1))
    return -(-count // calls)


def rows_per_call(model: Decoder, count: int, slots: int) -> int:
    """The batch size for `count` rows of `slots` tokens. It is a multiple of the mesh's data axis."""
    devices = shards(model.unembedding, "batch")
    return devices * even_split(-(-count // devices), tokens_per_call(model.config, slots) // slots)


def packs_per_call(config: ModelConfig, slots: int, weight_bytes: int) -> int:
    """The most packs that a sweep runs at once on each device, which holds `weight_bytes` of the model.

    Their intact run, which is each token's distribution and its input to each layer, may take a quarter of
    the memory that a call does. Beside weights that fill an accelerator, it is one pack. A CPU may take
    a quarter as much as the weights, up to a limit, since every call reads them all, however few its tokens.
    """
    if weight_bytes > WEIGHTS_SHARE * (device_bytes() or math.inf):
        return 1
    room = tokens_per_call(config, slots) * token_bytes(config, slots) // 4
    if not device_bytes():
        room = max(room, min(weight_bytes // 4, _MOST_INTACT_BYTES))
    distributions = 3 * config.vocab_size * keeps_distributions(slots, config.vocab_size)
    return max(room // (4 * (distributions + config.layers * config.width)) // slots, 1)


def pairs_per_call(config: ModelConfig, slots: int, tail: int) -> int:
    """Likewise for patching, which keeps each layer's keys and values, and the change in its `tail`."""

    def kept_bytes(layer: LayerConfig) -> int:
        by_experts = 2 * config.width * layer.experts.top_k if layer.experts else 0
        return 4 * (2 * config.width * slots + max(layer.ffn_width, layer.heads * slots, by_experts) * tail)

    tokens, kept = tokens_per_call(config, slots), sum(map(kept_bytes, config.each_layer))
    return min(tokens // slots, 2 * tokens * token_bytes(config, slots) // kept)


def sweep_batch(
    config: ModelConfig,
    devices: int,
    packs: int,
    variants: int,
    slots: int,
    computed: int,
    *,
    size: int | None = None,
    extra_bytes: int = 0,
    most_packs: int | None = None,
) -> tuple[int, int]:
    """How many packs and variants one call holds. Their product is a multiple of `devices`.

    Each pack has `slots` tokens, of which a variant computes `computed`. `size` fixes the packs in a call.
    `extra_bytes` are what each token needs beyond its activations. The intact run of `most_packs` fits.
    """
    room = tokens_per_call(config, slots) * token_bytes(config, slots)
    rows = max(room // (token_bytes(config, slots) + extra_bytes) // computed, 1)
    kept = packs_per_call(config, slots, 0) if most_packs is None else most_packs
    # Devices share out the packs if there are enough for little padding, and otherwise the variants.
    pack_step, variant_step = (devices, 1) if packs >= 4 * devices or variants == 1 else (1, devices)
    each_variants = even_split(-(-variants // variant_step), rows * pack_step // size if size else rows)
    each_packs = even_split(-(-packs // pack_step), min(rows // each_variants, kept))
    return size or pack_step * each_packs, variant_step * each_variants


def batches(items: Sequence[T], size: int) -> Iterator[list[T]]:
    """Yields `items` in batches of `size`. The last may be shorter."""
    return (list(items[start : start + size]) for start in range(0, len(items), size))


def padded(batch: list[T], size: int) -> list[T]:
    """`batch` with its last item repeated up to `size`, so that a short call has the same shape."""
    return batch + batch[-1:] * (size - len(batch))


def pack_batches(
    packing: Packing, model: Decoder, *, size: int | None = None
) -> Iterator[tuple[list[Pack], list[Pack], str]]:
    """Yields the packs in batches: each as it is, padded to its band's one shape, and with its cache key."""
    for band in packing.bands:
        rows = size or rows_per_call(model, len(band), len(packing[band.start].tokens))
        for indices in batches(band, rows):
            packs = [packing[index] for index in indices]
            key = f"{indices[0]}-{rows}-{len(packs[0].tokens)}-{packs[-1].checksum}"
            yield packs, padded(packs, rows), key


def collect(
    calls: Iterable[Call[T]], cache: Cache | None, join: Callable[[Any], np.ndarray] = np.asarray
) -> Iterator[tuple[T, np.ndarray]]:
    """Each call is a label, a cache key, and a function that starts work on the devices.

    Results are fetched a call late, so that the devices never wait for the host. `join` makes each one array.
    """

    def begun() -> Iterator[Any]:
        for label, key, start in calls:
            kept = None if cache is None else cache.get(key)
            yield (label, key, start()) if kept is None else (label, None, kept)
        yield None  # so that the last call has one that follows it

    for (label, key, result), _ in pairwise(begun()):
        if key is not None:
            result = join(fetch(result))
            if cache is not None:
                cache[key] = result
        yield label, result


def require_finite(values: np.ndarray) -> np.ndarray:
    """Returns `values`, which a model has computed. A rank or an argmax of NaN would look like a result."""
    if not np.isfinite(values).all():
        raise HeadwiseError("the model gave NaN or infinity; check its weights")
    return values


def map_packs(
    compute: Callable[[Sequence[Pack]], Shaped[Array, "pack slot ..."]],
    packing: Packing,
    model: Decoder,
    cache: Cache | None,
    progress: Progress | None,
    *,
    side_by_side: bool = False,
    finite: slice = slice(None),
) -> Iterator[tuple[int, Shaped[np.ndarray, "position ..."]]]:
    """Computes on batches of packs, of one shape a band. Yields each text with its values, BOS included.

    `side_by_side` lets a CPU run two calls at once, for which `compute` may be called from another thread.
    NaN and infinity are refused, in the `finite` part of the values' last axis.
    """
    calls = ((packs, key, partial(compute, filled)) for packs, filled, key in pack_batches(packing, model))
    if side_by_side and has_room_for_two(model.config, packing.width):
        calls = in_two_lanes(calls)
    done = 0
    for packs, values in collect(calls, cache):
        for pack, row in zip(packs, values, strict=False):
            for text, slots in pack.slots.items():
                require_finite(row[slots][..., finite])
                yield text, row[slots]
            done += len(pack.tokens)
        if progress is not None:
            progress(done / packing.total_slots)
