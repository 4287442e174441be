"""What every method of patching starts from: checked and aligned pairs, and their batches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ....models.decoder import Decoder
from ....models.devices.placement import shards
from ....models.errors import HeadwiseError
from ....models.mixers.rotary import outgrown_rotation
from ...engine.batching import batches, even_split, padded, require_finite, token_bytes, tokens_per_call
from ...engine.caching import Cache, for_job
from ...engine.custom_models import check_model
from ...engine.flat import FlatModel
from ...engine.passes import check_texts
from .pairs import DIRECTIONS, Aligned, PromptPair, Shape, align
from .scores import METRICS
from .sites import PatchSite, layers_with, patch_site, unit_count


class Patched(NamedTuple):
    """An effect is the metric with the patch, minus that of the run that was patched.

    It is NaN at a position that a pair lacks, or whose token has no counterpart in the other prompt.
    """

    effects: Float[np.ndarray, "pair ..."]
    clean: Float[np.ndarray, " pair"]  # the metric of the intact runs
    corrupted: Float[np.ndarray, " pair"]


def refusal(pair: Aligned, site: str, metric: str, *, is_integrated: bool = False) -> str | None:
    """Why this pair cannot be patched so, if it cannot."""
    if pair.patched == pair.donor:
        return "the two prompts have the same tokens, so there is nothing to patch"
    if metric != "kl" and not pair.answer:
        return f"{metric} needs an answer"
    if metric == "logit-diff":
        if (counts := (len(pair.answer), len(pair.foil))) != (1, 1):
            return (
                f"logit-diff needs an answer and a foil of one token each, and they have {counts[0]} and "
                f"{counts[1]}; --metric log-prob scores a whole answer"
            )
        if pair.answer == pair.foil:
            return "the answer and the foil are the same token"
    if pair.is_equal:
        return None
    lengths = f"the prompts differ in length, by {abs(len(pair.patched) - len(pair.donor))},"
    if not pair.suffix:
        return f"{lengths} and end in different tokens, so none can be aligned; end both with the same word"
    if is_integrated or site == "pattern":
        return f"{lengths} and {'integrated gradients' if is_integrated else 'patterns'} need equal lengths"
    return None


@dataclass(frozen=True)
class Setting:
    model: Decoder
    pairs: list[Aligned]
    site: PatchSite
    metric: str
    direction: str
    is_custom: bool

    @staticmethod
    def checked(
        model: Decoder,
        pairs: Sequence[PromptPair],
        site: str,
        layers: Sequence[int],
        *,
        bos: int | None,
        direction: str,
        metric: str,
        is_integrated: bool = False,
        other_taps: Sequence[str] = (),
    ) -> "Setting":
        if direction not in DIRECTIONS or metric not in METRICS:
            raise HeadwiseError(
                f"the direction is one of {', '.join(DIRECTIONS)} and the metric one of "
                f"{', '.join(METRICS)}; not {direction!r} and {metric!r}"
            )
        place = patch_site(site)
        if missing := set(layers) - set(layers_with(model.config, place)):
            raise HeadwiseError(f"the model has no site {site} in a layer {min(missing)}")
        pairs = [PromptPair(*pair) for pair in pairs]
        if metric == "kl":
            pairs = [PromptPair(*pair[:2]) for pair in pairs]
        check_texts(model, [prompt for pair in pairs for prompt in pair[:2]], bos)
        if answers := [each for pair in pairs for each in pair[2:] if len(each)]:
            check_texts(model, answers, None)
        check_texts(model, [[*prompt, *pair.answer[:-1]] for pair in pairs for prompt in pair[:2]], bos)
        aligned = [align(pair, bos, direction) for pair in pairs]
        for number, pair in enumerate(aligned):
            if cause := refusal(pair, site, metric, is_integrated=is_integrated):
                raise HeadwiseError(f"pair {number}: {cause}")
            if (longest := model.config.longest_short_text) and min(pair.lengths) <= longest < max(
                pair.lengths
            ):
                raise HeadwiseError(
                    f"pair {number}: {outgrown_rotation(longest)}, and only one prompt is so long"
                )
        is_custom = check_model(model, [place.tap, *place.reads, *other_taps])
        return Setting(model, aligned, place, metric, direction, is_custom)

    @cached_property
    def flat_model(self) -> FlatModel:
        return FlatModel.of(self.model)

    @property
    def unit_count(self) -> int:
        return unit_count(self.model.config, self.site)

    def cache(self, cache: Cache | None, *options: object) -> Cache | None:
        texts = [tokens for pair in self.pairs for tokens in pair[:4]]
        return for_job(cache, self.model, texts, repr((self.site, self.metric, self.direction)), *options)

    def rows_per_call(self, shape: Shape) -> int:
        """How many tails one device takes at once. Each has a copy of its prefix's keys and values."""
        tokens = tokens_per_call(self.model.config, shape.prefix + shape.tail)
        return max(tokens // (shape.tail + shape.prefix // 4), 1)

    def batches(
        self, shape: Shape, band: list[int], variants: int
    ) -> Iterator[tuple[list[int], list[Aligned]]]:
        """Yields a band's pairs for calls with so many `variants`: their numbers, and the padded batch."""
        config, devices = self.model.config, shards(self.model.unembedding, "batch")
        tokens = tokens_per_call(config, shape.slots)
        change = max(config.ffn_width, config.heads * shape.slots, 2 * config.width * _choices(self.model))
        kept = 4 * config.layers * (2 * config.width * shape.slots + change * shape.tail)  # of the intact run
        most = min(
            tokens // shape.slots,
            self.rows_per_call(shape) // variants,
            2 * tokens * token_bytes(config, shape.slots) // kept,
        )
        size = devices * even_split(-(-len(band) // devices), most)
        for numbers in batches(band, size):
            yield numbers, [self.pairs[each] for each in padded(numbers, size)]

    def result(self, effects: np.ndarray, scores: Float[np.ndarray, "pair 2"]) -> Patched:
        """`scores` are those of the prompt that is patched, and of the donor."""
        require_finite(scores)
        return Patched(effects, *(scores.T[::-1] if self.direction == "restore" else scores.T))


def _choices(model: Decoder) -> int:
    return model.config.experts.top_k if model.config.experts else 0
