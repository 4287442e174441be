"""Runs every variant of a sweep on every text. What variants share is computed once.

That is the layers below a variant's first change, and the tokens before it.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ..models.errors import HeadwiseError
from ..models.placement import shards
from .engine.batching import Progress, batches, collect, padded, sweep_batch
from .engine.caching import ByRow, Cache
from .engine.edits import run_ablated_block
from .engine.packing import COMPILATION_COST, Pack, split_by_length, stacked
from .engine.passes import EMBEDDING, Captured, Stage, last_output, model_input, run_block, run_layers
from .engine.variants import PackEdits, Variants

_UNEMBEDDING_COST = 5  # in layers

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


class _Group(NamedTuple):
    """Variants that start at one layer, and run in calls of one shape."""

    variants: list[int]
    layer: int
    batch: int  # variants in a call
    computed: int  # slots in a row


def run_sweep(
    variants: Variants,
    reducer: Reducer,
    *,
    at: Int[np.ndarray, " text"] | None = None,
    cache: Cache | None = None,
    progress: Progress | None = None,
) -> Float[np.ndarray, "measure text variant position"]:
    """The reducer's measures at every position of the model's input, or only `at` one for each text.

    Without `at`, a variant may leave NaN at the positions before its first change.
    """
    model, packing, lengths = variants.setting.model, variants.setting.packing, variants.setting.lengths
    plans = [(band, *_plan(variants, band)) for band in packing.bands]

    def cost(group: _Group) -> int:
        return len(group.variants) * group.computed * (model.config.layers + _UNEMBEDDING_COST - group.layer)

    def calls() -> Iterator[tuple[tuple[_PackSweep, _Group], str, Callable[[], list[Array]]]]:
        for band, size, groups in plans:
            reads = 0 if at is None else max(len(packing[index].slots) for index in band)
            for indices in batches(band, size):
                sweep = _PackSweep(
                    variants, [packing[index] for index in indices], size, groups, reducer, at, reads
                )
                for group in groups:
                    keys = (
                        f"{index}-{group.layer}-{group.batch}-{pack.checksum}"
                        for index, pack in zip(indices, sweep.packs, strict=True)
                    )
                    yield (sweep, group), " ".join(keys), partial(sweep.run, group)

    shape = (reducer.measures, len(lengths), len(variants.changes), lengths.max() if at is None else 1)
    results = np.full(shape, np.nan, np.float32)
    done, total = 0, sum(len(band) * cost(group) for band, _, groups in plans for group in groups)
    for (sweep, group), parts in collect(calls(), None if cache is None else ByRow(cache)):
        sweep.store(group, parts, results)
        done += len(sweep.packs) * cost(group)
        if progress is not None:
            progress(done / total)

    for variant in range(len(variants.changes)):
        if unknown := variants.first_unknown(variant):
            text, position = unknown
            results[:, text, variant, position if at is None else int(at[text] < position) :] = np.nan
    return results


def _plan(variants: Variants, band: range) -> tuple[int, list[_Group]]:
    """For packs of one size: how many go into a call, and the groups of variants."""
    packing, lengths = variants.setting.packing, variants.setting.lengths
    slots = len(packing[band.start].tokens)
    needed = dict.fromkeys(range(len(variants.changes)), slots)
    # A custom attention may not allow for fewer queries than keys, and a shared BOS has no one text.
    whole_rows = variants.custom or packing.bos is not None
    if not whole_rows and any(use.some_positions for use in variants.sites.values()):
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
    memory = {"weight_bytes": weight_bytes, "extra_bytes": variants.edit_bytes()}
    for alike in split_by_length(needed, cost, shortest_limit=-(-slots // 16)):
        by_layer: dict[int, list[int]] = {}
        for variant in alike:
            by_layer.setdefault(variants.first_layer(variant), []).append(variant)
        computed, mean_count = max(alike.values()), -(-len(alike) // len(by_layer))
        size, batch = sweep_batch(
            model.config, devices, len(band), mean_count, slots, computed, size=size, **memory
        )
        groups += [_Group(members, layer, batch, computed) for layer, members in by_layer.items()]
    return size or 1, groups


@jax.jit
def _intact_states_at(final: Array, slots: Int[Array, "pack read"]) -> Float[Array, "pack read embedding"]:
    return jnp.take_along_axis(final, slots[..., None], axis=1)


@jax.jit
def _states_at(
    intact: Float[Array, "pack read embedding"], final: Array, places: Int[Array, "pack variant read"]
) -> Float[Array, "row read embedding"]:
    """The rows' final states at `places`, and the intact ones where a place is -1."""
    final = final.reshape(*places.shape[:2], *final.shape[1:])
    states = jnp.where(
        places[..., None] < 0, intact[:, None], jnp.take_along_axis(final, places[..., None], 2)
    )
    return states.reshape(-1, *states.shape[2:])


class _PackSweep:
    """One batch of packs. It runs the intact model once, when first needed, and each group from there."""

    def __init__(
        self,
        variants: Variants,
        packs: list[Pack],
        size: int,
        groups: list[_Group],
        reducer: Reducer,
        at: np.ndarray | None,
        reads: int,
    ) -> None:
        self.packs, self._padded = packs, padded(packs, size)
        self._model, self._groups, self._reducer, self._at = variants.setting.model, groups, reducer, at
        self._edits = PackEdits(variants, self._padded)
        self._custom = variants.custom
        self._width = len(packs[0].tokens)
        # The slots that are measured. With `at`, one for each text, repeated to fill `reads`.
        self._read = np.array(
            [
                range(self._width)
                if at is None
                else np.resize([slots[at[text]] for text, slots in pack.slots.items()], reads)
                for pack in self._padded
            ]
        )

    @cached_property
    def _intact(self) -> tuple[dict[int, Array], dict[int, Captured], Array, Reduce]:
        """The inputs of the groups' layers; keys and values, if needed; the final states; the reducer."""
        starts = {group.layer for group in self._groups}
        capture = ("k", "v") if any(group.computed < self._width for group in self._groups) else ()
        x, layout = model_input(self._padded)
        inputs, keys_and_values = {EMBEDDING: x}, {}
        for layer, x, captured in run_layers(
            self._model, x, lambda _, stage, x: run_block(stage, x, layout, capture)
        ):
            if layer + 1 in starts:
                inputs[layer + 1] = x
            keys_and_values[layer] = captured if layer >= min(starts) else {}
        final = x if self._at is None else _intact_states_at(x, self._read)
        return inputs, keys_and_values, final, self._reducer.start(final, self._padded, self._read)

    def run(self, group: _Group) -> list[Float[Array, "pack measure variant slot"]]:
        """Starts a group's calls, and reads nothing back from the devices."""
        return [
            self._run_batch(group, padded(batch, group.batch))
            for batch in batches(group.variants, group.batch)
        ]

    def _run_batch(self, group: _Group, batch: list[int]) -> Array:
        inputs, keys_and_values, intact, reduce = self._intact
        slots = self._edits.slots(batch, group.computed)
        rows, shape = self._edits.rows(len(batch), slots), (len(self._padded), len(batch), group.computed)

        def step(layer: int, stage: Stage, x: Array) -> tuple[Array, object]:
            edits, first = self._edits.edits(batch, layer, slots), layer == group.layer
            if slots is None and not edits and not first:
                return run_block(stage, x, rows.layout)
            others = {} if slots is None else keys_and_values[layer]
            return run_ablated_block(
                stage, x, rows, edits, others, shape=shape, first=first, custom=self._custom
            ), None

        final = last_output(run_layers(self._model, inputs[group.layer], step, group.layer))
        if self._at is None:
            return reduce(final, slots)
        places = np.broadcast_to(self._read[:, None], (*shape[:2], self._read.shape[1]))
        if slots is not None:
            matches = places[..., None] == slots[:, :, None]
            places = np.where(matches.any(-1), matches.argmax(-1), -1)
        return reduce(_states_at(intact, final, places), None)

    def store(self, group: _Group, parts: np.ndarray, results: np.ndarray) -> None:
        """Writes what `run` gave into `results`, which is [measure, text, variant, position]."""
        texts, positions, segments = (
            stacked(self.packs, field) for field in ("texts", "positions", "segments")
        )
        count = len(self.packs)
        for part, batch in zip(parts, batches(group.variants, group.batch), strict=True):
            slots = self._edits.slots(batch, group.computed) if self._at is None else None
            slots = (self._read[:, None] if slots is None else slots)[:count]
            pack, row, slot = np.broadcast_arrays(np.arange(count)[:, None, None], np.c_[batch], slots)
            real = segments[pack, slot] >= 0
            values = part[:count, :, : len(batch)].swapaxes(0, 1)[:, real]
            if self._reducer.finite and (broken := row[real][~np.isfinite(values).all(0)]).size:
                raise HeadwiseError(
                    f"variant {broken[0]}, from layer {max(group.layer, 0)} on, gave NaN or infinity; "
                    "check the model's weights, and any values that were put in"
                )
            pack, slot = pack[real], slot[real]
            results[:, texts[pack, slot], row[real], positions[pack, slot] if self._at is None else 0] = (
                values
            )
