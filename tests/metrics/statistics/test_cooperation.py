import numpy as np
import pytest
from planted import planted_model, random_texts

from headwise.metrics import coalition_sweep, cooperation_ratio, cooperation_transition, shared_prefixes
from headwise.metrics.statistics.cooperation import pooled_cooperation, spare_units
from headwise.metrics.statistics.prefixes import all_distinct

LENGTHS = list(range(1, 13))
WAYS = {
    "add": "independent",
    "all needed": "interdependent",
    "any two": "compensating",
    "any one": "compensating",
}


def effects_of(model, texts, replace="mean"):
    return [
        each[:, 0] for each in coalition_sweep(model, texts, layers=[0], bos=0, replace=replace, orders=0)[:3]
    ]


@pytest.mark.parametrize("way", WAYS)
def test_each_planted_head_is_at_least_as_large_as_the_rest_of_the_stream(way):
    model = planted_model(way)
    sites = ("0.head_output", "0.attention_output", "0.residual_post")
    heads, attention, stream = model(np.array(random_texts(0)), capture=sites).captured.values()
    writes = (
        np.abs(heads[..., 0])
        * np.linalg.norm(model.blocks[0].attention.output.weight[...], axis=0)[None, None]
    )
    assert (writes.min(-1) >= np.linalg.norm(stream - attention, axis=-1)).all()


@pytest.mark.parametrize("replace", ["mean", "zero"])
@pytest.mark.parametrize("way", WAYS)
def test_planted_heads_get_their_verdict_at_every_length(way, replace):
    scores = cooperation_ratio(*effects_of(planted_model(way), random_texts(0), replace))
    assert scores.verdict.tolist() == [WAYS[way]] * 12
    if way == "add":
        np.testing.assert_allclose(scores.ratio, 1, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("replace", ["mean", "zero"])
@pytest.mark.parametrize(
    ("early", "late", "direction"),
    [
        ("add", "any two", "up"),
        ("add", "all needed", "down"),
        ("any two", None, None),
        ("any one", None, None),
        ("all needed", None, None),
    ],
)
def test_a_planted_change_at_4_tokens_is_found_there_and_none_elsewhere(early, late, direction, replace):
    model, right = planted_model(early, late), 0
    for seed in range(20):
        texts = random_texts(seed)
        whole, predicted, _ = effects_of(model, texts, replace)
        test = cooperation_transition(
            whole, predicted, LENGTHS, prefixes=shared_prefixes(texts, LENGTHS), seed=seed
        )
        right += (
            (test.verdict, test.direction, test.length) == ("step", direction, 4)
            if late
            else test.verdict == "none"
        )
    assert right >= 18


@pytest.mark.parametrize("jump", [1, 5])
def test_that_holds_for_heavy_tailed_effects_too(jump):
    rng, right = np.random.default_rng(0), 0
    for seed in range(50):
        predicted = rng.lognormal(sigma=1.5, size=(64, 12))
        whole = predicted * rng.lognormal(sigma=0.5, size=(64, 12)) * np.where(np.array(LENGTHS) < 4, 1, jump)
        test = cooperation_transition(whole, predicted, LENGTHS, seed=seed)
        right += test.verdict == "none" if jump == 1 else (test.verdict, test.length) == ("step", 4)
    assert right >= 45


def noisy(mean, count=64, sigma=0.05):
    return mean * np.random.default_rng(int(1e9 * mean)).lognormal(sigma=sigma, size=(count, 1))


@pytest.mark.parametrize(
    ("means", "verdict"),
    [
        ((1e-7, 1e-8, 1e-8), "no effect"),
        ((0.6, 1, 1), "interdependent"),
        ((1.6, 1, 1), "compensating"),
        ((1, 0, 1), "compensating"),
        ((1.4, 1, 0.3), "mixed"),
        ((1.4, 1, 0.2), "independent"),
        ((0.7, 1, 0), "independent"),
        ((1.5, 1, 0.01), "undecided"),
        ((1.1, 1, 0.21), "undecided"),
    ],
)
def test_the_verdict_is_the_first_whose_bounds_hold(means, verdict):
    scores = cooperation_ratio(*map(noisy, means))
    assert scores.verdict.item() == verdict
    assert np.isnan(scores.ratio.item()) == (means[1] < 1e-6)


def test_copies_of_a_text_do_not_make_a_verdict():
    texts, effects = [[1], [2], [3]] * 20, [np.tile(noisy(mean, 3), (20, 1)) for mean in (3, 1, 0.5)]
    assert cooperation_ratio(*effects, prefixes=all_distinct(60, 1)).verdict.item() == "compensating"
    assert cooperation_ratio(*effects).verdict.item() == "undecided"
    scores = cooperation_ratio(*effects, prefixes=shared_prefixes(texts, [1]))
    assert (scores.verdict.item(), scores.texts.item(), scores.distinct_prefixes.item()) == (
        "undecided",
        60,
        3,
    )


def test_a_change_to_heads_that_stand_in_perfectly_is_a_step():
    whole = np.random.default_rng(0).lognormal(size=(32, 12))
    test = cooperation_transition(whole, whole * (np.array(LENGTHS) < 4), LENGTHS)
    assert (test.verdict, test.direction, test.length) == ("step", "up", 4)


def test_pooling_lengths_divides_the_sums():
    whole, predicted, nonadditive = np.random.default_rng(0).lognormal(size=(3, 20, 5))
    pooled = pooled_cooperation(whole, predicted, nonadditive, prefixes=all_distinct(20, 5), seed=0)
    assert (pooled.ratio.item(), pooled.kl_all.item()) == pytest.approx(
        (whole.sum() / predicted.sum(), whole.mean())
    )


def test_spare_units_are_the_most_that_cost_under_a_tenth():
    curves = np.array([[0, 0.01, 0.09, 0.5, 1], [0, 3, 2, 2, 1], [0, 0, 0, 0, 1], [0, 0, 0, 0, 0]]).T
    np.testing.assert_array_equal(spare_units(curves), [2, 0, 3, np.nan])
