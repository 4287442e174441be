"""Chooses each layer's number of KV heads for a budget, from the costs that `kv-profile` measures."""

from collections.abc import Callable
from contextlib import suppress
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from ....metrics.engine.batching import Progress
from ....models.config import ModelConfig
from ....models.decoder import Decoder
from ....models.errors import HeadwiseError
from ....weights.merging.allocation import Offer, cheapest_counts
from ....weights.merging.channels import require_own_keys
from ....weights.merging.pooling import can_merge, fewer_kv_heads, kv_heads_by_layer
from ....weights.merging.single_layers import merged_alone
from ....weights.merging.windows import cut_windows
from ....weights.tokenizers.tokenizer import Tokenizer
from ..kv_profile.measure import RECALL_DEPTHS, RECALL_LENGTH, copy_losses, text_losses
from ..retrieval.tasks import Tasks
from .cost import split_off_scored

_SAMPLES, _SEED = 2, 1  # copies at each depth; a seed other than that of the figures which are reported


class Choice(NamedTuple):
    kv_heads: list[int]  # for each of the model's layers
    profile: list[dict[str, Any]]  # what it was chosen from


def _size(config: ModelConfig, layer: int, kv_heads: int) -> int:
    return 2 * kv_heads * config.layer(layer).head_size


def check_budget(config: ModelConfig, share: float) -> int:
    """Returns how many numbers the cache may hold for a token."""
    if not 0 < share < 1:
        raise HeadwiseError(f"--kv-budget is a share of the model's KV cache, between 0 and 1; not {share}")
    fewer_kv_heads(config, "this model", "merge")
    require_own_keys(config, "a choice of KV heads by layer")
    counts = kv_heads_by_layer(config)
    whole, least = (
        sum(_size(config, at, min(counts[at], most)) for at in counts) for most in (config.heads, 1)
    )
    if (room := int(share * whole + 1e-6)) < least:
        raise HeadwiseError(
            f"--kv-budget {share:g} is too small: one KV head in each layer takes {least:,} of the model's "
            f"{whole:,} numbers for a token, so the least is {np.ceil(1e4 * least / whole) / 1e4:g}"
        )
    return room


def choose_kv_heads(
    model: Decoder,
    share: float,
    texts: list[list[int]],
    tokenizer: Tokenizer,
    *,
    is_fitted: bool,
    max_tokens: int,
    repeats: float,
    progress: Progress,
) -> Choice:
    """Merges each layer alone to each possible number, and scores that on the end of `texts`.

    A cost is the loss added on the text and that in copying, weighed as the fit weighs the two by `repeats`.
    """
    config, bos, room = model.config, tokenizer.known_bos, check_budget(model.config, share)
    texts, scored = split_off_scored(texts)
    batches = cut_windows(texts, config, bos, max_tokens, repeats=repeats) if is_fitted else None
    score, before = _scorer(config, tokenizer, scored), kv_heads_by_layer(config)
    possible = fewer_kv_heads(config, "this model", "merge")
    counts = {layer: [each for each in possible if can_merge(config, layer, each)] for layer in before}
    offers = {layer: {old: Offer(_size(config, layer, old), 0.0)} for layer, old in before.items()}
    intact, profile = score(model), []
    for layer, variants in merged_alone(
        model, {at: each for at, each in counts.items() if each}, ["both"], batches
    ):
        losses, copying = (np.array([score(each) for each in variants]) - intact).T
        # Fewer heads cannot truly cost less than more, nor any merge less than nothing.
        costs = list(accumulate(((1 - repeats) * losses + repeats * copying)[::-1], max, initial=0.0))[:0:-1]
        for count, loss, copy, cost in zip(counts[layer], losses, copying, costs, strict=True):
            offers[layer][count] = Offer(_size(config, layer, count), cost)
            profile.append({"layer": layer, "kv_heads": count, "added_loss": loss, "added_copy_loss": copy})
        progress(len(profile) / sum(map(len, counts.values())))
    chosen = cheapest_counts(offers, room)
    return Choice([chosen.get(layer, 1) for layer in range(config.layers)], profile)


def _scorer(config: ModelConfig, tokenizer: Tokenizer, scored: list[int]) -> Callable[[Decoder], np.ndarray]:
    """The function returns a model's mean loss on the text, and in copying: 0 if that cannot be tested."""
    length, bos, copies = min(RECALL_LENGTH, config.context), tokenizer.known_bos, []
    windows = [scored[start : start + length - 1] for start in range(0, len(scored) - 1, length - 1)]
    if not windows:
        raise HeadwiseError("the texts are too short to choose KV heads on; give more with --texts")
    with suppress(HeadwiseError):
        copies = (
            Tasks(tokenizer, np.array(scored, int))
            .draw(["copy"], [length], RECALL_DEPTHS, _SAMPLES, _SEED)
            .texts
        )

    def score(model: Decoder) -> np.ndarray:
        loss = np.average(text_losses(model, windows, bos), weights=list(map(len, windows)))
        return np.array([loss, np.mean(copy_losses(model, copies, bos) or [0])])

    return score
