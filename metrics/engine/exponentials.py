"""The last step of a KL: log Σ p exp(z) over the vocabulary, where z has a mean of 0 under p."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ...models.backend import backend

# Gives log p and z for one chunk of the vocabulary, which is their last axis.
ChunkTerms = Callable[[Int[Array, ""]], tuple[Float[Array, "... chunk"], Float[Array, "... chunk"]]]

_SERIES_TERMS = 11  # both series are then exact in float32 for arguments of up to 1


def log_mean_exp(terms: ChunkTerms, chunks: Int[Array, " chunks"], mass: Array) -> Array:
    """Returns the result in nats. `mass` is the sum of p, which is 1 but for rounding."""
    if not backend().is_cpu:
        return _with_relative_error(terms, chunks, mass)

    def with_maximum() -> Array:
        parts = jax.lax.map(lambda index: jax.nn.logsumexp(jnp.add(*terms(index)), -1), chunks)
        return jax.nn.logsumexp(parts, 0) - jnp.log(mass)

    # The sum is exp(KL), so it needs no running maximum, which would cost a fifth of the time,
    # unless a KL passes 88 nats.
    total = jax.lax.map(lambda index: jnp.exp(jnp.add(*terms(index))).sum(-1), chunks).sum(0)
    return jax.lax.cond(jnp.isfinite(total).all(), lambda: jnp.log(total / mass), with_maximum)


def _with_relative_error(terms: ChunkTerms, chunks: Array, mass: Array) -> Array:
    """For devices whose log and exp may err by 1e-4, which is the size of one head's effect.

    A small result is log(1 + Σ p (exp(z) − 1 − z)), from power series. No term of that sum is negative,
    so an error in p is an error of the same share in the result.
    """

    def of_chunk(index: Array) -> tuple[Array, Array]:
        log_p, z = terms(index)
        p, is_small = jnp.exp(log_p), jnp.abs(z) < 1
        small = jnp.where(is_small, z, 0)
        series = small**2 * _polynomial(small, [1 / math.factorial(n + 2) for n in range(_SERIES_TERMS)])
        excess = jnp.where(is_small, p * series, jnp.exp(log_p + z) - p * (1 + z))
        return excess.sum(-1), jax.nn.logsumexp(log_p + z, -1)

    excesses, parts = jax.lax.map(of_chunk, chunks)
    excess = excesses.sum(0) / mass
    ratio = excess / (2 + excess)  # log(1 + x) = 2 artanh(x / (2 + x))
    series = 2 * ratio * _polynomial(ratio**2, [1 / (2 * n + 1) for n in range(_SERIES_TERMS)])
    return jnp.where(excess < 1, series, jax.nn.logsumexp(parts, 0) - jnp.log(mass))


def _polynomial(x: Array, coefficients: list[float]) -> Array:
    """`coefficients` start with the constant term."""
    total = jnp.zeros_like(x)
    for coefficient in reversed(coefficients):
        total = total * x + coefficient
    return total
