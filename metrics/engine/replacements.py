"""What an intervention puts in: a given array, the mean over the texts, or another text's or run's value."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, Shaped

from ...models.decoder import Decoder, check_length
from ...models.devices.backend import backend
from ...models.devices.placement import fetch
from ...models.errors import HeadwiseError, parse_choice
from ...models.flat import FlatModel
from ...models.sites import site_axes, unit_shape
from ...models.token_functions import require_each_token_alone, token_shape
from .batching import pack_batches
from .custom_models import check_model
from .interventions import OtherRun, as_numbers, site_layers
from .packing import Pack, Packing, Tokens, canonical_order, stacked
from .passes import check_texts, model_input, run_packs
from .stage import as_edited

REPLACEMENTS = ("zero", "mean", "resample")

# By layer and site. Any axis may have size 1. A key axis comes last, and counts positions, not slots.
# The values of another text or run stay on the devices, so that the host does not wait for them.
Values = Callable[[int, str], Shaped[np.ndarray | Array, "#pack #slot #unit ..."]]


class Setting:
    """What the variants of one sweep share: the model, and the checked texts in their packs.

    With `own_bos`, or if the model needs that, each text has its own BOS, which can be changed in it alone.
    """

    def __init__(
        self, model: Decoder, texts: Sequence[Tokens], bos: int | None, seed: int, *, own_bos: bool = False
    ) -> None:
        check_texts(model, texts, bos)
        self.model, self.bos, self.seed = model, bos, seed
        self.flat_model, self.shortcuts = FlatModel.of(model), check_model(model)
        self.packing = Packing(texts, bos, shares_bos=self.shortcuts.bos and not own_bos)
        self.lengths = np.array([len(text) for text in texts]) + (bos is not None)  # as the model reads them
        self.reach = int(min(np.sort(self.lengths)[-2:]))  # how many positions at least two texts have

    def shape(self, site: str, layer: int) -> tuple[int, ...]:
        """Of a site's value at one position."""
        keys = (int(self.lengths.max()),) if "key" in site_axes(site) else ()
        return (*unit_shape(self.model.config, site, layer), *keys)


class Replacement:
    """The values that go into some sites. Subclasses compute them for one batch of packs at a time."""

    limited = False  # whether it has values only at positions that two texts reach

    def __init__(self, setting: Setting) -> None:
        self.setting = setting
        self.wanted: dict[str, set[int]] = {}  # for each site, the layers

    def use_at(self, site: str, layers: Sequence[int]) -> None:
        """`layers` are of one size."""
        if not self.wanted.get(site, set()).issuperset(layers):
            self._prepare(site, layers[0])
        self.wanted.setdefault(site, set()).update(layers)

    def _prepare(self, site: str, layer: int) -> None:
        """Refuses a site for which it has no values."""
        if "choice" in site_axes(site):
            raise HeadwiseError(
                "another text or run routes its tokens to other experts, so an expert's output can be "
                "replaced only by zero, its mean or an array"
            )

    def varies_by_position(self, site: str) -> bool:
        return True

    def for_packs(self, packs: Sequence[Pack]) -> Values:
        raise NotImplementedError

    def _intact(self, model: Decoder, packs: Sequence[Pack]) -> Iterator[tuple[int, dict[str, Array]]]:
        """Yields each layer's wanted values, in the form of `Values`. Experts' choices come along."""
        sites = dict(self.wanted)
        if "expert_output" in sites:
            sites["experts"] = sites["expert_output"]
        last = max(set().union(*sites.values()))
        layout, keys = model_input(packs)[1], int(self.setting.lengths.max())
        for layer, _, captured in run_packs(model, packs, tuple(sorted(sites)), backend().comparing_kernels):
            values = {site: value for site, value in captured.items() if layer in sites[site]}
            keyed = [site for site in values if "key" in site_axes(site)]
            yield layer, values | {site: as_edited(values[site], site, layout, keys) for site in keyed}
            if layer == last:
                return


@jax.jit
def _donated(values: Array | None, donors: Array, sources: Int[Array, "pack slot"]) -> Array:
    """`values`, or zeros, with those of `donors` put in. `sources` count through their slots; -1 is none."""
    taken = donors.reshape(-1, *donors.shape[2:])[sources]
    is_given = jnp.expand_dims(sources >= 0, range(2, donors.ndim))
    return jnp.where(is_given, taken, 0 if values is None else values)


class Given(Replacement):
    """A number, or an array in the site's own shape with the texts as its batch."""

    def __init__(self, setting: Setting, value: object) -> None:
        super().__init__(setting)
        self._value = np.asarray(value, np.float32)
        self._by_site: dict[str, np.ndarray] = {}

    def _prepare(self, site: str, layer: int) -> None:
        lengths, position_axis = self.setting.lengths, 1 + site_axes(site).index("position")
        shape = [len(lengths), *self.setting.shape(site, layer)]
        shape.insert(position_axis, int(lengths.max()))
        given = (1,) * (len(shape) - self._value.ndim) + self._value.shape
        if len(given) > len(shape) or any(
            size not in (1, full) for size, full in zip(given, shape, strict=True)
        ):
            axes = ", ".join(site_axes(site)).replace("choice", "expert")
            raise HeadwiseError(
                f"a value for {site} must broadcast to [text, {axes}], which is {tuple(shape)}; it has shape "
                f"{self._value.shape}"
            )
        self._by_site[site] = np.moveaxis(self._value.reshape(given), position_axis, 1)

    def varies_by_position(self, site: str) -> bool:
        return self._by_site[site].shape[:2] != (1, 1)

    def for_packs(self, packs: Sequence[Pack]) -> Values:
        def values(_: int, site: str) -> np.ndarray:
            value = self._by_site[site]
            if not self.varies_by_position(site):
                return value
            texts, positions = stacked(packs, "texts"), stacked(packs, "positions")
            return value[texts % value.shape[0], positions % value.shape[1]]

        return values


class Mean(Replacement):
    """The mean over the texts at the same position. An expert's is over the text tokens routed to it."""

    limited = True

    def _prepare(self, site: str, layer: int) -> None:
        """Every site has a mean."""

    def varies_by_position(self, site: str) -> bool:
        return site != "expert_output"

    def for_packs(self, packs: Sequence[Pack]) -> Values:
        def values(layer: int, site: str) -> np.ndarray:
            mean = self._means[layer, site]
            return mean[stacked(packs, "positions")] if self.varies_by_position(site) else mean[None, None]

        return values

    @cached_property
    def _means(self) -> dict[tuple[int, str], np.ndarray]:
        setting, sums, counts = self.setting, {}, {}
        for packs, padded, _ in pack_batches(setting.packing, setting.model):
            for layer, on_device in self._intact(setting.model, padded):
                captured = fetch(on_device)
                for site in self.wanted.keys() & captured.keys():
                    if (key := (layer, site)) not in sums:
                        positions = [setting.lengths.max()] if self.varies_by_position(site) else []
                        sums[key] = np.zeros((*positions, *setting.shape(site, layer)))
                        counts[key] = np.zeros(len(sums[key]))
                    for row, pack in enumerate(packs):
                        self._add(sums[key], counts[key], site, pack, row, captured)
        return {
            key: (total.T / np.maximum(counts[key], 1)).T.astype(np.float32) for key, total in sums.items()
        }

    def _add(
        self, total: np.ndarray, count: np.ndarray, site: str, pack: Pack, row: int, captured: dict
    ) -> None:
        value = captured[site][row]
        if self.varies_by_position(site):
            for slots in pack.slots.values():
                total[: len(slots)] += value[slots]
                count[: len(slots)] += 1
        else:
            in_text = (pack.segments > 0) & (pack.positions >= (self.setting.bos is not None))
            routed = np.eye(len(total))[captured["experts"][row, in_text].ravel()]
            total += routed.T @ value[in_text].reshape(len(routed), -1)
            count += routed.sum(0)


class Resampled(Replacement):
    """At each position, the value in the next text of a seeded cycle that is long enough.

    The texts that reach a position thereby swap their values, and none keeps its own.
    """

    limited = True

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self._cycle = np.random.default_rng(setting.seed).permutation(canonical_order(setting.packing.texts))
        self._places = np.argsort(self._cycle)

    def _donors(self, text: int) -> Iterator[tuple[int, slice]]:
        """Yields the texts that give `text` its values, each with the positions that it fills."""
        lengths, place = self.setting.lengths, self._places[text]
        filled, end = 0, min(lengths[text], self.setting.reach)
        while filled < end:
            place = (place + 1) % len(lengths)
            donor = int(self._cycle[place])
            if (stop := min(lengths[donor], end)) > filled:
                yield donor, slice(filled, stop)
                filled = stop

    def for_packs(self, packs: Sequence[Pack]) -> Values:
        needs = [
            (row, slots[span], donor, span)
            for row, pack in enumerate(packs)
            for text, slots in pack.slots.items()
            for donor, span in self._donors(text)
        ]
        packing, width = self.setting.packing, len(packs[0].tokens)
        size = width - (packing.bos is not None)  # nothing beyond it is needed of a longer donor
        donors = Packing([packing.texts[donor][:size] for *_, donor, _ in needs], packing.bos, size=size)
        values: dict[tuple[int, str], Array] = {}
        for donor_packs, padded, _ in pack_batches(donors, self.setting.model, size=len(packs)):
            sources = np.full((len(packs), width), -1, np.int32)
            for donor_row, donor_pack in enumerate(donor_packs):
                for need, slots in donor_pack.slots.items():
                    row, targets, _, span = needs[need]
                    sources[row, targets] = donor_row * width + slots[span]
            for layer, captured in self._intact(self.setting.model, padded):
                for site, value in captured.items():
                    values[layer, site] = _donated(values.get((layer, site)), value, sources)
        return lambda layer, site: values[layer, site]


class FromRun(Replacement):
    """The values at the same positions of an `OtherRun`."""

    def __init__(self, setting: Setting, run: OtherRun) -> None:
        super().__init__(setting)
        self._model, self._texts = setting.model if run.model is None else run.model, run.texts
        if run.texts is None:
            check_length(int(setting.lengths.max()), self._model.config)
            return
        check_texts(self._model, run.texts, setting.bos)
        lengths = setting.lengths - (setting.bos is not None)
        if len(run.texts) != len(lengths):
            raise HeadwiseError(f"the other run has {len(run.texts)} texts, and this one {len(lengths)}")
        for text, (other, length) in enumerate(zip(run.texts, lengths, strict=True)):
            if len(other) != length:
                raise HeadwiseError(f"text {text} has {length} tokens, but {len(other)} in the other run")

    def _prepare(self, site: str, layer: int) -> None:
        super()._prepare(site, layer)
        if self._model is not self.setting.model:
            if site not in self.wanted:
                check_model(self._model, [site])
            other, config = self._model.config, self.setting.model.config
            if (
                other.vocab_size != config.vocab_size
                or site_layers(other).get(site) != site_layers(config)[site]
                or unit_shape(other, site, layer) != unit_shape(config, site, layer)
            ):
                raise HeadwiseError(
                    f"the other run's model differs in its vocabulary, its layers or its {site}"
                )

    def for_packs(self, packs: Sequence[Pack]) -> Values:
        values = dict(self._intact(self._model, [self._with_other_texts(pack) for pack in packs]))
        return lambda layer, site: values[layer][site]

    def _with_other_texts(self, pack: Pack) -> Pack:
        if self._texts is None:
            return pack
        tokens = pack.tokens.copy()
        for text, slots in pack.slots.items():
            tokens[slots[self.setting.bos is not None :]] = self._texts[text]
        return replace(pack, tokens=tokens)


class Computed(Replacement):
    """What a function makes of the site's value in the changed run itself."""

    def __init__(self, setting: Setting, function: Callable[..., Any]) -> None:
        super().__init__(setting)
        self.function = function

    def _prepare(self, site: str, layer: int) -> None:
        shape = token_shape(self.setting.model.config, site, layer)
        require_each_token_alone(site, self.function, shape, int(self.setting.lengths.max()))


def replacement_for(value: Any, setting: Setting) -> Replacement:
    """What computes an intervention's `value`."""
    if isinstance(value, OtherRun):
        return FromRun(setting, value)
    if callable(value):
        return Computed(setting, value)
    if not isinstance(value, str):
        return Given(setting, as_numbers(value, "a value that is no name, OtherRun or function"))
    if parse_choice(value, "replacement", REPLACEMENTS) == "zero":
        return Given(setting, 0)
    if len(setting.lengths) < 2:
        raise HeadwiseError(f"{value} replacement needs at least two texts")
    return Mean(setting) if value == "mean" else Resampled(setting)
