"""Reductions over the vocabulary, a chunk at a time, so that ablated logits never exist in full."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ...models.devices.backend import backend
from ...models.devices.placement import shards
from ...models.devices.weight_slices import slice_rows
from ...models.ends import Unembed
from ...models.layers import contract
from .exponentials import log_mean_exp
from .stage import at_slots

LOGITS_AT_ONCE = 2**26  # where they must exist for the whole vocabulary


class Chunks:
    """Walks the vocabulary. Where a mesh splits it, a chunk has rows of every device, so none are sent."""

    def __init__(self, unembed: Unembed) -> None:
        (self._weights, self._cap), parts = unembed, shards(unembed.weights, "vocab")
        self._parts = parts if len(self._weights) % parts == 0 else 1
        self._rows = len(self._weights) // self._parts
        self._size = min(backend().vocabulary_chunk, self._rows)
        self.indices = jnp.arange(-(-self._rows // self._size))

    def _start(self, index: Array) -> Array:
        # The last chunk overlaps the one before, because padding would copy the whole matrix.
        return jnp.minimum(index * self._size, self._rows - self._size)

    def take(self, values: Array, index: Int[Array, ""]) -> Array:
        """One chunk of `values`, which have a row for each token of the vocabulary."""
        return slice_rows(values, self._start(index), self._size, self._parts)

    def unembed(self, index: Int[Array, ""]) -> Unembed:
        """What gives one chunk's logits."""
        return Unembed(self.take(self._weights, index), self._cap)

    def is_new(self, index: Int[Array, ""]) -> Bool[Array, " chunk"]:
        """Which of a chunk's rows were not in the chunk before."""
        return jnp.tile(self._start(index) + jnp.arange(self._size) >= index * self._size, self._parts)

    def new_logits(self, final: Float[Array, "pack slot embedding"], index: Int[Array, ""]) -> Array:
        """One chunk's logits, with −∞ for the tokens that were in the chunk before."""
        return jnp.where(self.is_new(index)[None, None], self.unembed(index).logits(final), -jnp.inf)


def keeps_distributions(slots: int, vocab_size: int) -> bool:
    """Whether a sweep stores the intact distributions of a row of `slots`, or computes them for each use."""
    return slots * vocab_size <= LOGITS_AT_ONCE


class Normaliser(NamedTuple):
    """The log of a softmax's denominator, in two parts whose sum would be rounded at the logits' size."""

    top: Float[Array, "pack slot 1"]
    rest: Float[Array, "pack slot 1"]


class Intact(NamedTuple):
    """The intact model's next-token distributions, in the form that `compare` needs."""

    final: Float[Array, "pack slot embedding"]
    normaliser: Normaliser
    stored: Float[Array, "chunks pack slot chunk"] | None  # the log probabilities, if they are kept
    mass: Float[Array, "pack slot"]  # Σ p: 1 but for rounding, which would otherwise enter the KL
    centre: Float[Array, "pack slot embedding"]  # the mean unembedding under it; of no use with a cap

    def log_probs(self, chunks: Chunks, index: Int[Array, ""]) -> Float[Array, "pack slot chunk"]:
        if self.stored is not None:
            return self.stored[index]
        return chunks.new_logits(self.final, index) - self.normaliser.top - self.normaliser.rest


def mean_under(
    final: Float[Array, "pack slot embedding"],
    unembed: Unembed,
    size: int,
    weighted_sum: Callable[[Unembed, Float[Array, "pack slot chunk"]], Float[Array, "pack slot size"]],
) -> tuple[Float[Array, "pack slot size"], Normaliser, Float[Array, "chunks pack slot chunk"]]:
    """A mean over the vocabulary under the distributions of `final`; their normaliser; and their logits.

    `weighted_sum` takes a chunk and a weight for each of its tokens. A compiled caller that uses only the
    mean never holds the distributions whole.
    """
    chunks = Chunks(unembed)

    def step(carry: tuple[Array, Array, Array], index: Array) -> tuple[tuple[Array, Array, Array], Array]:
        top, total, summed = carry
        chunk, logits = chunks.unembed(index), chunks.new_logits(final, index)
        new_top = jnp.maximum(top, logits.max(-1, keepdims=True))
        weights, decay = jnp.exp(logits - new_top), jnp.exp(top - new_top)
        total = decay * total + weights.sum(-1, keepdims=True)
        return (new_top, total, decay * summed + weighted_sum(chunk, weights)), logits

    zeros = jnp.zeros_like(final[..., :1])
    start = (zeros - jnp.inf, zeros, jnp.zeros_like(final[..., :size]))
    (top, total, summed), logits = jax.lax.scan(step, start, chunks.indices)
    return summed / total, Normaliser(top, jnp.log(total)), logits


@jax.jit
def summarise(final: Float[Array, "pack slot embedding"], unembed: Unembed) -> Intact:
    centre, normaliser, logits = mean_under(
        final, unembed, final.shape[-1], lambda chunk, p: contract("psv,ve->pse", p, chunk.weights)
    )
    if keeps_distributions(final.shape[1], len(unembed.weights)):
        log_probs = logits - normaliser.top[None] - normaliser.rest[None]
        return Intact(final, normaliser, log_probs, jnp.exp(log_probs).sum(-1).sum(0), centre)
    intact, chunks = Intact(final, normaliser, None, jnp.ones_like(final[..., 0]), centre), Chunks(unembed)
    masses = jax.lax.map(lambda index: jnp.exp(intact.log_probs(chunks, index)).sum(-1), chunks.indices)
    return intact._replace(mass=masses.sum(0))


@jax.jit
def compare(
    intact: Intact,
    unembed: Unembed,
    targets: Int[Array, "pack slot"],
    previous: Int[Array, "pack slot"] | None,
    final: Float[Array, "row computed embedding"],
    slots: Int[Array, "pack variant computed"] | None,
) -> Float[Array, "pack 2 variant computed"]:
    """KL(intact ‖ variant) after each slot, and the rise in the surprisal of its target, in bits.

    `final` holds the variants' states at `slots`, or at all. A target is predicted by its own slot, or by
    the one that `previous` names.

    With δ the change in the logits and p the intact distribution, KL = log Σ p exp(δ − E_p δ).
    Taking δ from the change in the final state keeps rounding in proportion to the effect, not to
    the logits, which in GPT-2 share an offset near −100. That rests on logits being linear in the state.
    Under a soft cap they are not, but then δ is bounded, and its mean comes from the same pass.
    """
    before = at_slots(intact.final, slots)
    change = final.reshape(len(targets), -1, *final.shape[1:]) - before
    mass, chunks, is_linear = at_slots(intact.mass, slots), Chunks(unembed), unembed.cap is None
    shift = jnp.sum(change * at_slots(intact.centre, slots), axis=-1) if is_linear else jnp.zeros_like(mass)

    def of_chunk(index: Array) -> tuple[Array, Array]:
        linear = chunks.unembed(index).uncapped
        rise = unembed.rise(at_slots(linear.logits(intact.final), slots), linear.logits(change))
        return at_slots(intact.log_probs(chunks, index), slots), rise - shift[..., None]

    log_mean, mean = log_mean_exp(of_chunk, chunks.indices, mass, is_centred=is_linear)
    normaliser = log_mean + shift  # the change in the log of the softmax's denominator
    if previous is not None:
        normaliser = jnp.take_along_axis(normaliser, previous[:, None], axis=2)
        before, change = (
            jnp.take_along_axis(each, previous[:, None, :, None], 2) for each in (before, change)
        )
    of_target = (unembed.uncapped.logit_of(each, at_slots(targets, slots)) for each in (before, change))
    loss = normaliser - unembed.rise(*of_target)
    return jnp.stack([jnp.maximum(log_mean - mean, 0), loss], axis=1) / jnp.log(2)


def half_variance(
    intact: Intact,
    unembed: Unembed,
    first: Float[Array, "pack slot embedding"],
    second: Float[Array, "pack slot embedding"],
) -> Float[Array, "pack slot"]:
    """Half the variance, under the intact distribution, of the gap between two final states' logits.

    It is in bits, and is the KL that such a change would cause if it were small.
    """
    chunks, change = Chunks(unembed), first - second
    shift = jnp.sum(change * intact.centre, axis=-1, keepdims=True) if unembed.cap is None else 0

    def of_chunk(index: Array) -> Array:
        linear, p = chunks.unembed(index).uncapped, jnp.exp(intact.log_probs(chunks, index))
        gap = unembed.rise(linear.logits(second), linear.logits(change)) - shift
        return jnp.stack([(p * gap).sum(-1), (p * jnp.square(gap)).sum(-1)]) / intact.mass[None]

    mean, square = jax.lax.map(of_chunk, chunks.indices).sum(0)
    return jnp.maximum(square - jnp.square(mean), 0) / (2 * jnp.log(2))
