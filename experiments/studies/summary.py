"""Means and paired differences over a study's seeds."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from ...metrics.paired import OverSeeds, holm, over_seeds
from ...metrics.statistics import DRAWS, interval
from ..report.wording import counted, listed
from .arms import Comparison
from .runner import Runs


def _over_texts(value: float, draws: np.ndarray) -> OverSeeds:
    """Returns the interval and p over texts, which are all that a single seed can give."""
    if not np.isfinite(draws).all():
        return OverSeeds(1, value)
    beyond = min((draws <= 0).sum(), (draws >= 0).sum())
    return OverSeeds(1, value, *interval(draws).tolist(), p=min(2 * (beyond + 1) / (len(draws) + 1), 1))


def summary_tables(
    runs: Runs, table: pd.DataFrame, comparisons: Sequence[Comparison], *, has_training_noise: bool = True
) -> dict[str, pd.DataFrame]:
    """Returns `runs`, `summary`, `differences` and `search`. `table` is `runs.table()` or wider.

    With one seed, two trained arms differ by chance however many texts show it, so they are not tested.
    """
    measures = table.drop(columns=["seed", "learning_rate"]).select_dtypes("number").columns
    draws = {trial.arm: outcome.draws for trial, outcome in runs.chosen.items()}
    single = table.seed.nunique() == 1

    def estimate(
        measure: str, values: pd.DataFrame, weights: dict[str, float], over_texts: bool
    ) -> dict[str, Any]:
        by_seed = values[list(weights)].to_numpy(float) @ list(weights.values())
        if over_texts and np.isfinite(by_seed[0]):
            drawn = np.array([draws[arm].get(measure, [np.nan] * DRAWS) for arm in weights]).T
            return _over_texts(by_seed[0], drawn @ list(weights.values()))._asdict() | {"unit": "text"}
        return over_seeds(by_seed)._asdict() | {"unit": "seed"}

    means, differences = [], []
    for measure in measures:
        values = table.pivot(index="seed", columns="arm", values=measure)
        means += [
            {"arm": arm, "measure": measure} | estimate(measure, values, {arm: 1}, single) for arm in draws
        ]
        tests = pd.DataFrame(
            {"arm": each.arm, "against": each.against, "measure": measure}
            | estimate(measure, values, dict(each.weights), single and not has_training_noise)
            for each in comparisons
        )
        if len(tests):
            tests.insert(tests.columns.tolist().index("p") + 1, "p_holm", holm(tests.p.to_numpy()))
        differences.append(tests.rename(columns={"mean": "difference"}))
    return {
        "runs": table,
        "summary": pd.DataFrame(means).drop(columns=["p", "detectable"]),
        "differences": pd.concat(differences, ignore_index=True),
        "search": runs.search_table(),
    }


def search_notes(runs: Runs) -> list[str]:
    rates, notes = sorted({trial.rate for trial in runs.searched}), []
    for end, rate in {"lowest": rates[0], "highest": rates[-1]}.items() if len(rates) > 1 else ():
        if arms := list(dict.fromkeys(trial.arm for trial in runs.chosen if trial.rate == rate)):
            notes.append(
                f"The {end} learning rate that was tried, {rate:g}, was the best for {listed(arms)}."
            )
    if diverged := [
        f"{trial.arm} at seed {trial.seed}" for trial, outcome in runs.chosen.items() if not outcome.measures
    ]:
        notes.append(
            f"{counted(len(diverged), 'run')} diverged and left no measures, which flatters those arms: "
            f"{listed(diverged)}."
        )
    return notes
