"""What every method of patching starts from: checked and aligned pairs, and their batches."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Float

from ....models.decoder import Decoder, check_tokens
from ....models.devices.placement import shards
from ....models.errors import HeadwiseError, parse_choice
from ....models.flat import FlatModel
from ....models.mixers.rotary import outgrown_rotation
from ...engine.batching import batches, padded, pairs_per_call, require_finite, sweep_batch
from ...engine.caching import Cache, for_job
from ...engine.custom_models import check_model
from ...engine.interventions import checked_data
from ...engine.passes import check_texts
from ...engine.scores import Scorer
from ...engine.units import patch_site
from .logit_metrics import LogitMetric, LogitScorer, reads_logits
from .pairs import (
    DIRECTIONS,
    METRICS,
    Aligned,
    PairBatch,
    PairMetric,
    PromptPair,
    Shape,
    align,
    bands,
    equal_lengths_for,
    refusal,
)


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


class PairJob:
    """Pairs and their metric, checked against a model that must offer the sites `taps`."""

    def __init__(
        self,
        model: Decoder,
        pairs: Sequence[PromptPair],
        taps: Sequence[str],
        *,
        bos: int | None,
        direction: str,
        metric: PairMetric,
        data: Mapping[str, Any] | None = None,
        needs_equal: str = "",
    ) -> None:
        self.model, self.direction = model, parse_choice(direction, "direction", DIRECTIONS)
        self.metric = metric if callable(metric) else parse_choice(metric, "metric", METRICS)
        pairs = [PromptPair(pair[0], pair[1]) if metric == "kl" else PromptPair(*pair) for pair in pairs]
        check_texts(model, [prompt for pair in pairs for prompt in pair[:2]], bos)
        if answers := [token for pair in pairs for each in pair[2:] for token in each]:
            check_tokens(answers, model.config)
        check_texts(model, [[*prompt, *pair.further] for pair in pairs for prompt in pair[:2]], bos)
        self.pairs = [align(pair, bos, direction)._replace(number=at) for at, pair in enumerate(pairs)]
        arrays, longest = checked_data(data, len(pairs), "pair"), model.config.longest_short_text
        for number, pair in enumerate(self.pairs):
            if cause := refusal(pair, metric, needs_equal=needs_equal):
                raise HeadwiseError(f"pair {number}: {cause}")
            if longest and min(pair.lengths) <= longest < max(pair.lengths):
                raise HeadwiseError(
                    f"pair {number}: {outgrown_rotation(longest)}, and only one prompt is so long"
                )
        self._of_logits = (
            LogitMetric(metric, arrays, model.unembed, self.pairs)
            if reads_logits(metric, self.pairs)
            else None
        )
        self.flat_model, self.shortcuts = FlatModel.of(model), check_model(model, taps)
        self.bands = partial(bands, self.pairs, self.shortcuts.prefixes and self.shortcuts.tails)

    def cache(self, cache: Cache | None, *options: object) -> Cache | None:
        texts = [tokens for pair in self.pairs for tokens in pair[:4]]
        metric = self._of_logits.name if self._of_logits else self.metric
        return for_job(cache, self.model, texts, metric, self.direction, *options)

    def scorer(self, pairs: Sequence[Aligned], batch: PairBatch, clean: Array) -> Scorer | LogitScorer:
        """`clean` has the clean prompts' final states, from which a KL is taken."""
        if self._of_logits:
            return self._of_logits.scorer(pairs)
        return Scorer.of(str(self.metric), self.model.unembed, clean, batch.answers, batch.foils)

    def calls(self, shape: Shape, band: list[int], size: int, variants: int) -> Iterator[PairCall]:
        """Cuts a band into calls of `size` pairs."""
        for numbers in batches(band, size):
            key = f"{zlib.crc32(repr((numbers, shape)).encode()):08x}-{numbers[0]}"
            yield PairCall(numbers, [self.pairs[each] for each in padded(numbers, size)], variants, key)

    def finite(self, values: np.ndarray) -> np.ndarray:
        if callable(self.metric) and not np.isfinite(values).all():
            raise HeadwiseError(
                "your metric, or its gradient, is NaN or infinite; check its logs and divisions"
            )
        return require_finite(values)

    def result(self, effects: np.ndarray, scores: Float[np.ndarray, "pair 2"]) -> Patched:
        """`scores` are those of the prompt that is patched, and of the donor."""
        self.finite(scores)
        return Patched(effects, *(scores.T[::-1] if self.direction == "restore" else scores.T))


class Patching(PairJob):
    """The arguments that `exact_patches` and `estimated_patches` share, checked."""

    def __init__(
        self,
        model: Decoder,
        pairs: Sequence[PromptPair],
        site: str,
        layers: Sequence[int],
        *,
        is_integrated: bool = False,
        **options: Any,
    ) -> None:
        self.site, self.units = site, patch_site(site)
        if missing := set(layers) - set(self.units.layers_in(model.config)):
            raise HeadwiseError(f"the model has no site {site} in a layer {min(missing)}")
        # The prompts may choose other experts, so such a patch is made where the experts have been summed.
        self.added_at = "ffn_output" if site in ("expert", "routing") else self.units.site
        if site == "expert" and model.config.experts and model.config.experts.own_norms:
            self.added_at = "routed_output"
        taps = [self.added_at, *["experts"] * (site == "expert"), self.units.site]
        super().__init__(model, pairs, taps, needs_equal=equal_lengths_for(site, is_integrated), **options)

    def cache(self, cache: Cache | None, *options: object) -> Cache | None:
        return super().cache(cache, repr(self.units), *options)

    def batches(self, shape: Shape, band: list[int], variants: int, *, passes: int = 1) -> Iterator[PairCall]:
        """Cuts a band into calls that run each pair with about so many `variants`, each `passes` times."""
        config, devices = self.model.config, shards(self.model.unembedding, "batch")
        computed = passes * (shape.tail + shape.prefix // 4)  # each tail copies its prefix's keys and values
        most = pairs_per_call(config, shape.slots, shape.tail)
        size, variants = sweep_batch(
            config, devices, len(band), variants, shape.prefix + shape.tail, computed, most_packs=most
        )
        return self.calls(shape, band, size, variants)
