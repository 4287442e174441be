"""The metrics against plain calls, for each way to spend a cache."""

import jax
import numpy as np
import pytest
from plain_interventions import check_random_variants
from plain_patching import PlainPair, run
from scipy.special import log_softmax
from spending import SPENDING, spending
from tiny import TOKENS, captured, variant

from headwise.metrics import (
    Cued,
    PromptPair,
    Receiver,
    Targeted,
    direct_attribution,
    estimated_patches,
    exact_patches,
    logit_lens,
    recall_scores,
    repeat_scores,
    sentence_surprisals,
    slice_curvature,
    text_scores,
    token_surprisals,
)
from headwise.metrics.reading.head_scores import random_runs
from headwise.models import HeadwiseError, site_names

pytestmark = pytest.mark.slow
TEXTS = [[5, 9, 20, 31, 7], [5, 9, 3], [8, 2]]
PAIRS = [
    PromptPair([5, 9, 20, 31, 7], [5, 9, 4, 31, 7], [11], [12]),
    PromptPair([8, 3, 6], [9, 3, 6], [1], [2]),
]
# The sites that each kind adds or changes.
SITES = {
    "across layers": ["embedding", "k", "v", "q", "pattern", "residual_mid"],
    "keys as values": ["key_value", "k", "v"],
    "delta": ["k", "log_decay", "write", "state", "pattern"],
    "mamba2": ["v", "state", "state_output", "gate"],
    "convolution": ["convolution_input", "gate", "head_output"],
    "canon": ["attention_canon", "ffn_canon", "residual_mid"],
    "gemma4-shared": ["embedding", "k", "layer_embedding", "layer_embedding_output"],
}


@pytest.mark.parametrize("kind", SPENDING)
def test_packed_texts_the_lens_and_direct_attribution_equal_plain_calls(kind):
    model = spending(kind)
    by_token, whole = token_surprisals(model, TEXTS, bos=0), sentence_surprisals(model, TEXTS, bos=0)
    for text, tokens, total in zip(TEXTS, by_token, whole, strict=True):
        bits = -log_softmax(run(model, [0, *text])[0], -1)[range(len(text)), text] / np.log(2)
        np.testing.assert_allclose([*tokens.tokens, total], [*bits, bits.sum()], atol=1e-4)
    texts, logits = [Targeted([0, 5, 9], [5, 9, 3], [1, 1, 4])], run(model, [0, 5, 9])[0][2]
    *parts, _ = direct_attribution(model, texts, last_only=True)[0]
    assert sum(parts) == pytest.approx(logits[3] - logits[4], abs=1e-4)
    assert logit_lens(model, texts)[0].logit_diff[-1, -1] == pytest.approx(logits[3] - logits[4], abs=1e-4)


@pytest.mark.parametrize("kind", SITES)
def test_random_interventions_equal_plain_calls(kind):
    check_random_variants(spending(kind), 1, sites=SITES[kind])


@pytest.mark.parametrize(
    ("kind", "site"),
    [
        ("across layers", "k"),
        ("delta", "v"),
        ("mamba2", "pattern"),
        ("canon", "head"),
        ("gemma4-shared", "v"),
        ("gemma4-moe", "expert"),
    ],
)
def test_patches_and_their_estimates_equal_plain_calls(kind, site):
    model = spending(kind)
    plain = [PlainPair(model, pair) for pair in PAIRS]
    units = (
        np.unique(run(model, [0, 8, 3, 6], capture=["0.experts"])[1]["0.experts"][3])
        if site == "expert"
        else [1]
    )
    patches = [(layer, int(unit)) for layer in (0, 1) for unit in units]
    expected = [[each.effect(site, *patch) for patch in patches] for each in plain]
    assert np.abs(expected).max() > 1e-3
    np.testing.assert_allclose(exact_patches(model, PAIRS, site, patches, bos=0).effects, expected, atol=5e-5)
    estimates = estimated_patches(model, PAIRS, site, [0, 1], bos=0).effects
    for layer, unit in patches:
        slopes = [
            np.diff([each.effect(site, layer, unit, share=step) for step in (-0.003, 0.003)]) / 0.006
            for each in plain
        ]
        np.testing.assert_allclose(estimates[:, layer, unit], slopes, atol=2e-3, rtol=0.01)


def test_a_path_into_shared_keys_reaches_their_readers_and_integrated_gradients_cover_every_embedding():
    model = spending("gemma4-shared")
    paths = exact_patches(model, PAIRS, "head", [(0, 1)], bos=0, into=[Receiver("k", 1, 0)]).effects[:, 0]
    np.testing.assert_allclose(
        paths, [PlainPair(model, pair).path_effect(0, 1, [("k", 1, 0)]) for pair in PAIRS], atol=5e-5
    )
    smooth = variant("llama", layer_embedding=6, layer_scales=True, kv_from=(0, 0))
    found = estimated_patches(smooth, PAIRS, "head", [0], bos=0, steps=32)
    np.testing.assert_allclose(found.embeddings, found.clean - found.corrupted, atol=1e-4)


def test_head_scores_take_a_recurrent_pattern_as_shares_and_leave_the_rest_empty():
    sizes = spending("delta").config.recurrent
    model = variant("llama", layers=3, mixers=("delta", "convolution", "attention"), recurrent=sizes)
    scores, tokens = repeat_scores(model).previous_token[0], np.tile(random_runs(model.config, 0)[:1], 2)
    for layer, heads in ((0, 4), (2, 6)):
        sizes = np.abs(captured(model, tokens, f"{layer}.pattern")[0])
        wanted = np.diagonal(sizes / sizes.sum(-1, keepdims=True), -1, 1, 2).mean(-1)
        np.testing.assert_allclose(scores[layer, :heads], wanted, atol=1e-5)
    assert np.isnan(scores).sum(1).tolist() == [2, 6, 0]
    assert np.isnan(text_scores(model, TEXTS, bos=0).entropy[0]).sum(1).tolist() == [6, 6, 0]


@pytest.mark.parametrize("kind", ["delta", "across layers"])
def test_retrieval_scores_are_those_of_the_whole_patterns(kind):
    model, run_of = spending(kind), TOKENS[0, :20].tolist()
    text = [*run_of[:6], 3, *run_of[3:6]] if kind == "across layers" else [*run_of, 3, *run_of]
    answer, source = (3, 3) if kind == "across layers" else (20, 0)
    names = [name for name in site_names(model.config) if name.endswith(".pattern")]
    patterns = jax.jit(lambda model: model([text[:-1]], capture=names).captured)(model)
    most = np.concatenate([np.abs(patterns[name][0, :, -answer:]).argmax(-1) for name in names])
    wanted = (most == source + np.arange(answer)).mean(1)
    assert wanted.any()
    np.testing.assert_allclose(
        recall_scores(model, [Cued(text, answer, source)], bos=None).retrieval[0], wanted
    )


@pytest.mark.parametrize(
    ("kind", "cause"), [("delta", "a layer of delta"), ("canon", "Canon"), ("across layers", "shared")]
)
def test_curvature_is_refused_by_name(kind, cause):
    with pytest.raises(HeadwiseError, match=cause):
        slice_curvature(spending(kind), TEXTS, bos=0)
