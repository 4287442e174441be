"""The compiled side of a patched run: one layer, on the tokens after the common prefix.

A batch has a row for each pair and variant, with the pairs outermost.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ....models.devices.backend import backend, with_kernels
from ....models.devices.placement import split_batch
from ....models.layout import Layout
from ....models.sites import Tap
from ...engine.edits import position_second
from ...engine.passes import Captured, Stage
from .intact import IntactLayer
from .pairs import PairBatch
from .sites import Change

Tails = Float[Array, "row tail width"]


class Replacement(NamedTuple):
    """Puts in `values`, which are by pair or by row: for all heads, or for those that `heads` marks."""

    values: Float[Array, "row tail head size"]
    heads: Bool[Array, " head"] | None = None

    def __call__(self, value: Array) -> Array:
        values = _by_row(self.values, len(value))
        return values if self.heads is None else jnp.where(self.heads[None, None, :, None], values, value)


def _by_row(values: Array, rows: int) -> Array:
    return jnp.repeat(values, rows // len(values), axis=0)


def _run(block: Stage, x: Tails, batch: PairBatch, prefix: Captured, tap: Tap) -> Array:
    """Runs a block on tails, which also attend to the keys and values of their pair's `prefix`."""
    start, end = batch.shape.prefix, batch.shape.prefix + batch.shape.tail
    positions, segments = (_by_row(each[:, :end], len(x)) for each in batch.layout[:2])  # pyright: ignore[reportOptionalSubscript]
    keys = (positions, segments, jnp.arange(start, end)[None]) if prefix else None

    def with_prefix(site: str, value: Array) -> Array:
        value = tap(site, value)
        return jnp.concatenate([_by_row(prefix[site], len(x)), value], axis=1) if site in prefix else value

    layout = Layout(positions[:, start:], segments[:, start:], keys)
    return split_batch(with_kernels(block, backend().comparing_kernels)(split_batch(x), layout, with_prefix))


def _adding(site: str, change: Change, mask: Array) -> Callable[[Array], Array]:
    def add(value: Array) -> Array:
        value = position_second(site, value)
        return position_second(site, value + change.weighted(mask).reshape(value.shape))

    return add


@partial(jax.jit, static_argnames=("site", "unit_count", "is_custom"))
def patched_block(
    block: Stage,
    batch: PairBatch,
    intact: IntactLayer,
    units: Int[Array, " variant"],
    slots: Bool[Array, "variant tail"],
    *,
    site: str,
    unit_count: int,
    is_custom: bool,
) -> tuple[Tails, Bool[Array, "pair variant"]]:
    """Runs the layer in which each variant patches one unit at some slots. Also says which change anything.

    What comes before the site is computed once for each pair; but not in a custom model, whose sites may
    come in any order.
    """
    assert intact.change is not None
    mask = (slots[..., None] * jax.nn.one_hot(units, unit_count)[:, None])[None]
    add, shared = _adding(site, intact.change, mask), {}
    if not is_custom:
        # The block is traced twice, and the compiler keeps of each trace only the part that is used.
        _run(block, intact.input, batch, intact.prefix, shared.setdefault)

    def tap(name: str, value: Array) -> Array:
        if name in shared:
            value = _by_row(shared[name], len(value))
        if name == site:
            shared.clear()
            return add(value)
        return value

    sizes = intact.change._replace(values=jnp.abs(intact.change.values).sum(-1, keepdims=True))
    x = jnp.repeat(intact.input, len(units), axis=0)
    return _run(block, x, batch, intact.prefix, tap), sizes.weighted(mask).sum((2, 3)) != 0


@partial(jax.jit, static_argnames=("capture", "is_last"))
def later_block(
    block: Stage,
    x: Tails,
    batch: PairBatch,
    prefix: Captured,
    replacements: dict[str, Replacement],
    *,
    capture: tuple[str, ...] = (),
    is_last: bool = False,
) -> tuple[Array, Captured]:
    """Runs a layer after the patched one. If it `is_last`, its FFN runs only on the slots that are read."""
    captured = {}

    def tap(site: str, value: Array) -> Array:
        if site in capture:
            captured[site] = value
        if site == "residual_mid" and is_last:
            return value[:, -batch.shape.read :]
        return replacements[site](value) if site in replacements else value

    return _run(block, x, batch, prefix, tap), captured


@partial(jax.jit, static_argnames=("site", "unit_count"))
def pull_back(
    block: Stage, batch: PairBatch, intact: IntactLayer, gradient: Tails, *, site: str, unit_count: int
) -> tuple[Tails, Float[Array, "pair tail unit"]]:
    """From the gradient at a layer's output: that at its input, and its product with each unit's change."""

    def run(x: Array, mask: Array) -> Array:
        def tap(name: str, value: Array) -> Array:
            is_patched = name == site and intact.change is not None
            return _adding(site, intact.change, mask[:, None])(value) if is_patched else value  # pyright: ignore[reportArgumentType]

        return _run(block, x, batch, intact.prefix, tap)

    nothing = jnp.zeros((*gradient.shape[:2], unit_count), gradient.dtype)
    return jax.vjp(run, intact.input, nothing)[1](gradient)
