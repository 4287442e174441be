"""Means and paired differences over a study's seeds, and the verdict on each difference."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ...metrics.paired import LEVEL, OverSeeds, holm, over_seeds
from ...metrics.settling import UNDECIDED, Estimate, seeds_for_precision, seeds_for_verdict, verdict
from ...metrics.statistics import DRAWS, interval
from ...models.errors import HeadwiseError
from ..measures.labels import bounds
from ..report.wording import counted, listed
from .arms import Comparison
from .runner import Runs

_SEEDS_THAT_SHOW_A_CONSTANT = 3  # a difference that is the same in every seed has no t test
_OF_THE_LOSS = ("loss", "perplexity", "tokens_to_target")


class Question(NamedTuple):
    """What a study is to settle."""

    primary: str = "loss"
    margins: Mapping[str, float] = MappingProxyType({})  # by measure
    first_stage: int | None = None  # the number of seeds that chose how many there are
    shares: tuple[str, ...] = ()  # measures that lie between 0 and 1, beside the built-in ones


def _measures(table: pd.DataFrame, question: Question) -> list[str]:
    names = table.drop(columns=["seed", "learning_rate"]).select_dtypes("number").columns.tolist()
    for name in (question.primary, *question.margins):
        if name not in names:
            raise HeadwiseError(
                f"{name!r:.60} is not one of this study's measures, which are {', '.join(names)}; correct "
                "primary or margin, and the same command will use the finished runs"
            )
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


def _with_verdicts(tests: pd.DataFrame, margin: float | None) -> pd.DataFrame:
    """Adds the corrected p and the verdict to one measure's comparisons."""
    tests = tests.rename(columns={"mean": "difference"})
    tests.insert(tests.columns.tolist().index("p") + 1, "p_holm", holm(tests.p.to_numpy()))
    verdicts, needed = [], []
    for row in tests.to_dict("records"):
        is_constant = row["spread"] == 0 and row["n"] >= _SEEDS_THAT_SHOW_A_CONSTANT
        is_shown = row["p_holm"] < LEVEL or (is_constant and row["difference"] != 0)
        verdicts.append(
            verdict(Estimate(row["difference"], row["ci90_low"], row["ci90_high"], is_shown), margin)
        )
        count = np.nan
        if verdicts[-1] == UNDECIDED and row["spread"] > 0:
            count = np.maximum(
                seeds_for_verdict(row["difference"], row["spread"], margin, len(tests)), row["n"] + 1
            )
        needed.append(count)
    return tests.assign(margin=np.nan if margin is None else margin, verdict=verdicts, seeds_needed=needed)


def summary_tables(
    runs: Runs,
    table: pd.DataFrame,
    comparisons: Sequence[Comparison],
    question: Question,
    *,
    has_training_noise: bool = True,
) -> dict[str, pd.DataFrame]:
    """Returns `runs`, `summary`, `differences` and `search`. `table` is `runs.table()` or wider.

    With one seed, two trained arms differ by chance however many texts show it, so they are not tested.
    """
    draws = {trial.arm: outcome.draws for trial, outcome in runs.chosen.items()}
    single = table.seed.nunique() == 1

    def estimate(
        measure: str, values: pd.DataFrame, weights: Mapping[str, float], over_texts: bool, first: int | None
    ) -> dict[str, Any]:
        by_seed = _weighted(values, weights)
        if over_texts and np.isfinite(by_seed[0]):
            drawn = np.array([draws[arm].get(measure, [np.nan] * DRAWS) for arm in weights]).T
            return _over_texts(by_seed[0], drawn @ list(weights.values()))._asdict() | {"unit": "text"}
        return over_seeds(by_seed, first)._asdict() | {"unit": "seed"}

    means, differences = [], []
    for measure in _measures(table, question):
        values, is_primary = _by_seed(table, measure), measure == question.primary
        means += [
            {"arm": arm, "measure": measure} | estimate(measure, values, {arm: 1}, single, None)
            for arm in draws
        ]
        first = question.first_stage if is_primary else None
        tests = pd.DataFrame(
            {"arm": each.arm, "against": each.against, "measure": measure}
            | estimate(measure, values, each.weights, single and not has_training_noise, first)
            for each in comparisons
            if not (each.has_same_loss and measure in _OF_THE_LOSS)
        )
        if tests.empty:
            continue
        differences.append(_with_verdicts(tests, question.margins.get(measure)).assign(primary=is_primary))
    summary = _unit_first(pd.DataFrame(means)).drop(columns=["p", "detectable", "ci90_low", "ci90_high"])
    # With few seeds a t interval reaches past what a share or a count can be.
    limits = np.array([(0, 1) if name in question.shares else bounds(name) for name in summary.measure])
    for end in ("ci_low", "ci_high"):
        summary[end] = np.clip(summary[end].to_numpy(), *limits.T)
    return {
        "runs": table,
        "summary": summary,
        "differences": _unit_first(pd.concat(differences, ignore_index=True)),
        "search": runs.search_table(),
    }


def _unit_first(table: pd.DataFrame) -> pd.DataFrame:
    """Keeps the columns that release 0.1.0 had in their places."""
    table.insert(table.columns.tolist().index("ci90_low"), "unit", table.pop("unit"))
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
        f"{trial.arm} at seed {trial.seed}" for trial, outcome in runs.chosen.items() if not outcome.measures
    ]:
        notes.append(
            f"{counted(len(diverged), 'run')} diverged and left no measures, which flatters those arms: "
            f"{listed(diverged)}."
        )
    return notes
