"""How a text's tokens spread over experts, at every length, and what chance alone would give."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from scipy.special import entr, gammaln, xlog1py, xlogy

from ..engine.batching import even_split
from .intervals import DRAWS
from .prefixes import Prefixes, all_distinct
from .transition import Transition, ratio_transition

STEP_FACTOR = 1.25
_CHOICES_PER_CALL = 2**21


class Routing(NamedTuple):
    """Index n − 1 of the last axis is the measure over the first n tokens."""

    active_top1: Float[np.ndarray, "*batch length"]
    active_topk: Float[np.ndarray, "*batch length"]
    entropy: Float[np.ndarray, "*batch length"]
    entropy_topk: Float[np.ndarray, "*batch length"]
    persistence: Float[np.ndarray, "*batch length"]


def _spread(choices: Int[Array, " choice"], count: int) -> tuple[Array, Array]:
    """Distinct experts, and the entropy of their histogram, after each choice."""

    def tally(counts: Array, expert: Array) -> tuple[Array, Array]:
        counts = counts.at[expert].add(1)
        return counts, counts[expert]

    _, seen = jax.lax.scan(tally, jnp.zeros(count), choices)
    active, total = jnp.cumsum(seen == 1), jnp.arange(1, len(choices) + 1)
    # H = log n − Σ c log c / n, and a choice changes one term of that sum.
    gains = seen * jnp.log2(seen) - (seen - 1) * jnp.log2(jnp.maximum(seen - 1, 1))
    return active, jnp.where(active == 1, 0, jnp.log2(total) - jnp.cumsum(gains) / total)


@partial(jax.jit, static_argnames="count")
def _measure(choices: Int[Array, "text position k"], count: int) -> Float[Array, "5 text position"]:
    k = choices.shape[-1]

    def one(choices: Array) -> Array:
        first = choices[:, 0]
        active, entropy = _spread(first, count)
        active_topk, entropy_topk = (each[k - 1 :: k] for each in _spread(choices.reshape(-1), count))
        runs = jnp.cumsum(jnp.diff(first, prepend=-1) != 0)
        persistence = jnp.arange(1, len(first) + 1) / runs
        return jnp.where(
            first[None] >= 0, jnp.stack([active, active_topk, entropy, entropy_topk, persistence]), jnp.nan
        )

    return jax.vmap(one, out_axes=1)(choices)


def routing_measures(choices: Int[np.ndarray, "*batch position k"], count: int) -> Routing:
    """`choices` are among `count` experts, first choice first. Past a text's end, −1 gives NaN."""
    choices = np.asarray(choices)
    flat = choices.reshape(-1, *choices.shape[-2:])
    size = even_split(len(flat), _CHOICES_PER_CALL // max(flat[0].size, count))
    parts = [
        _measure(flat.take(np.arange(start, start + size), axis=0, mode="clip"), count)
        for start in range(0, len(flat), size)
    ]
    return Routing(*np.concatenate(parts, axis=1)[:, : len(flat)].reshape(-1, *choices.shape[:-1]))


def uniform_routing(length: int, count: int, top_k: int) -> Routing:
    """The exact expectations at lengths 1 to `length`, if every token picks its experts at random."""
    lengths = np.arange(1, length + 1)

    def active(k: int) -> np.ndarray:
        return count * (1 - (1 - k / count) ** lengths)

    def entropy(k: int) -> np.ndarray:
        def at(n: int) -> float:  # an expert's tally is binomial
            tally, p = np.arange(n + 1), k / count
            ways = gammaln(n + 1) - gammaln(tally + 1) - gammaln(n - tally + 1)
            return count * np.exp(ways + xlogy(tally, p) + xlog1py(n - tally, -p)) @ entr(tally / (n * k))

        return np.array([at(n) for n in range(1, length + 1)]) / np.log(2)

    # n / (1 + a binomial number of switches) has a geometric series as its mean.
    persistence = np.cumsum((1 / count) ** (lengths - 1.0))
    return Routing(active(1), active(top_k), entropy(1), entropy(top_k), persistence)


def shuffled_routing(
    choices: Int[np.ndarray, "text position k"],
    count: int,
    *,
    prefixes: Prefixes | None = None,
    seed: int = 0,
) -> Routing:
    """One layer's means by length, with its tokens shuffled across texts and positions.

    The tokens keep their experts. They are dealt out anew until there are 2,000 texts. With `prefixes`,
    which has a column for each position, the tokens of an opening that texts share are dealt once.
    """
    rng = np.random.default_rng(seed)
    dealt = choices[..., 0] >= 0
    for position, labels in enumerate(() if prefixes is None else prefixes.T):
        dealt[:, position] &= np.isin(np.arange(len(labels)), np.unique(labels, return_index=True)[1])
    pool = choices[dealt]
    length = int((choices[..., 0] >= 0).sum(1).max())
    per_deal = len(pool) // length
    deals = [rng.permutation(len(pool))[: per_deal * length] for _ in range(-(-DRAWS // per_deal))]
    shuffled = pool[np.concatenate(deals).reshape(-1, length)[:DRAWS]]
    return Routing(*(each.mean(0, dtype=np.float64) for each in routing_measures(shuffled, count)))


def routing_transition(
    choices: Int[np.ndarray, "text position k"],
    count: int,
    lengths: Sequence[int],
    *,
    prefixes: Prefixes | None = None,
    seed: int = 0,
) -> Transition:
    """The verdict on `active_top1` over its shuffled null, from 2 tokens, in the texts that reach the end.

    `prefixes` has a column for each position.
    """
    at, longest = np.array(lengths) - 1, max(lengths)
    reaching = choices[:, longest - 1, 0] >= 0
    prefixes = (all_distinct(*choices.shape[:2]) if prefixes is None else prefixes)[reaching, :longest]
    choices = choices[reaching, :longest, :1]
    active = routing_measures(choices, count).active_top1
    null = shuffled_routing(choices, count, prefixes=prefixes, seed=seed).active_top1
    parts = np.stack(np.broadcast_arrays(active, null), axis=1)
    return ratio_transition(
        parts[..., at], lengths, prefixes[:, at], usable=at > 0, factor=STEP_FACTOR, seed=seed
    )


def saturation(chosen: Int[np.ndarray, "token k"], final: Int[np.ndarray, "token k"]) -> float:
    """The share of a checkpoint's choices that the final model makes too (Muennighoff et al., 2024)."""
    return (chosen[:, :, None] == final[:, None, :]).any(-1).mean().item()


def coactivation(chosen: Int[np.ndarray, "token k"], experts: int) -> Float[np.ndarray, "expert other"]:
    """Of the tokens that go to an expert, the share that also go to the other. NaN for an unused expert."""
    used = np.zeros((len(chosen), experts))
    np.put_along_axis(used, chosen, 1, axis=1)
    tokens = used.sum(0)
    return used.T @ used / np.where(tokens > 0, tokens, np.nan)[:, None]
