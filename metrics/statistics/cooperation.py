"""The cooperation ratio: the damage of removing all units, over what their single effects predict."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from .intervals import effective_count, ratio_interval
from .prefixes import Prefixes, all_distinct, checked_prefixes, cluster_sums, observations
from .redundancy import ROUNDING
from .transition import STEP_FACTOR, Transition, late_minus_early, ratio_transition

VERDICTS = ("no effect", "interdependent", "compensating", "mixed", "independent", "undecided")
RATIO_BOUND = 1.5  # a ratio within this factor of 1 counts as additive
SHARE_BOUND = 0.1  # a larger nonadditive share counts as an interaction
SPARE_DAMAGE = 0.1  # of the damage of removing all units
_NO_EFFECT = ROUNDING["kl"]

Bits = Float[np.ndarray, "text length"]


class Cooperation(NamedTuple):
    """Each field has an entry for each length. The last three are means over the texts, in bits."""

    ratio: np.ndarray
    ci_low: np.ndarray
    ci_high: np.ndarray
    nonadditive_share: np.ndarray
    verdict: np.ndarray  # one of `VERDICTS`
    share_low: np.ndarray
    share_high: np.ndarray
    texts: np.ndarray
    distinct_prefixes: np.ndarray
    effective_texts: np.ndarray  # of `kl_all` or `kl_additive`, whichever has fewer
    kl_all: np.ndarray
    kl_additive: np.ndarray
    nonadditive: np.ndarray


def cooperation_ratio(
    kl_all: Bits, kl_additive: Bits, nonadditive: Bits, *, prefixes: Prefixes | None = None, seed: int = 0
) -> Cooperation:
    """The ratio and the nonadditive share at each length, with 95% bootstrap-t intervals, and the verdict.

    The arguments are one layer's of `coalition_sweep`. The ratio is NaN where `kl_additive` is within
    rounding error of 0. `prefixes` are as in `redundancy_score`.
    """
    effects = np.stack([kl_all, kl_additive, nonadditive], axis=1, dtype=np.float64)
    count = effects.shape[-1]
    means, ratio_bounds, share_bounds = (np.full((rows, count), np.nan) for rows in (3, 2, 2))
    distinct_prefixes, effective = np.zeros(count, int), np.full(count, np.nan)
    for distinct, lengths in observations(effects, checked_prefixes(prefixes, effects)):
        means[:, lengths], distinct_prefixes[lengths] = distinct.mean(0), len(distinct)
        effective[lengths] = effective_count(distinct[:, :2]).min(0)
        ratio_bounds[:, lengths] = ratio_interval(distinct[:, 0], distinct[:, 1], seed)
        share_bounds[:, lengths] = ratio_interval(distinct[:, 2], distinct[:, :2].sum(1), seed)

    whole, predicted, unpredicted = means
    no_effect, no_prediction = np.maximum(whole, predicted) < _NO_EFFECT, predicted < _NO_EFFECT
    ratio = whole / np.where(no_prediction, np.nan, predicted)
    share = unpredicted / np.where(no_effect, np.nan, whole + predicted)
    low, high = np.where(no_prediction, np.nan, ratio_bounds)
    # A share that is only rounding error may be 0 in most texts, which leaves its logarithm without bounds.
    is_rounding = (share < _NO_EFFECT) & ~np.isnan(low)
    share_low, share_high = np.where(no_effect, np.nan, np.where(is_rounding, share, share_bounds))
    conditions = [
        no_effect,
        high < 1 / RATIO_BOUND,
        (low > RATIO_BOUND) | no_prediction,
        share_low > SHARE_BOUND,
        (low >= 1 / RATIO_BOUND) & (high <= RATIO_BOUND) & (share_high < SHARE_BOUND),
    ]
    verdict = np.select(conditions, VERDICTS[:-1], VERDICTS[-1])
    texts = (~np.isnan(effects).any(1)).sum(0)
    return Cooperation(
        ratio, low, high, share, verdict, share_low, share_high, texts, distinct_prefixes, effective, *means
    )


def pooled_cooperation(
    kl_all: Bits, kl_additive: Bits, nonadditive: Bits, *, prefixes: Prefixes, seed: int
) -> Cooperation:
    """As `cooperation_ratio`, for the effects summed over all their lengths, so each field has one entry.

    Texts that share their shortest prefix are resampled together. Each must reach every length.
    """
    sums = cluster_sums(np.stack([kl_all, kl_additive, nonadditive], axis=1), prefixes)
    # Scaled to a mean over texts and lengths, which is what the bound for rounding error refers to.
    scaled = sums.sum(-1, keepdims=True) * len(sums) / kl_all.size
    return cooperation_ratio(*scaled.swapaxes(0, 1), prefixes=all_distinct(len(sums), 1), seed=seed)


def _above_rounding(kl_all: Bits, kl_additive: Bits, prefixes: Prefixes) -> tuple[np.ndarray, np.ndarray]:
    """Both effects, [text, 2, length], and the ratio of their means, which is NaN where there is no effect.

    Where only one is within rounding error of 0, it is raised to that bound. The ratio is then a limit, and
    a change to units that stand in for each other perfectly still shows as a step.
    """
    parts = np.stack([kl_all, kl_additive], axis=1, dtype=np.float64)
    means = np.full(parts.shape[1:], np.nan)
    for distinct, lengths in observations(parts, prefixes):
        means[:, lengths] = distinct.mean(0)
    is_rounding, (whole, predicted) = means < _NO_EFFECT, np.maximum(means, _NO_EFFECT)
    return np.where(is_rounding, _NO_EFFECT, parts), np.where(is_rounding.all(0), np.nan, whole / predicted)


def cooperation_transition(
    kl_all: Bits,
    kl_additive: Bits,
    lengths: Sequence[int],
    *,
    prefixes: Prefixes | None = None,
    seed: int = 0,
) -> Transition:
    """The verdict on the ratio against `lengths`, made as `redundancy_transition` makes that on R.

    One thing differs. Each position has its own mean replacement, whose sampling error no resampling of
    the effects can see. So the intervals also allow for the ratio's scatter from length to length.
    """
    reaching = ~np.isnan(kl_all[:, -1])
    if not reaching.any():
        return Transition(reason="the longest length has no effects; a mean needs two texts that reach it")
    prefixes = checked_prefixes(prefixes, np.stack([kl_all, kl_additive], axis=1))[reaching]
    parts, ratios = _above_rounding(kl_all[reaching], kl_additive[reaching], prefixes)
    return ratio_transition(
        parts, lengths, prefixes, usable=~np.isnan(ratios), factor=STEP_FACTOR, seed=seed, allows_scatter=True
    )


def cooperation_contrast(
    kl_all: Bits,
    kl_additive: Bits,
    lengths: Sequence[int],
    *,
    prefixes: Prefixes,
    clusters: Int[np.ndarray, " text"] | None = None,
    seed: int,
) -> tuple[float, Float[np.ndarray, " draw"]]:
    """The ratio's length contrast and its draws, made as `length_contrast` makes R's."""
    parts, ratios = _above_rounding(kl_all, kl_additive, prefixes)
    return late_minus_early(ratios, cluster_sums(parts, prefixes, clusters), lengths, seed)


def spare_units(damage: Float[np.ndarray, "removed length"]) -> Float[np.ndarray, " length"]:
    """The most units that can go for under a tenth of the damage of all, from the mean damage curve."""
    harmless = damage < SPARE_DAMAGE * damage[-1]
    most = (harmless * np.arange(len(damage))[:, None]).max(0)
    return np.where(damage[-1] >= _NO_EFFECT, most, np.nan)
