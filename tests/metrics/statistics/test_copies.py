"""Copies of a text are one observation, whether or not a score is told of them."""

import numpy as np
import pytest
from tiny import TOKENS, variant

from headwise.metrics import (
    ablation_sweep,
    coalition_sweep,
    cooperation_ratio,
    cooperation_transition,
    each_unit_and_all,
    redundancy_score,
    redundancy_transition,
    shared_prefixes,
)

FIVE = np.random.default_rng(0).lognormal(size=(5, 3, 6))
COPIES = np.tile(FIVE, (40, 1, 1))


def test_forty_copies_of_five_texts_have_the_intervals_of_five_and_no_verdict():
    np.testing.assert_allclose(redundancy_score(COPIES)[1:], redundancy_score(FIVE)[1:])
    many, few = (cooperation_ratio(*each.swapaxes(0, 1)) for each in (COPIES, FIVE))
    np.testing.assert_allclose([many.ci_low, many.ci_high], [few.ci_low, few.ci_high])
    for found in (
        redundancy_transition(COPIES, range(1, 7)),
        cooperation_transition(COPIES[:, 0], COPIES[:, 1], range(1, 7)),
    ):
        assert (found.verdict, found.texts) == (None, 5)


def test_texts_without_any_effect_are_not_taken_for_copies():
    effects = np.concatenate([FIVE, np.zeros((15, 3, 6))])
    np.testing.assert_allclose(redundancy_score(effects).numerator, FIVE[:, -1].sum(0) / 20)


@pytest.mark.slow
@pytest.mark.parametrize("replace", ["zero", "resample"])
def test_a_sweeps_effects_show_its_copies_and_shared_openings(replace):
    model, texts = variant("llama", layers=1), TOKENS[0, :35].reshape(7, 5).tolist()
    if replace == "zero":
        texts[1][:3] = texts[0][:3]
    texts *= 5
    options, prefixes = {"layers": [0], "bos": 0, "replace": replace}, shared_prefixes(texts, range(1, 6))
    kl = ablation_sweep(model, texts, each_unit_and_all(model.config, "head"), **options).kl[:, 0]
    np.testing.assert_array_equal(redundancy_score(kl), redundancy_score(kl, prefixes=prefixes))
    effects = [each[:, 0] for each in coalition_sweep(model, texts, orders=0, **options)[:3]]
    assert cooperation_ratio(*effects).distinct_prefixes.tolist() == [len(set(each)) for each in prefixes.T]
