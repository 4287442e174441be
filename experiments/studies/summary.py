"""Means and paired differences over a study's seeds, and the verdict on each difference."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ...metrics.statistics.intervals import DRAWS, interval
from ...metrics.statistics.paired import LEVEL, OverSeeds, over_seeds
from ...metrics.statistics.settling import Evidence, level_of_look, seeds_for_precision, settle
from ...metrics.statistics.shares import FEWEST_SEEDS, difference_in_shares, share_of_seeds
from ...models.errors import HeadwiseError
from ..analyses.catalogue import described, is_built_in
from ..analyses.measure import Label
from ..report.wording import counted, listed
from .arms import Comparison
from .runner import Runs

_OF_THE_LOSS = ("loss", "bits_per_byte", "perplexity", "tokens_to_target")
_CRASHED = "crashed"
_ENDS = ["ci_low", "ci_high", "ci90_low", "ci90_high"]


class Question(NamedTuple):
    """What a study is to settle."""

    primary: str = "loss"
    margins: Mapping[str, float] = MappingProxyType({})  # by measure
    first_stage: int | None = None  # the number of seeds that chose how many there are
    labels: Mapping[str, Label] = MappingProxyType({})  # of measures that the catalogue does not know
    # Of a measure and some arms: why they cannot be compared by it, or nothing.
    objection: Callable[[str, Sequence[str]], str] = lambda *_: ""

    def label(self, measure: str) -> Label:
        return self.labels.get(measure) or described(measure)


def require_measure(name: str, names: Sequence[str], key: str) -> None:
    if name not in names:
        raise HeadwiseError(
            f"{name!r:.60} is not one of this study's measures, which are {', '.join(names)}; correct {key}, "
            "and the same command will use the finished runs"
        )


def _measures(table: pd.DataFrame, question: Question) -> list[str]:
    names = table.drop(columns=["seed", "learning_rate"]).select_dtypes("number").columns.tolist()
    for name in (question.primary, *question.margins):
        require_measure(name, names, "primary or margin")
    return names


def _by_seed(table: pd.DataFrame, measure: str) -> pd.DataFrame:
    """Returns a column for each arm, with the seeds in the order in which they ran."""
    return table.pivot(index="seed", columns="arm", values=measure).reindex(table.seed.unique())


def _weighted(values: pd.DataFrame, weights: Mapping[str, float]) -> np.ndarray:
    with np.errstate(invalid="ignore"):  # an infinite measure
        return values[list(weights)].to_numpy(float) @ list(weights.values())


def seeds_for_study(
    first_stage: pd.DataFrame, comparisons: Sequence[Comparison], question: Question, half_width: float
) -> int:
    """Returns the seeds at which every comparison of the primary measure is as precise as was asked."""
    _measures(first_stage, question)
    values = _by_seed(first_stage, question.primary)
    return max(seeds_for_precision(_weighted(values, each.weights), half_width) for each in comparisons)


def _over_texts(value: float, draws: np.ndarray) -> OverSeeds:
    """Returns the interval and p over texts, which are all that a single seed can give."""
    if not np.isfinite(draws).all():
        return OverSeeds(1, value)
    beyond, (low, high) = min((draws <= 0).sum(), (draws >= 0).sum()), np.quantile(draws, [LEVEL, 1 - LEVEL])
    p = min(2 * (beyond + 1) / (len(draws) + 1), 1)
    return OverSeeds(1, value, *interval(draws).tolist(), p=p, ci90_low=low, ci90_high=high)


def _failures(runs: Runs, table: pd.DataFrame, measure: str) -> dict[str, dict[int, str]]:
    """Returns why runs lack the measure, by arm and seed. An arm that never has it may have no use for it."""
    has_value = table[measure].abs() < np.inf
    causes = {"has no value": ~has_value & has_value.groupby(table.arm).transform("any")}
    if measure == "tokens_to_target":
        causes["missed the target loss"] = ~table.reached_target.fillna(True)
    failures: dict[str, dict[int, str]] = {arm: {} for arm in table.arm}
    for cause, rows in causes.items():
        for arm, seed in zip(table.arm[rows], table.seed[rows], strict=True):
            failures[arm][seed] = cause
    valued = set(zip(table.arm[has_value], table.seed[has_value], strict=True))
    for trial, outcome in runs.chosen.items():
        if not outcome.measures and (trial.arm, trial.seed) not in valued:
            failures[trial.arm][trial.seed] = _CRASHED if outcome.crash else "diverged"
    return failures


def _evidence(
    test: OverSeeds,
    weights: Mapping[str, float],
    failures: dict[str, dict[int, str]],
    seeds: int,
    objection: str,
) -> tuple[Evidence, str]:
    """Also returns, in words, whatever limits the verdict."""
    counts = Counter((arm, cause) for arm in weights for cause in failures[arm].values())
    if crashed := [arm for arm, cause in counts if cause == _CRASHED]:
        objection = f"{listed(crashed)} {_CRASHED}"
    if objection:
        return Evidence(test, can_be_judged=False), objection
    failed, failed_against = (
        len({seed for arm, weight in weights.items() if side * weight > 0 for seed in failures[arm]})
        for side in (1, -1)
    )
    parts = [
        f"{arm} {cause} in {count} of {counted(seeds, 'seed')}" for (arm, cause), count in counts.items()
    ]
    return Evidence(test, failed, failed_against), listed(parts)


def _in_range(
    test: OverSeeds, weights: Mapping[str, float], measure: str, values: pd.DataFrame, question: Question
) -> dict[str, Any]:
    """Returns a table's row. With few seeds a t interval reaches past what the measure can be, and is cut.

    The range of the user's measure is unknown, so there it is left out: with 2 seeds, and if it reaches below
    0 or above 1 where no run does.
    """
    is_known = measure in question.labels or is_built_in(measure)
    low, high = question.label(measure).bounds
    if not is_known:
        low = -np.inf if (values < 0).any(axis=None) else 0
        high = np.inf if (values > 1).any(axis=None) else 1
    least, most = np.sort(np.outer(list(weights.values()), [low, high])).sum(0)
    row = test._asdict()
    del row["freedom"]
    if is_known or test.spread == 0:
        return row | {end: np.clip(row[end], least, most) for end in _ENDS}
    if test.n == 1:  # an interval over examples stays within their values
        return row
    is_possible = test.n > 2 and least <= test.ci_low and test.ci_high <= most
    return row if is_possible else row | dict.fromkeys(_ENDS, np.nan)


def summary_tables(
    runs: Runs,
    table: pd.DataFrame,
    comparisons: Sequence[Comparison],
    question: Question,
    look: int = 1,
    *,
    has_training_noise: bool = True,
) -> dict[str, pd.DataFrame]:
    """Returns `runs`, `summary`, `differences` and `search`. `table` is `runs.table()` or wider.

    With one seed, two trained arms differ by chance however many texts show it, so they are not tested.
    """
    draws, seeds = {trial.arm: outcome.draws for trial, outcome in runs.chosen.items()}, table.seed.nunique()

    def estimate(
        measure: str, values: pd.DataFrame, weights: Mapping[str, float], over_texts: bool, first: int | None
    ) -> tuple[OverSeeds, dict[str, Any]]:
        by_seed = _weighted(values, weights)
        test, unit = over_seeds(by_seed, first), "seed"
        if question.label(measure).is_yes_or_no and seeds > 1:
            is_pair = len(weights) == 2
            test = (
                share_of_seeds(by_seed)
                if len(weights) == 1
                else difference_in_shares(by_seed, is_pair=is_pair)
            )
        elif over_texts and np.isfinite(by_seed[0]):
            drawn = np.array([draws[arm].get(measure) or [np.nan] * DRAWS for arm in weights]).T
            test, unit = _over_texts(by_seed[0], drawn @ list(weights.values())), "text"
        return test, _in_range(test, weights, measure, values, question) | {"unit": unit}

    means, differences = [], []
    for measure in _measures(table, question):
        values, failures = _by_seed(table, measure), _failures(runs, table, measure)
        better = question.label(measure).better
        best = better * (better * values).max() if better else pd.Series(np.nan, values.columns)
        means += [
            {"arm": arm, "measure": measure}
            | estimate(measure, values, {arm: 1}, seeds == 1, None)[1]
            | {"best": best[arm], "better": better}
            for arm in draws
        ]
        is_primary, margin, rows, found = measure == question.primary, question.margins.get(measure), [], []
        for each in comparisons:
            if each.has_same_loss and measure in _OF_THE_LOSS:
                continue
            first = question.first_stage if is_primary else None
            test, row = estimate(measure, values, each.weights, seeds == 1 and not has_training_noise, first)
            objection = question.objection(measure, list(each.weights))
            if lacking := [arm for arm in each.weights if values[arm].isna().all() and not failures[arm]]:
                objection = f"it has no value in {listed(lacking)}"
            if question.label(measure).is_yes_or_no and seeds < FEWEST_SEEDS and not objection:
                objection = f"an exact test of a share needs {FEWEST_SEEDS} seeds or more"
            found.append(_evidence(test, each.weights, failures, seeds, objection))
            rows.append({"arm": each.arm, "against": each.against, "measure": measure} | row)
        endings = settle([evidence for evidence, _ in found], margin, look, better)
        for row, ending, (evidence, reason) in zip(rows, endings, found, strict=True):
            row |= {"margin": margin or np.nan, **ending._asdict(), "primary": is_primary}
            row |= {"failed": evidence.failed, "failed_against": evidence.failed_against, "reason": reason}
            differences.append(row | {"level": level_of_look(look), "better": better})
    summary = _moved(pd.DataFrame(means), unit="ci90_low")
    tests = _moved(pd.DataFrame(differences), p_holm="detectable", unit="ci90_low")
    return {
        "runs": table,
        "summary": summary.drop(columns=["p", "detectable", "ci90_low", "ci90_high"]),
        "differences": tests.rename(columns={"mean": "difference"}),
        "search": runs.search_table(),
    }


def _moved(table: pd.DataFrame, **before: str) -> pd.DataFrame:
    """Puts each named column before the other."""
    for name, other in before.items():
        table.insert(table.columns.tolist().index(other), name, table.pop(name))
    return table


def search_notes(runs: Runs) -> list[str]:
    notes, search = [], runs.search_table()
    rates = search.groupby("arm", sort=False).learning_rate
    for end, edge in (("lowest", rates.transform("min")), ("highest", rates.transform("max"))):
        at_edge = search[search.chosen & (rates.transform("size") > 1) & (search.learning_rate == edge)]
        for rate, rows in at_edge.groupby("learning_rate"):
            notes.append(
                f"The {end} learning rate that was tried, {rate:g}, was the best for "
                f"{listed(rows.arm.tolist())}."
            )
    if diverged := [
        f"{trial.arm} at seed {trial.seed}"
        for trial, outcome in runs.chosen.items()
        if not (outcome.measures or outcome.crash)
    ]:
        notes.append(
            f"{counted(len(diverged), 'run')} diverged: {listed(diverged)}. Means are over the other seeds."
        )
    return notes
