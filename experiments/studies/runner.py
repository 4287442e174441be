"""Which runs a study makes: a search for each arm's rate, its seeds, and any that precision adds."""

import math
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple, Protocol

import numpy as np
import pandas as pd

from ...models.errors import HeadwiseError
from ..runs.result import stacked_by_name
from .trials import Outcome, Trial

_STEPS_BEYOND_AN_EDGE = (1.5, 4)  # the least and the most that a new rate differs by, as a factor


class Execute(Protocol):
    def __call__(self, trials: Sequence[Trial], *, measured: bool) -> dict[Trial, Outcome]: ...


class Grid(NamedTuple):
    rates: Mapping[str, Sequence[float]]  # by arm
    first_seed: int
    seeds: int
    extensions: int  # how many rates a search may add
    controls: Mapping[str, str] = MappingProxyType({})  # arms without rates, and those that they match

    @property
    def size(self) -> int:
        """The number of runs, if no search is extended and no seed is added."""
        trained = sum(len(set(rates)) + self.seeds - 1 for rates in self.rates.values())
        return trained + self.seeds * len(self.controls)


class Runs(NamedTuple):
    chosen: dict[Trial, Outcome]  # each arm's seeds, at its best rate
    searched: dict[Trial, Outcome]  # each arm's first seed, at every rate

    @property
    def crash(self) -> str:
        """The first error that stopped an arm, if any did."""
        return next(filter(None, (each.crash for each in (self.searched | self.chosen).values())), "")

    def table(self) -> pd.DataFrame:
        return pd.DataFrame(trial.columns | outcome.measures for trial, outcome in self.chosen.items())

    def search_table(self) -> pd.DataFrame:
        return pd.DataFrame(
            trial.columns | {"validation_loss": outcome.validation_loss, "chosen": trial in self.chosen}
            for trial, outcome in self.searched.items()
        )

    def stacked(self) -> dict[str, pd.DataFrame]:
        """Returns the runs' own tables, each with `arm` and `seed` in front."""
        by_run = {(trial.arm, trial.seed): outcome.tables for trial, outcome in self.chosen.items()}
        return stacked_by_name(by_run, ["arm", "seed"])


def run_arms(grid: Grid, execute: Execute, seeds_in_all: Callable[[Runs], int] | None = None) -> Runs:
    """The first seed tries every rate, and the others take the best on validation.

    `seeds_in_all` sees the runs of the grid's seeds, and says how many seeds the study needs.
    """
    losses = _search(grid, execute)
    best = {arm: _best(losses[arm]) if arm in losses else rates[0] for arm, rates in grid.rates.items()}
    baseline = next(iter(best))

    def with_seeds(count: int) -> Runs:
        seeds = [(grid.first_seed + each) % 2**32 for each in range(count)]
        chosen = execute([Trial(arm, seed, best[arm]) for arm in best for seed in seeds], measured=True)
        controls = [
            Trial(
                name, seed, best[baseline], tuple(Trial(arm, seed, best[arm]) for arm in (baseline, matched))
            )
            for name, matched in grid.controls.items()
            for seed in seeds
        ]
        chosen |= execute(controls, measured=True)
        searched = [Trial(arm, seeds[0], rate) for arm in best for rate in losses.get(arm, [best[arm]])]
        return Runs(chosen, execute(searched, measured=False))

    runs = with_seeds(grid.seeds)
    if not any(outcome.measures for outcome in runs.chosen.values()):
        raise HeadwiseError(
            runs.crash
            or "the loss became NaN or infinite in every arm, at every learning rate; try lower ones"
        )
    return with_seeds(seeds_in_all(runs)) if seeds_in_all else runs


def _search(grid: Grid, execute: Execute) -> dict[str, dict[float, float]]:
    """Returns the validation loss by arm and rate, for the arms that have several rates."""
    wanted = {arm: list(dict.fromkeys(rates)) for arm, rates in grid.rates.items() if len(set(rates)) > 1}
    losses: dict[str, dict[float, float]] = {arm: {} for arm in wanted}
    for _ in range(1 + grid.extensions):
        trials = [Trial(arm, grid.first_seed, rate) for arm, rates in wanted.items() for rate in rates]
        outcomes = execute(trials, measured=False)
        for trial, outcome in outcomes.items():
            losses[trial.arm][trial.rate] = outcome.validation_loss
        crashed = {trial.arm for trial, outcome in outcomes.items() if outcome.crash}
        wanted = {arm: _beyond_the_edge(losses[arm]) for arm in wanted if arm not in crashed}
    return losses


def _best(losses: Mapping[float, float]) -> float:
    """If every rate diverged, that is the lowest."""
    return min(losses, key=lambda rate: (math.inf if math.isnan(losses[rate]) else losses[rate], rate))


def _beyond_the_edge(losses: Mapping[float, float]) -> list[float]:
    """Returns one more rate if the best is the lowest or the highest: a like step further out."""
    rates, best = sorted(losses), _best(losses)
    if best == rates[0]:
        rate = best / np.clip(rates[1] / best, *_STEPS_BEYOND_AN_EDGE)
    elif best == rates[-1]:
        rate = best * np.clip(best / rates[-2], *_STEPS_BEYOND_AN_EDGE)
    else:
        return []
    return [float(f"{rate:.3g}")]
