"""The compiled side of interventions: one stage, run on a batch of variants, with their edits as arrays."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Shaped

from ...models.backend import Kernels, backend, with_kernels
from ...models.block import Block
from ...models.layout import Layout
from ...models.placement import split_batch
from ...models.sites import is_site, kernels_for, site_axes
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


def _edited(
    site: str, value: Array, edit: Edit, layout: Layout, experts: Array | None, shape: tuple
) -> Array:
    """`value` after `edit`. Here and in the result, its position axis comes second."""
    axes = site_axes(site)

    def aligned(part: Array) -> Array:
        part = part.reshape(*part.shape, *[1] * (value.ndim + 1 - part.ndim))
        if experts is not None and "choice" in axes:  # of all experts, take each token's own
            return _to_rows(
                jnp.take_along_axis(part, experts.reshape(*shape, -1, 1) % part.shape[3], 3), shape
            )
        part = _to_rows(part, shape)
        if "key" in axes:  # from key positions to key slots
            return jnp.take_along_axis(part, layout.keys.positions[:, None, None] % part.shape[-1], -1)
        return part

    # An edit never lets a token see a later one, or another text.
    allowed = layout.visible(None)[:, :, None] if "key" in axes else True
    value = jnp.where(aligned(edit.mask) & allowed, aligned(edit.value).astype(value.dtype), value)
    return (
        value
        if edit.shift is None
        else value + jnp.where(allowed, aligned(edit.shift), 0).astype(value.dtype)
    )


def _ffn_is_unchanged(block: Stage, edits: dict[str, Edit]) -> bool:
    """Whether the FFN runs beside the attention, and only the attention is edited."""
    beside = isinstance(block, Block) and type(block) is Block and block.config.parallel_residual
    return beside and edits.keys() <= {"q", "k", "v", "scores", "pattern", "head_output", "attention_output"}


@partial(jax.jit, static_argnames=("shape", "first", "kernels"))
def run_ablated_block(
    block: Stage,
    x: Array,
    rows: Rows,
    edits: dict[str, Edit],
    intact: Captured,
    *,
    shape: tuple[int, int, int],
    first: bool,
    kernels: Kernels | None = None,
) -> Float[Array, "row computed width"]:
    """Runs one stage with `edits`, on rows of this `shape`: [pack, variant, computed slot].

    In the variants' `first` stage, `x` is the packs' intact input, and all that comes before the first
    edit is computed once for each pack. Where rows hold only some slots, `intact` has the keys and values
    of all.
    """
    block = with_kernels(block, kernels_for(edits, kernels or backend().fast_kernels))
    shared, seen = {}, {}

    def record(site: str, value: Array) -> Array:
        shared[site] = value
        return value

    def tap(site: str, value: Array) -> Array:
        if not is_site(site):
            return value
        position_axis = 1 + site_axes(site).index("position")
        before_edits = not seen.keys() & edits.keys()
        reuse = site in shared and (
            before_edits or (site == "ffn_output" and _ffn_is_unchanged(block, edits))
        )
        if reuse or site in edits:
            value = jnp.moveaxis(shared[site] if reuse else value, position_axis, 1)
            if reuse:
                value = _to_rows(at_slots(value, rows.slots), shape)
            if site in edits:
                value = split_batch(
                    _edited(site, value, edits[site], rows.layout, seen.get("experts"), shape)
                )
            value = jnp.moveaxis(value, 1, position_axis)
        seen[site] = value
        if rows.slots is not None and site in intact:
            slots = rows.slots.reshape(len(value), -1)
            return (
                jnp.repeat(intact[site], shape[1], axis=0)
                .at[jnp.arange(len(value))[:, None], slots]
                .set(value)
            )
        return value

    if first:
        # The stage is traced twice, and the compiler keeps of each trace only the part that is used.
        block(x, rows.packed, record)
        x = split_batch(_to_rows(at_slots(x, rows.slots), shape))
    return split_batch(block(x, rows.layout, tap))
