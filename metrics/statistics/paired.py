"""Tests of paired differences, and correlations."""

from functools import cache
from math import nan
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import optimize, special, stats

from .intervals import ratio_of_means

PERMUTATIONS = 9999
LEVEL = 0.05  # of every test, but those at a study's later looks


class Paired(NamedTuple):
    n: int
    mean: float = nan
    ci_low: float = nan  # the t interval, from 5 items on
    ci_high: float = nan
    p: float = nan  # of the t test, two-sided
    d: float = nan
    t: float = nan
    t_low: float = nan  # the same, from 2 items on
    t_high: float = nan
    p_permutation: float = nan


def paired_test(differences: Float[np.ndarray, " item"], *, seed: int = 0) -> Paired:
    """Whether the mean difference is 0. NaN is left out, and the order of the items changes nothing."""
    values = np.sort(np.asarray(differences, np.float64))
    values = values[~np.isnan(values)]
    if not len(values):
        return Paired(0)
    result = Paired(len(values), *ratio_of_means(values[:, None], np.ones((len(values), 1)))[:, 0].tolist())
    if len(values) < 2:
        return result
    # With one sample this flips signs, in every way if there are few enough.
    flips = stats.permutation_test(
        (values,),
        np.mean,
        permutation_type="samples",
        n_resamples=PERMUTATIONS,
        batch=max(2**22 // len(values), 1),
        rng=seed,
    )
    result = result._replace(p_permutation=float(flips.pvalue))
    if np.ptp(values) <= 1e-9 * np.abs(values).max():  # no spread, so no t
        return result
    test: Any = stats.ttest_1samp(values, 0)
    low, high = test.confidence_interval()
    return result._replace(
        p=float(test.pvalue),
        d=result.mean / values.std(ddof=1).item(),
        t=float(test.statistic),
        t_low=float(low),
        t_high=float(high),
    )


class OverSeeds(NamedTuple):
    n: int
    mean: float = nan
    ci_low: float = nan  # a t interval: a bootstrap of 3 seeds is wrong a quarter of the time
    ci_high: float = nan
    p: float = nan
    detectable: float = nan  # the smallest true mean that the test would find 80% of the time
    ci90_low: float = nan
    ci90_high: float = nan
    spread: float = nan  # the standard deviation over seeds
    freedom: int = 0  # the degrees of freedom of that


def over_seeds(values: Float[np.ndarray, " seed"], first_stage: int | None = None) -> OverSeeds:
    """A measure's mean over training seeds, or that of a difference within seed. NaN is left out.

    If the `first_stage` of seeds chose how many there are, the spread is theirs alone (Stein 1945).
    """
    values = np.asarray(values, np.float64)
    values, first = (each[np.isfinite(each)] for each in (values, values[:first_stage]))
    count = len(values)
    if len(first) < 2:
        return OverSeeds(count, values.mean().item() if count else nan)
    mean, spread = values.mean().item(), first.std(ddof=1).item()
    error, freedom = spread / count**0.5, len(first) - 1
    if error <= 1e-12 * abs(mean):
        return OverSeeds(count, mean, mean, mean, ci90_low=mean, ci90_high=mean, spread=0)
    (critical, shift), one_sided = _t_thresholds(freedom), float(special.stdtrit(freedom, 1 - LEVEL))
    p = float(2 * special.stdtr(freedom, -abs(mean) / error))
    wide, narrow = ((mean - each * error, mean + each * error) for each in (critical, one_sided))
    return OverSeeds(count, mean, *wide, p, shift * error, *narrow, spread, freedom)


@cache
def _t_thresholds(freedom: int) -> tuple[float, float]:
    """The critical t, and the noncentrality at which it is passed 80% of the time."""
    critical = float(stats.t.ppf(0.975, freedom))
    shift: Any = optimize.brentq(lambda shift: stats.nct.sf(critical, freedom, shift) - 0.8, 0, 2 * critical)
    return critical, shift


def holm(p: Float[np.ndarray, " test"]) -> Float[np.ndarray, " test"]:
    """Holm's step-down correction. A NaN is no test."""
    order = np.argsort(p)[: np.isfinite(p).sum()]
    corrected = np.full(len(p), np.nan)
    corrected[order] = np.minimum(np.maximum.accumulate(p[order] * np.arange(len(order), 0, -1)), 1)
    return corrected


class Correlation(NamedTuple):
    n: int
    r: float = nan  # Pearson's, with Fisher's interval
    ci_low: float = nan
    ci_high: float = nan
    p: float = nan
    rho: float = nan  # Spearman's


def correlation(x: Float[np.ndarray, " item"], y: Float[np.ndarray, " item"]) -> Correlation:
    """Over the items that have both values. Empty for fewer than 4, or if either is constant."""
    both = np.isfinite(x) & np.isfinite(y)
    x, y = x[both], y[both]
    if len(x) < 4 or any(np.ptp(each) <= 1e-9 * np.abs(each).max() for each in (x, y)):
        return Correlation(len(x))
    test: Any = stats.pearsonr(x, y)
    ranks: Any = stats.spearmanr(x, y)
    figures = (test.statistic, *test.confidence_interval(), test.pvalue, ranks.statistic)
    return Correlation(len(x), *map(float, figures))
