"""Caps, sinks, latent attention, LongRoPE and DeepSeek's routers, beyond their logits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from plain_interventions import check_random_variants
from scipy.special import expit, log_softmax
from tiny import TEXTS, TOKENS, byte_level_tokenizer, captured, random_model, variant

from headwise.experiments import heads
from headwise.metrics import (
    Intervention,
    Patch,
    estimated_patches,
    exact_patches,
    generate_tokens,
    intervention_sweep,
    text_scores,
    token_surprisals,
)
from headwise.models import Experts, HeadwiseError, Kernels, KVCache, Latent, Rotary, count_budget
from headwise.weights import Tokenizer, with_kv_heads

SHORT = TOKENS[:, :9]
forward = jax.jit(lambda model, tokens: model(tokens).logits)
step = jax.jit(lambda model, tokens, cache: model(tokens, cache=cache))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "sites"),
    [
        ("gemma2", ["uncapped_scores", "attention_normed", "ffn_normed"]),
        ("gpt-oss", ["sink_scores", "expert_output"]),
        (
            "deepseek-v2-groups-fused",
            ["query_latent", "kv_latent", "shared_key", "v", "shared_expert_output"],
        ),
    ],
)
def test_sweeps_of_the_new_sites_equal_edits_of_a_plain_call(case, sites):
    check_random_variants(random_model(case), 1, sites=sites)


@pytest.mark.parametrize("case", ["gemma2", "gpt-oss", "deepseek-v3", "smollm3"])
def test_cached_decoding_equals_the_full_pass(case):
    model = random_model(case)
    output, logits = step(model, SHORT[:, :3], KVCache.empty(model.config, batch=1, slots=12)), []
    for start in (3, 6):
        output = step(model, SHORT[:, start : start + 3], output.cache)
        logits.append(output.logits)
    np.testing.assert_allclose(np.concatenate(logits, 1), forward(model, SHORT)[:, 3:], atol=2e-5)


def test_a_latent_cache_holds_only_the_latent_and_the_shared_key():
    config = random_model("deepseek-v3").config
    cache = KVCache.empty(config, batch=1, slots=1)
    assert sum(each.size for each in jax.tree.leaves(cache.layers)) == 2 * (10 + 8)
    assert count_budget(config).kv_cache == 2 * (10 + 8)
    with pytest.raises(HeadwiseError, match="latent attention"):
        with_kv_heads(random_model("deepseek-v3"), 2)


@pytest.mark.slow
def test_a_sink_takes_the_weight_that_the_pattern_lacks_and_counts_in_the_entropy():
    model = random_model("gpt-oss")
    scores, pattern = (np.float64(captured(model, SHORT, f"1.{site}"))[0] for site in ("scores", "pattern"))
    sinks = np.exp(np.float64(model.blocks[1].attention.sinks[...]))[:, None]
    on_sink = sinks / (sinks + np.tril(np.exp(scores)).sum(-1))
    np.testing.assert_allclose(1 - pattern.sum(-1), on_sink, atol=1e-6)
    weights = np.concatenate([pattern, on_sink[..., None]], -1)
    entropy = -(weights * np.log2(weights + 1e-30)).sum(-1)[:, 1:].mean(1)
    scored = text_scores(model, SHORT.tolist(), bos=None)
    np.testing.assert_allclose(scored.entropy[0, 1], entropy, atol=1e-5)
    np.testing.assert_allclose(scored.learned_sink[0, 1], on_sink[:, 1:].mean(1), atol=1e-5)
    np.testing.assert_allclose(scored.uniform_entropy[0, 1], np.log2(np.arange(3, 11)).mean(), atol=1e-5)


@pytest.mark.slow
def test_heads_that_attend_to_their_learned_sinks_are_called_sinks(tmp_path):
    model = random_model("gpt-oss")
    for block, score in zip(model.blocks, (100.0, -100.0), strict=True):
        block.attention.sinks[...] = jnp.full(6, score)
    result = heads(model, TEXTS[:3], tokenizer=Tokenizer(byte_level_tokenizer(), model.config), out=tmp_path)
    np.testing.assert_allclose(result["heads"].learned_sink, [1] * 6 + [0] * 6, atol=1e-3)
    assert result["heads"].sink[:6].all()
    assert "to its learned sink" in result.finding


def test_scores_that_can_be_infinite_have_no_mean():
    with pytest.raises(HeadwiseError, match="has no mean"):
        intervention_sweep(
            random_model("deepseek-v3"), [[1], [2]], [Intervention("choice_scores", value="mean")], bos=0
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("metric", "direction"), [("logit-diff", "restore"), ("log-prob", "corrupt"), ("kl", "restore")]
)
def test_attribution_under_a_logit_cap_is_the_slope_of_a_plain_call(metric, direction):
    model, prompts = variant("gemma2", vocab_size=1301), np.array([[0, 5, 9, 31], [0, 5, 44, 31]])
    own, donor = prompts[::-1] if direction == "restore" else prompts

    @jax.jit
    @jax.grad
    def slopes(shares):
        heads = model(donor[None], capture="0.head_output").captured["0.head_output"]
        edit = {"0.head_output": lambda x: x + shares[None, None, :, None] * (heads - x)}
        bits, clean = (
            jax.nn.log_softmax(each.logits[0, -1]) / np.log(2)
            for each in (model(own[None], edit=edit), model(prompts[:1]))
        )
        by_metric = {"logit-diff": (bits[11] - bits[12]) * np.log(2), "log-prob": bits[11]}
        return by_metric.get(metric, jnp.sum(2**clean * (clean - bits)))

    pair = (*prompts[:, 1:].tolist(), [11], [12] if metric == "logit-diff" else [])
    estimated = estimated_patches(model, [pair], "head", [0], bos=0, metric=metric, direction=direction)
    np.testing.assert_allclose(estimated.effects.ravel(), slopes(jnp.zeros(6)), atol=2e-5)


def test_under_a_logit_cap_a_metric_reads_the_final_states_or_the_capped_logits():
    model, tokens = random_model("gemma2"), np.array([[0, 3, 4]])
    edit = {"0.head_output": jnp.zeros_like}
    plain = jax.jit(lambda model: model(tokens, edit=edit, capture="final"))(model)
    for reads, expected in (("final", plain.captured["final"]), ("logits", plain.logits)):
        cut = Intervention("head_output", layers=0)
        found = intervention_sweep(
            model, tokens, [cut], bos=None, metric=lambda a, b, _: b.max(), reads=reads
        )
        np.testing.assert_allclose(found[:, 0], expected.max(-1), atol=2e-5)


@pytest.mark.parametrize("kernel", ["tiled", "grouped"])
def test_every_kernel_adds_the_experts_biases(kernel):
    model = random_model("gpt-oss")
    logits = jax.jit(lambda model: model(SHORT, kernels=Kernels(experts=kernel)).logits)(model)
    np.testing.assert_allclose(logits, forward(model, SHORT), atol=2e-5)


def test_a_knocked_out_expert_stays_out_whatever_its_bias_and_the_bias_weighs_nothing():
    model = random_model("deepseek-v3")
    model.blocks[0].ffn.choice_bias[...] = 5.0 * (jnp.arange(12) == 7)
    sites = ["0.router_logits", "0.choice_scores", "0.experts", "0.expert_weights"]

    @jax.jit
    def run(model, shift):
        seen = model(SHORT, capture=sites, edit={sites[0]: lambda x: x + shift[None, None]}).captured
        return [seen[site][0] for site in sites]

    logits, ranked, chosen, weights = map(np.asarray, run(model, np.zeros(12)))
    scores = np.take_along_axis(expit(logits), chosen, -1)
    assert (chosen[:, 0] == 7).all()
    assert (np.isfinite(ranked).sum(-1) == 6).all()  # two groups of three
    np.testing.assert_allclose(weights, 2.5 * scores / scores.sum(-1, keepdims=True), rtol=1e-5)
    assert 7 not in np.asarray(run(model, np.where(np.arange(12) == 7, -np.inf, 0))[2])


def test_longrope_turns_each_packed_text_by_its_own_length():
    model, texts = random_model("phi3-long"), [TOKENS[0, :31], TOKENS[0, 40:72]]  # with BOS, 32 and 33 tokens
    for text, packed in zip(texts, token_surprisals(model, texts, bos=0), strict=True):
        log_p = log_softmax(np.float64(forward(model, np.pad(text, (1, 0))[None])[0]), -1)
        np.testing.assert_allclose(packed.tokens, -log_p[range(len(text)), text] / np.log(2), atol=3e-5)


@pytest.mark.slow
def test_longrope_patches_long_prompts_and_refuses_to_reuse_a_short_texts_work():
    model, text = random_model("phi3-long"), TOKENS[0].tolist()
    pair = (text[:40], [*text[:20], *text[21:40]], [11], [12])
    patched = exact_patches(model, [pair], "k", [Patch(0, 0), Patch(0, 1)], bos=None)
    wanted = [np.subtract(*forward(model, np.array([each]))[0, -1, 11:13]) for each in pair[:2]]
    np.testing.assert_allclose([*patched.clean, *patched.corrupted], wanted, atol=3e-5)
    np.testing.assert_allclose(patched.effects, 0, atol=3e-5)  # layer 0's keys differ only in their positions

    with pytest.raises(HeadwiseError, match="only one prompt is so long"):
        exact_patches(model, [(text[:33], text[1:33], [1], [2])], "head", [Patch(0)], bos=None)
    with pytest.raises(HeadwiseError, match="ask for at most 3 new tokens"):
        generate_tokens(model, [text[:30]], bos=None, max_new_tokens=4)
    cache = step(model, TOKENS[:, :20], KVCache.empty(model.config, batch=1, slots=40)).cache
    assert np.isnan(step(model, TOKENS[:, 20:40], cache).logits).all()
    with pytest.raises(HeadwiseError, match="start again from an empty cache"):
        model(TOKENS[:, 20:40], cache=cache)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (lambda: {"latent": Latent(kv_rank=4, shared_key_size=2)}, "kv_heads must equal heads"),
        (lambda: {"kv_heads": 6, "latent": Latent(kv_rank=4, shared_key_size=8)}, "less than head_size"),
        (lambda: {"window_rotary": Rotary(theta=5.0)}, "layers with a window"),
        (lambda: {"unrotated_layers": (2,)}, "layer 2 is out of range"),
        (lambda: {"logit_cap": 0.0}, "logit_cap must be positive"),
        (lambda: {"rotary": Rotary(scaling="longrope", original_context=8)}, "needs 4 short"),
        (lambda: {"experts": Experts(count=8, top_k=2, width=4, groups=3)}, "must divide"),
        (lambda: {"experts": Experts(count=8, top_k=3, width=4, groups=4)}, "cannot give"),
    ],
)
def test_an_impossible_combination_is_refused(changes, message):
    with pytest.raises(HeadwiseError, match=message):
        variant("llama", **changes())
