"""The ablation sweep: the effect of every ablation, in every layer asked for, at every length."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ..models.decoder import Decoder
from ..models.errors import HeadwiseError
from .ablations import Ablation, Masks, distinct_masks, run_ablated_block
from .packing import Pack, Packing, Tokens
from .passes import Cache, Progress, check_texts, embed, even_split, read_out, run_block, tokens_per_call
from .replacements import Replacement
from .vocabulary import compare, summarise


class Effects(NamedTuple):
    """In bits. Index n − 1 of the last axis is length n; what cannot be computed is NaN."""

    kl: Float[np.ndarray, "text layer ablation length"]
    loss: Float[np.ndarray, "text layer ablation length"]
    token_loss: Float[np.ndarray, "text layer ablation length"]


def ablation_sweep(
    model: Decoder,
    texts: Sequence[Tokens],
    ablations: Sequence[Ablation],
    *,
    layers: Sequence[int],
    bos: int | None,
    replace: str = "zero",
    seed: int = 0,
    cache: Cache | None = None,
    progress: Progress | None = None,
) -> Effects:
    """Applies each ablation to each layer in turn, at every position.

    `texts` are token ids of any lengths, without BOS. `bos` is the id to put in front, or None.
    `replace` is `zero`, `mean` or `resample`, which draws on `seed`.
    """
    check_texts(model, texts, bos)
    if not len(layers) or not len(ablations):
        raise HeadwiseError("a sweep needs at least one layer and one ablation")
    for layer in layers:
        model.config.check_layer(layer)
    masks, variant_of = distinct_masks(model.config, ablations)
    packing = Packing(texts, bos)
    replacement = Replacement(replace, model, packing, layers, seed)

    shape = (len(texts), len(layers), len(ablations), max(len(text) for text in texts))
    kl, token_loss = both = np.full((2, *shape), np.nan, np.float32)
    # A layer costs the blocks from there on, and the unembedding, which is about five more.
    costs = model.config.layers + 5 - np.array(layers)
    for index in range(len(packing)):
        pack = packing[index]
        keys = [f"{index}-{layer}-{pack.checksum}" for layer in layers]
        kept = [None if cache is None else cache.get(key) for key in keys]
        pending = [layer for layer, part in zip(layers, kept, strict=True) if part is None]
        fresh = _sweep_pack(model, pack, pending, masks, replacement)
        for column, part in enumerate(kept):
            if part is None:
                part = next(fresh)
                if cache is not None:
                    cache[keys[column]] = part
            for text, slots in pack.slots.items():
                own = slots[bos is not None :]
                both[:, text, column, :, : len(own)] = part[:, :, own][:, variant_of]
            if progress is not None:
                progress((index + costs[: column + 1].sum() / costs.sum()) / len(packing))

    both[..., replacement.reach :] = np.nan
    first = int(bos is None)  # without BOS, nothing predicts the first token
    token_loss[..., :first] = np.nan
    loss = np.full(shape, np.nan, np.float32)
    loss[..., first:] = np.cumsum(token_loss[..., first:], axis=-1) / np.arange(1, shape[-1] - first + 1)
    return Effects(kl, loss, token_loss)


def _sweep_pack(
    model: Decoder, pack: Pack, layers: Sequence[int], masks: Masks, replacement: Replacement
) -> Iterator[Float[np.ndarray, "2 variant slot"]]:
    """Runs the intact model once, then restarts a batch of variants at each of `layers`."""
    x, layout = embed(model, [pack])
    inputs = {}
    for layer, block in enumerate(model.blocks):
        if layer in layers:
            inputs[layer] = x
        x, _ = run_block(block, x, layout)
    intact = summarise(read_out(model.readout, x), model.unembedding)
    stand_in = replacement.for_pack(pack)

    count = len(masks.heads)
    size = even_split(count, tokens_per_call(model.config) // len(pack.tokens))
    for layer in layers:
        parts = []
        for start in range(0, count, size):
            # The last call repeats a variant if it is short, so that it has the same shape.
            batch = masks.take(np.minimum(np.arange(start, start + size), count - 1))
            x = run_ablated_block(model.blocks[layer], inputs[layer], layout, batch, stand_in(layer))
            for later in range(layer + 1, model.config.layers):
                x, _ = run_block(model.blocks[later], x, layout)
            final = read_out(model.readout, x)
            parts.append(compare(intact, final, model.unembedding, pack.tokens, pack.previous))
        part = np.concatenate(parts, axis=1)[:, :count]
        if not np.isfinite(part[..., pack.segments >= 0]).all():
            raise HeadwiseError(f"ablating layer {layer} gave NaN or infinity; check the model's weights")
        yield part
