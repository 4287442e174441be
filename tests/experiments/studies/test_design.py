from functools import cache
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from headwise.experiments import study
from headwise.experiments.papers.command import STUDIES
from headwise.experiments.papers.gating.settings import WithClassifiers
from headwise.experiments.papers.packaged import packaged
from headwise.experiments.studies.arms import comparisons, expand_arms
from headwise.experiments.studies.definition import StudyConfig, overlaid
from headwise.experiments.studies.language import LanguageStudy
from headwise.experiments.studies.speed import on_frontier
from headwise.metrics.statistics.paired import over_seeds
from headwise.models import HeadwiseError, count_budget


@cache
def budgets(name, preset):
    changes = {} if name == "cache" else {"data": {"task": "induction"}}
    plan = WithClassifiers.model_validate(overlaid(packaged(name, preset), changes))
    language = LanguageStudy(name, plan, Path(), 0)
    return language, {
        arm: getattr(count_budget(each.config, each.data.length), plan.budget)
        for arm, each in language.recipes.items()
    }


@pytest.mark.parametrize("preset", ["quick", "cpu", pytest.param("full", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", [name for name in STUDIES if name != "cache"])
def test_every_preset_is_valid_and_its_adjusted_arms_match(name, preset):
    language, found = budgets(name, preset)
    assert language.plan.seeds >= (2 if preset == "quick" else 3)
    for arm in language.arms.values():
        if arm.adjust:
            assert found[arm.name] == pytest.approx(next(iter(found.values())), rel=0.01)


@pytest.mark.parametrize("preset", ["quick", pytest.param("cpu", marks=pytest.mark.slow)])
def test_the_cache_study_has_ten_arms_at_each_state_and_three_contrasts(preset):
    language, found = budgets("cache", preset)
    for name, arm in language.arms.items():
        assert found[name] == pytest.approx(found["/".join(filter(None, ["mha", arm.size]))], rel=0.01)
        assert language.recipes[name].config.canon
    assert len({arm.kind for arm in language.arms.values()}) == 10
    assert len(language.comparisons) == 3


@pytest.mark.slow
def test_the_published_shapes_have_the_published_counts():
    _, found = budgets("shape", "full")
    assert [round(found[arm] / 1e6, 1) for arm in ("906M", "906M-hourglass")] == [906.0, 908.6]
    assert [round(found[arm] / 1e6) for arm in ("3B", "3B-hourglass", "8B", "8B-hourglass")] == [
        3171,
        3168,
        7785,
        7788,
    ]
    assert all(found[f"{size}-control"] == found[f"{size}-hourglass"] for size in ("906M", "3B", "8B"))


def test_crossed_factors_give_main_effects_and_their_interaction():
    levels = {"gate": {"off": {}, "on": {}}, "ffn": {"wide": {}, "narrow": {}}}
    arms = expand_arms(StudyConfig.model_validate({"data": {"task": "recall"}, "factors": levels}))
    values = {"off/wide": 1, "off/narrow": 3, "on/wide": 10, "on/narrow": 20}
    found = {
        each.arm: sum(weight * values[arm] for arm, weight in each.weights.items())
        for each in comparisons(arms)
    }
    assert found == {
        "off/narrow": 2,
        "on/wide": 9,
        "on/narrow": 19,
        "gate: on": 13,
        "ffn: narrow": 6,
        "gate: on × ffn: narrow": 8,
    }


def test_intervals_over_seeds_agree_with_scipy_and_the_detectable_effect_is_found_80_percent_of_the_time():
    values = np.array([0.3, 0.1, 0.5])
    found, test = over_seeds(values), stats.ttest_1samp(values, 0)
    assert (found.ci_low, found.ci_high, found.p) == pytest.approx((*test.confidence_interval(), test.pvalue))
    draws = np.random.default_rng(0).normal(found.detectable, values.std(ddof=1), (3, 20_000))
    assert np.mean(stats.ttest_1samp(draws, 0).pvalue < 0.05) == pytest.approx(0.8, abs=0.01)


def test_the_frontier_holds_the_arms_that_nothing_beats():
    assert on_frontier(np.array([1, 2, 3, 2]), np.array([1, 5, 4, 5])).tolist() == [True, True, False, True]


def with_control(control, **matched):
    return {"config": {"data": {"task": "recall"}, "arms": {"a": {}, "b": matched, "c": control}}}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "name a study"),
        ({"name": "gating", "preset": "verdict"}, "unknown preset 'verdict'; choose from quick, cpu, full$"),
        ({"name": "shape", "preset": "full"}, "give it with --texts"),
        (
            {"name": "kv-sharing", "config": {"model": {"heads": 32}}},
            "arm ratio-2 would have a KV ratio of 4",
        ),
        ({"name": "shape", "pool": "x"}, "--pool belongs to"),
        ({"name": "kv-sharing", "kv_method": "fitted"}, "go with --pool MODEL"),
        ({"name": "kv-sharing", "pool": "x", "kv_method": "fit"}, "unknown KV method 'fit'"),
        ({"name": "kv-sharing", "pool": "x", "distil": True}, "number of steps with --uptrain"),
        (
            {"name": "kv-sharing", "pool": "x", "kv_method": "mean", "max_tokens": 99},
            "go with --kv-method fitted",
        ),
        (with_control({"same_loss_as": "a"}), "an arm other than the baseline"),
        (with_control({"same_loss_as": "c"}), "an arm other than the baseline"),
        (with_control({"same_loss_as": "b", "model": {"layers": 1}}), "cannot set model"),
        (with_control({"same_loss_as": "b"}, data={"length": 9}), "b has other data than the baseline"),
        (
            {"name": "shape", "config": {"arms": {"a": {}, "b": {"model": {"widht": 3}}}}},
            "arm b: model: unknown key 'widht'",
        ),
        (
            {"name": "shape", "config": {"arms": {"a": {}, "b": {"against": "c"}}}},
            "'c' is not one of the other arms",
        ),
        (
            {"name": "shape", "config": {"arms": {"a": {}, "b": {"kv_heads": 1}}}},
            "arms.b: unknown key 'kv_heads'; did you mean 'model.kv_heads'",
        ),
        ({"name": "shape", "config": {"steps": 5}}, "did you mean 'training.steps'"),
        ({"name": "shape", "config": {"arms": {"a": {}, "../b": {}}}}, r"arms\.\.\./b"),
    ],
)
def test_a_wrong_study_is_refused(options, message, tmp_path):
    with pytest.raises(HeadwiseError, match=message):
        study(**options, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()
