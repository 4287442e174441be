"""Reductions over the vocabulary, a chunk at a time, so that ablated logits never exist in full."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ..models.layers import contract
from ..models.widening import slice_rows

CHUNK = 512


def chunk_indices(unembedding: Float[Array, "vocab embedding"]) -> Int[Array, " chunks"]:
    return jnp.arange(-(-unembedding.shape[0] // CHUNK))


def take_chunk(values: Array, index: Int[Array, ""]) -> tuple[Array, Bool[Array, " chunk"]]:
    """A chunk of the vocabulary's rows, and which of them are new.

    The last chunk overlaps the one before, because padding would copy the whole matrix.
    """
    size = min(CHUNK, values.shape[0])
    start = jnp.minimum(index * size, values.shape[0] - size)
    return slice_rows(values, start, size), start + jnp.arange(size) >= index * size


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
    final = final[0]

    def step(carry: tuple[Array, Array, Array], index: Array) -> tuple[tuple[Array, Array, Array], Array]:
        top, total, centre = carry
        rows, new = take_chunk(unembedding, index)
        logits = jnp.where(new[None], contract("se,ve->sv", final, rows), -jnp.inf)
        new_top = jnp.maximum(top, logits.max(-1, keepdims=True))
        weights, decay = jnp.exp(logits - new_top), jnp.exp(top - new_top)
        total = decay * total + weights.sum(-1, keepdims=True)
        return (new_top, total, decay * centre + contract("sv,ve->se", weights, rows)), logits

    zeros = jnp.zeros_like(final[:, :1])
    start = (zeros - jnp.inf, zeros, jnp.zeros_like(final))
    (top, total, centre), logits = jax.lax.scan(step, start, chunk_indices(unembedding))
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
    chunks = chunk_indices(unembedding)

    def exponents(index: Array) -> Array:
        delta = contract("re,ve->rv", flat, take_chunk(unembedding, index)[0]).reshape(*shift.shape, -1)
        return delta - shift[..., None] + intact.log_probs[index][None]

    def with_maximum() -> Array:
        parts = jax.lax.map(lambda index: jax.nn.logsumexp(exponents(index), -1), chunks)
        return jax.nn.logsumexp(parts, 0) - jnp.log(intact.mass)[None]

    # The sum is exp(KL), so it needs no running maximum, which would cost a fifth of the time,
    # unless a KL passes 88 nats.
    total = jax.lax.map(lambda index: jnp.exp(exponents(index)).sum(-1), chunks).sum(0)
    kl = jax.lax.cond(jnp.isfinite(total).all(), lambda: jnp.log(total / intact.mass[None]), with_maximum)

    toward = unembedding[tokens].astype(final.dtype) - intact.centre[previous]
    loss = kl[:, previous] - jnp.sum(change[:, previous] * toward[None], axis=-1)
    return jnp.stack([jnp.maximum(kl, 0), loss]) / jnp.log(2)
