"""The redundancy score R: the effect of ablating all of a site's units over that of ablating one."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from .statistics import bootstrap_means, by_reach, interval
from .transition import Transition, fit_transition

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


def _sizes(effects: Float[np.ndarray, "text ablation length"]) -> Float[np.ndarray, "text 3 length"]:
    """For each text: the effect of all units, the mean single effect, and the largest."""
    size = np.abs(effects, dtype=np.float64)
    return np.stack([size[:, -1], size[:, :-1].mean(1), size[:, :-1].max(1)], axis=1)


def _resampled_scores(
    sizes: Float[np.ndarray, "text 3 length"], seed: int
) -> Float[np.ndarray, "draw length"]:
    draws = bootstrap_means(sizes[:, :2], seed)
    with np.errstate(divide="ignore", invalid="ignore"):
        return draws[:, 0] / draws[:, 1]


def redundancy_score(
    effects: Float[np.ndarray, "text ablation length"], *, rounding: float = 1e-6, seed: int = 0
) -> Score:
    """R at each length, with a 95% bootstrap interval over texts.

    The ablation axis holds each unit and then `all`; a text is NaN at lengths that it does not
    reach. R is NaN if there is one unit, or the mean single effect is below `rounding`.
    """
    sizes = _sizes(effects)
    present = ~np.isnan(sizes.sum(1))
    means, bounds = np.full((3, effects.shape[2]), np.nan), np.full((2, effects.shape[2]), np.nan)
    for texts, lengths in by_reach(present):
        group = sizes[texts][..., lengths]
        means[:, lengths], bounds[:, lengths] = group.mean(0), interval(_resampled_scores(group, seed))
    whole, single, largest = means
    defined = np.where((single > rounding) & (effects.shape[1] > 2), 1.0, np.nan)
    low, high = bounds * defined
    score, score_max = whole / (single * defined), whole / (largest * defined)
    return Score(present.sum(0), score, low, high, score_max, whole, single)


def length_contrast(
    effects: Float[np.ndarray, "text ablation length"],
    lengths: Sequence[int],
    *,
    rounding: float = 1e-6,
    seed: int = 0,
) -> tuple[float, Float[np.ndarray, " draw"]]:
    """Mean log R at 8 tokens and more, minus that below 4, and its bootstrap draws.

    This is the one contrast on which models and arms are compared. With the same texts in the same
    order and the same seed, the draws of two models are paired. Every text must reach every length.
    """
    late, early = np.asarray(lengths) >= 8, np.asarray(lengths) < 4
    score = redundancy_score(effects, rounding=rounding, seed=seed).score
    with np.errstate(divide="ignore", invalid="ignore"):
        logs = np.log(np.vstack([score, _resampled_scores(_sizes(effects), seed)]))
        contrast = logs[:, late].sum(1) / late.sum() - logs[:, early].sum(1) / early.sum()
    return contrast[0].item(), contrast[1:]


def redundancy_transition(
    effects: Float[np.ndarray, "text ablation length"],
    lengths: Sequence[int],
    *,
    rounding: float = 1e-6,
    seed: int = 0,
) -> Transition:
    """The verdict on R against `lengths`, from the texts that reach the last of them."""
    if effects.shape[1] <= 2:
        return Transition(reason="the site has one unit, so there is no R")
    sizes = _sizes(effects)
    sizes = sizes[~np.isnan(sizes[..., -1]).any(1)]
    if not len(sizes):
        return Transition(reason="no text has an effect at the longest length")
    whole, single, _ = sizes.mean(0)
    usable = (single > rounding) & (whole > 0)
    return fit_transition(
        np.asarray(lengths)[usable],
        whole[usable] / single[usable],
        _resampled_scores(sizes[..., usable], seed),
        texts=len(sizes),
        factor=STEP_FACTOR,
    )
