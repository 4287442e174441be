from collections import Counter

import numpy as np
import pytest
from scipy import stats

from headwise.metrics import redundancy_score, redundancy_transition
from headwise.metrics.statistics.prefixes import all_distinct

LENGTHS = np.arange(1, 33)
JUMP = np.where(LENGTHS < 4, 1.5, 36 * (356 / 36) ** (np.log(LENGTHS / 4) / np.log(8)))
CURVES = {
    "a jump, then a power law": (JUMP, "step", "up"),
    "a jump, then linear growth": (np.where(LENGTHS < 4, 1.5, 36 + (LENGTHS - 4) * 320 / 28), "step", "up"),
    "a drop": (np.where(LENGTHS < 9, 20.0, 2.0), "step", "down"),
    "the square root": (np.sqrt(LENGTHS), "gradual", "up"),
    "flat": (np.full(32, 5.0), "none", None),
}


def simulate(curve, rng, texts=64, sigma=1.0):
    effects = np.exp(sigma * rng.standard_normal((texts, 13, len(curve))))
    effects[:, -1] *= curve[None]
    return effects


def without_noise(curve):
    """Texts with equal effects would count as copies."""
    effects = simulate(curve, np.random.default_rng(0), sigma=0)
    return redundancy_transition(effects, LENGTHS, prefixes=all_distinct(64, 32))


def test_the_score_is_a_ratio_of_means_over_the_texts_that_reach_each_length():
    effects = np.array([[[1, 1], [-3, 1], [8, -6]], [[2, np.nan], [6, np.nan], [-16, np.nan]]])
    score = redundancy_score(effects)
    assert score.texts.tolist() == [2, 1]
    assert score.score.tolist() == [12 / 3, 6 / 1]
    assert score.score_max.tolist() == [12 / 4.5, 6 / 1]
    assert (score.numerator.tolist(), score.denominator.tolist()) == ([12, 6], [3, 1])
    assert np.isnan(score.ci_low).all()


@pytest.mark.parametrize("effects", [np.ones((8, 2, 3)), np.full((8, 4, 3), 1e-9), np.zeros((8, 4, 3))])
def test_one_unit_or_effects_at_rounding_level_leave_the_score_empty(effects):
    score = redundancy_score(effects)
    assert np.isnan([score.score, score.score_max, score.ci_low, score.ci_high]).all()


def test_with_light_tails_and_many_texts_the_interval_agrees_with_scipys_bootstrap():
    effects = simulate(np.array([5.0]), np.random.default_rng(0), texts=400, sigma=0.3)
    theirs = stats.bootstrap(
        (effects[:, -1, 0], effects[:, :-1, 0].mean(1)),
        lambda whole, single, axis: whole.mean(axis) / single.mean(axis),
        paired=True,
        rng=1,
    )
    score = redundancy_score(effects)
    np.testing.assert_allclose([score.ci_low[0], score.ci_high[0]], theirs.confidence_interval, rtol=0.003)


@pytest.mark.slow
@pytest.mark.parametrize("name", CURVES)
def test_the_verdict_is_right_in_95_of_100_simulations(name):
    curve, verdict, direction = CURVES[name]
    rng = np.random.default_rng(0)
    found = [redundancy_transition(simulate(curve, rng), LENGTHS, seed=seed) for seed in range(100)]
    counts = Counter((each.verdict, each.direction) for each in found)
    assert counts[verdict, direction] >= 95, counts


def test_a_step_reports_its_first_length_and_its_ratio():
    found = redundancy_transition(simulate(JUMP, np.random.default_rng(0), sigma=0.1), LENGTHS)
    assert (found.length_low, found.length, found.length_high) == (4, 4, 4)
    assert found.ratio_low < found.ratio < found.ratio_high
    exact = without_noise(np.where(LENGTHS < 6, 2.0, 14.0))
    assert (exact.length, exact.ratio) == (6, pytest.approx(7))


def test_a_gradual_change_reports_its_end_to_end_ratio():
    found = without_noise(np.sqrt(LENGTHS))
    assert (found.verdict, found.ratio) == ("gradual", pytest.approx(32**0.5))


def test_too_few_texts_or_lengths_leave_the_verdict_empty_with_a_reason():
    effects = simulate(JUMP, np.random.default_rng(0), texts=20)
    assert "4 lengths, not 3" in redundancy_transition(effects[..., :3], LENGTHS[:3]).reason
    effects[15:, :, -1] = np.nan
    found = redundancy_transition(effects, LENGTHS)
    assert found.verdict is None
    assert "16 texts that reach the longest length, not 15" in found.reason
