"""Whatever devices JAX finds, against float64 on the CPU. Nothing is downloaded.

On an accelerator the models have real widths, and use all its devices.
"""

import math
from dataclasses import replace

import jax
import numpy as np
import pytest

from headwise.experiments.training.settings import TrainingSettings
from headwise.experiments.training.step import first_state, language_step
from headwise.metrics import (
    Intervention,
    Patch,
    Targeted,
    ablation_sweep,
    chosen_experts,
    circuit_graph,
    coalition_sweep,
    each_unit_and_all,
    edge_scores,
    estimated_patches,
    exact_patches,
    generate_tokens,
    intervention_sweep,
    logit_lens,
    run_circuits,
    slice_curvature,
    token_surprisals,
    with_edits,
)
from headwise.metrics.engine.packing import Packing
from headwise.metrics.engine.passes import model_input, run_block
from headwise.models import Experts, Latent, ModelConfig
from headwise.models.decoder import parameter_values, placed, untrained
from headwise.models.devices.backend import backend, compiling_for
from headwise.models.devices.mesh import make_mesh

pytestmark = pytest.mark.slow

WIDTH, VOCAB, LAYERS = (32, 300, 1) if jax.default_backend() == "cpu" else (1024, 50_257, 4)
SIZES = {
    "vocab_size": VOCAB,
    "context": 64,
    "width": WIDTH,
    "layers": LAYERS,
    "heads": 8,
    "head_size": WIDTH // 8,
    "ffn_width": 4 * WIDTH,
}
CONFIGS = {
    "dense": ModelConfig(
        **SIZES, kv_heads=8, rotary=None, norm="layer", activation="gelu_tanh", output_bias=True
    ),
    "sparse": ModelConfig(
        **SIZES, kv_heads=2, attention_gate="head", experts=Experts(count=8, top_k=2, width=WIDTH // 2)
    ),
}
SMALL_CACHES = {
    "hybrid": {"mixers": ("delta", "mamba2", "convolution", "attention"), "canon": True},
    "shared": {"kv_from": (0, 0, 2, 2), "window": 4, "full_attention_layers": (2, 3), "keys_as_values": True},
    "latent": {"kv_heads": 8, "latent": Latent(kv_rank=WIDTH // 4, shared_key_size=WIDTH // 16)},
}
MODELS = CONFIGS | {
    kind: ModelConfig(**SIZES | {"layers": 4, "kv_heads": 2} | more) for kind, more in SMALL_CACHES.items()
}
MODELS["long"] = replace(
    MODELS["hybrid"], layers=2, mixers=("attention", "delta"), context=2**14, vocab_size=300
)
TOKENS = np.random.default_rng(0).integers(1, VOCAB, (1, 2, 8), dtype=np.int32)
TEXTS = [TOKENS[0, 0].tolist(), TOKENS[0, 1, :5].tolist()]


def both(kind, measure, dtype="float32"):
    model = untrained(MODELS[kind], 0, None, dtype=dtype)
    on_host = jax.device_get(model)
    split = math.gcd(jax.device_count(), 4) if kind == "sparse" else 1  # more than its KV heads, if it can be
    found = measure(
        placed(model, make_mesh({"data": jax.device_count() // split, "model": split}, [model.config], 0))
    )
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]), compiling_for("cpu"):
        return found, measure(jax.tree.map(lambda each: jax.numpy.asarray(each.astype("float64")), on_host))


@pytest.mark.parametrize(
    ("kind", "dtype"), [("dense", "float32"), ("sparse", "bfloat16"), ("hybrid", "float32")]
)
def test_ablation_effects_and_surprisals(kind, dtype):
    def measure(model):
        effects = ablation_sweep(
            model, TEXTS, each_unit_and_all(model.config, "head", [0]), layers=[0], bos=0
        )
        choices = chosen_experts(model, TEXTS, bos=0) if model.config.experts else 0
        return effects, token_surprisals(model, TEXTS, bos=0)[0].tokens, choices

    (effects, bits, choices), (exact, exact_bits, exact_choices) = both(kind, measure, dtype)
    np.testing.assert_allclose(effects.kl, exact.kl, atol=1e-4, rtol=1e-3)
    np.testing.assert_allclose(effects.loss, exact.loss, atol=1e-3, rtol=1e-3)
    np.testing.assert_allclose(bits, exact_bits, atol=1e-3)
    np.testing.assert_array_equal(choices, exact_choices)


def test_interventions_on_the_last_tokens_of_many_packs():
    texts = np.random.default_rng(1).integers(1, VOCAB, (12, 30)).tolist()
    variants = [
        [
            Intervention("head_output", layers=0, units=unit, positions=slice(-4, None), value="resample"),
            Intervention("expert_output", units=unit, positions=-1),
        ]
        for unit in range(2)
    ]
    options = {"bos": 0, "at": -1, "metric": lambda intact, changed, _: abs(changed - intact).max()}
    largest, exact = both("sparse", lambda model: intervention_sweep(model, texts, variants, **options))
    assert exact.min() > 1e-3
    np.testing.assert_allclose(largest, exact, atol=1e-4, rtol=1e-3)


def test_small_effects_keep_their_relative_accuracy():
    nudges = [
        Intervention("attention_output", layers=0, units=0, value=size, add=True) for size in (1e-3, 1e-2)
    ]
    found, exact = both("dense", lambda model: intervention_sweep(model, TEXTS[:1], nudges, bos=0, at=-1))
    assert 0 < exact.min() < 1e-4
    # On a CPU the KL has an absolute error of float32's rounding instead.
    np.testing.assert_allclose(found, exact, rtol=2e-2, atol=1e-6 if jax.default_backend() == "cpu" else 0)


def test_cooperation():
    def measure(model):
        effects = coalition_sweep(model, TEXTS, layers=[0], bos=0, replace="zero")
        return [effects.kl_all, effects.kl_additive]

    np.testing.assert_allclose(*both("dense", measure), atol=1e-4, rtol=1e-3)


def test_patches_their_gradients_and_the_lens():
    pairs, text = [(TEXTS[0], [*TEXTS[0][:3], *TEXTS[1]], [1], [2])], TEXTS[0]

    def measure(model):
        exact = exact_patches(model, pairs, "head", [Patch(0, head) for head in range(8)], bos=0)
        estimated = estimated_patches(model, pairs, "head", [0], bos=0)
        lens = logit_lens(model, [Targeted(text[:-1], text[1:], text[:-1])])[0]
        return np.concatenate([each.ravel() for each in (exact.effects, estimated.effects, lens.log_prob)])

    np.testing.assert_allclose(*both("sparse", measure), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("kind", ["sparse", "hybrid"])
def test_edge_scores_and_circuits(kind):
    pairs = [(TEXTS[0], [*TEXTS[0][:3], *TEXTS[1]], {1, 3}, {2})]
    masks = np.random.default_rng(0).random((2, circuit_graph(MODELS[kind]).size)) < 0.7

    def measure(model):
        return np.append(edge_scores(model, pairs, bos=0), run_circuits(model, pairs, masks, bos=0).circuits)

    np.testing.assert_allclose(*both(kind, measure), atol=1e-3, rtol=1e-3)


def test_a_text_so_long_that_attention_goes_in_blocks():
    text = np.random.default_rng(2).integers(1, 300, 2 * backend().attention_block + 100).tolist()
    bits = both("long", lambda model: token_surprisals(model, [text], bos=0)[0].tokens)
    np.testing.assert_allclose(*bits, atol=1e-3)


@pytest.mark.parametrize("kind", ["sparse", *SMALL_CACHES])
def test_greedy_generation(kind):
    model = untrained(MODELS[kind], 0, None)
    new = generate_tokens(model, TEXTS[:1], bos=None, max_new_tokens=4)[0]
    logits = np.asarray(jax.jit(lambda model: model([TEXTS[0] + new[:-1]]).logits[0, -4:])(model))
    np.testing.assert_allclose(logits[range(4), new], logits.max(-1), atol=1e-4)


def test_a_plain_call_with_an_edit_and_a_standing_edit():
    model = untrained(MODELS["dense"], 0, None)
    edit = {"0.head_output": lambda heads: heads.at[:, -1].set(0)}
    standing = {"0.ffn_output": lambda x: jax.numpy.tanh(50 * x)}
    expected = jax.jit(lambda model: model(TEXTS[:1], edit=edit | standing).logits)(model)
    np.testing.assert_allclose(with_edits(model, standing)(TEXTS[:1], edit=edit).logits, expected, atol=1e-4)


def test_curvature():
    found, exact = both("dense", lambda model: slice_curvature(model, TEXTS, bos=0, planes=2).curvature)
    np.testing.assert_allclose(found, exact, rtol=1e-2)


def losses(model, **options):
    settings = TrainingSettings(**options)
    state, found = first_state(parameter_values(model), settings), []
    for _ in range(3):
        state, figures = language_step(model.config, settings, 0)(state, TOKENS, np.float32(1e-5))
        found.append(float(figures[0]))
    return found


@pytest.mark.parametrize(("kind", "optimiser"), [("dense", "adamw"), ("sparse", "adamw"), ("hybrid", "muon")])
def test_training_losses(kind, optimiser):
    np.testing.assert_allclose(*both(kind, lambda model: losses(model, optimiser=optimiser)), atol=1e-4)


def test_many_runs_in_one_step_equal_each_alone():
    settings, config = TrainingSettings(), CONFIGS["sparse"]
    states = [first_state(parameter_values(untrained(config, seed, None)), settings) for seed in (0, 1)]
    inputs = [(state, TOKENS, np.float32(1e-5)) for state in states]
    stacked = jax.tree.map(lambda *each: jax.numpy.stack(each), *inputs)
    together = language_step(config, settings, 0, together=True)(*stacked)[1]
    alone = [language_step(config, settings, 0)(*each)[1] for each in inputs]
    np.testing.assert_allclose(together, alone, atol=1e-4, rtol=1e-3)


@pytest.mark.skipif(not backend().has_bfloat16, reason="this card has no bfloat16")
def test_mixed_precision_training_with_any_fused_attention():
    found, exact = both(
        "dense", lambda model: losses(model, mixed_precision=model.unembedding.dtype == "float32")
    )
    np.testing.assert_allclose(found, exact, atol=0.05)


@pytest.mark.skipif(
    backend().fast_kernels.attention != "cudnn", reason="this device has no fused cuDNN attention"
)
def test_cudnn_attends_to_packed_texts_with_grouped_queries():
    model = untrained(CONFIGS["sparse"], 0, None)
    tokens, layout = model_input([Packing(TEXTS, 0)[0]])
    arguments = model.blocks[0], model.embedding(tokens, layout), layout, ("head_output",)
    plain = run_block(*arguments)[1]["head_output"]
    with jax.default_matmul_precision("default"):
        assert "__cudnn" in run_block.lower(*arguments).as_text(), "this card or cuDNN release falls back"
        np.testing.assert_allclose(run_block(*arguments)[1]["head_output"], plain, atol=0.05)
