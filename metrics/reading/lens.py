"""The logit lens (nostalgebraist 2020): what the model would predict if it stopped after each layer."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ...models.decoder import Decoder, check_tokens
from ...models.devices.placement import fetch
from ...models.ends import Readout, Unembed
from ...models.errors import HeadwiseError
from ...models.padding import padded_length
from ...models.stream import residual_of
from ..engine.batching import Progress, map_packs
from ..engine.caching import Cache, for_job
from ..engine.custom_models import check_model
from ..engine.packing import Pack, Packing, Tokens
from ..engine.passes import check_texts, layer_inputs
from ..engine.vocabulary import Chunks, mean_under, summarise

NO_FOIL = -1
_FEW = 256  # tokens, as a prompt or two have
_ROWS = 128  # of theirs, that are read at once


class Targeted(NamedTuple):
    """A text's tokens, with any BOS. After each there is a target, and a foil or `NO_FOIL`."""

    tokens: Tokens
    targets: Tokens
    foils: Tokens


class Lens(NamedTuple):
    """Of one text, in bits. The first layer is the embedding, and the last is the model's own output."""

    log_prob: Float[np.ndarray, "position layer"]  # of the target
    rank: Float[np.ndarray, "position layer"]  # of the target; 1 if no token is likelier
    top_token: Float[np.ndarray, "position layer"]
    top_log_prob: Float[np.ndarray, "position layer"]
    kl: Float[np.ndarray, "position layer"]  # KL(the model's output ‖ the lens)
    logit_diff: Float[np.ndarray, "position layer"]  # the target's logit minus the foil's, or NaN


def map_targeted(
    compute: Callable[[Sequence[Pack], Array, Array], Array],
    model: Decoder,
    texts: Sequence[Targeted],
    cache: Cache | None,
    progress: Progress | None,
    finite: slice = slice(None),
) -> Iterator[tuple[int, np.ndarray]]:
    """`map_packs` for a function of packs, their slots' targets and their slots' foils."""
    check_texts(model, [text.tokens for text in texts], None)
    for text in texts:
        if not len(text.tokens) == len(text.targets) == len(text.foils):
            raise HeadwiseError("a text needs a target and a foil for each of its tokens")
        check_tokens([*text.targets, *(each for each in text.foils if each != NO_FOIL)], model.config)

    def with_targets(packs: Sequence[Pack]) -> Array:
        by_slot = np.zeros((2, len(packs), len(packs[0].tokens)), np.int32)
        for row, pack in enumerate(packs):
            for text, slots in pack.slots.items():
                by_slot[:, row, slots] = texts[text][1:]
        return compute(packs, *jax.device_put(list(by_slot)))

    # A few tokens get one of the sizes of a plain call, so that the next prompt compiles nothing.
    total = sum(len(text.tokens) for text in texts)
    packing = Packing(
        [text.tokens for text in texts], None, size=padded_length(total) if total <= _FEW else None
    )
    return map_packs(with_targets, packing, model, cache, progress, finite=finite)


def logit_lens(
    model: Decoder, texts: Sequence[Targeted], *, cache: Cache | None = None, progress: Progress | None = None
) -> list[Lens]:
    """Passes each layer's residual stream through the final norm and the unembedding."""
    check_model(model)

    def compute(packs: Sequence[Pack], targets: Array, foils: Array) -> Array:
        streams = list(map(residual_of, layer_inputs(model, packs)))
        output = _output(model.readout, model.unembed, streams[-1])
        read, slots = partial(_read, model.readout, model.unembed), len(packs[0].tokens)
        if len(packs) > 1 or slots > _FEW:
            return _joined([read(x, targets, foils, output) for x in streams])
        # Each reading goes through the whole vocabulary, so those of few tokens take several layers at once.
        layers, used = np.indices((len(streams), (packs[0].segments >= 0).sum())).reshape(2, -1)
        values = np.zeros((len(streams), 1, slots, len(Lens._fields)), np.float32)
        rows = [np.resize(each, (-(-len(each) // _ROWS), 1, _ROWS)) for each in (layers, used)]
        parts = [read(*_at(streams, (targets, foils, output), *each)) for each in zip(*rows, strict=True)]
        values[layers, 0, used] = np.concatenate(fetch(parts), axis=1)[0, : len(used)]
        return _joined(list(values))

    cache = for_job(cache, model, [part for text in texts for part in text], "lens")
    by_text = dict(map_targeted(compute, model, texts, cache, progress, slice(-1)))  # a foil may be absent
    return [Lens(*np.moveaxis(by_text[text], -1, 0)) for text in range(len(texts))]


@jax.jit
def _at(streams: list[Array], by_slot: tuple[Array, ...], layers: Array, slots: Array) -> tuple[Array, ...]:
    """Some layers' streams at some slots of one pack, and the other arrays at those slots."""
    return jnp.concatenate(streams)[layers, slots], *(each[0, slots] for each in by_slot)


@jax.jit
def _output(readout: Readout, unembed: Unembed, x: Array) -> Float[Array, "pack slot embedding"]:
    """What `_mean_logit` needs of the output: its mean unembedding, or under a cap its final state."""
    return summarise(readout(x), unembed).centre if unembed.cap is None else readout(x)


def _mean_logit(unembed: Unembed, final: Array, output: Array) -> Float[Array, "pack slot"]:
    """The mean of the logits of `final`, under the model's own output distribution."""
    if unembed.cap is None:
        return (final * output).sum(-1)
    mean, *_ = mean_under(output, unembed, 1, lambda chunk, p: (p * chunk.logits(final)).sum(-1)[..., None])
    return mean[..., 0]


@jax.jit
def _read(
    readout: Readout,
    unembed: Unembed,
    x: Float[Array, "pack slot width"],
    targets: Int[Array, "pack slot"],
    foils: Int[Array, "pack slot"],
    output: Float[Array, "pack slot embedding"],
) -> Float[Array, "pack slot 6"]:
    """The fields of `Lens`, but in place of the KL a cross-entropy from the model's output."""
    final, chunks, ids = readout(x), Chunks(unembed), jnp.arange(len(unembed.weights), dtype=targets.dtype)
    target = unembed.logit_of(final, targets)

    def step(carry: tuple[Array, ...], index: Array) -> tuple[tuple[Array, ...], None]:
        top, best, total, above = carry
        tokens, logits = chunks.take(ids, index), chunks.new_logits(final, index)
        new_top = jnp.maximum(top, logits.max(-1))
        total = total * jnp.exp(top - new_top) + jnp.exp(logits - new_top[..., None]).sum(-1)
        is_above = (logits > target[..., None]) & (tokens[None, None] != targets[..., None])
        above += is_above.sum(-1, dtype=above.dtype)
        # On a CPU, `argmax` would take half as long as the chunk's matmul.
        likeliest = jnp.where(logits == new_top[..., None], tokens[None, None], len(ids)).min(-1)
        return (new_top, jnp.where(new_top > top, likeliest, best), total, above), None

    start = (jnp.full_like(target, -jnp.inf), 0 * targets, jnp.zeros_like(target), 0 * targets)
    top, best, total, above = jax.lax.scan(step, start, chunks.indices)[0]

    def log_prob(logit: Array) -> Array:
        return (logit - top - jnp.log(total)) / jnp.log(2)

    difference = jnp.where(foils == NO_FOIL, jnp.nan, target - unembed.logit_of(final, foils))
    cross_entropy = -log_prob(_mean_logit(unembed, final, output))
    return jnp.stack([log_prob(target), above + 1, best, log_prob(top), cross_entropy, difference], axis=-1)


@jax.jit
def _joined(by_layer: list[Any]) -> Float[Array, "pack slot layer 6"]:
    values, at = jnp.stack(by_layer, axis=2), Lens._fields.index("kl")
    return values.at[..., at].set(jnp.maximum(values[..., at] - values[:, :, -1:, at], 0))
