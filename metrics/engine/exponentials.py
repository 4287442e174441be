"""The last step of a KL: log Σ p exp(z) over the vocabulary, and the mean of z under p."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ...models.devices.backend import backend

# Gives log p and z for one chunk of the vocabulary, which is their last axis.
ChunkTerms = Callable[[Int[Array, ""]], tuple[Float[Array, "... chunk"], Float[Array, "... chunk"]]]

_SERIES_TERMS = 11  # both series are then exact in float32 for arguments of up to 1
_LOWEST_LOG = -60  # below it, terms of a plain sum may have been rounded to 0


def log_mean_exp(
    terms: ChunkTerms, chunks: Int[Array, " chunks"], mass: Array, *, is_centred: bool
) -> tuple[Array, Array | float]:
    """Returns both in nats. `mass` is the sum of p, which is 1 but for rounding.

    If z `is_centred`, its mean is known to be 0.
    """

    def summed(*summands: Callable[[Array, Array], Array]) -> tuple[list[Array], Array | float]:
        """Each summand's result by chunk, and the mean of z, from one pass over the vocabulary."""

        def of_chunk(index: Array) -> tuple[list[Array], Array | None]:
            log_p, z = terms(index)
            mean = None if is_centred else (jnp.exp(log_p) * z).sum(-1)
            return [summand(log_p, z) for summand in summands], mean

        parts, means = jax.lax.map(of_chunk, chunks)
        return parts, 0.0 if means is None else means.sum(0) / mass

    def from_logs(logs: Array) -> Array:
        return jax.nn.logsumexp(logs, 0) - jnp.log(mass)

    if backend().is_cpu:
        # The sum needs no running maximum, which would cost a fifth of the time, unless a KL passes 88 nats.
        [totals], mean = summed(lambda log_p, z: jnp.exp(log_p + z).sum(-1))
        quick = jnp.log(totals.sum(0) / mass)
        is_in_range = ((quick > _LOWEST_LOG) & (quick < jnp.inf)).all()
        return jax.lax.cond(is_in_range, lambda: quick, lambda: from_logs(*summed(_log_sum)[0])), mean

    # An accelerator's log and exp may err by 1e-4, which is the size of one head's effect. So a small
    # result is log(1 + Σ p z + Σ p (exp(z) − 1 − z)), from power series.
    (excesses, logs), mean = summed(_excess, _log_sum)
    x = mean + excesses.sum(0) / mass
    ratio = x / (2 + x)  # log(1 + x) = 2 artanh(x / (2 + x))
    series = 2 * ratio * _polynomial(ratio**2, [1 / (2 * n + 1) for n in range(_SERIES_TERMS)])
    return jnp.where((x > -0.5) & (x < 1), series, from_logs(logs)), mean


def _log_sum(log_p: Array, z: Array) -> Array:
    return jax.nn.logsumexp(log_p + z, -1)


def _excess(log_p: Array, z: Array) -> Array:
    """Σ p (exp(z) − 1 − z). No term is negative, so an error in p is one of the same share in the sum."""
    p, is_small = jnp.exp(log_p), jnp.abs(z) < 1
    small = jnp.where(is_small, z, 0)
    series = small**2 * _polynomial(small, [1 / math.factorial(n + 2) for n in range(_SERIES_TERMS)])
    return jnp.where(is_small, p * series, jnp.exp(log_p + z) - p * (1 + z)).sum(-1)


def _polynomial(x: Array, coefficients: list[float]) -> Array:
    """`coefficients` start with the constant term."""
    total = jnp.zeros_like(x)
    for coefficient in reversed(coefficients):
        total = total * x + coefficient
    return total
