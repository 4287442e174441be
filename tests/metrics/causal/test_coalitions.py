from functools import partial
from itertools import combinations, permutations
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from plain_coalitions import PlainGame
from planted import planted_model, random_texts
from tiny import random_model, variant

from headwise.metrics import Ablation, ablation_sweep, coalition_sweep
from headwise.metrics.statistics.intervals import studentised_means
from headwise.metrics.statistics.prefixes import all_distinct
from headwise.models import HeadwiseError
from headwise.weights import load_model, load_tokenizer

REFERENCE = Path(__file__).parents[2] / "reference"
TEXTS = [[5, 9, 200, 31], [7, 8, 3, 90], [11, 4, 60, 61]]
close = partial(np.testing.assert_allclose, atol=2e-5, rtol=2e-3)


@pytest.fixture(scope="module")
def four_heads():
    return variant("llama", heads=4, kv_heads=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "site", "replace", "bos"),
    [
        ("gpt2", "head", "zero", 0),
        ("llama", "kv-group", "mean", None),
        ("olmoe", "expert", "mean", 0),
        ("olmoe", "expert", "zero", 0),
        ("opt-350m", "head", "mean", 0),  # no final norm
    ],
)
def test_effects_and_pair_terms_equal_those_of_plain_calls(case, site, replace, bos):
    model, options = random_model(case), {"site": site, "replace": replace, "bos": bos}
    game = PlainGame(model, TEXTS, 0, **options)
    effects = coalition_sweep(model, TEXTS, layers=[1, 0], interactions=True, **options)
    units = range(game.units)
    close(effects.kl_all[:, 1], game.kl(game.removed(units)))
    close(effects.kl_additive[:, 1], game.kl(game.added(units)))
    close(effects.nonadditive[:, 1], game.nonadditive())
    close(effects.damage[:, 1, 1], np.mean([game.kl(game.removed([unit])) for unit in units], axis=0))
    for place, pair in list(enumerate(combinations(units, 2)))[::4]:
        close(effects.pairs[:, 1, place], game.kl(game.removed(pair)) - game.kl(game.added(pair)))
    whole = ablation_sweep(model, TEXTS, [Ablation(site)], layers=[1, 0], bos=bos, replace=replace)
    close(effects.token_loss, whole.token_loss[:, :, 0])
    close(effects.shapley.sum(2), effects.kl_all)


@pytest.mark.slow
@pytest.mark.parametrize("replace", ["mean", "zero"])
def test_exact_values_average_every_order_and_each_text_samples_its_own(four_heads, replace):
    game, orders = PlainGame(four_heads, TEXTS, 0, replace=replace), list(permutations(range(4)))
    paths = np.array([[game.kl(game.removed(order[:size])) for size in range(5)] for order in orders])
    gains = np.array(
        [np.diff(path, axis=0)[np.argsort(order)] for order, path in zip(orders, paths, strict=True)]
    )
    sweep = partial(coalition_sweep, four_heads, TEXTS, layers=[0], bos=0, replace=replace)
    exact = sweep(orders="all")
    close(exact.shapley[:, 0], gains.mean(0).swapaxes(0, 1))
    close(exact.damage[:, 0], paths.mean(0).swapaxes(0, 1))

    with_reverse = (gains + gains[[orders.index(order[::-1]) for order in orders]]) / 2
    errors = np.abs(with_reverse - sweep(orders=1).shapley[:, 0].swapaxes(0, 1)).max((1, 3))
    assert errors.min(0).max() < 1e-4
    assert len({frozenset([orders[each], orders[each][::-1]]) for each in errors.argmin(0)}) > 1


@pytest.mark.slow
def test_sampled_values_converge_to_the_exact_ones_and_their_intervals_cover():
    texts = random_texts(0, 64, 2)
    sweep = partial(coalition_sweep, planted_model("any one"), texts, layers=[0], bos=0, replace="zero")
    exact = sweep(orders="all").shapley[:, 0]
    few, many = (np.sqrt(np.mean((sweep(orders=count).shapley[:, 0] - exact) ** 2)) for count in (1, 25))
    assert 3.5 < few / many < 7  # √25
    # Here the last head to go does nearly all the damage, which is the hardest case for sampling.
    covered = []
    for seed in range(25):
        _, low, high = studentised_means(sweep(orders=1, seed=seed).shapley[:, 0], all_distinct(64, 2), seed)
        covered.append((low <= exact.mean(0)) & (exact.mean(0) <= high))
    assert np.mean(covered) > 0.92


@pytest.mark.parametrize("replace", ["mean", "zero"])
def test_the_order_of_texts_changes_nothing_and_lengths_out_of_reach_are_empty(four_heads, replace):
    texts = [[5, 9, 200, 31, 8], [7, 8], [11, 4, 60]]
    sweep = partial(coalition_sweep, four_heads, layers=[0], bos=0, replace=replace, interactions=True)
    reached = np.arange(5) < np.array([[5 if replace == "zero" else 3], [2], [3]])
    for forward, backward in zip(sweep(texts), sweep(texts[::-1]), strict=True):
        np.testing.assert_array_equal(forward, backward[::-1])
        assert (np.isfinite(forward.reshape(3, -1, 5)) == reached[:, None]).all()


def test_an_array_can_take_the_units_place_in_each_text(four_heads):
    values = np.random.default_rng(0).normal(size=(3, 5, 4, four_heads.config.head_size))
    game = PlainGame(four_heads, TEXTS, 0, replace=values)
    effects = coalition_sweep(four_heads, TEXTS, layers=[0], bos=0, replace=values, orders=0)
    close(effects.kl_additive[:, 0], game.kl(game.added(range(4))))
    assert effects.shapley.shape == (3, 1, 0, 4)


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"orders": -1}, "orders must be a whole number"),
        ({}, {"orders": 1.5}, "orders must be a whole number"),
        ({"heads": 14}, {"orders": "all"}, "at most 12 units, and the site head has 14"),
        ({"kv_heads": 1}, {"site": "kv-group"}, "one unit at the site kv-group"),
        ({}, {"site": "expert"}, "no experts"),
        ({}, {"replace": "median"}, "unknown replacement"),
        ({}, {"layers": []}, "at least one layer"),
    ],
)
def test_what_cannot_be_run_is_refused(changes, options, message):
    with pytest.raises(HeadwiseError, match=message):
        coalition_sweep(variant("llama", **changes), TEXTS, **{"layers": [0], "bos": 0} | options)


@pytest.mark.hub
@pytest.mark.parametrize("replace", ["mean", "zero"])
def test_gpt2_gives_the_effects_of_transformers_in_float64(from_hub, replace):
    name = from_hub("openai-community/gpt2")
    tokenizer, layers = load_tokenizer(name), [0, 5, 11]
    lines = (REFERENCE / "texts.txt").read_text("utf-8").splitlines()
    texts = [tokenizer.encode(line, bos=False)[:16] for line in lines]
    effects = coalition_sweep(
        load_model(name), texts, layers=layers, bos=tokenizer.bos, replace=replace, orders=0
    )
    table = pd.read_csv(REFERENCE / "additive-gpt2.csv")
    rows = table[table["replace"] == replace]
    for column in ("kl_all", "kl_additive", "nonadditive"):
        measured = getattr(effects, column)[rows.text, rows.layer.map(layers.index), rows["length"] - 1]
        np.testing.assert_allclose(measured, rows[column], atol=1e-4, rtol=0.01, err_msg=column)
