"""Intervals, most of them bootstraps, over texts or items, in float64 on the host."""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from statistics import NormalDist
from typing import Any

import numpy as np
from jaxtyping import Float
from scipy.special import stdtrit

from .prefixes import Prefixes, observations

DRAWS = 2000
# A bootstrap interval from fewer texts is too unreliable to be worth printing.
MIN_FOR_INTERVAL = 5
# Weights made at once, which bounds memory however many texts there are.
_BLOCK = 2**22
_THREADS = 2
# A change in a log ratio that is smaller than this is the rounding of float32 effects.
_NEGLIGIBLE = 1e-5
_Z = NormalDist().inv_cdf(0.975)


def _resampling_weights(count: int, seed: int) -> Iterator[Float[np.ndarray, "draw text"]]:
    rng = np.random.default_rng(seed)
    step = max(_BLOCK // count, 1)
    for start in range(0, DRAWS, step):
        yield rng.multinomial(count, np.full(count, 1 / count), size=min(step, DRAWS - start)) / count


def bootstrap_means(values: Float[np.ndarray, "text ..."], seed: int) -> Float[np.ndarray, "draw ..."]:
    """Means of resampled texts. Every column sees the same draws; with too few texts they are NaN."""
    if len(values) < MIN_FOR_INTERVAL:
        return np.full((DRAWS, *values.shape[1:]), np.nan)
    flat = values.reshape(len(values), -1).astype(np.float64)
    means = np.concatenate([weights @ flat for weights in _resampling_weights(len(values), seed)])
    return means.reshape(DRAWS, *values.shape[1:])


def widened(draws: Float[np.ndarray, "draw ..."], count: int) -> Float[np.ndarray, "draw ..."]:
    """Bootstrap draws from `count` texts, spread so that their central 95% is as wide as a t interval.

    Plain draws run narrow: they cover 84% of the time with 5 texts, and 92% with 15 (Hesterberg 2015).
    """
    centre, freedom = draws.mean(0), max(count - 1, 1)
    return centre + (draws - centre) * stdtrit(freedom, 0.975) / _Z * math.sqrt(count / freedom)


def mean_draws(values: Float[np.ndarray, " text"], seed: int) -> Float[np.ndarray, " draw"]:
    """Draws of a mean whose central 95% is its interval. Those of the same texts and seed are paired."""
    return widened(bootstrap_means(values, seed), len(values)).clip(values.min(), values.max())


def interval(draws: Float[np.ndarray, "draw ..."]) -> Float[np.ndarray, "2 ..."]:
    """The central 95% of the draws. Those of a plain bootstrap need to be `widened` first."""
    with np.errstate(invalid="ignore"):  # between two infinite draws
        return np.percentile(draws, [2.5, 97.5], axis=0)


def mean_with_interval(
    values: Float[np.ndarray, "text column"], seed: int, prefixes: Prefixes | None = None
) -> tuple[np.ndarray, ...]:
    """For each column: how many texts are not NaN there, their mean, and its 95% interval.

    That is the wider of the t interval and the symmetric bootstrap-t interval, if the latter has a bound.
    It ends within the range of the values, and so within that of the measure.
    With `prefixes`, the mean and the interval count each distinct prefix once.
    """
    mean, low, high = estimates = np.full((3, values.shape[1]), np.nan)

    def estimate(group: tuple[np.ndarray, Any]) -> None:
        distinct, columns = group
        estimates[0, columns] = centre = distinct.mean(0)
        with np.errstate(invalid="ignore"):  # an infinite value
            by_t = ratio_of_means(distinct, np.ones((len(distinct), 1)))[2] - centre
            half = np.fmax(by_t, _studentised_reach(distinct, seed))
        estimates[1:, columns] = np.clip([centre - half, centre + half], distinct.min(0), distinct.max(0))

    with ThreadPoolExecutor(_THREADS) as pool:  # each group draws from a generator of its own
        list(pool.map(estimate, observations(values, prefixes)))
    return (~np.isnan(values)).sum(0), mean, low, high


def share_interval(hits: int, count: int) -> tuple[float, float]:
    """Wilson's 95% interval for a share. Unlike a bootstrap's, it keeps its width at 0 and at 1."""
    centre, half = hits + _Z**2 / 2, _Z * math.sqrt(hits * (count - hits) / count + _Z**2 / 4)
    low, high = (centre - half) / (count + _Z**2), (centre + half) / (count + _Z**2)
    return (0.0 if hits == 0 else low), (1.0 if hits == count else high)  # exactly, whatever the rounding


def studentised_means(
    values: Float[np.ndarray, "text item length"], prefixes: Prefixes, seed: int
) -> Float[np.ndarray, "3 item length"]:
    """The means over distinct prefixes, and the ends of their symmetric bootstrap-t intervals.

    On skewed values that covers more often than the percentile interval. It is NaN if there are too few
    texts, or if so few differ from the rest that it has no bound.
    """
    estimates = np.full((3, *values.shape[1:]), np.nan)
    for distinct, lengths in observations(values, prefixes):
        flat = distinct.reshape(len(distinct), -1)
        mean, half = flat.mean(0), _studentised_reach(flat, seed)
        estimates[..., lengths] = np.reshape([mean, mean - half, mean + half], (3, *distinct.shape[1:]))
    return estimates


def _studentised_reach(values: Float[np.ndarray, "text column"], seed: int) -> Float[np.ndarray, " column"]:
    reach = []
    for block in np.array_split(values - values.mean(0), -(-values.shape[1] * DRAWS // _BLOCK), axis=1):
        shift, squares = bootstrap_means(np.stack([block, block**2], axis=1), seed).swapaxes(0, 1)
        variance = squares - shift**2
        variance[variance < 1e-12 * squares] = 0  # equal values, but for rounding
        with np.errstate(all="ignore"):
            t = np.where(shift == 0, 0, np.abs(shift) / np.sqrt(variance))
            reach.append(np.quantile(t, 0.95, axis=0, method="higher") * block.std(0))
    return np.where(np.isfinite(joined := np.concatenate(reach)), joined, np.nan)


def ratio_interval(
    numerators: Float[np.ndarray, "text column"], denominators: Float[np.ndarray, "text column"], seed: int
) -> Float[np.ndarray, "2 column"]:
    """A 95% interval for the ratio of two means of sizes: a bootstrap-t on its logarithm.

    Each end is that of the symmetric or of the equal-tailed interval, whichever lies further out; with
    very heavy tails either alone covers less. It is NaN if there are too few texts, or if so few are
    above 0 that it has no bound.
    """
    with np.errstate(all="ignore"):
        ratio = numerators.mean(0) / denominators.mean(0)
        x, y = numerators / numerators.mean(0), denominators / denominators.mean(0)
        moments = bootstrap_means(np.stack([x, y, x * x, y * y, x * y], axis=1), seed)
        mean_x, mean_y, xx, yy, xy = moments.swapaxes(0, 1)
        # The delta method's standard deviation. Its factor 1 / √texts cancels in the half-width.
        spread = np.sqrt(np.maximum(xx / mean_x**2 + yy / mean_y**2 - 2 * xy / (mean_x * mean_y), 0))
        shift = np.log(mean_x / mean_y)
        t = np.where(np.abs(shift) < _NEGLIGIBLE, 0, shift / spread)
        t = np.where(np.isnan(t), np.inf, t)  # a draw whose mean is 0
        symmetric = np.quantile(np.abs(t), 0.95, axis=0, method="higher")
        below, above = (np.quantile(side, 0.975, axis=0, method="higher") for side in (t, -t))
        reach = np.stack([-np.maximum(symmetric, below), np.maximum(symmetric, above)])
        log_bounds = reach * (x - y).std(0)
        bounds = ratio * np.exp(log_bounds)
    return np.where((np.isfinite(log_bounds) & np.isfinite(bounds)).all(0), bounds, np.nan)


def ratio_of_means(
    values: Float[np.ndarray, "item column"], scales: Float[np.ndarray, "item #column"]
) -> Float[np.ndarray, "3 column"]:
    """The mean of each column over the mean of `scales`, and the ends of Fieller's (1954) 95% interval.

    A column counts only the items that are not NaN in it. With scales of 1 this is the mean with its t
    interval. The interval is NaN if there are too few items, or if the scales' mean cannot be told from 0.
    """
    is_counted = ~np.isnan(values)
    count = is_counted.sum(0)

    def mean(parts: np.ndarray) -> np.ndarray:
        return np.where(is_counted, parts, 0).sum(0, dtype=np.float64) / count

    with np.errstate(all="ignore"):
        scale = mean(scales)
        ratio, spread = mean(values) / scale, scales - scale
        residuals = values - ratio * scales
        factor = stdtrit(count - 1, 0.975) ** 2 / (count - 1)
        # The interval is ratio + d, for the d at which the mean of residuals − d × scales may be 0.
        square = scale**2 - factor * mean(spread**2)
        linear, constant = factor * mean(residuals * spread), factor * mean(residuals**2)
        reach = np.sqrt(linear**2 + square * constant)
        ends = ratio + np.stack([-linear - reach, -linear + reach]) / square
    return np.vstack([ratio, np.where((count >= MIN_FOR_INTERVAL) & (square > 0), ends, np.nan)])


def log_contrast_draws(
    parts: Float[np.ndarray, "text 2 column"], weights: Float[np.ndarray, " column"], seed: int
) -> Float[np.ndarray, " draw"]:
    """Bootstrap-t draws of the error in Σ weight × log(mean numerator / mean denominator).

    Added to the estimate, their percentiles are its symmetric bootstrap-t interval.
    """
    if len(parts) < MIN_FOR_INTERVAL:
        return np.full(DRAWS, np.nan)
    flat, signed = parts.reshape(len(parts), -1), np.concatenate([weights, -weights])

    def estimates(resamples: Float[np.ndarray, "draw text"]) -> Float[np.ndarray, "2 draw"]:
        means = resamples @ flat
        influences = (signed / means) @ flat.T
        return np.stack([np.log(means) @ signed, np.sqrt((resamples * influences**2).sum(1))])

    with np.errstate(all="ignore"):
        value, spread = estimates(np.full((1, len(flat)), 1 / len(flat)))
        values, spreads = np.hstack([estimates(block) for block in _resampling_weights(len(flat), seed)])
        errors = np.where(np.abs(values - value) < _NEGLIGIBLE, 0, (values - value) * spread / spreads)
    errors[::2] *= -1
    return errors


def effective_count(sizes: Float[np.ndarray, "text ..."]) -> Float[np.ndarray, "..."]:
    """(Σx)² / Σx²: how many texts of equal size would carry the mean as evenly. NaN if all are 0."""
    with np.errstate(invalid="ignore"):
        return np.square(sizes.sum(0)) / np.square(sizes).sum(0)
