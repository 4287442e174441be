"""Reductions over the vocabulary, a chunk at a time, so that ablated logits never exist in full."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ...models.backend import backend
from ...models.layers import contract
from ...models.placement import shards
from ...models.widening import slice_rows


class Chunks:
    """Walks the vocabulary. Where a mesh splits it, a chunk has rows of every device, so none are sent."""

    def __init__(self, unembedding: Float[Array, "vocab embedding"]) -> None:
        parts = shards(unembedding, "vocab")
        self._parts = parts if len(unembedding) % parts == 0 else 1
        self._rows = len(unembedding) // self._parts
        self._size = min(backend().vocabulary_chunk, self._rows)
        self.indices = jnp.arange(-(-self._rows // self._size))

    def take(self, values: Array, index: Int[Array, ""]) -> tuple[Array, Bool[Array, " chunk"]]:
        """A chunk of the vocabulary's rows, and which of them are new.

        The last chunk overlaps the one before, because padding would copy the whole matrix.
        """
        start = jnp.minimum(index * self._size, self._rows - self._size)
        new = start + jnp.arange(self._size) >= index * self._size
        return slice_rows(values, start, self._size, self._parts), jnp.tile(new, self._parts)


class Intact(NamedTuple):
    """The intact model's next-token distributions, in the form that `compare` needs."""

    final: Float[Array, "slot embedding"]
    log_probs: Float[Array, "chunks slot chunk"]
    mass: Float[Array, " slot"]  # their sum: 1 but for rounding, which would otherwise enter the KL
    centre: Float[Array, "slot embedding"]  # the mean unembedding under the distribution


@jax.jit
def summarise(
    final: Float[Array, "1 slot embedding"], unembedding: Float[Array, "vocab embedding"]
) -> Intact:
    final, chunks = final[0], Chunks(unembedding)

    def step(carry: tuple[Array, Array, Array], index: Array) -> tuple[tuple[Array, Array, Array], Array]:
        top, total, centre = carry
        rows, new = chunks.take(unembedding, index)
        logits = jnp.where(new[None], contract("se,ve->sv", final, rows), -jnp.inf)
        new_top = jnp.maximum(top, logits.max(-1, keepdims=True))
        weights, decay = jnp.exp(logits - new_top), jnp.exp(top - new_top)
        total = decay * total + weights.sum(-1, keepdims=True)
        return (new_top, total, decay * centre + contract("sv,ve->se", weights, rows)), logits

    zeros = jnp.zeros_like(final[:, :1])
    start = (zeros - jnp.inf, zeros, jnp.zeros_like(final))
    (top, total, centre), logits = jax.lax.scan(step, start, chunks.indices)
    log_probs = logits - top[None] - jnp.log(total)[None]
    return Intact(final, log_probs, jnp.exp(log_probs).sum(-1).sum(0), centre / total)


@jax.jit
def compare(
    intact: Intact,
    final: Float[Array, "variant slot embedding"],
    unembedding: Float[Array, "vocab embedding"],
    tokens: Int[Array, " slot"],
    previous: Int[Array, " slot"],
) -> Float[Array, "2 variant slot"]:
    """KL(intact ‖ variant) after each slot, and the change in each slot's surprisal, in bits.

    With δ the change in the logits and p the intact distribution, KL = log Σ p exp(δ − E_p δ).
    Taking δ from the change in the final state keeps rounding in proportion to the effect, not to
    the logits, which in GPT-2 share an offset near −100.
    """
    change = final - intact.final[None]
    shift = jnp.sum(change * intact.centre[None], axis=-1)
    flat = change.reshape(-1, change.shape[-1])
    chunks = Chunks(unembedding)

    def exponents(index: Array) -> Array:
        delta = contract("re,ve->rv", flat, chunks.take(unembedding, index)[0]).reshape(*shift.shape, -1)
        return delta - shift[..., None] + intact.log_probs[index][None]

    def with_maximum() -> Array:
        parts = jax.lax.map(lambda index: jax.nn.logsumexp(exponents(index), -1), chunks.indices)
        return jax.nn.logsumexp(parts, 0) - jnp.log(intact.mass)[None]

    if backend().cheap_branches:
        # The sum is exp(KL), so it needs no running maximum, which would cost a fifth of the time,
        # unless a KL passes 88 nats.
        total = jax.lax.map(lambda index: jnp.exp(exponents(index)).sum(-1), chunks.indices).sum(0)
        kl = jax.lax.cond(jnp.isfinite(total).all(), lambda: jnp.log(total / intact.mass[None]), with_maximum)
    else:
        kl = with_maximum()

    toward = unembedding[tokens].astype(final.dtype) - intact.centre[previous]
    loss = kl[:, previous] - jnp.sum(change[:, previous] * toward[None], axis=-1)
    return jnp.stack([jnp.maximum(kl, 0), loss]) / jnp.log(2)
