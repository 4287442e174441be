"""The runner and its verdicts, on runs whose true means are known."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from headwise.experiments.studies.arms import Comparison
from headwise.experiments.studies.runner import Grid, run_arms
from headwise.experiments.studies.summary import Question, seeds_for_study, summary_tables
from headwise.experiments.studies.trials import Outcome
from headwise.experiments.studies.verdicts import against_baseline, shown_differences
from headwise.metrics.statistics.paired import over_seeds
from headwise.metrics.statistics.settling import seeds_for_precision, seeds_for_verdict

B_AGAINST_A = [Comparison("b", "a", {"b": 1, "a": -1})]


def executing(loss):
    def execute(trials, *, measured):
        return {
            each: Outcome() if np.isnan(loss(each)) else Outcome(loss(each), {"loss": loss(each)})
            for each in trials
        }

    return execute


def simulated(number, effect, margin=None, half_width=0.7):
    """One study with the stopping rule on. A difference within seed has a spread of 1."""
    noise = np.random.default_rng(number).normal(0, 0.5**0.5, (2, 40))
    execute = executing(
        lambda trial: 10 + noise[int(trial.arm == "b"), trial.seed] + effect * (trial.arm == "b")
    )
    question = Question("loss", {"loss": margin} if margin else {}, 5)
    runs = run_arms(
        Grid({"a": [1], "b": [1]}, 0, 5, 0),
        execute,
        lambda first: min(seeds_for_study(first.table(), B_AGAINST_A, question, half_width), 40),
    )
    return summary_tables(runs, runs.table(), B_AGAINST_A, question)["differences"].iloc[0]


@pytest.mark.slow
def test_arms_that_differ_only_by_chance_are_called_different_5_percent_of_the_time():
    rows = pd.DataFrame(simulated(number, 0) for number in range(400))
    assert stats.binomtest(sum(rows.verdict == "different"), 400, 0.05).pvalue > 0.05
    assert rows.n.nunique() > 10
    assert (rows.ci_high - rows.difference)[rows.n < 40].max() <= 0.7


@pytest.mark.slow
def test_two_stages_cover_95_percent_and_an_ordinary_interval_after_them_does_not():
    draws, missed = np.random.default_rng(0).normal(size=(5000, 60)), []
    for values in draws:
        values = values[: seeds_for_precision(values[:5], 0.7)]
        missed.append([over_seeds(values, first).p < 0.05 for first in (5, None)])
    stein, ordinary = np.mean(missed, axis=0)
    assert stein == pytest.approx(0.05, abs=0.007)
    assert ordinary > stein + 0.01


def test_a_planted_effect_is_found_and_none_is_equivalent():
    assert np.mean([simulated(number, 1.2).verdict == "different" for number in range(40)]) >= 0.9
    assert np.mean([simulated(number, 0, margin=1.2).verdict == "equivalent" for number in range(40)]) >= 0.9


def test_equivalence_is_two_one_sided_tests_and_leads_where_both_hold():
    def ending(differences, margin):
        execute = executing(lambda trial: differences[trial.seed] * (trial.arm == "b"))
        runs = run_arms(Grid({"a": [1], "b": [1]}, 0, len(differences), 0), execute)
        return summary_tables(runs, runs.table(), B_AGAINST_A, Question("loss", {"loss": margin}))[
            "differences"
        ].iloc[0]

    small = [0.1, 0.2, 0.15, 0.12]
    edge = stats.ttest_1samp(small, 0).confidence_interval(0.9).high
    assert [ending(small, edge * factor).verdict for factor in (1.01, 0.99)] == ["equivalent", "different"]
    undecided = ending([0.3, -0.1, 0.2, 0.0], 0.01)
    assert (undecided.verdict, undecided.seeds_needed > 4) == ("undecided", True)


@pytest.mark.parametrize(("difference", "margin"), [(0.5, None), (0, 0.5)])
def test_the_seeds_that_are_said_to_be_needed_settle_it_80_percent_of_the_time(difference, margin):
    draws = np.random.default_rng(0).normal(
        difference, 1, (seeds_for_verdict(difference, 1, margin, 1), 4000)
    )
    test = stats.ttest_1samp(draws, 0)
    settled = test.pvalue < 0.05 if margin is None else np.abs(test.confidence_interval(0.9)).max(0) < margin
    assert settled.mean() == pytest.approx(0.8, abs=0.04)


@pytest.mark.parametrize(
    ("rates", "extensions", "tried", "chosen"),
    [
        ([0.001, 0.002], 4, [0.001, 0.002, 0.004, 0.008, 0.016], 0.008),
        ([0.001, 0.002], 1, [0.001, 0.002, 0.004], 0.004),
        ([0.004, 0.008, 0.016], 4, [0.004, 0.008, 0.016], 0.008),
        ([0.001], 4, [0.001], 0.001),
        ([0.128, 0.512], 4, [0.128, 0.512, 0.032, 0.008, 0.002], 0.008),
    ],
)
def test_a_search_extends_itself_until_its_best_rate_is_inside(rates, extensions, tried, chosen):
    execute = executing(lambda trial: np.log(trial.rate / 0.008) ** 2 if trial.rate < 0.1 else np.nan)
    runs = run_arms(Grid({"a": rates}, 0, 2, extensions), execute)
    assert [trial.rate for trial in runs.searched] == tried
    assert [trial.rate for trial in runs.chosen] == [chosen] * 2


def test_the_interval_of_a_mean_share_stays_within_0_and_1():
    def execute(trials, *, measured):
        return {each: Outcome(1.0, {"loss": each.seed, "accuracy": 0.7 + 0.2 * each.seed}) for each in trials}

    runs = run_arms(Grid({"a": [1], "b": [1]}, 0, 2, 0), execute)
    summary = summary_tables(runs, runs.table(), B_AGAINST_A, Question())["summary"].set_index("measure")
    assert summary.loc["accuracy", ["ci_low", "ci_high"]].to_numpy().tolist() == [[0, 1], [0, 1]]
    assert summary.loc["loss"].ci_low.tolist() == [0, 0]
    assert summary.loc["loss"].ci_high.tolist() == pytest.approx([0.5 + 12.706 * 0.5] * 2, abs=1e-3)  # t(1)


def test_the_interval_of_a_mean_count_stays_above_0():
    def execute(trials, *, measured):
        return {each: Outcome(1.0, {"loss": 1.0, "spare_heads": each.seed}) for each in trials}

    runs = run_arms(Grid({"a": [1], "b": [1]}, 0, 2, 0), execute)
    summary = summary_tables(runs, runs.table(), B_AGAINST_A, Question())["summary"].set_index("measure")
    assert summary.loc["spare_heads"].ci_low.tolist() == [0, 0]
    assert summary.loc["spare_heads"].ci_high.tolist() == pytest.approx([0.5 + 12.706 * 0.5] * 2, abs=1e-3)


def test_the_finding_names_each_arm_as_better_worse_or_equivalent():
    effects = {"plain": 0, "deep": -0.5, "post": 0.9, "gelu": 0.05}
    noise = np.random.default_rng(0).normal(0, 0.005, (len(effects), 6))
    execute = executing(
        lambda trial: 2 + effects[trial.arm] + noise[list(effects).index(trial.arm), trial.seed]
    )
    runs = run_arms(Grid({arm: [1] for arm in effects}, 0, 6, 0), execute)
    comparisons = [Comparison(arm, "plain", {arm: 1, "plain": -1}) for arm in list(effects)[1:]]
    tables = summary_tables(runs, runs.table(), comparisons, Question("loss", {"loss": 0.1}))
    finding = shown_differences(tables["differences"], "loss")
    for words in (
        "deep is better than plain",
        "post is worse than plain",
        "gelu is slightly worse than plain",
    ):
        assert words in finding
    assert finding.endswith("within the margin of ± 0.1, so it counts as equivalent.")
    assert against_baseline(tables["differences"], pd.Series(list(effects))) == [
        "",
        "better",
        "worse",
        "equivalent",
    ]
