"""A ladder repeats each comparison at several sizes: the gap at each, their mean, and their slope."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from ...metrics.statistics.settling import UNDECIDED
from ...models.errors import HeadwiseError
from .arms import Arm, Comparison
from .verdicts import short_verdict

_KEYS = ["arm", "against", "measure"]


class Ladder(NamedTuple):
    """Its comparisons are between kinds of arm, and it turns them into weights on the arms."""

    against: str  # the field of the budget in which its sizes are counted
    sizes: Mapping[str, int]  # the baseline's, by name
    arms: Sequence[Arm]

    def checked(self) -> "Ladder":
        if len(set(self.sizes.values()) - {0}) < len(self.sizes):
            sizes = ", ".join(f"{name} has {size:,}" for name, size in self.sizes.items())
            raise HeadwiseError(
                f"ladder: each size needs another count of {self.against}, above 0, but {sizes}; change the "
                "sizes, or ladder.against"
            )
        return self

    def _weighted(self, comparison: Comparison, shares: Mapping[str, float]) -> Comparison:
        weights = {
            arm.name: comparison.weights[arm.kind] * shares[arm.size]
            for arm in self.arms
            if arm.kind in comparison.weights and arm.size in shares
        }
        return comparison._replace(weights=weights)

    def mean(self, comparison: Comparison) -> Comparison:
        return self._weighted(comparison, dict.fromkeys(self.sizes, 1 / len(self.sizes)))

    def slope(self, comparison: Comparison) -> Comparison:
        """Least squares of the gap on the doublings of size, which is a weighted sum of the gaps."""
        doublings = np.log2(list(self.sizes.values()))
        doublings -= doublings.mean()
        shares = doublings / np.sum(doublings**2)
        return self._weighted(comparison, dict(zip(self.sizes, shares.tolist(), strict=True)))

    def tables(
        self, comparisons: Sequence[Comparison], judge: Callable[[Sequence[Comparison]], pd.DataFrame]
    ) -> dict[str, pd.DataFrame]:
        """Returns `ladder` and `slopes`. `judge` gives the rows of `differences` for some comparisons."""
        gaps = judge([self._weighted(each, {size: 1}) for each in comparisons for size in self.sizes])
        gaps.insert(len(_KEYS), "size", np.resize(list(self.sizes), len(gaps)))
        gaps.insert(len(_KEYS) + 1, self.against, gaps["size"].map(self.sizes))
        endings = gaps.assign(ending=list(map(short_verdict, gaps.itertuples()))).groupby(_KEYS, sort=False)
        holds = (endings.ending.nunique() == 1) & (endings.verdict.first() != UNDECIDED)
        slopes = judge(list(map(self.slope, comparisons))).rename(columns={"difference": "slope"})
        slopes = slopes[[*_KEYS, "n", "slope", "ci_low", "ci_high", "p", "p_holm", "primary", "reason"]]
        slopes = slopes.round(dict.fromkeys(("slope", "ci_low", "ci_high"), 12))  # equal gaps then give 0
        return {
            "ladder": gaps,
            "slopes": slopes.assign(per_doubling_of=self.against, holds=holds.to_numpy()),
        }
