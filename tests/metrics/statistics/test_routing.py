import itertools
import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import hypergeom
from tiny import captured, random_model

from headwise.metrics import chosen_experts, routing_measures
from headwise.metrics.statistics.routing import routing_transition, shuffled_routing, uniform_routing


def by_loop(choices):
    def entropy(experts):
        return -sum(n / len(experts) * math.log2(n / len(experts)) for n in Counter(experts).values())

    first, every = [own[0] for own in choices], [expert for own in choices for expert in own]
    runs = [len(list(run)) for _, run in itertools.groupby(first)]
    return len(set(first)), len(set(every)), entropy(first), entropy(every), sum(runs) / len(runs)


def random_choices(rng, shape, count, k):
    return rng.random((*shape, count)).argsort(-1)[..., :k]


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.lists(st.permutations(range(5)), min_size=1, max_size=12))
def test_the_measures_equal_a_plain_loop_at_every_length(orders):
    choices = [order[:2] for order in orders]
    found = np.array(routing_measures(np.array(choices + [[-1, -1]] * (12 - len(choices))), 5))
    wanted = [by_loop(choices[:length]) for length in range(1, len(choices) + 1)]
    np.testing.assert_allclose(found.T[: len(choices)], wanted, atol=1e-5)
    assert np.isnan(found.T[len(choices) :]).all()


def test_long_texts_in_several_calls_equal_the_loop(monkeypatch):
    monkeypatch.setattr("headwise.metrics.statistics.routing._CHOICES_PER_CALL", 32_000)
    choices = random_choices(np.random.default_rng(0), (7, 1, 1000), 64, 8)
    found = np.array(routing_measures(choices, 64))[:, :, 0, -1].T
    np.testing.assert_allclose(found, [by_loop(text[0].tolist()) for text in choices], atol=1e-5)


def test_the_uniform_null_is_the_mean_over_every_possible_routing():
    for length in (1, 2, 4):
        routings = itertools.product(itertools.permutations(range(3), 2), repeat=length)
        wanted = np.mean([by_loop(each) for each in routings], axis=0)
        np.testing.assert_allclose(np.array(uniform_routing(4, 3, 2))[:, length - 1], wanted, atol=1e-12)


def test_uniform_routing_over_64_experts_gives_2_at_2_tokens_and_18_at_21():
    assert uniform_routing(21, 64, 8).active_top1[[1, 20]].round(1).tolist() == [2.0, 18.0]


def test_the_shuffled_null_keeps_the_load_and_loses_the_texts():
    choices = np.repeat(np.arange(20) % 4, 10).reshape(20, 10, 1)  # each text keeps to one expert
    choices[0, 5:] = -1
    loads = np.array([45, 50, 50, 50])
    wanted = [(1 - hypergeom.pmf(0, loads.sum(), loads, length)).sum() for length in range(1, 11)]
    np.testing.assert_allclose(shuffled_routing(choices, 4).active_top1, wanted, rtol=0.015)


def test_random_routing_has_no_transition_although_its_count_grows():
    choices = random_choices(np.random.default_rng(0), (64, 32), 64, 2)
    assert routing_transition(choices, 64, range(1, 33)).verdict == "none"


def test_texts_that_each_keep_to_a_few_experts_fall_below_the_null():
    rng = np.random.default_rng(0)
    choices = (rng.integers(0, 64, (64, 1, 1)) + rng.integers(0, 4, (64, 32, 1))) % 64
    found = routing_transition(choices, 64, range(1, 33))
    assert (found.verdict, found.direction) == ("gradual", "down")


@pytest.mark.slow
@pytest.mark.parametrize("bos", [0, None])
def test_packed_texts_choose_the_experts_that_they_choose_alone(bos):
    model, rng = random_model("qwen2-moe-mixed-fused"), np.random.default_rng(0)
    texts = [rng.integers(1, 320, length).tolist() for length in (30, 4, 30, 4, 30)]
    choices = chosen_experts(model, texts, bos=bos)
    front = [] if bos is None else [bos]
    for text, own in zip(texts, choices, strict=True):
        alone = np.asarray(captured(model, np.array([front + text]), "experts"))[:, 0, len(front) :]
        np.testing.assert_array_equal(own[:, : len(text)], alone)
        assert (own[:, len(text) :] == -1).all()
