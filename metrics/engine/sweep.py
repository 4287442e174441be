"""Runs every variant of a sweep on every text. What variants share is computed once.

That is the layers below a variant's first change, and the tokens before it.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ...models.errors import HeadwiseError
from .batching import Progress, batches, collect, padded
from .caching import ByRow, Cache
from .edits import run_ablated_block
from .joint import Joint, Streams, as_parts, from_parts, gathered
from .packing import Pack, stacked
from .passes import EMBEDDING, Captured, Stage, last_output, model_input, run_compared_block, run_layers
from .planning import Group, Reduce, Reducer, Sweep, plan_calls
from .variants import PackEdits, Variants

_UNEMBEDDING_COST = 5  # in layers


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
    return _run(Sweep(variants, reducer, at), cache, progress)[0]


def run_joint_sweep(
    variants: Variants,
    reducer: Reducer,
    joints: Sequence[Joint],
    *,
    each_alone: bool = True,
    cache: Cache | None = None,
    progress: Progress | None = None,
) -> tuple[Float[np.ndarray, "measure text variant position"], list[Float[np.ndarray, "text size position"]]]:
    """As `run_sweep`, and also returns each of the `joints`' measures.

    Without `each_alone` the variants themselves are not measured, and stay NaN. A joint measure is NaN
    where `cache` holds the results of a sweep that did not make it.
    """
    return _run(Sweep(variants, reducer, None, joints, each_alone), cache, progress)


def _run(job: Sweep, cache: Cache | None, progress: Progress | None) -> tuple[np.ndarray, list[np.ndarray]]:
    variants, at = job.variants, job.at
    model, packing, lengths = variants.setting.model, variants.setting.packing, variants.setting.lengths
    plans = [(band, *plan_calls(job, band)) for band in packing.bands]

    def cost(group: Group) -> int:
        layers = model.config.layers - group.layer + (_UNEMBEDDING_COST if job.each_alone else 1)
        return len(group.variants) * group.computed * layers

    def calls() -> Iterator[tuple[tuple[_PackSweep, Group], str, Callable[[], list[Array]]]]:
        for band, size, groups in plans:
            reads = 0 if at is None else max(len(packing[index].slots) for index in band)
            for indices in batches(band, size):
                sweep = _PackSweep(job, [packing[index] for index in indices], size, groups, reads)
                for group in groups:
                    keys = (
                        f"{index}-{group.layer}-{group.batch}-{pack.checksum}"
                        for index, pack in zip(indices, sweep.packs, strict=True)
                    )
                    yield (sweep, group), " ".join(keys), partial(sweep.run, group)

    shape = (job.reducer.measures, len(lengths), len(variants.changes), lengths.max() if at is None else 1)
    results = np.full(shape, np.nan, np.float32)
    joint_results = [
        np.full((len(lengths), each.size, lengths.max()), np.nan, np.float32) for each in job.joints
    ]
    done, total = 0, sum(len(band) * cost(group) for band, _, groups in plans for group in groups)
    for (sweep, group), parts in collect(calls(), None if cache is None else ByRow(cache)):
        alone = -(-len(group.variants) // group.batch) if job.each_alone else 0
        sweep.store(group, parts[:alone], results)
        sweep.store_joints(group, parts[alone:], joint_results)
        done += len(sweep.packs) * cost(group)
        if progress is not None:
            progress(done / total)

    for variant in range(len(variants.changes)):
        if unknown := variants.first_unknown(variant):
            text, position = unknown
            results[:, text, variant, position if at is None else int(at[text] < position) :] = np.nan
    for joint, values in zip(job.joints, joint_results, strict=True):
        for text, position in filter(None, map(variants.first_unknown, joint.variants)):
            values[text, :, position:] = np.nan
    return results, joint_results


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

    def __init__(self, job: Sweep, packs: list[Pack], size: int, groups: list[Group], reads: int) -> None:
        variants, reducer, at, self._joints, self._each_alone = job
        self.packs, self._padded = packs, padded(packs, size)
        self._model, self._groups, self._reducer, self._at = variants.setting.flat_model, groups, reducer, at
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
        starts = {group.layer for group in self._groups} | {self._model.config.layers}
        capture = ("k", "v") if any(group.computed < self._width for group in self._groups) else ()
        x, layout = model_input(self._padded)
        inputs, keys_and_values = {EMBEDDING: x}, {}
        for layer, x, captured in run_layers(
            self._model, x, lambda _, stage, x: run_compared_block(stage, x, layout, capture)
        ):
            if layer + 1 in starts:
                inputs[layer + 1] = x
            keys_and_values[layer] = captured if layer >= min(starts) else {}
        final = x if self._at is None else _intact_states_at(x, self._read)
        return inputs, keys_and_values, final, self._reducer.start(final, self._padded, self._read)

    def run(self, group: Group) -> list[Float[Array, "pack measure variant slot"]]:
        """Starts a group's calls, and reads nothing back from the devices."""
        joints = [self._joints[index] for index in group.joints]
        needed = {variant for joint in joints for variant in joint.variants}
        parts, streams, kept = [], [], []
        for batch in (padded(each, group.batch) for each in batches(group.variants, group.batch)):
            slots = self._edits.slots(batch, group.computed)
            for layer, x, _ in self._run_batch(group, batch, slots):
                if layer == self._model.config.layers - 1:
                    if needed.intersection(batch):
                        streams.append(x)
                        kept += batch
                    if not self._each_alone:
                        break
                elif layer == self._model.config.layers:
                    parts.append(self._reduce(x, slots))
        if not joints:
            return parts
        inputs, _, _, reduce = self._intact
        values = []
        for joint in joints:
            changed = gathered(
                streams, np.array([kept.index(each) for each in joint.variants]), packs=len(self._padded)
            )
            values += joint.measure(
                Streams(inputs[self._model.config.layers], changed, self._readout, reduce, group.batch)
            )
        return parts + as_parts(values, measures=self._reducer.measures, batch=group.batch)

    def _readout(self, x: Array) -> Array:
        layout = model_input(self._padded)[1]
        return last_output(
            run_layers(
                self._model,
                x,
                lambda _, stage, x: run_compared_block(stage, x, layout),
                self._model.config.layers,
            )
        )

    def _run_batch(
        self, group: Group, batch: list[int], slots: np.ndarray | None
    ) -> Iterator[tuple[int, Array, object]]:
        """The layer loop of one batch of variants, from their first layer on."""
        inputs, keys_and_values, _, _ = self._intact
        rows, shape = self._edits.rows(len(batch), slots), (len(self._padded), len(batch), group.computed)

        def step(layer: int, stage: Stage, x: Array) -> tuple[Array, object]:
            edits, first = self._edits.edits(batch, layer, slots), layer == group.layer
            if slots is None and not edits and not first:
                return run_compared_block(stage, x, rows.layout)
            others = {} if slots is None else keys_and_values[layer]
            return run_ablated_block(
                stage, x, rows, edits, others, shape=shape, first=first, custom=self._custom
            ), None

        return run_layers(self._model, inputs[group.layer], step, group.layer)

    def _reduce(self, final: Array, slots: np.ndarray | None) -> Array:
        _, _, intact, reduce = self._intact
        if self._at is None:
            return reduce(final, slots)
        packs, reads = self._read.shape
        places = np.broadcast_to(self._read[:, None], (packs, len(final) // packs, reads))
        if slots is not None:
            matches = places[..., None] == slots[:, :, None]
            places = np.where(matches.any(-1), matches.argmax(-1), -1)
        return reduce(_states_at(intact, final, places), None)

    def store(self, group: Group, parts: np.ndarray, results: np.ndarray) -> None:
        """Writes what `run` gave into `results`, which is [measure, text, variant, position]."""
        texts, positions, segments = (
            stacked(self.packs, field) for field in ("texts", "positions", "segments")
        )
        count = len(self.packs)
        for part, batch in zip(parts, batches(group.variants, group.batch), strict=self._each_alone):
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

    def store_joints(self, group: Group, parts: np.ndarray, results: list[np.ndarray]) -> None:
        """Likewise for the joint measures, each [text, size, position]. There may be no `parts` for them."""
        if not len(parts):
            return
        values, start = from_parts(parts), 0
        for index in group.joints:
            stop = start + self._joints[index].size
            for pack, of_pack in zip(self.packs, values, strict=False):
                for text, slots in pack.slots.items():
                    results[index][text, :, : len(slots)] = of_text = of_pack[start:stop, slots]
                    if self._reducer.finite and not np.isfinite(of_text).all():
                        raise HeadwiseError(
                            f"ablating layer {group.layer} gave NaN or infinity; check the model's weights"
                        )
            start = stop
