"""The one compiled stage: the embedding, a block or the readout, with its captures and its edits.

A batch has a row for each pack and variant, with the packs outermost. Every array is an argument, so one
compilation serves all edits of a shape, and a gradient with respect to a mask passes through.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, Shaped

from ...models.block import Block
from ...models.devices.backend import Kernels, backend, with_kernels
from ...models.devices.placement import split_batch
from ...models.errors import HeadwiseError
from ...models.layers import contract
from ...models.layout import Layout
from ...models.mixers.scoring import PAIR_SITES
from ...models.sites import Tap, kernels_for, site_axes
from ...models.stream import Stream, mapped, residual_of

Stage = Callable[[Any, Layout, Tap], Any]  # from tokens or a stream, to a stream or the final states
Captured = dict[str, Array]
KEYS_AND_VALUES = ("k", "v")


class ArrayEdit(NamedTuple):
    """Turns a site's value into value + mask · change. With a `target`, the change is target − value.

    Each array is [pack, variant, computed slot, unit, ...]. Any axis but a mask's units may have size 1, and
    the last ones may be left out. A key axis counts positions, not slots.
    """

    mask: Any = None  # None: 1 everywhere
    change: Any = None
    target: Any = None
    # If given, `change` has parts in place of units, and this says whose each is. They are summed.
    owners: Int[Array, "pack 1 computed part"] | None = None
    # In place of a target: the rows' values in the site's own shape, and what a function made of them.
    rows: tuple[Array, Array] | None = None

    def weighted(self) -> Array:
        """mask · change."""
        mask = jnp.asarray(1 if self.mask is None else self.mask, self.change.dtype)
        if self.owners is None:
            return _with_axes(mask, self.change.ndim) * self.change
        return contract("pvtc,ptcs->pvts", jnp.take_along_axis(mask, self.owners, 3), self.change[:, 0])


class Tails(NamedTuple):
    """Rows that hold only some of their pack's slots, and attend to the intact run's others."""

    intact: Captured  # the keys and values: of all the pack's slots, or without `slots` of its first ones
    slots: Int[Array, "pack variant computed"] | None = None  # None: those after the first ones


def at_slots(
    values: Shaped[Array, "pack slot ..."], slots: Any
) -> Shaped[Array, "pack #variant computed ..."]:
    """The packs' `values` at each variant's `slots`. None stands for all, and gives one variant."""
    return values[:, None] if slots is None else values[jnp.arange(len(values))[:, None, None], slots]


def _with_axes(values: Array, count: int) -> Array:
    return values.reshape(*values.shape, *[1] * (count - values.ndim))


def _to_rows(values: Array, packs: int, rows: int) -> Array:
    """Joins the axes of packs and variants, either of which may have size 1."""
    rest = values.shape[2:]
    return jnp.broadcast_to(values, (packs, rows // packs, *rest)).reshape(rows, *rest)


def _position_second(site: str, value: Array) -> Array:
    """Swaps a site's position axis with the one after the batch; doing that again swaps them back."""
    return value.swapaxes(1, 1 + site_axes(site).index("position"))


@partial(jax.jit, static_argnames=("site", "keys"))
def as_edited(value: Array, site: str, layout: Layout, keys: int) -> Shaped[Array, "pack slot unit ..."]:
    """A captured value with the axes of an `ArrayEdit`. A key axis gets so many `keys`."""
    value = _position_second(site, value)
    if "key" not in site_axes(site):
        return value
    key_slots = jnp.argsort(~layout.visible(None), stable=True)  # a token's own text comes first, in order
    return jnp.take_along_axis(value, key_slots[:, :, None, jnp.arange(keys) % value.shape[-1]], axis=-1)


def _edited(site: str, value: Array, edit: ArrayEdit, layout: Layout, packs: int, experts: Any) -> Array:
    """`experts` are the tokens' choices in this layer, if it has made them."""
    axes, value = site_axes(site), _position_second(site, value)
    units = jnp.shape(edit.mask)[3:] if edit.mask is not None and edit.owners is None else ()
    if units and "choice" not in axes and value.shape[2] != units[0]:
        raise HeadwiseError(
            f"a custom module's {site} has {value.shape[2]} units, and the config says {units[0]}"
        )

    def aligned(part: Any) -> Array:
        part = _with_axes(part, value.ndim + 1)
        if "choice" in axes:  # of all the experts, take those that each token chose
            chosen = experts.reshape(packs, -1, *experts.shape[1:], 1)
            part = jnp.take_along_axis(part, chosen % part.shape[3], 3)
        part = _to_rows(part, packs, len(value)).astype(value.dtype)
        if "key" in axes:  # from key positions to key slots
            return jnp.take_along_axis(part, layout.keys.positions[:, None, None] % part.shape[-1], -1)
        return part

    if edit.rows is not None:  # what the function left alone keeps this call's own rounding
        before, after = (_position_second(site, each) for each in edit.rows)
        edited = jnp.where((aligned(edit.mask) != 0) & (before != after), after, value)
    elif edit.target is None:
        edited = value + aligned(edit.weighted())
    elif edit.mask is None:  # the compiler can then leave out what the value came from
        edited = jnp.broadcast_to(aligned(edit.target), value.shape)
    else:  # in a form that is exact at masks of 0 and 1, also beside an infinite value
        mask, target = aligned(edit.mask), aligned(edit.target)
        edited = (1 - mask) * value + mask * target
        edited = jnp.where(jnp.isfinite(edited), edited, jnp.where(mask != 0, target, value))
    if "key" in axes:  # an edit never lets a token see a later one, or another text
        edited = jnp.where(layout.visible(None)[:, :, None], edited, value)
    return split_batch(_position_second(site, edited))


def run_rows(
    block: Stage, x: Stream, layout: Layout, tails: Tails | None, tap: Callable[..., Array]
) -> Stream:
    """Runs rows of the packs that `layout` describes. `tap` gets the rows' own layout too."""
    packs, (rows, computed) = len(layout.positions), residual_of(x).shape[:2]
    if packs > 1:  # one pack's layout serves any number of rows
        layout = jax.tree.map(lambda each: _to_rows(each[:, None], packs, rows), layout)
    if tails is None:
        return block(x, layout, partial(tap, layout))
    last = jnp.arange(layout.positions.shape[1])[None, -computed:]
    slots = last if tails.slots is None else tails.slots.reshape(rows, -1)
    layout = layout.at(slots)

    def among_all(site: str, value: Array) -> Array:
        value = tap(layout, site, value)
        if site not in tails.intact:
            return value
        intact = _to_rows(tails.intact[site][:, None], packs, rows)
        if tails.slots is None:
            return jnp.concatenate([intact, value], axis=1)
        return intact.at[jnp.arange(rows)[:, None], slots].set(value, unique_indices=True)

    return block(x, layout, among_all)


def _is_beside(site: str, block: object, edits: Mapping[str, object]) -> bool:
    """Whether `site` is the output of an FFN that runs beside the mixer, and only the mixer is edited."""
    if not (site == "ffn_output" and isinstance(block, Block) and block.config.parallel_residual):
        return False
    return edits.keys() <= {*block.attention.SITES, "head_output", "attention_output"}


@partial(jax.jit, static_argnames=("capture", "kernels", "variants", "in_order", "read"))
def run_block(
    block: Stage,
    x: Stream,
    layout: Layout,
    capture: tuple[str, ...] = (),
    kernels: Kernels | None = None,
    *,
    edits: Mapping[str, Sequence[ArrayEdit]] | None = None,
    tails: Tails | None = None,
    variants: int = 0,
    in_order: bool = False,
    read: int = 0,
) -> tuple[Any, Captured]:
    """One stage's output, and its values at the sites in `capture`. The default kernels are the fastest.

    `layout` is that of the packs. With `variants`, `x` has a row for each pack, from which so many rows start
    and take their `tails.slots`. Two shortcuts need a block that is `in_order`: all that comes before the
    first edit is computed once for each pack, and the FFN only for the last `read` slots.
    """
    edits, packs, upstream, seen = edits or {}, len(layout.positions), {}, {}
    block = with_kernels(block, kernels_for([*capture, *edits], kernels or backend().fast_kernels))
    slots = tails.slots if tails else None

    def for_variants(value: Array, slots: Array | None = slots) -> Array:
        return _to_rows(at_slots(value, slots), packs, packs * variants)

    def tap(layout: Layout, site: str, value: Array) -> Array:
        is_intact = edits.keys().isdisjoint(seen) or _is_beside(site, block, edits)
        # Scores that are replaced count as edited, and must then exist for all pairs of tokens at once.
        is_shared = site not in PAIR_SITES or not edits.keys().isdisjoint(PAIR_SITES)
        is_shared &= site != "state"  # its rounding would pass for an edit
        if site in upstream and site_axes(site) and is_intact and is_shared:
            value = _position_second(site, for_variants(_position_second(site, upstream[site])))
        for edit in edits.get(site, ()):
            value = _edited(site, value, edit, layout, packs, seen.get("experts"))
        seen[site] = value
        return value[:, -read:] if site == "residual_mid" and read and in_order else value

    if variants and in_order:
        # The stage is traced twice, and the compiler keeps of each trace only the part that is used.
        run_rows(
            block, x, layout, tails if slots is None else None, lambda _, *each: upstream.setdefault(*each)
        )
    if variants:
        x = jax.tree.map(split_batch, mapped(x, for_variants, partial(for_variants, slots=None)))
    x = run_rows(block, x, layout, tails, tap)
    if skipped := edits.keys() - seen.keys():
        raise HeadwiseError(f"the site {min(skipped)!r} is listed for a layer whose modules never tap it")
    return jax.tree.map(split_batch, x), {site: seen[site] for site in capture if site in seen}


def run_compared_block(
    block: Stage, x: Stream, layout: Layout, capture: tuple[str, ...] = (), **options: Any
) -> tuple[Any, Captured]:
    """As `run_block`, with the same kernels in intact and edited runs, which so differ by the edit alone."""
    return run_block(block, x, layout, capture, backend().comparing_kernels, **options)
