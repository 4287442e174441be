"""Checks a sweep's variants, and turns any batch of them into the arrays that a compiled stage takes."""

import math
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import groupby
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from ...models.devices.placement import fetch
from ...models.errors import HeadwiseError
from ...models.mixers.scoring import PAIR_SITES, needs_blocks
from ...models.sites import layer_sites
from ...models.token_functions import applied
from .custom_models import require_sites
from .interventions import (
    Intervention,
    OtherRun,
    Variant,
    check_intervention,
    layers_of,
    position_mask,
    site_layers,
    unit_mask,
)
from .packing import Pack, stacked
from .replacements import Computed, Given, Mean, Replacement, Setting, replacement_for
from .stage import ArrayEdit

# A site's value in the rows of a call, once some edits have been made.
ValueAt = Callable[[str, dict[str, list[ArrayEdit]]], Array]


class Change(NamedTuple):
    """An intervention that has been checked against the model and the texts, in layers of one size."""

    site: str
    layers: list[int]
    units: Bool[np.ndarray, "*text unit"]
    positions: Bool[np.ndarray, "text position"] | None  # None: all
    replacement: Replacement
    add: bool

    @property
    def is_computed(self) -> bool:
        return isinstance(self.replacement, Computed)


class SiteUse(NamedTuple):
    """How a sweep uses one site. That fixes its edits' shapes, so that batches share a compilation."""

    replacements: list[Replacement]
    adds: bool
    mask_varies_by_slot: bool  # because it holds only some positions, or other units in each text
    values_vary_by_position: bool


class Variants:
    """A sweep's variants, as lists of changes."""

    def __init__(self, variants: Iterable[Variant], setting: Setting) -> None:
        variants = list(variants) if isinstance(variants, Iterable) else []
        if not variants:
            raise HeadwiseError("a sweep needs a list of variants, each an Intervention or a list of them")
        self.setting, self.site_layers = setting, site_layers(setting.model.config)
        self._replacements: dict[object, tuple[object, Replacement]] = {}
        self._masks: dict[bytes, np.ndarray] = {}
        self._firsts: dict[frozenset[int], np.ndarray] = {}
        lists = [variant if isinstance(variant, Sequence) else [variant] for variant in variants]
        self.changes = [[change for each in variant for change in self._check(each)] for variant in lists]
        by_site: dict[str, list[Change]] = {}
        for change in (change for changes in self.changes for change in changes):
            by_site.setdefault(change.site, []).extend([] if change.is_computed else [change])
        self.sites = {
            site: SiteUse(
                replacements=list(dict.fromkeys(each.replacement for each in changes if not each.add)),
                adds=any(each.add for each in changes),
                mask_varies_by_slot=any(
                    each.positions is not None or each.units.ndim > 1 for each in changes
                ),
                values_vary_by_position=any(each.replacement.varies_by_position(site) for each in changes),
            )
            for site, changes in by_site.items()
        }
        self.some_positions = any(each.positions is not None for changes in self.changes for each in changes)
        require_sites(setting.model, list(self.sites))

    def _check(self, intervention: Intervention) -> Iterator[Change]:
        site, value = check_intervention(intervention).site, intervention.value
        layers = layers_of(intervention, self.setting.model.config, self.site_layers)
        replacement = self._replacement(value)
        positions = self._positions(intervention.positions)
        if site == "expert_output" and isinstance(replacement, Mean) and self.setting.bos is not None:
            # BOS is the same in every text, so it keeps its value, as it does under any other mean.
            after_bos = self._positions(slice(1, None))
            positions = after_bos if positions is None else positions & after_bos
        for shape, alike in groupby(layers, partial(self.setting.shape, site)):
            replacement.use_at(site, alike := list(alike))
            units = unit_mask(intervention, shape[0], len(self.setting.lengths))
            yield Change(site, alike, units, positions, replacement, intervention.add)

    def _replacement(self, value: object) -> Replacement:
        """The same for equal values, so that a mean or another run is computed once."""
        key = value if isinstance(value, str | int | float) else ("object", id(value))
        if isinstance(value, OtherRun):
            key = id(value.model), pickle.dumps(value.texts)
        if key not in self._replacements:  # the value is kept, so that no other object gets its id
            self._replacements[key] = value, replacement_for(value, self.setting)
        return self._replacements[key][1]

    def _positions(self, positions: object) -> np.ndarray | None:
        if positions is None:
            return None
        if (key := pickle.dumps(positions)) not in self._masks:
            self._masks[key] = position_mask(positions, self.setting.lengths.tolist())
        return self._masks[key]

    def edit_bytes(self) -> int:
        """For each token, what edits take beyond an activation: a state, or a value by expert or key."""
        use, slots, of_keys = self.sites.get("expert_output"), self.setting.packing.width, 0
        if self.sites.keys() & PAIR_SITES and needs_blocks(slots, slots):
            of_keys = 4 * 3 * slots * max(layer.heads for layer in self.setting.model.config.each_layer)
        if "state" in self.sites:  # every token's: before the edit, in it and after it
            of_keys += (
                4 * 5 * max(math.prod(self.setting.shape("state", at)) for at in self.site_layers["state"])
            )
        if use is None or not (use.values_vary_by_position or use.mask_varies_by_slot):
            return of_keys
        arrays = use.adds + (use.values_vary_by_position or len(use.replacements) != 1)
        shapes = (self.setting.shape("expert_output", layer) for layer in self.site_layers["expert_output"])
        return of_keys + 4 * arrays * max(map(math.prod, shapes))

    def first_layer(self, variant: int) -> int:
        """Where a variant's own computation starts. One that changes nothing starts at the readout."""
        layers = (layer for change in self.changes[variant] for layer in change.layers)
        return min(layers, default=self.setting.model.config.layers)

    def first_positions(self, variant: int) -> Int[np.ndarray, " text"]:
        """In each text, the first position that a variant changes; or the text's length, if there is none."""
        masks, lengths = [change.positions for change in self.changes[variant]], self.setting.lengths
        if (key := frozenset(map(id, masks))) not in self._firsts:  # variants share their masks
            if not masks or any(mask is None for mask in masks):
                self._firsts[key] = np.zeros_like(lengths)
            else:
                changed = np.any(np.array(masks), axis=0)
                self._firsts[key] = np.where(changed.any(1), changed.argmax(1), lengths)
        return self._firsts[key]

    def first_unknown(self, variant: int) -> tuple[int, int] | None:
        """The text and position from which a variant has no result, for want of a second text there."""
        starts = []
        for change in self.changes[variant]:
            if change.replacement.limited and change.replacement.varies_by_position(change.site):
                text, reach = int(self.setting.lengths.argmax()), self.setting.reach
                beyond = [0] if change.positions is None else np.flatnonzero(change.positions[text, reach:])
                starts += [(text, reach + each) for each in beyond[:1]]
        return min(starts, default=None)


def _in_turns(by_row: list[list[Change]]) -> list[list[tuple[int, Change]]]:
    """One site's changes, with their rows: any arrays, then a function, then arrays again, and so on."""
    turns: dict[int, list[tuple[int, Change]]] = {0: []}
    for row, changes in enumerate(by_row):
        functions = 0
        for change in changes:
            turns.setdefault(2 * functions + change.is_computed, []).append((row, change))
            functions += change.is_computed
    return [turns.get(number, []) for number in range(max(turns) + 1)]


@partial(jax.jit, static_argnums=1)
def _apart(values: Array, variants: int) -> list[Array]:
    return list(values.reshape(-1, variants, *values.shape[1:]).swapaxes(0, 1))


@jax.jit
def _together(by_variant: list[Array]) -> Array:
    return jnp.stack(by_variant, axis=1).reshape(-1, *by_variant[0].shape[1:])


class PackEdits:
    """The slots and edits of any variants, on one batch of packs."""

    def __init__(self, variants: Variants, packs: Sequence[Pack]) -> None:
        self._variants = variants
        self.texts, self.positions, self.segments = (
            stacked(packs, field) for field in ("texts", "positions", "segments")
        )
        self._values = values = cache(lambda replacement: replacement.for_packs(packs))
        # Only where variants of one call put in different values are they gathered on the host.
        self._on_host = cache(lambda replacement, layer, site: fetch(values(replacement)(layer, site)))

    def slots(self, batch: Sequence[int], count: int) -> Int[np.ndarray, "pack variant computed"] | None:
        """`count` slots for each row: those from each text's first change on, and others to fill up.

        None if that is all of them.
        """
        if count == self.texts.shape[1]:
            return None
        firsts = np.stack([self._variants.first_positions(variant)[self.texts] for variant in batch], axis=1)
        unchanged = (self.positions[:, None] < firsts) | (self.segments[:, None] < 0)
        return np.argsort(unchanged, kind="stable")[..., :count].astype(np.int32)

    def edits(
        self, batch: Sequence[int], layer: int, slots: np.ndarray | None, value_at: ValueAt
    ) -> dict[str, list[ArrayEdit]]:
        """One layer's edits: none, or some for each site of the layer that the sweep ever changes.

        A user's function runs here, between calls of the layer, on what `value_at` gives.
        """
        variants, edits = self._variants, {}
        by_row = [[each for each in variants.changes[variant] if layer in each.layers] for variant in batch]
        sites = [site for site, layers in variants.site_layers.items() if layer in layers]
        if 0 <= layer < variants.setting.model.config.layers:
            sites = layer_sites(variants.setting.model.config, layer)
        for site in (site for site in sites if site in variants.sites and any(by_row)):
            turns = _in_turns([[each for each in changes if each.site == site] for changes in by_row])
            for number, changes in enumerate(turns):
                use = variants.sites[site]
                if number % 2:
                    more = [self._computed(changes, value_at(site, edits), len(batch), slots)]
                elif changes or (number == 0 and (use.replacements or use.adds)):
                    more = self._edit(site, layer, changes, len(batch), slots)
                else:
                    continue
                edits[site] = [*edits.get(site, ()), *more]
        return edits

    def _of_row(self, values: np.ndarray, row: int, slots: np.ndarray | None) -> np.ndarray:
        if slots is None or values.shape[:2] == (1, 1):
            return values
        return values[np.arange(len(self.texts))[:, None], slots[:, row]]

    def _region(
        self, change: Change, row: int, slots: np.ndarray | None
    ) -> Bool[np.ndarray, "#pack #slot unit"]:
        units, positions = change.units, change.positions
        region = units[None, None] if units.ndim == 1 else self._of_row(units[self.texts], row, slots)
        if positions is None:
            return region
        return region & self._of_row(positions[self.texts, self.positions], row, slots)[..., None]

    def _computed(
        self, changes: list[tuple[int, Change]], before: Array, rows: int, slots: np.ndarray | None
    ) -> ArrayEdit:
        """The edit that puts in what each row's function makes of its values `before`."""
        packs, computed = len(self.texts), self.texts.shape[1] if slots is None else slots.shape[-1]
        mask = np.zeros((packs, rows, computed, changes[0][1].units.shape[-1]), bool)
        by_row = _apart(before, rows)
        for row, change in changes:
            assert isinstance(change.replacement, Computed)
            new = applied(change.site, change.replacement.function, by_row[row])
            mask[:, row], by_row[row] = (
                self._region(change, row, slots),
                by_row[row] + new if change.add else new,
            )
        return ArrayEdit(mask, rows=(before, _together(by_row)))

    def _edit(
        self, site: str, layer: int, changes: list[tuple[int, Change]], rows: int, slots: np.ndarray | None
    ) -> list[ArrayEdit]:
        """An edit that puts values in; and then, if the sweep ever adds here, one that adds."""
        use, shape = self._variants.sites[site], self._variants.setting.shape(site, layer)
        packs, computed = len(self.texts), self.texts.shape[1] if slots is None else slots.shape[-1]

        def zeros(by_position: bool, *rest: int, dtype: type = np.float32) -> np.ndarray:
            return np.zeros((packs, rows, computed, *rest) if by_position else (1, rows, 1, *rest), dtype)

        dense = use.mask_varies_by_slot or use.values_vary_by_position
        mask = zeros(use.mask_varies_by_slot, shape[0], dtype=bool)
        shift = zeros(dense, *shape) if use.adds else None
        # Variants that all put in the same values share one copy of them.
        one_value = len(use.replacements) == 1 and (slots is None or not use.values_vary_by_position)
        if not one_value:
            value = zeros(dense, *shape)
        elif layer in (only := use.replacements[0]).wanted[site] or isinstance(only, Given):
            value = self._values(only)(layer, site)[:, None]
        else:  # it has no values here, and none are used; these only keep the compiled shape
            value = zeros(only.varies_by_position(site), *shape)[:, :1]
        for row, change in changes:
            region = self._region(change, row, slots)
            entries = region.reshape(*region.shape, *[1] * (len(shape) - 1))
            if shift is not None and not change.add:
                np.copyto(shift[:, row], 0, where=entries)
            if not change.add:
                mask[:, row] |= region
            if change.add or not one_value:
                new = self._of_row(self._on_host(change.replacement, layer, site), row, slots)
                if shift is not None and change.add:
                    shift[:, row] += np.where(entries, new, 0)
                else:
                    np.copyto(value[:, row], new, where=entries)
        return [ArrayEdit(mask, target=value), *([] if shift is None else [ArrayEdit(change=shift)])]
