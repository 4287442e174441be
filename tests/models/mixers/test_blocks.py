import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from blocks import blocks_of, whole_matrix
from scipy.special import softmax
from tiny import KEPT, TOKENS, checkpoint_folder, expected, random_model, variant

from headwise.models import FeedForward, HeadwiseError, KVCache
from headwise.models.layout import Layout
from headwise.models.mixers.scoring import Scoring, attend_in_blocks
from headwise.weights import load_model

pytestmark = pytest.mark.slow
forward = jax.jit(lambda model, tokens, mask=None: model(tokens, mask=mask).logits)


def inputs(length, seed=0):
    shapes = (2, length, 4, 8), (2, length, 2, 8), (2, length, 2, 5), (2, length, 4)
    rng = np.random.default_rng(seed)
    return [rng.normal(size=shape).astype(np.float32) for shape in shapes]


def by_loop(q, k, v, sinks, positions, segments, cap, window):
    heads = np.zeros((*q.shape[:3], v.shape[-1]))
    for row, at, head in np.ndindex(q.shape[:3]):
        near = positions[row, at] - positions[row, : at + 1] < (window or np.inf)
        keys = np.flatnonzero(np.isin(segments[row, : at + 1], [0, segments[row, at]]) & near)
        scores = 0.5 * k[row, keys, head // 2].astype(float) @ q[row, at, head]
        weights = softmax([*(cap * np.tanh(scores / cap) if cap else scores), sinks[row, at, head]])
        heads[row, at, head] = weights[:-1] @ v[row, keys, head // 2]
    return heads


def packed_and_holed(length):
    """One row has texts that share a BOS, and the other a text with a gap of padding far beyond a window."""
    mask = np.ones(length, bool)
    mask[:3] = mask[20:50] = False
    positions = [np.r_[0:30, 1:9, 1 : length - 37], np.maximum(mask.cumsum() - 1, 0)]
    segments = [np.repeat([0, 1, 2, 3], [1, 29, 8, length - 38]), np.where(mask, 1, -1)]
    return np.array(positions), np.array(segments)


@pytest.mark.parametrize(("cap", "window"), [(None, None), (1.5, 12)])
@pytest.mark.parametrize("length", [64, 75])
def test_blocks_give_what_a_loop_over_queries_gives(length, cap, window):
    (q, k, v, sinks), (positions, segments) = inputs(length), packed_and_holed(length)
    sinks[:, :, 0] = -np.inf
    with blocks_of(8):
        heads = attend_in_blocks(Scoring(q, k, sinks, Layout(positions, segments), 0.5, cap, window), v)
    np.testing.assert_allclose(heads, by_loop(q, k, v, sinks, positions, segments, cap, window), atol=2e-6)


def test_hidden_blocks_are_never_read():
    (q, k, v, _), layout = inputs(64), Layout.from_mask(jnp.ones((1, 64), bool))
    v[:, 16:32] = np.nan  # which a weight of 0 would pass on
    with blocks_of(8):
        heads = attend_in_blocks(Scoring(q, k, None, layout, 0.5, None, 9), v)
    assert np.flatnonzero(np.isnan(heads).any((0, 2, 3))).tolist() == list(range(16, 40))


@pytest.mark.parametrize("case", ["gpt2", "gemma2", "gpt-oss", "deepseek-v3", "phi3-long"])
def test_blocks_give_the_logits_of_transformers(case, tmp_path):
    with blocks_of(20):
        logits = forward(load_model(checkpoint_folder(tmp_path, case)), TOKENS)
    np.testing.assert_allclose(logits[KEPT], expected(case)["logits"], atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def model():
    return variant("gemma2", attention_sinks=True, window=20)


def test_derivatives_in_both_modes_and_vmap_are_those_of_the_whole_matrix(model):
    masks = np.arange(96) >= np.array([0, 37])[:, None, None]

    def derivatives(model):
        def loss(model, mask):
            return jnp.square(model(TOKENS, mask=mask).logits[:, 40:]).mean()

        gradients = jax.vmap(jax.grad(loss), (None, 0))(model, masks)
        return gradients, jax.jvp(lambda model: loss(model, masks[1]), (model,), (model,))[1]

    with blocks_of(16):
        ours = jax.jit(derivatives)(model)
    with whole_matrix():
        whole = jax.jit(derivatives)(model)
    for mine, wanted in zip(jax.tree.leaves(ours), jax.tree.leaves(whole), strict=True):
        np.testing.assert_allclose(mine, wanted, atol=1e-4 * np.abs(wanted).max())


@pytest.mark.parametrize("site", ["uncapped_scores", "scores", "sink_scores", "pattern"])
def test_edits_act_in_a_long_text(model, site):
    edit, intact = {f"0.{site}": lambda value: value.at[:, 2].multiply(0.3)}, forward(model, TOKENS)
    with whole_matrix():
        whole = jax.jit(lambda model: model(TOKENS, edit=edit).logits)(model)
    with blocks_of(16):
        np.testing.assert_allclose(model(TOKENS, edit=edit).logits, whole, atol=2e-5)
    assert np.abs(whole - intact).max() > 1e-3


@pytest.mark.parametrize("size", [16, 1000])
def test_named_positions_are_those_rows_of_the_whole_capture(model, size):
    sites, cache = ["pattern", "0.scores", "1.k", "final"], KVCache.empty(model.config, batch=1, slots=100)
    with whole_matrix():
        whole = model(TOKENS, capture=sites)
    with blocks_of(size):
        cache = model(TOKENS[:, :10], cache=cache).cache
        some = model(TOKENS[:, 10:], capture=sites, positions=[-1, 30], cache=cache)
    rows = np.array([95, 40])
    np.testing.assert_allclose(some.logits, whole.logits[:, rows], atol=2e-5)
    for site in ("1.k", "final"):
        np.testing.assert_allclose(some.captured[site], whole.captured[site][:, rows], atol=2e-5)
    for site in ("pattern", "0.scores"):
        np.testing.assert_allclose(
            some.captured[site][..., :96], whole.captured[site][..., rows, :], atol=2e-5
        )


@pytest.mark.parametrize(
    ("positions", "message"),
    [([96], "positions 0-95"), ([-97], "-97 is out"), (np.array([0.5]), "whole"), ([], "whole")],
)
def test_wrong_positions_are_refused(model, positions, message):
    with pytest.raises(HeadwiseError, match=message):
        model(TOKENS, positions=positions)


def test_a_plain_call_forms_nothing_for_all_pairs_of_tokens():
    """Outside `jit`, every operation in the trace would run."""
    model, tokens = random_model("phi3-long", max_position_embeddings=4096), np.zeros((1, 3000), int)
    trace = str(jax.make_jaxpr(lambda model: model(tokens, capture="pattern", positions=[5]))(model))
    assert "1,3000]" in trace
    assert not re.search(r"30\d\d,30\d\d", trace)


def test_a_module_that_taps_a_site_twice_gets_its_own_value_each_time():
    class Twice(FeedForward):
        def __call__(self, x, tap):
            return FeedForward.__call__(self, FeedForward.__call__(self, x, tap), tap)

    model = random_model("llama")
    model.blocks[0].ffn.__class__ = Twice
    with blocks_of(16):
        long, short = (jax.jit(lambda model, n=n: model(TOKENS[:, :n]).logits)(model) for n in (96, 20))
    np.testing.assert_allclose(long[:, :20], short, atol=2e-5)
