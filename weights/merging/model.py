"""Merges a whole model's KV heads, a layer at a time."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from ...models.config import ModelConfig
from ...models.custom import require_stock
from ...models.decoder import Decoder, count_parameters, parameter_values, with_parameters
from .channels import PARTS, limits, require_fittable
from .layer import corrected, grouped, shared, surveyed
from .pooling import KvHeads, merged_layers, pooled_values, regrouped, with_kv_heads
from .repeats import DEFAULT_REPEATS
from .streams import embedded
from .windows import DEFAULT_TOKENS, LONGEST_WINDOW, cut_windows, token_count, window_notes


class FittedModel(NamedTuple):
    model: Decoder
    former_heads: Int[np.ndarray, "layer head"]  # the number that each query head had before
    tokens: int  # on which it was fitted
    notes: list[str]


def fit_kv_heads(
    model: Decoder,
    kv_heads: KvHeads,
    texts: Sequence[Sequence[int] | np.ndarray],
    *,
    bos: int | None,
    max_tokens: int = DEFAULT_TOKENS,
    window: int = LONGEST_WINDOW,
    repeats: float = DEFAULT_REPEATS,
    progress: Callable[[float], None] | None = None,
) -> FittedModel:
    """Merges KV heads down to `kv_heads`, with a shared head fitted to `texts` for each group of like heads.

    `kv_heads` may be a list, with a number for each layer.
    `texts` are token ids without BOS, of which at most `max_tokens` are used, in windows of at most
    `window`. The share `repeats` of those are random tokens that come twice, so that copying is kept.
    Only attention weights change, and heads get new numbers, since a group's must be neighbours.
    More KV heads are copies, as in `with_kv_heads`.
    """
    require_stock(model, "the new model, which is built from the config,")
    old, config = model.config, regrouped(model.config, kv_heads)
    batches = cut_windows(texts, old, bos, max_tokens, window, repeats)
    former, counts = np.tile(np.arange(old.heads), (old.layers, 1)), merged_layers(old, config)
    if not counts:
        return FittedModel(with_kv_heads(model, kv_heads), former, 0, [])
    require_fittable(old)
    values = pooled_values(parameter_values(model), old, config)
    with embedded(model, batches) as intact, embedded(model, batches) as streams:
        for number, block in enumerate(list(model.blocks)[: max(counts) + 1]):
            if number in counts:
                layer = grouped(block, surveyed(block, streams), counts[number])
                block = corrected(shared(layer, streams, PARTS), streams, block, intact, advances_intact=True)
                former[number] = former[number].reshape(layer.groups.size, -1)[layer.groups.ravel()].ravel()
                named = {f"blocks.{number}.{name}": each for name, each in parameter_values(block).items()}
                values |= pooled_values(named, old, config)
            else:
                intact.advance(block)
            streams.advance(block)
            if progress is not None:
                progress((number + 1) / (max(counts) + 1))
    notes = limits(old) + window_notes(batches, old)
    if (former != np.arange(old.heads)).any():
        notes.append("Like heads were made neighbours, so heads have new numbers; former_heads has the old.")
    return FittedModel(with_parameters(config, values), former, token_count(batches), notes)


def fitting_bytes(config: ModelConfig, counts: Mapping[int, int], dtype: np.dtype) -> int:
    """Estimates what it takes, beside the model, to fit these layers with so many KV heads.

    It does not depend on the amount of text.
    """
    new_weights, working = 0, 0
    one_layer = count_parameters(config) // config.layers if dtype.itemsize < 4 and not config.experts else 0
    for layer, kv_heads in counts.items():
        own, window = config.layer(layer), min(LONGEST_WINDOW, config.context)
        joined = own.kv_heads // kv_heads * own.head_size
        queries, keys = own.heads * own.head_size, own.kv_heads * own.head_size
        new_weights += config.width * 2 * (queries + kv_heads * own.head_size)
        activations = LONGEST_WINDOW * (own.heads * (4 * window + 4 * joined) + 4 * own.ffn_width)
        parts = 1 if own.rotary_size == own.head_size else 2  # whose channels all mix
        sums = (parts + 3) * own.heads * joined**2 + 4 * keys**2 + 6 * queries * (queries + config.width)
        working = max(working, 4 * activations + 8 * sums)
    return new_weights * dtype.itemsize + 4 * one_layer + working
