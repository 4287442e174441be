"""What stands in for an ablated unit: zero, its mean over the texts, or its value in another text."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import numpy as np

from ...models.decoder import Decoder
from ...models.errors import HeadwiseError
from ...models.placement import fetch
from ..ablations import CUT_AT
from .packing import Pack, Packing, canonical_order
from .passes import captures

REPLACEMENTS = ("zero", "mean", "resample")

Values = dict[int, dict[str, np.ndarray]]  # by layer and site, with slots or positions in front


class Replacement:
    """Gives each pack its stand-in values. Only the means are kept, so memory follows the pack."""

    def __init__(self, kind: str, model: Decoder, packing: Packing, layers: Sequence[int], seed: int) -> None:
        if kind not in REPLACEMENTS:
            raise HeadwiseError(f"unknown replacement {kind!r}; choose from {', '.join(REPLACEMENTS)}")
        lengths = sorted(len(text) for text in packing.texts)
        if kind != "zero" and len(lengths) < 2:
            raise HeadwiseError(f"{kind} replacement needs at least two texts")
        # The longest length at which there is a stand-in.
        self.reach = lengths[-1] if kind == "zero" else lengths[-2]
        self._kind, self._model, self._packing, self._layers, self._seed = kind, model, packing, layers, seed

    def for_pack(self, pack: Pack) -> Callable[[int], dict[str, np.ndarray] | None]:
        """A function from a layer to its values at each slot, or to None for zero."""
        if self._kind == "zero":
            return lambda _: None
        if self._kind == "mean":
            return lambda layer: {site: mean[pack.positions] for site, mean in self._means[layer].items()}
        return self._resampled(pack).__getitem__

    def _zeros(self, width: int, dtype: type) -> Values:
        config = self._model.config
        shapes = dict(zip(CUT_AT, [(config.heads, config.head_size), (config.width,)], strict=True))
        return {
            layer: {site: np.zeros((width, *shape), dtype) for site, shape in shapes.items()}
            for layer in self._layers
        }

    def _intact(self, pack: Pack) -> Iterator[tuple[int, str, np.ndarray]]:
        for layer, captured in zip(
            range(max(self._layers) + 1), captures(self._model, [pack], CUT_AT), strict=False
        ):
            if layer in self._layers:
                yield from ((layer, site, fetch(value)[0]) for site, value in captured.items())

    @cached_property
    def _means(self) -> Values:
        means = self._zeros(self._packing.width, np.float64)
        bos = self._packing.width - self._packing.size
        ends = np.sort([len(text) + bos for text in self._packing.texts])
        reaching = len(ends) - np.searchsorted(ends, np.arange(self._packing.width), side="right")
        for index in range(len(self._packing)):
            pack = self._packing[index]
            for layer, site, value in self._intact(pack):
                for slots in pack.slots.values():
                    means[layer][site][: len(slots)] += value[slots]
        return {
            layer: {
                site: (total.T / np.maximum(reaching, 1)).T.astype(np.float32) for site, total in sums.items()
            }
            for layer, sums in means.items()
        }

    @cached_property
    def _cycle(self) -> np.ndarray:
        return np.random.default_rng(self._seed).permutation(canonical_order(self._packing.texts))

    @cached_property
    def _places(self) -> np.ndarray:
        return np.argsort(self._cycle)

    def _donors(self, text: int) -> Iterator[tuple[int, slice]]:
        """At each position the donor is the next text in a seeded cycle that reaches the position.

        That is a derangement of the texts there. Yields donors with the positions that they fill.
        """
        texts, bos = self._packing.texts, self._packing.width - self._packing.size
        filled, end = 0, min(len(texts[text]), self.reach) + bos
        place = self._places[text]
        while filled < end:
            place = (place + 1) % len(texts)
            donor = int(self._cycle[place])
            if (stop := min(len(texts[donor]) + bos, end)) > filled:
                yield donor, slice(filled, stop)
                filled = stop

    def _resampled(self, pack: Pack) -> Values:
        needs = [
            (slots[span], donor, span)
            for text, slots in pack.slots.items()
            for donor, span in self._donors(text)
        ]
        packing = self._packing
        size = len(pack.tokens) - (packing.bos is not None)  # nothing beyond it is needed of a longer donor
        donors = Packing([packing.texts[donor][:size] for _, donor, _ in needs], packing.bos, size=size)
        values = self._zeros(len(pack.tokens), np.float32)
        for index in range(len(donors)):
            donor_pack = donors[index]
            for layer, site, value in self._intact(donor_pack):
                for need, slots in donor_pack.slots.items():
                    targets, _, span = needs[need]
                    values[layer][site][targets] = value[slots[span]]
        return values
