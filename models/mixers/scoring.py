"""From queries and keys to attention weights: as one matrix, or a block at a time with no such matrix."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ..devices.backend import backend
from ..devices.chunks import in_blocks, joined, recomputed
from ..devices.placement import mesh_of
from ..layers import contract, soft_cap
from ..layout import Layout, Places
from .mixer import Tap

PAIR_SITES = ("uncapped_scores", "scores", "pattern")  # with a value for each query and each key
_FEW_QUERIES = 16  # their scores take about as much memory as the keys do


def needs_blocks(queries: int, keys: int) -> bool:
    return queries > _FEW_QUERIES and queries * keys > (2 * backend().attention_block) ** 2


class Scoring(NamedTuple):
    """All that one layer's attention weights follow from."""

    q: Float[Array, "batch position head size"]
    k: Float[Array, "batch key kv_head size"]
    sinks: Float[Array, "batch position head"] | None  # the score of one more key, whose value is 0
    layout: Layout
    scale: float | Array
    cap: float | Array | None
    window: int | Array | None

    def at(self, queries: Int[Array, "#batch query"]) -> "Scoring":
        """That of some of the queries alone."""
        rows = jnp.arange(len(self.q))[:, None], queries
        sinks = None if self.sinks is None else self.sinks[rows]
        return self._replace(q=self.q[rows], sinks=sinks, layout=self.layout.at(queries))

    def pattern(self, tap: Tap) -> Float[Array, "batch head position key"]:
        """It hands the `PAIR_SITES` to `tap`. A sink's weight is left out, so the rest sum to under 1."""
        scores = _products(self.scale * self.q.swapaxes(1, 2), self.k.swapaxes(1, 2))
        if self.cap is not None:
            scores = soft_cap(tap("uncapped_scores", scores), self.cap)
        scores = jnp.where(self.layout.visible(self.window)[:, None], tap("scores", scores), -jnp.inf)
        if self.sinks is None:
            return tap("pattern", jax.nn.softmax(scores))
        with_sinks = jnp.concatenate([scores, self.sinks.swapaxes(1, 2)[..., None]], axis=-1)
        return tap("pattern", jax.nn.softmax(with_sinks)[..., :-1])

    def pair_sites(self) -> dict[str, Array]:
        seen: dict[str, Array] = {}
        self.pattern(seen.setdefault)
        return seen


# b: batch, g: KV head, q: its query heads' positions end to end, k: key position, s: head size.
# With the axes in this order, XLA transposes nothing as large as the pattern.
def _products(q: Float[Array, "b head position s"], k: Float[Array, "b g k s"]) -> Array:
    return contract("bgqs,bgks->bgqk", q.reshape(*k.shape[:2], -1, q.shape[-1]), k).reshape(*q.shape[:3], -1)


def weighted_values(weights: Float[Array, "b head position k"], v: Float[Array, "b g k s"]) -> Array:
    by_group = weights.reshape(*v.shape[:2], -1, weights.shape[-1])
    return contract("bgqk,bgks->bgqs", by_group, v).reshape(*weights.shape[:3], -1)


class _Sums(NamedTuple):
    """A softmax over the keys so far (Milakov and Gimelshein 2018). Both sums are divided by exp(top)."""

    top: Float[Array, "batch head query 1"]
    weights: Float[Array, "batch head query 1"]
    values: Float[Array, "batch head query size"]


def _started(q: Array, sinks: Array, v: Array) -> _Sums:
    top = jnp.maximum(jax.lax.stop_gradient(sinks), jnp.finfo(q.dtype).min)
    return _Sums(top, jnp.exp(sinks - top), jnp.zeros_like(q, shape=(*q.shape[:-1], v.shape[-1])))


def _added(
    sums: _Sums, q: Array, k: Array, v: Array, *, cap: float | Array | None, visible: Array | None
) -> _Sums:
    scores = soft_cap(_products(q, k), cap)
    scores = scores if visible is None else jnp.where(visible[:, None], scores, -jnp.inf)
    top = jnp.maximum(sums.top, jax.lax.stop_gradient(scores).max(-1, keepdims=True))
    weights, decay = jnp.exp(scores - top), jnp.exp(sums.top - top)
    total = decay * sums.weights + weights.sum(-1, keepdims=True)
    return _Sums(top, total, decay * sums.values + weighted_values(weights, v))


def _lanes(k: Float[Array, "batch key kv_head size"]) -> int:
    """Into how many parts a block's KV heads are split, which a CPU works on at once.

    Its cores wait for each other after each operation, and another part's operations fill those gaps. Each
    part is compiled, so that pays only in a long text.
    """
    if not backend().is_cpu or mesh_of(k) is not None or k.shape[1] < 8 * backend().attention_block:
        return 1
    return next(count for count in (3, 4, 2, 1) if k.shape[2] % count == 0)


@jax.jit
def attend_in_blocks(
    scoring: Scoring, v: Float[Array, "batch key kv_head size"]
) -> Float[Array, "batch position head size"]:
    """The heads' outputs, in memory that grows with the length and not with its square.

    It skips the blocks that causality or the window hides, and a gradient computes the others again.
    """
    q, k, sinks, layout, scale, cap, window = scoring
    length, side, lanes = q.shape[1], backend().attention_block, _lanes(k)
    by_query = partial(in_blocks, most=side)
    by_key = partial(in_blocks, most=2 * side * max(side // length, 1))
    queries, keys = Places(*map(by_query, layout.places)), Places(*map(by_key, layout.keys.places))
    # The keys that fill up the first block get a slot that lies after every query's.
    is_filler = jnp.arange(keys.slots.size).reshape(keys.slots.shape) < keys.slots.size - k.shape[1]
    keys = keys._replace(slots=jnp.where(is_filler, k.shape[1], keys.slots))

    def by_lane(values: Array, cut: Callable[..., Array]) -> list[Array]:
        return [cut(part, axis=2) for part in jnp.split(values.swapaxes(1, 2), lanes, axis=1)]

    sinks = jnp.full_like(q[..., 0], -jnp.inf) if sinks is None else sinks
    of_queries = by_lane(scale * q, by_query), by_lane(sinks[..., None], by_query), queries
    of_keys = by_lane(k, by_key), by_lane(v, by_key), keys

    @recomputed
    def add(sums: list[_Sums], q: list[Array], query: Places, block: tuple) -> list[_Sums]:
        def added(visible: Array | None) -> list[_Sums]:
            return list(map(partial(_added, cap=cap, visible=visible), sums, q, *block[:2]))

        # Most blocks hide nothing, and masking them would take a tenth of the time.
        visible = layout.sees(query, block[2], window)
        return jax.lax.cond(visible.all(), lambda: added(None), lambda: added(visible))

    @recomputed
    def over_keys(block: tuple[list[Array], list[Array], Places]) -> list[_Sums]:
        q, sinks, query = block
        is_needed = keys.slots.min((1, 2)) <= query.slots.max()
        if window is not None:
            is_needed &= query.positions.min() - keys.positions.max((1, 2)) < window

        def step(sums: list[_Sums], each: tuple) -> tuple[list[_Sums], None]:
            return jax.lax.cond(each[0], add, lambda sums, *_: sums, sums, q, query, each[1]), None

        return jax.lax.scan(step, list(map(_started, q, sinks, of_keys[1])), (is_needed, of_keys))[0]

    heads = jnp.concatenate(
        [sums.values / sums.weights for sums in jax.lax.map(over_keys, of_queries)], axis=2
    )
    return joined(heads, length, axis=2).swapaxes(1, 2)
