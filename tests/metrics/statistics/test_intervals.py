"""How often intervals cover a known truth, and what texts that open alike count for."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from headwise.metrics import redundancy_score, redundancy_transition, shared_prefixes
from headwise.metrics.statistics.intervals import interval, mean_draws, mean_with_interval, ratio_of_means
from headwise.metrics.statistics.prefixes import all_distinct
from headwise.metrics.statistics.redundancy import length_contrast, score_support

LENGTHS = list(range(1, 17))


def log_normal(rng, texts, sigma, columns):
    """Twelve units and all of them, with one distribution, so that the true R is 1."""
    return np.exp(sigma * rng.standard_normal((texts, 13, columns)))


@pytest.mark.parametrize(
    ("sigma", "texts", "least"), [(1, 16, 0.90), (1, 64, 0.90), (2, 16, 0.84), (2, 64, 0.88)]
)
def test_the_interval_of_r_covers_the_truth(sigma, texts, least):
    rng = np.random.default_rng(0)
    scores = [redundancy_score(log_normal(rng, texts, sigma, 200), seed=seed) for seed in range(20)]
    assert least <= np.mean([(each.ci_low < 1) & (each.ci_high > 1) for each in scores]) < 0.97


@pytest.mark.slow
def test_the_interval_of_the_length_contrast_covers_the_truth():
    rng = np.random.default_rng(0)
    draws = [length_contrast(log_normal(rng, 32, 1, 4), [1, 2, 8, 9], seed=seed)[1] for seed in range(500)]
    low, high = interval(np.transpose(draws))
    assert 0.92 <= np.mean((low < 0) & (high > 0)) < 0.98


@pytest.mark.parametrize(
    ("shape", "texts", "least"),
    [("norm", 5, 0.92), ("norm", 15, 0.94), ("expon", 15, 0.92), ("expon", 64, 0.935)],
)
def test_the_interval_of_a_mean_covers_the_truth(shape, texts, least):
    truth = getattr(stats, shape)
    _, _, low, high = mean_with_interval(truth.rvs(size=(texts, 4000), random_state=0), 0)
    assert least <= np.mean((low < truth.mean()) & (truth.mean() < high)) < 0.97


def test_the_interval_of_a_mean_stays_within_the_values_and_needs_no_spread():
    values = np.array([[1e-6, 2e-6, 3e-6, 4e-6, 5e-6, 0.9], [0.1, 0.1, 0.1, 0.1, 0.1, 0.7], [0.3] * 6]).T
    _, _, low, high = mean_with_interval(values, 0)
    by_t = stats.ttest_1samp(values[:, 1], 0).confidence_interval().high
    np.testing.assert_allclose([low, high], [[1e-6, 0.1, 0.3], [0.9, by_t, 0.3]])


def test_the_draws_of_a_mean_cover_the_truth_with_few_texts():
    samples = np.random.default_rng(0).normal(size=(1000, 8))
    low, high = interval(np.transpose([mean_draws(each, 0) for each in samples]))
    assert np.mean((low < 0) & (high > 0)) == pytest.approx(0.95, abs=0.021)  # three standard errors


def test_the_intervals_of_a_cost_and_of_its_share_cover_the_truth_with_15_items():
    costs, noise = np.random.default_rng(0).normal(size=(2, 15, 20_000))
    for values, scales, truth in [(costs, np.ones((15, 1)), 0), (2 + costs / 2 + noise, 4 + costs, 0.5)]:
        _, low, high = ratio_of_means(values, scales)
        assert np.mean((low < truth) & (truth < high)) == pytest.approx(0.95, abs=0.005)


def test_the_effective_number_of_texts_is_that_of_the_mean_with_fewer():
    effects = np.ones((6, 3, 1))
    effects[:, -1, 0] = [10, -10, 0, 0, 0, 0]
    assert score_support(effects, np.arange(6)[:, None]).effective_texts.tolist() == [2]


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=4), min_size=1, max_size=12))
def test_each_text_is_labelled_with_the_first_that_has_its_prefix(texts):
    expected = [
        [[other[:n] for other in texts].index(text[:n]) if len(text) >= n else place for n in (1, 2, 4)]
        for place, text in enumerate(texts)
    ]
    assert shared_prefixes(texts, [1, 2, 4]).tolist() == expected


def test_copies_of_a_text_change_neither_the_score_nor_its_interval():
    effects, rows = log_normal(np.random.default_rng(0), 20, 1, 16), [*range(20), *[3] * 30]
    prefixes = shared_prefixes([[row] * 16 for row in rows], LENGTHS)
    with_copies, without = redundancy_score(effects[rows], prefixes=prefixes), redundancy_score(effects)
    np.testing.assert_allclose(with_copies[1:], without[1:])


def test_a_shared_opening_makes_no_step():
    effects = log_normal(np.random.default_rng(0), 64, 0.5, 16)
    effects[:, :, :5] = effects[0, :, :5]
    effects[:, -1, :5] *= 10  # one opening, whose R happens to be large
    assert redundancy_transition(effects, LENGTHS, prefixes=all_distinct(64, 16)).verdict == "step"
    assert redundancy_transition(effects, LENGTHS).from_length == 6
    prefixes = shared_prefixes([[0] * 5 + [text] * 11 for text in range(64)], LENGTHS)
    transition = redundancy_transition(effects, LENGTHS, prefixes=prefixes)
    assert (transition.verdict, transition.from_length) == ("none", 6)
    assert np.isnan(redundancy_score(effects, prefixes=prefixes).ci_low).tolist() == [True] * 5 + [False] * 11
