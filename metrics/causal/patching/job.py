"""What every method of patching starts from: checked and aligned pairs, and their batches."""

import zlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ....models.decoder import Decoder
from ....models.devices.placement import shards
from ....models.errors import HeadwiseError, parse_choice
from ....models.mixers.rotary import outgrown_rotation
from ...engine.batching import batches, padded, pairs_per_call, require_finite, sweep_batch
from ...engine.caching import Cache, for_job
from ...engine.custom_models import check_model
from ...engine.flat import FlatModel
from ...engine.passes import check_texts
from ...engine.units import patch_site
from .pairs import DIRECTIONS, METRICS, Aligned, PromptPair, Shape, align, bands, refusal


class Patched(NamedTuple):
    """An effect is the metric with the patch, minus that of the run that was patched.

    It is NaN at a position that a pair lacks, or whose token has no counterpart in the other prompt.
    """

    effects: Float[np.ndarray, "pair ..."]
    clean: Float[np.ndarray, " pair"]  # the metric of the intact runs
    corrupted: Float[np.ndarray, " pair"]


class PairCall(NamedTuple):
    numbers: list[int]
    pairs: list[Aligned]  # padded to the size of a call
    variants: int  # in a call
    key: str  # names it in a cache


class Patching:
    """The arguments that `exact_patches` and `estimated_patches` share, checked."""

    def __init__(
        self,
        model: Decoder,
        pairs: Sequence[PromptPair],
        site: str,
        layers: Sequence[int],
        *,
        bos: int | None,
        direction: str,
        metric: str,
        is_integrated: bool = False,
    ) -> None:
        self.model, self.units = model, patch_site(site)
        self.direction = parse_choice(direction, "direction", DIRECTIONS)
        self.metric = parse_choice(metric, "metric", METRICS)
        if missing := set(layers) - set(self.units.layers_in(model.config)):
            raise HeadwiseError(f"the model has no site {site} in a layer {min(missing)}")
        pairs = [PromptPair(*pair[: 2 if metric == "kl" else None]) for pair in pairs]
        check_texts(model, [prompt for pair in pairs for prompt in pair[:2]], bos)
        if answers := [each for pair in pairs for each in pair[2:] if len(each)]:
            check_texts(model, answers, None)
        check_texts(model, [[*prompt, *pair.answer[:-1]] for pair in pairs for prompt in pair[:2]], bos)
        self.pairs, longest = [align(pair, bos, direction) for pair in pairs], model.config.longest_short_text
        for number, pair in enumerate(self.pairs):
            if cause := refusal(pair, site, metric, is_integrated=is_integrated):
                raise HeadwiseError(f"pair {number}: {cause}")
            if longest and min(pair.lengths) <= longest < max(pair.lengths):
                raise HeadwiseError(
                    f"pair {number}: {outgrown_rotation(longest)}, and only one prompt is so long"
                )
        # The prompts may choose other experts, so such a patch is made where the experts have been summed.
        self.added_at = "ffn_output" if site in ("expert", "routing") else self.units.site
        if site == "expert" and model.config.experts and model.config.experts.own_norms:
            self.added_at = "routed_output"
        taps = [self.added_at, *["experts"] * (site == "expert"), self.units.site]
        self.flat_model, self.shortcuts = FlatModel.of(model), check_model(model, taps)
        self.bands = partial(bands, self.pairs, self.shortcuts.prefixes and self.shortcuts.tails)

    def cache(self, cache: Cache | None, *options: object) -> Cache | None:
        texts = [tokens for pair in self.pairs for tokens in pair[:4]]
        return for_job(cache, self.model, texts, repr((self.units, self.metric, self.direction)), *options)

    def batches(self, shape: Shape, band: list[int], variants: int, *, passes: int = 1) -> Iterator[PairCall]:
        """Cuts a band into calls that run each pair with about so many `variants`, each `passes` times."""
        config, devices = self.model.config, shards(self.model.unembedding, "batch")
        computed = passes * (shape.tail + shape.prefix // 4)  # each tail copies its prefix's keys and values
        most = pairs_per_call(config, shape.slots, shape.tail)
        size, variants = sweep_batch(
            config, devices, len(band), variants, shape.prefix + shape.tail, computed, most_packs=most
        )
        for numbers in batches(band, size):
            key = f"{zlib.crc32(repr((numbers, shape)).encode()):08x}-{numbers[0]}"
            yield PairCall(numbers, [self.pairs[each] for each in padded(numbers, size)], variants, key)

    def result(self, effects: np.ndarray, scores: Float[np.ndarray, "pair 2"]) -> Patched:
        """`scores` are those of the prompt that is patched, and of the donor."""
        require_finite(scores)
        return Patched(effects, *(scores.T[::-1] if self.direction == "restore" else scores.T))
