"""Describes a sweep, and plans its calls: which variants run together, and how many packs at once."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from ...models.devices.placement import shards
from .batching import packs_per_call, sweep_batch
from .packing import COMPILATION_COST, Pack, split_by_length
from .variants import Variants

# From the variants' final states [row, slot, embedding] and which of the intact slots those are
# (None: all), to [pack, measure, variant, slot].
Reduce = Callable[[Array, np.ndarray | None], Array]


class Reducer(NamedTuple):
    """Turns final states into numbers."""

    # Given the intact final states, their packs, and the slots of the packs that those states are at.
    start: Callable[
        [Float[Array, "pack slot embedding"], Sequence[Pack], Int[np.ndarray, "pack slot"]], Reduce
    ]
    measures: int
    finite: bool  # whether NaN or infinity is an error


class Streams(NamedTuple):
    """What a joint measure gets for one batch of packs: residual streams before the final norm."""

    intact: Float[Array, "pack slot width"]
    changed: Float[Array, "pack variant slot width"]
    readout: Callable[[Float[Array, "row slot width"]], Float[Array, "row slot embedding"]]
    reduce: Any  # what the sweep's reducer gave for these packs
    batch: int  # how many rows for each pack fit into a call


class Joint(NamedTuple):
    """A measure of these `variants`, which start in the same layer. It gives `size` numbers at each slot."""

    variants: list[int]
    size: int
    measure: Callable[[Streams], Sequence[Float[Array, "pack ... slot"]]]


class Group(NamedTuple):
    """Variants that start at one layer, and run in calls of one shape."""

    variants: list[int]
    layer: int
    batch: int  # variants in a call
    computed: int  # slots in a row
    joints: list[int]  # the joint measures of these variants


class Sweep(NamedTuple):
    variants: Variants
    reducer: Reducer
    at: Int[np.ndarray, " text"] | None = None  # the one position to measure in each text; None: all
    joints: Sequence[Joint] = ()
    each_alone: bool = True  # without it, only the joints are measured, and the variants stay NaN


def plan_calls(job: Sweep, band: range) -> tuple[int, list[Group]]:
    """For packs of one size: how many go into a call, and the groups of variants."""
    variants = job.variants
    packing, lengths = variants.setting.packing, variants.setting.lengths
    slots = len(packing[band.start].tokens)
    needed = dict.fromkeys(range(len(variants.changes)), slots)
    # A shared BOS has no one text.
    whole_rows = not variants.setting.shortcuts.tails or packing.bos is not None or bool(job.joints)
    if not whole_rows and variants.some_positions:
        texts = [list(packing[index].slots) for index in band]
        in_order, starts = np.concatenate(texts), np.cumsum([0, *map(len, texts[:-1])])
        for variant in needed:
            most = np.add.reduceat((lengths - variants.first_positions(variant))[in_order], starts).max()
            if variants.changes[variant] and most <= 0.8 * slots:  # or attending to the rest costs more
                needed[variant] = max(int(most), 1)

    def cost(among: dict[int, int]) -> float:
        return len(band) * len(among) * max(among.values()) + COMPILATION_COST

    model = variants.setting.model
    devices, size, groups = shards(model.unembedding, "batch"), None, []
    weight_bytes = sum(each.nbytes for each in jax.tree.leaves(model)) // shards(model.unembedding, "heads")
    memory = {
        "most_packs": packs_per_call(model.config, slots, weight_bytes),
        "extra_bytes": variants.edit_bytes(),
    }
    for alike in split_by_length(needed, cost, shortest_limit=-(-slots // 16)):
        by_layer: dict[int, list[int]] = {}
        for variant in alike:
            by_layer.setdefault(variants.first_layer(variant), []).append(variant)
        computed, mean_count = max(alike.values()), -(-len(alike) // len(by_layer))
        size, batch = sweep_batch(
            model.config, devices, len(band), mean_count, slots, computed, size=size, **memory
        )
        for layer, members in by_layer.items():
            joints = [index for index, joint in enumerate(job.joints) if joint.variants[0] in members]
            groups.append(Group(members, layer, batch, computed, joints))
    return size or 1, groups
