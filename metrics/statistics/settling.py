"""How many seeds a comparison needs, and whether it has been settled."""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import special, stats

from .paired import LEVEL, OverSeeds, holm

DIFFERENT, EQUIVALENT, UNDECIDED = "different", "equivalent", "undecided"
FIRST_STAGE = 5  # the fewest seeds whose spread can size a second stage
MOST_SEEDS = 10_000
_COUNTS = np.unique(np.geomspace(2, MOST_SEEDS, 200).round().astype(int))
_SEEDS_THAT_SHOW_A_CONSTANT = 3  # a difference that is the same in every seed has no t test
_LEVEL_OF_ALL_LATER_LOOKS = 0.005


def seeds_for_precision(first_stage: Float[np.ndarray, " seed"], half_width: float) -> int:
    """Stein's (1945) number of seeds in all, at which the 95% interval is no wider than ± `half_width`."""
    values = first_stage[np.isfinite(first_stage)]
    if len(values) < 2:
        return len(first_stage)
    needed = (stats.t.ppf(1 - LEVEL / 2, len(values) - 1) * values.std(ddof=1) / half_width) ** 2
    return max(len(first_stage), math.ceil(min(needed, MOST_SEEDS)))


def level_of_look(look: int) -> float:
    """The level of a study's tests, the `look`th time that it is judged on another number of seeds.

    However many looks there are, and whatever decides their seeds, the levels add up to less than 5.5%.
    """
    return LEVEL if look == 1 else _LEVEL_OF_ALL_LATER_LOOKS / (look * (look - 1))


class Evidence(NamedTuple):
    """What is known of one arm against another."""

    test: OverSeeds  # of the difference, in the seeds that give both a value
    failed: int = 0  # the seeds in which the arm gave no value, as when it diverged
    failed_against: int = 0
    can_be_judged: bool = True


class Ending(NamedTuple):
    p: float
    p_holm: float
    verdict: str
    seeds_needed: float


def settle(comparisons: Sequence[Evidence], margin: float | None, look: int, better: int = 0) -> list[Ending]:
    """Judges one measure's comparisons. `better` is 1 if more of it is better, −1 if less is, or else 0.

    A difference that is shown, and lies within the margin, is equivalent. An arm that failed in any seed
    can only be shown to be worse.
    """
    p, level, endings = np.array([_p(each, better) for each in comparisons]), level_of_look(look), []
    for (test, *failures, can_be_judged), own, corrected in zip(comparisons, p, holm(p), strict=True):
        is_whole = can_be_judged and not any(failures)
        is_constant = test.spread == 0 and test.n >= _SEEDS_THAT_SHOW_A_CONSTANT and test.mean != 0
        verdict, needed = UNDECIDED, math.nan
        if is_whole and margin is not None and _lies_within(test, margin, level):
            verdict = EQUIVALENT
        elif (can_be_judged and corrected < level) or (is_whole and is_constant):
            verdict = DIFFERENT
        elif is_whole and test.spread > 0:
            needed = seeds_for_verdict(test.mean, test.spread, margin, len(p), level_of_look(look + 1))
            needed = np.maximum(needed, test.n + 1)
        endings.append(Ending(own, corrected, verdict, needed))
    return endings


def _p(evidence: Evidence, better: int) -> float:
    """Where one side alone failed, tests that it is worse: by the sign of the failures, or by the rest."""
    test, failed, failed_against, _ = evidence
    if not (failed or failed_against):
        return test.p
    if (failed and failed_against) or not better:
        return math.nan
    rest_agrees = better * test.mean * (failed_against - failed) > 0
    return float(np.fmin(2 * 0.5 ** (failed + failed_against), test.p if rest_agrees else math.nan))


def _lies_within(test: OverSeeds, margin: float, level: float) -> bool:
    """Two one-sided tests. At 5% they ask whether the 90% interval lies within the margin."""
    reach = special.stdtrit(test.freedom, 1 - level) * test.spread / test.n**0.5 if test.freedom else None
    low, high = (test.ci90_low, test.ci90_high) if reach is None else (test.mean - reach, test.mean + reach)
    return -margin < low and high < margin


@cache
def _quantiles(share: float) -> np.ndarray:
    return special.stdtrit(_COUNTS - 1, share)


def seeds_for_verdict(
    difference: float, spread: float, margin: float | None, comparisons: int, level: float = LEVEL
) -> float:
    """The seeds that would give a verdict at `level` about 80% of the time, if the estimates are true.

    NaN if that is more than `MOST_SEEDS`.
    """
    error = spread / np.sqrt(_COUNTS)
    settles = (_quantiles(1 - level / 2 / comparisons) + _quantiles(0.8)) * error < abs(difference)
    if margin is not None:
        room = (margin - np.array([[difference], [-difference]])) / error - _quantiles(1 - level)
        settles |= special.stdtr(_COUNTS - 1, room).sum(0) - 1 > 0.8
    return _COUNTS[settles.argmax()].item() if settles.any() else math.nan
