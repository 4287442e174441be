"""Exact intervals and tests for the share of seeds in which something happens."""

import numpy as np
from jaxtyping import Float
from scipy import stats

from .paired import LEVEL, OverSeeds

FEWEST_SEEDS = 6  # with 5, even a difference in every seed has a p of 0.0625


def _bounds(count: int, seeds: int, level: float) -> tuple[float, float]:
    """Clopper and Pearson's interval, which misses at most that often."""
    low, high = stats.binomtest(count, seeds).proportion_ci(1 - level)
    return float(low), float(high)


def share_of_seeds(values: Float[np.ndarray, " seed"]) -> OverSeeds:
    """The share of ones among zeros and ones. NaN is left out."""
    values = values[np.isfinite(values)]
    if not len(values):
        return OverSeeds(0)
    return OverSeeds(len(values), values.mean().item(), *_bounds(int(values.sum()), len(values), LEVEL))


def difference_in_shares(differences: Float[np.ndarray, " seed"], *, is_pair: bool) -> OverSeeds:
    """The sign test of differences within seed, which for a pair of arms is McNemar's exact test.

    A pair's interval joins exact ones for the shares of seeds that each arm wins, so it is rather wide.
    """
    differences = differences[np.isfinite(differences)].round(12)
    seeds, wins, losses = len(differences), int((differences > 0).sum()), int((differences < 0).sum())
    if not seeds:
        return OverSeeds(0)
    p = float(stats.binomtest(wins, wins + losses).pvalue) if wins + losses else 1.0
    test = OverSeeds(seeds, differences.mean().item(), p=p)
    if not is_pair:
        return test

    def interval(level: float) -> tuple[float, float]:
        won, lost = (_bounds(count, seeds, level / 2) for count in (wins, losses))
        return won[0] - lost[1], won[1] - lost[0]

    (low, high), (low90, high90) = interval(LEVEL), interval(2 * LEVEL)
    return test._replace(ci_low=low, ci_high=high, ci90_low=low90, ci90_high=high90)
