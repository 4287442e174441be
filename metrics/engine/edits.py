"""The compiled side of interventions: one stage, run on a batch of variants, with their edits as arrays."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Shaped

from ...models.block import Block
from ...models.devices.backend import Kernels, backend, with_kernels
from ...models.devices.placement import split_batch
from ...models.errors import HeadwiseError
from ...models.layout import Layout
from ...models.sites import kernels_for, site_axes
from .passes import Captured, Stage


class Edit(NamedTuple):
    """At one site of one layer: where `mask` is true, `value` goes in. Then `shift` is added."""

    mask: Bool[Array, "#pack variant #computed unit"]
    value: Shaped[Array, "#pack #variant #computed #unit ..."]
    shift: Shaped[Array, "#pack variant #computed unit ..."] | None


class Rows(NamedTuple):
    """A batch of variants. It has a row for each pack and variant, with the packs outermost.

    A row holds all of its pack's slots, or only those in `slots`: the tokens from the first change on.
    """

    packed: Layout  # of the packs
    layout: Layout  # of the rows
    slots: Int[Array, "pack variant computed"] | None


def at_slots(
    values: Shaped[Array, "pack slot ..."], slots: Int[Array, "pack variant computed"] | None
) -> Shaped[Array, "pack #variant computed ..."]:
    """The packs' `values` at each variant's `slots`. None stands for all, and gives one variant."""
    return values[:, None] if slots is None else values[jnp.arange(len(values))[:, None, None], slots]


def _to_rows(values: Array, shape: tuple[int, int, int]) -> Array:
    """Broadcasts to `shape`, which is [pack, variant, computed], and joins the first two axes."""
    rest = values.shape[3:]
    return jnp.broadcast_to(values, (*shape, *rest)).reshape(-1, shape[2], *rest)


def position_second(site: str, value: Array) -> Array:
    """Swaps a site's position axis with the one after the batch; doing that again swaps them back."""
    return value.swapaxes(1, 1 + site_axes(site).index("position"))


def _edited(site: str, value: Array, edit: Edit, layout: Layout, experts: Any, shape: tuple) -> Array:
    """`value` after `edit`. `experts` are the tokens' choices in this layer, if it has made them."""
    axes, value = site_axes(site), position_second(site, value)
    if "choice" not in axes and value.shape[2] != edit.mask.shape[3]:
        raise HeadwiseError(
            f"a custom module's {site} has {value.shape[2]} units, and the config says {edit.mask.shape[3]}"
        )

    def aligned(part: Array) -> Array:
        part = part.reshape(*part.shape, *[1] * (value.ndim + 1 - part.ndim))
        if "choice" in axes:  # of all the experts, take those that each token chose
            part = jnp.take_along_axis(part, experts.reshape(*shape, -1, 1) % part.shape[3], 3)
        part = _to_rows(part, shape)
        if "key" in axes:  # from key positions to key slots
            return jnp.take_along_axis(part, layout.keys.positions[:, None, None] % part.shape[-1], -1)
        return part

    # An edit never lets a token see a later one, or another text.
    allowed = layout.visible(None)[:, :, None] if "key" in axes else True
    value = jnp.where(aligned(edit.mask) & allowed, aligned(edit.value).astype(value.dtype), value)
    if edit.shift is not None:
        value += jnp.where(allowed, aligned(edit.shift), 0).astype(value.dtype)
    return position_second(site, value)


def _ffn_is_unchanged(block: Stage, edits: dict[str, Edit]) -> bool:
    """Whether the FFN runs beside the attention, and only the attention is edited."""
    beside = isinstance(block, Block) and block.config.parallel_residual
    return beside and edits.keys() <= {"q", "k", "v", "scores", "pattern", "head_output", "attention_output"}


def _among_all(values: Array, intact: Array, slots: Int[Array, "pack variant computed"]) -> Array:
    """For each row, its pack's `intact` keys or values, with the row's own `values` at its `slots`."""
    rows = jnp.arange(len(values))[:, None]
    return jnp.repeat(intact, slots.shape[1], axis=0).at[rows, slots.reshape(len(values), -1)].set(values)


@partial(jax.jit, static_argnames=("shape", "first", "custom", "kernels"))
def run_ablated_block(
    block: Stage,
    x: Array,
    rows: Rows,
    edits: dict[str, Edit],
    intact: Captured,
    *,
    shape: tuple[int, int, int],
    first: bool,
    custom: bool = False,
    kernels: Kernels | None = None,
) -> Float[Array, "row computed width"]:
    """Runs one stage with `edits`, on rows of this `shape`: [pack, variant, computed slot].

    In the variants' `first` stage, `x` is the packs' intact input, and all that comes before the first
    edit is computed once for each pack; but not in a `custom` model, whose sites may come in any order.
    Where rows hold only some slots, `intact` has the keys and values of all.
    """
    block = with_kernels(block, kernels_for(edits, kernels or backend().comparing_kernels))
    of_packs, seen = {}, {}

    def tap(site: str, value: Array) -> Array:
        unchanged = not seen.keys() & edits.keys() or (
            site == "ffn_output" and _ffn_is_unchanged(block, edits)
        )
        if site in of_packs and unchanged:
            by_slot = position_second(site, of_packs[site])
            value = position_second(site, _to_rows(at_slots(by_slot, rows.slots), shape))
        if site in edits:
            value = split_batch(_edited(site, value, edits[site], rows.layout, seen.get("experts"), shape))
        seen[site] = value
        return (
            _among_all(value, intact[site], rows.slots)
            if rows.slots is not None and site in intact
            else value
        )

    if first and not custom:
        # The stage is traced twice, and the compiler keeps of each trace only the part that is used.
        block(x, rows.packed, of_packs.setdefault)
    if first:
        x = split_batch(_to_rows(at_slots(x, rows.slots), shape))
    x = block(x, rows.layout, tap)
    if skipped := edits.keys() - seen.keys():
        raise HeadwiseError(f"the site {min(skipped)!r} is listed for a layer whose modules never tap it")
    return split_batch(x)
