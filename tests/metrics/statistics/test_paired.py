import itertools

import numpy as np
import pytest
from scipy import stats

from headwise.metrics.statistics.paired import correlation, holm, paired_test


def test_the_tests_agree_with_scipy_and_with_every_sign_flip():
    rng = np.random.default_rng(0)
    control = rng.normal(size=11)
    garden_path = control + rng.normal(0.6, size=11)
    differences = garden_path - control
    found = paired_test(np.append(differences, np.nan))
    test = stats.ttest_rel(garden_path, control)
    assert (found.n, found.t, found.p) == pytest.approx((11, test.statistic, test.pvalue))
    assert (found.t_low, found.t_high) == pytest.approx(test.confidence_interval())
    assert found.d == pytest.approx(test.statistic / np.sqrt(11))
    flipped = np.array(list(itertools.product([1, -1], repeat=11))) @ differences
    assert found.p_permutation == pytest.approx(np.mean(np.abs(flipped) >= abs(differences.sum()) - 1e-12))
    assert (found.ci_low, found.ci_high) == pytest.approx(test.confidence_interval())
    assert paired_test(differences[::-1]) == found


def test_what_cannot_be_tested_is_empty():
    assert np.isnan(paired_test(np.array([np.nan]))[1:]).all()
    assert np.isnan(paired_test(np.array([2.0]))[2:]).all()
    same = paired_test(np.zeros(8))
    assert np.isnan([same.p, same.d]).all()
    assert same.p_permutation == 1


@pytest.mark.slow
def test_the_t_interval_covers_at_95_percent_with_few_items():
    found = [paired_test(each) for each in np.random.default_rng(0).normal(3, 2, size=(1000, 6))]
    assert np.mean([each.t_low < 3 < each.t_high for each in found]) == pytest.approx(0.95, abs=0.021)
    assert np.mean([each.ci_low < 3 < each.ci_high for each in found]) == pytest.approx(0.95, abs=0.021)


def test_holm_matches_a_worked_example():
    found = holm(np.array([0.01, 0.04, np.nan, 0.03, 0.005, 0.9]))
    np.testing.assert_allclose(found, [0.04, 0.09, np.nan, 0.09, 0.025, 0.9])


def test_correlation_uses_the_items_that_have_both_values():
    x, y = np.random.default_rng(0).normal(size=(2, 20))
    found = correlation(np.append(x, np.nan), np.append(y, 1))
    r = np.corrcoef(x, y)[0, 1]
    assert (found.n, found.r) == pytest.approx((20, r))
    assert found.ci_high == pytest.approx(np.tanh(np.arctanh(r) + 1.959964 / np.sqrt(17)))
    assert found.rho == pytest.approx(np.corrcoef(x.argsort().argsort(), y.argsort().argsort())[0, 1])
    assert np.isnan(correlation(x, np.ones(20)).r)
