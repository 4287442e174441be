"""Whether a curve over length steps, changes gradually, or does neither."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import nan
from typing import Literal

import numpy as np
from jaxtyping import Bool, Float

from .intervals import DRAWS, bootstrap_means, interval, log_contrast_draws, widened
from .prefixes import Prefixes, cluster_sums, count_distinct

MIN_TEXTS = 16
MIN_LENGTHS = 4  # a break needs two lengths on each side
STEP_FACTOR = 2.0  # for R and the cooperation ratio
SHORT_BELOW, LONG_FROM = 4, 8  # tokens


@dataclass(frozen=True)
class Transition:
    """For a step, `length` is the first after the jump and `ratio` the jump.

    Otherwise `ratio` is the fitted line's, from end to end. Without a verdict, `reason` says why.
    `from_length` is the shortest length fitted, if shorter ones were left out because the texts open alike.
    `within_factor` says that the change, and any jump, is shown to be smaller than the factor that counts.
    """

    verdict: Literal["step", "gradual", "none"] | None = None
    direction: Literal["up", "down"] | None = None
    length: float = nan
    length_low: float = nan
    length_high: float = nan
    ratio: float = nan
    ratio_low: float = nan
    ratio_high: float = nan
    texts: int = 0
    reason: str = ""
    from_length: float = nan
    within_factor: bool = False


def ratio_transition(
    parts: Float[np.ndarray, "text 2 length"],
    lengths: Sequence[int],
    prefixes: Prefixes,
    *,
    usable: Bool[np.ndarray, " length"],
    factor: float,
    seed: int,
    allows_scatter: bool = False,
) -> Transition:
    """The verdict on a ratio of means, from each text's numerator and denominator at the `usable` lengths.

    Draws resample whole texts, so a length at which few texts differ would seem certain in every draw.
    Such lengths are left out. `allows_scatter` is for ratios with an error of their own at each length.
    """
    distinct = count_distinct(prefixes)
    texts, kept = int(distinct[-1]), usable & (distinct >= MIN_TEXTS)
    if usable.sum() < MIN_LENGTHS:
        reason = f"a verdict needs a score at {MIN_LENGTHS} lengths, not {usable.sum()}"
    elif texts < MIN_TEXTS:
        reason = f"a verdict needs {MIN_TEXTS} texts that reach the longest length, not {texts}"
        if texts < len(parts):
            reason += " (texts that are the same up to there count once)"
    elif kept.sum() < MIN_LENGTHS:
        reason = (
            f"a verdict needs {MIN_LENGTHS} lengths at which {MIN_TEXTS} texts differ, not {kept.sum()}; "
            "the texts open alike"
        )
    else:
        sums = cluster_sums(parts[..., kept], prefixes[:, kept])
        means = np.concatenate([sums.mean(0, keepdims=True), bootstrap_means(sums, seed)])
        with np.errstate(divide="ignore", invalid="ignore"):
            curves = means[:, 0] / means[:, 1]
        fitted = np.asarray(lengths)[kept]
        verdict = fit_transition(
            fitted,
            curves[0],
            curves[1:],
            texts=texts,
            factor=factor,
            scatter=np.random.default_rng(seed) if allows_scatter else None,
        )
        if (kept == usable).all():
            return verdict
        left_out = f"lengths below {fitted[0]} are left out, since under {MIN_TEXTS} texts differ there"
        return replace(verdict, reason=f"{verdict.reason}; {left_out}", from_length=fitted[0].item())
    return Transition(texts=texts, reason=reason)


def late_minus_early(
    ratios: Float[np.ndarray, " length"],
    sums: Float[np.ndarray, "cluster 2 length"],
    lengths: Sequence[int] | np.ndarray,
    seed: int,
) -> tuple[float, Float[np.ndarray, " draw"]]:
    """The length contrast and its draws: the mean log of `ratios` from 8 tokens, minus that below 4.

    `sums` are the ratios' numerators and denominators in each cluster of texts.
    """
    late, early = np.asarray(lengths) >= LONG_FROM, np.asarray(lengths) < SHORT_BELOW
    if not (late.any() and early.any()):
        return np.nan, np.full(DRAWS, np.nan)
    used = late | early
    weights = (late / late.sum() - early / early.sum())[used]
    with np.errstate(divide="ignore", invalid="ignore"):
        contrast = (np.log(ratios[used]) @ weights).item()
        return contrast, contrast + log_contrast_draws(sums[..., used], weights, seed)


def short_and_long_means(
    values: Float[np.ndarray, "text length"], lengths: Sequence[int], prefixes: Prefixes, seed: int
) -> tuple[Float[np.ndarray, " 2"], Float[np.ndarray, "draw 2"]]:
    """The mean of `values` below 4 tokens and that from 8, over distinct prefixes; and their draws."""
    sides = [np.asarray(lengths) < SHORT_BELOW, np.asarray(lengths) >= LONG_FROM]
    if not all(side.any() for side in sides):
        return np.full(2, np.nan), np.full((DRAWS, 2), np.nan)
    sums = cluster_sums(np.stack([values, np.ones_like(values)], axis=1), prefixes)
    totals, counts = np.concatenate([sums.mean(0, keepdims=True), bootstrap_means(sums, seed)]).swapaxes(0, 1)
    means = np.stack([(totals / counts)[:, side].mean(1) for side in sides], axis=1)
    return means[0], widened(means[1:], len(sums))


def _residual(design: np.ndarray, values: np.ndarray) -> np.ndarray:
    basis = np.linalg.qr(design).Q
    return values - basis @ (basis.T @ values)


def _best_jump(design: np.ndarray, y: Float[np.ndarray, "length curve"]) -> tuple[np.ndarray, ...]:
    """Adds a jump to the design at the best break of each curve: (squared error, break, jump)."""
    breaks = np.arange(2, len(y) - 1)
    steps = _residual(design, 1.0 * (np.arange(len(y))[:, None] >= breaks))
    y = _residual(design, y)
    norms = np.square(steps).sum(0)[:, None]
    jumps = steps.T @ y / norms
    errors = np.square(y).sum(0) - np.square(jumps) * norms
    best, curves = errors.argmin(0), np.arange(y.shape[1])
    return errors[best, curves], breaks[best], jumps[best, curves]


def fit_transition(
    lengths: Sequence[int] | np.ndarray,
    curve: Float[np.ndarray, " length"],
    draws: Float[np.ndarray, "draw length"],
    *,
    texts: int,
    factor: float,
    scatter: np.random.Generator | None = None,
) -> Transition:
    """Fits log `curve` on log length as a line, two levels, and a line with a jump; chooses by BIC.

    `draws` are bootstrap replicates of the curve. A change counts if its interval lies wholly
    beyond `factor`, up or down. If the curve strays from its best fit by more than the draws account for,
    `scatter` adds noise of that size to them.
    """
    count = len(lengths)
    if not (np.isfinite(draws) & (draws > 0)).all():
        return Transition(texts=texts, reason="the score is zero or undefined in some resamples of the texts")
    x, y = np.log(lengths), np.log(np.vstack([curve, draws])).T
    level, line = np.ones((count, 1)), np.stack([np.ones(count), x], axis=1)

    def bic(error: float, parameters: int) -> float:
        # The floor makes exact fits tie, so that the simplest one wins.
        return count * np.log(max(error / count, 1e-12)) + parameters * np.log(count)

    designs = {"two levels": level, "a line with a jump": line}
    # Each fit's squared error and parameters. A break costs two: its place and its size.
    errors = {"a line": (np.square(_residual(line, y[:, 0])).sum(), 2)} | {
        name: (_best_jump(design, y[:, :1])[0][0], design.shape[1] + 2) for name, design in designs.items()
    }
    chosen = min(errors, key=lambda name: bic(*errors[name]))
    if scatter is not None:
        error, parameters = errors[chosen]
        excess = error / max(count - parameters, 1) - y[:, 1:].var(1).mean()
        y[:, 1:] += scatter.normal(0, np.sqrt(max(excess, 0)), y[:, 1:].shape)
    fits = {name: _best_jump(design, y) for name, design in designs.items()}

    def judged(change: np.ndarray) -> Transition:
        low, high = np.exp(interval(change[1:])).tolist()
        direction = "up" if low > factor else "down" if high < 1 / factor else None
        ratio = np.exp(change[0]).item()
        return Transition(direction=direction, ratio=ratio, ratio_low=low, ratio_high=high, texts=texts)

    beyond = f"beyond a factor of {factor:g}"
    if chosen in fits and (jump := judged(fits[chosen][2])).direction:
        after = np.asarray(lengths)[fits[chosen][1]]
        low, high = np.percentile(after[1:], [2.5, 97.5], method="inverted_cdf").tolist()
        reason = f"best fit: {chosen}; the jump lies {beyond}"
        return replace(
            jump, verdict="step", length=after[0].item(), length_low=low, length_high=high, reason=reason
        )
    trend = judged(np.polyfit(x, y, 1)[0] * (x[-1] - x[0]))
    if trend.direction:
        return replace(
            trend, verdict="gradual", reason=f"best fit: {chosen}; only the end-to-end ratio lies {beyond}"
        )
    # A jump and a line may cancel from end to end.
    changes = [trend, judged(fits[chosen][2])] if chosen in fits else [trend]
    within = all(each.ratio_low > 1 / factor and each.ratio_high < factor for each in changes)
    reason = f"any change lies within a factor of {factor:g}" if within else f"no change is shown {beyond}"
    return replace(trend, verdict="none", reason=f"best fit: {chosen}; {reason}", within_factor=within)
