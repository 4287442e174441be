"""Runs every variant of a sweep on every text. What variants share is computed once.

That is the layers below a variant's first change, and the tokens before it.
"""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ...models.errors import HeadwiseError
from .batching import Progress, batches, collect, padded
from .caching import ByRow, Cache
from .packing import Pack
from .passes import EMBEDDING, last_output, model_input, run_layers, stages
from .planning import Group, Reduce, Streams, Sweep, plan_calls
from .stage import KEYS_AND_VALUES, Captured, Stage, Tails, run_compared_block
from .variants import PackEdits

_UNEMBEDDING_COST = 5  # in layers


def run_sweep(
    job: Sweep, cache: Cache | None = None, progress: Progress | None = None
) -> tuple[Float[np.ndarray, "measure text variant position"], list[Float[np.ndarray, "text size position"]]]:
    """The reducer's measures, and those of each joint, at the positions of the model's input.

    Without `at`, a variant may leave NaN at the positions before its first change.
    """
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
                        f"pack-{index}-{group.layer}-{group.batch}-{len(group.joints)}-{pack.checksum}"
                        for index, pack in zip(indices, sweep.packs, strict=True)
                    )
                    yield (sweep, group), " ".join(keys), partial(sweep.run, group)

    shape = (job.reducer.measures, len(lengths), len(variants.changes), lengths.max() if at is None else 1)
    results = np.full(shape, np.nan, np.float32)
    joint_results = [
        np.full((len(lengths), each.size, lengths.max()), np.nan, np.float32) for each in job.joints
    ]
    done, total = 0, sum(len(band) * cost(group) for band, _, groups in plans for group in groups)
    for (sweep, group), columns in collect(calls(), None if cache is None else ByRow(cache), _as_columns):
        sweep.store(group, columns, results, joint_results)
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


def _as_columns(parts: list[Float[np.ndarray, "pack ... slot"]]) -> Float[np.ndarray, "pack column slot"]:
    return np.concatenate([part.reshape(len(part), -1, part.shape[-1]) for part in parts], axis=1)


@partial(jax.jit, static_argnames="packs")
def _gathered(
    batches: list[Array], places: np.ndarray, *, packs: int
) -> Float[Array, "pack variant slot width"]:
    """The streams of the variants at `places`, which count through the batches."""
    return jnp.concatenate([each.reshape(packs, -1, *each.shape[1:]) for each in batches], axis=1)[:, places]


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
        self._in_order = variants.setting.shortcuts.in_order
        self._tokens, self._layout = model_input(self._padded)
        self._width = len(packs[0].tokens)
        # The slots that are measured. With `at`, one for each text, repeated to fill `reads`.
        if at is None:
            self._read = np.tile(np.arange(self._width), (size, 1))
        else:
            places = ([slots[at[text]] for text, slots in pack.slots.items()] for pack in self._padded)
            self._read = np.array([np.resize(each, reads) for each in places])

    @cached_property
    def _intact(self) -> tuple[dict[int, Array], dict[int, Captured], Array, Reduce]:
        """The inputs of the groups' layers; keys and values, if needed; the final states; the reducer."""
        starts = {group.layer for group in self._groups} | {self._model.config.layers}
        capture = KEYS_AND_VALUES if any(group.computed < self._width for group in self._groups) else ()
        x, inputs, keys_and_values = self._tokens, {EMBEDDING: self._tokens}, {}
        for layer, stage in enumerate(stages(self._model), EMBEDDING):
            x, captured = run_compared_block(stage, x, self._layout, capture)
            if layer + 1 in starts:
                inputs[layer + 1] = x
            keys_and_values[layer] = captured if layer >= min(starts) else {}
        final = x if self._at is None else jnp.take_along_axis(x, self._read[..., None], axis=1)
        return inputs, keys_and_values, final, self._reducer.start(final, self._padded, self._read)

    def run(self, group: Group) -> list[Float[Array, "pack ... slot"]]:
        """Starts a group's calls, and reads nothing back from the devices."""
        (inputs, _, _, reduce), readout = self._intact, self._model.config.layers
        joints = [self._joints[index] for index in group.joints]
        needed = {variant for joint in joints for variant in joint.variants}
        parts, streams, kept = [], [], []
        for batch in (padded(each, group.batch) for each in batches(group.variants, group.batch)):
            slots = self._edits.slots(batch, group.computed)
            step, x = self._stepping(group, batch, slots), inputs[group.layer]
            x = last_output(run_layers(self._model, x, step, group.layer, readout), x)
            if needed.intersection(batch):
                streams.append(x)
                kept += batch
            if self._each_alone:
                parts.append(self._reduce(last_output(run_layers(self._model, x, step, readout)), slots))
        for joint in joints:
            places = np.array([kept.index(each) for each in joint.variants])
            changed = _gathered(streams, places, packs=len(self._padded))
            parts += joint.measure(Streams(inputs[readout], changed, self._readout, reduce, group.batch))
        return parts

    def _readout(self, x: Array) -> Array:
        return run_compared_block(stages(self._model)[-1], x, self._layout)[0]

    def _stepping(self, group: Group, batch: list[int], slots: np.ndarray | None) -> Callable[..., Any]:
        """The step of the layer loop for one batch of variants."""
        on_device, keys_and_values = jax.device_put(slots), self._intact[1]

        def step(layer: int, stage: Stage, x: Array) -> tuple[Array, Captured]:
            tails = None if slots is None else Tails(keys_and_values[layer], on_device)
            options = {
                "tails": tails,
                "variants": len(batch) * (layer == group.layer),
                "in_order": self._in_order,
            }
            run = partial(run_compared_block, stage, x, self._layout, **options)
            edits = self._edits.edits(
                batch, layer, slots, lambda site, made: run((site,), edits=made)[1][site]
            )
            return run(edits=edits)

        return step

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

    def store(self, group: Group, columns: np.ndarray, results: np.ndarray, joint_results: list) -> None:
        """Writes the `columns` that `run` gave into the arrays that `run_sweep` returns."""
        texts, positions, segments = self._edits.texts, self._edits.positions, self._edits.segments
        count, measures = len(self.packs), self._reducer.measures
        for batch in batches(group.variants, group.batch) if self._each_alone else ():
            part, columns = np.split(columns[:count], [measures * group.batch], axis=1)
            slots = self._edits.slots(batch, group.computed) if self._at is None else None
            slots = (self._read[:, None] if slots is None else slots)[:count]
            pack, row, slot = np.broadcast_arrays(np.arange(count)[:, None, None], np.c_[batch], slots)
            real = segments[pack, slot] >= 0
            by_measure = part.reshape(count, measures, group.batch, -1).swapaxes(0, 1)
            values = by_measure[:, :, : len(batch)][:, real]
            if self._reducer.finite and (broken := row[real][~np.isfinite(values).all(0)]).size:
                raise HeadwiseError(
                    f"variant {broken[0]}, from layer {max(group.layer, 0)} on, gave NaN or infinity; "
                    "check the model's weights, and any values that were put in"
                )
            pack, slot = pack[real], slot[real]
            position = positions[pack, slot] if self._at is None else 0
            results[:, texts[pack, slot], row[real], position] = values
        for index in group.joints:
            part, columns = np.split(columns, [self._joints[index].size], axis=1)
            for pack, of_pack in zip(self.packs, part, strict=False):
                for text, slots in pack.slots.items():
                    joint_results[index][text, :, : len(slots)] = of_pack[:, slots]
                    if self._reducer.finite and not np.isfinite(of_pack[:, slots]).all():
                        raise HeadwiseError(
                            f"ablating layer {group.layer} gave NaN or infinity; check the model's weights"
                        )
