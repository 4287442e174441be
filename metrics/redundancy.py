"""The redundancy score R: the effect of ablating all of a site's units over that of ablating one."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from ..models.errors import HeadwiseError
from .prefixes import Prefixes, all_distinct, cluster_sums, observations
from .statistics import DRAWS, effective_count, log_contrast_draws, ratio_interval
from .transition import Transition, ratio_transition

# Mean effects below these, in bits, are within float32 rounding of zero.
ROUNDING = {"kl": 1e-6, "loss": 1e-5, "token_loss": 1e-5}
STEP_FACTOR = 2.0


class Score(NamedTuple):
    texts: Int[np.ndarray, " length"]
    score: Float[np.ndarray, " length"]
    ci_low: Float[np.ndarray, " length"]
    ci_high: Float[np.ndarray, " length"]
    score_max: Float[np.ndarray, " length"]
    numerator: Float[np.ndarray, " length"]
    denominator: Float[np.ndarray, " length"]


class Support(NamedTuple):
    """How much evidence stands behind R at each length."""

    distinct_prefixes: Int[np.ndarray, " length"]
    effective_texts: Float[np.ndarray, " length"]  # of the numerator or the denominator, whichever has fewer


def _sizes(effects: Float[np.ndarray, "text ablation length"]) -> Float[np.ndarray, "text 3 length"]:
    """For each text: the effect of all units, the mean single effect, and the largest."""
    size = np.abs(effects, dtype=np.float64)
    return np.stack([size[:, -1], size[:, :-1].mean(1), size[:, :-1].max(1)], axis=1)


def _checked(prefixes: Prefixes | None, effects: np.ndarray) -> Prefixes:
    shape = (len(effects), effects.shape[2])
    if prefixes is None:
        return all_distinct(*shape)
    if np.shape(prefixes) != shape:
        raise HeadwiseError(
            f"prefixes must be shared_prefixes(texts, lengths), of shape {shape} like the effects' texts "
            "and lengths"
        )
    return np.asarray(prefixes)


def redundancy_score(
    effects: Float[np.ndarray, "text ablation length"],
    *,
    prefixes: Prefixes | None = None,
    rounding: float = 1e-6,
    seed: int = 0,
) -> Score:
    """R at each length, with a 95% bootstrap-t interval over texts.

    The ablation axis holds each unit and then `all`; a text is NaN at lengths that it does not
    reach. R is NaN if there is one unit, or the mean single effect is below `rounding`. With
    `prefixes` from `shared_prefixes`, texts that open alike count once; without, all are independent.
    """
    sizes = _sizes(effects)
    means, bounds = np.full((3, effects.shape[2]), np.nan), np.full((2, effects.shape[2]), np.nan)
    for distinct, lengths in observations(sizes, _checked(prefixes, effects)):
        means[:, lengths] = distinct.mean(0)
        bounds[:, lengths] = ratio_interval(distinct[:, 0], distinct[:, 1], seed)
    whole, single, largest = means
    defined = np.where((single > rounding) & (effects.shape[1] > 2), 1.0, np.nan)
    low, high = bounds * defined
    score, score_max = whole / (single * defined), whole / (largest * defined)
    return Score((~np.isnan(sizes.sum(1))).sum(0), score, low, high, score_max, whole, single)


def score_support(effects: Float[np.ndarray, "text ablation length"], prefixes: Prefixes) -> Support:
    support = Support(np.zeros(effects.shape[2], int), np.full(effects.shape[2], np.nan))
    for distinct, lengths in observations(_sizes(effects), prefixes):
        support.distinct_prefixes[lengths] = len(distinct)
        support.effective_texts[lengths] = effective_count(distinct[:, :2]).min(0)
    return support


def length_contrast(
    effects: Float[np.ndarray, "text ablation length"],
    lengths: Sequence[int],
    *,
    prefixes: Prefixes | None = None,
    clusters: Int[np.ndarray, " text"] | None = None,
    rounding: float = 1e-6,
    seed: int = 0,
) -> tuple[float, Float[np.ndarray, " draw"]]:
    """Mean log R at 8 tokens and more, minus that below 4, and its bootstrap draws.

    This is the one contrast on which models and arms are compared. With the same `clusters` of texts
    and the same seed, the draws of two models are paired. Every text must reach every length.
    """
    late, early = np.asarray(lengths) >= 8, np.asarray(lengths) < 4
    if not (late.any() and early.any()):
        return np.nan, np.full(DRAWS, np.nan)
    used = late | early
    weights = (late / late.sum() - early / early.sum())[used]
    score = redundancy_score(effects, prefixes=prefixes, rounding=rounding, seed=seed).score
    sums = cluster_sums(_sizes(effects)[:, :2], _checked(prefixes, effects), clusters)
    with np.errstate(divide="ignore", invalid="ignore"):
        contrast = (np.log(score[used]) @ weights).item()
        return contrast, contrast + log_contrast_draws(sums[..., used], weights, seed)


def redundancy_transition(
    effects: Float[np.ndarray, "text ablation length"],
    lengths: Sequence[int],
    *,
    prefixes: Prefixes | None = None,
    rounding: float = 1e-6,
    seed: int = 0,
) -> Transition:
    """The verdict on R against `lengths`, from the texts that reach the last of them.

    With `prefixes` from `shared_prefixes`, it leaves out the lengths at which too few texts differ.
    """
    if effects.shape[1] <= 2:
        return Transition(reason="the site has one unit, so there is no R")
    sizes = _sizes(effects)[:, :2]
    reaching = ~np.isnan(sizes[..., -1]).any(1)
    if not reaching.any():
        return Transition(reason="no text has an effect at the longest length")
    sizes, prefixes = sizes[reaching], _checked(prefixes, effects)[reaching]
    whole, single = means = np.full(sizes.shape[1:], np.nan)
    for distinct, columns in observations(sizes, prefixes):
        means[:, columns] = distinct.mean(0)
    return ratio_transition(
        sizes, lengths, prefixes, usable=(single > rounding) & (whole > 0), factor=STEP_FACTOR, seed=seed
    )
