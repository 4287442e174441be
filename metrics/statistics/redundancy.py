"""The redundancy score R: the effect of ablating all of a site's units over that of ablating one."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from .intervals import effective_count, ratio_interval
from .prefixes import Prefixes, checked_prefixes, cluster_sums, observations
from .transition import STEP_FACTOR, Transition, late_minus_early, ratio_transition

# Mean effects below these, in bits, are within float32 rounding of zero.
ROUNDING = {"kl": 1e-6, "loss": 1e-5, "token_loss": 1e-5}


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


def redundancy_score(
    effects: Float[np.ndarray, "text ablation length"],
    *,
    prefixes: Prefixes | None = None,
    rounding: float = 1e-6,
    seed: int = 0,
) -> Score:
    """R at each length, with a 95% bootstrap-t interval over texts.

    The ablation axis holds each unit and then `all`; a text is NaN at lengths that it does not
    reach. R is NaN if there is one unit, or the mean single effect is below `rounding`. Texts that
    open alike count once: those that `prefixes` from `shared_prefixes` name, or else those whose effects
    are exactly equal up to that length.
    """
    sizes = _sizes(effects)
    means, bounds = np.full((3, effects.shape[2]), np.nan), np.full((2, effects.shape[2]), np.nan)
    for distinct, lengths in observations(sizes, checked_prefixes(prefixes, effects)):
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
    score = redundancy_score(effects, prefixes=prefixes, rounding=rounding, seed=seed).score
    sums = cluster_sums(_sizes(effects)[:, :2], checked_prefixes(prefixes, effects), clusters)
    return late_minus_early(score, sums, lengths, seed)


def redundancy_transition(
    effects: Float[np.ndarray, "text ablation length"],
    lengths: Sequence[int],
    *,
    prefixes: Prefixes | None = None,
    rounding: float = 1e-6,
    seed: int = 0,
) -> Transition:
    """The verdict on R against `lengths`, from the texts that reach the last of them.

    It leaves out the lengths at which too few texts differ. `prefixes` are as in `redundancy_score`.
    """
    if effects.shape[1] <= 2:
        return Transition(reason="the site has one unit, so there is no R")
    sizes = _sizes(effects)[:, :2]
    reaching = ~np.isnan(sizes[..., -1]).any(1)
    if not reaching.any():
        return Transition(reason="no text has an effect at the longest length")
    sizes, prefixes = sizes[reaching], checked_prefixes(prefixes, effects)[reaching]
    whole, single = means = np.full(sizes.shape[1:], np.nan)
    for distinct, columns in observations(sizes, prefixes):
        means[:, columns] = distinct.mean(0)
    return ratio_transition(
        sizes, lengths, prefixes, usable=(single > rounding) & (whole > 0), factor=STEP_FACTOR, seed=seed
    )
