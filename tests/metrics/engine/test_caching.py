"""No job gets the numbers of another."""

import jax
import numpy as np
import pytest
from tiny import random_model, variant

from headwise.metrics import (
    Ablation,
    Intervention,
    ablation_sweep,
    chosen_experts,
    coalition_sweep,
    intervention_sweep,
    slice_curvature,
    text_scores,
    token_surprisals,
)

MODEL, MIXTURE = random_model("llama"), variant("olmoe", layers=1)
TEXTS = [[5, 9, 200, 31], [7, 8, 3, 90], [11, 4]]
OTHER_JOBS = [
    {"texts": [[5, 9, 200, 32], [7, 8, 3, 90], [11, 4]]},
    {"texts": [[5, 9, 200, 31], [7, 8, 3], [90, 11, 4]]},  # the same tokens, cut elsewhere
    {"bos": 1},
]
METRICS = {
    ablation_sweep: (
        {"ablations": [Ablation("head", 0)], "layers": [0], "replace": "resample"},
        [{"ablations": [Ablation("channels", 0)]}, {"replace": "zero"}, {"seed": 2}],
    ),
    token_surprisals: ({}, [{"word_initial": np.arange(320) % 2 == 0}, {"window": 2}]),
    coalition_sweep: (
        {"model": MIXTURE, "layers": [0]},
        [{"site": "expert"}, {"replace": "zero"}, {"orders": 0}, {"seed": 1}],
    ),
    text_scores: ({}, []),
    chosen_experts: ({"model": MIXTURE}, []),
    slice_curvature: ({"planes": 1, "layers": [0]}, [{"seed": 1}, {"layers": [1]}]),
}


@pytest.mark.slow
@pytest.mark.parametrize("metric", METRICS, ids=lambda metric: metric.__name__)
def test_jobs_that_share_a_cache_each_get_their_own_numbers(metric):
    options, changes = METRICS[metric]
    job, cache = {"model": MODEL, "texts": TEXTS, "bos": 0} | options, {}
    other_model = {"model": jax.tree.map(lambda leaf: -leaf, job["model"])}
    for change in ({}, other_model, *OTHER_JOBS, *changes):
        np.testing.assert_equal(metric(**job | change, cache=cache), metric(**job | change))


def test_the_same_job_computes_nothing_again():
    first = token_surprisals(MODEL, TEXTS, bos=0, cache=(cache := {}))
    doubled = {key: 2 * part for key, part in cache.items()}  # so that a part computed again would show
    again = token_surprisals(random_model("llama"), TEXTS, bos=0, cache=doubled)
    np.testing.assert_equal(again, jax.tree.map(lambda each: 2 * each, first))


def test_a_metric_sees_the_values_that_its_variables_have_now():
    def preference_lost(intact, ablated, _):
        return (intact - ablated)[mary] - (intact - ablated)[john]

    def sweep():
        return intervention_sweep(
            MODEL, TEXTS[:1], [Intervention("head_output", layers=0)], bos=0, metric=preference_lost
        )

    mary, john = 3, 4
    first = sweep()
    mary, john = john, mary
    assert np.abs(first).min() > 1e-4
    np.testing.assert_allclose(sweep(), -first, rtol=1e-5)
