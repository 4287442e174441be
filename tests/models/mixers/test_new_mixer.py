"""One new file and one name add a mixer. Its hybrid, whose layers differ in size, equals plain calls."""

from dataclasses import dataclass, replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from plain_interventions import check_random_variants
from plain_patching import PlainPair, run
from scipy.special import expit, log_softmax
from tiny import randomised

from headwise.experiments.training.initialisation import fresh_model
from headwise.experiments.training.settings import TrainingSettings
from headwise.experiments.training.step import first_state, language_step
from headwise.metrics import (
    Ablation,
    PromptPair,
    Targeted,
    ablation_sweep,
    direct_attribution,
    each_unit_and_all,
    estimated_patches,
    exact_patches,
    generate_tokens,
    sentence_surprisals,
    slice_curvature,
    token_surprisals,
)
from headwise.models import Decoder, HeadwiseError, KVCache, ModelConfig, count_budget, mixers, site_names
from headwise.models.cache import Keeping, LayerCache, extension_of
from headwise.models.config import MIXERS
from headwise.models.decoder import parameter_values, with_parameters
from headwise.models.mixers.mixer import Mixer, mixer_named
from headwise.models.sites import untapped

TEXTS = [[5, 9, 20, 31, 7], [5, 9, 3], [8, 2]]


@dataclass(frozen=True, kw_only=True)
class Uneven(ModelConfig):
    def layer(self, layer):
        sizes = {
            "heads": 2,
            "kv_heads": 1,
            "head_size": 6,
            "value_size": 6,
            "rotary_size": 6,
            "ffn_width": 10,
        }
        return super().layer(layer)._replace(**sizes if layer == 2 else {})


@pytest.fixture(scope="module")
def model():
    mixers.__path__.append(str(Path(__file__).parent / "toy"))
    MIXERS.append("running_mean")
    sizes = {"width": 16, "heads": 4, "kv_heads": 2, "head_size": 4, "ffn_width": 24}
    kinds = ("attention", "running_mean", "attention")
    yield randomised(Uneven(vocab_size=40, context=64, layers=3, mixers=kinds, **sizes))
    MIXERS.pop(), mixers.__path__.pop()


def bits(model, text, replaced=None):
    log_p = log_softmax(run(model, [0, *text], replaced)[0], -1)
    return -log_p[range(len(text)), text] / np.log(2)


def test_a_plain_call_runs_the_mixer_and_has_its_sites_in_its_layer_alone(model):
    names = ["1.attention_input", "1.head_output", "2.head_output"]
    x, means, later = (run(model, TEXTS[0], capture=names)[1][name][:5] for name in names)
    mixer = model.blocks[1].attention
    rates, values = expit(x @ mixer.gate.weight[...].T), (x @ mixer.values.weight[...].T).reshape(5, 4, 4)
    expected = [values[0]]
    for rate, value in zip(rates[1:, :, None], values[1:], strict=True):
        expected.append((1 - rate) * expected[-1] + rate * value)
    np.testing.assert_allclose(means, expected, atol=1e-5)
    assert later.shape == (5, 2, 6)
    own = [name for name in site_names(model.config) if name.endswith((".forgetting", ".pattern"))]
    assert own == ["0.pattern", "1.forgetting", "2.pattern"]


def test_the_cache_and_the_budget_hold_what_each_mixer_declares(model):
    cache, budget = KVCache.empty(model.config, batch=1, slots=7), count_budget(model.config, 9)
    assert [sum(each.size for each in state.values()) for state in cache.layers] == [7 * 16, 16, 7 * 12]
    assert budget.kv_cache == 16 + 12
    assert budget.flops == 2 * (budget.weights + 40 * 16) + 4 * (16 + 12) * 5 + 3 * 16


@pytest.mark.slow
def test_generation_from_the_cache_equals_calls_on_the_whole_text(model):
    for prompt, new in zip(TEXTS, generate_tokens(model, TEXTS, bos=0, max_new_tokens=6), strict=True):
        assert run(model, [0, *prompt, *new])[0][len(prompt) :][:6].argmax(-1).tolist() == new


def test_surprisals_equal_plain_calls(model):
    by_token, whole = token_surprisals(model, TEXTS, bos=0), sentence_surprisals(model, TEXTS, bos=0)
    for text, tokens, total in zip(TEXTS, by_token, whole, strict=True):
        np.testing.assert_allclose(tokens.tokens, bits(model, text), atol=1e-5)
        np.testing.assert_allclose(total, bits(model, text).sum(), atol=1e-4)


@pytest.mark.slow
def test_ablations_equal_plain_calls(model):
    ablations = each_unit_and_all(model.config, "head", [2])
    effects = ablation_sweep(model, TEXTS, ablations, layers=[1, 2], bos=0).token_loss
    for column, (layer, shape) in enumerate([(1, (4, 4)), (2, (2, 6))]):
        for index, removed in enumerate([[0], [1], range(shape[0])]):
            mask = np.broadcast_to(np.isin(range(shape[0]), removed)[None, :, None], (16, *shape))
            cut = {f"{layer}.head_output": (mask, np.zeros(mask.shape, np.float32))}
            for text, found in zip(TEXTS, effects[:, column, index], strict=True):
                expected = bits(model, text, cut) - bits(model, text)
                np.testing.assert_allclose(found[: len(text)], expected, atol=1e-5)


@pytest.mark.slow
def test_interventions_at_late_positions_equal_plain_calls(model):
    check_random_variants(model, 1, sites=["forgetting", "residual_mid"])


@pytest.mark.slow
def test_patches_their_estimates_and_paths_equal_plain_calls(model):
    pairs = [PromptPair([5, 9, 20, 31, 7], [5, 9, 4, 7], [11], [12]), PromptPair([8, 3], [9, 3], [1], [2])]
    plain, patches = [PlainPair(model, pair) for pair in pairs], [(0, 3), (1, 3), (2, 1)]
    expected = [[each.effect("head", *patch) for patch in patches] for each in plain]
    assert np.abs(expected).min() > 1e-4
    np.testing.assert_allclose(
        exact_patches(model, pairs, "head", patches, bos=0).effects, expected, atol=3e-5
    )
    paths = exact_patches(model, pairs, "head", patches[:1], bos=0, into="logits").effects
    np.testing.assert_allclose(paths[:, 0], [each.path_effect(0, 3, []) for each in plain], atol=3e-5)
    slopes = [
        np.diff([each.effect("head", 1, 3, share=step) for step in (-0.01, 0.01)]) / 0.02 for each in plain
    ]
    estimates = estimated_patches(model, pairs, "head", [1], bos=0).effects
    np.testing.assert_allclose(estimates[:, 0, 3], slopes, atol=5e-4)


@pytest.mark.slow
def test_direct_attributions_sum_to_the_difference_in_logits(model):
    *parts, _ = direct_attribution(model, [Targeted([0, 5, 9], [5, 9, 3], [1, 1, 4])], last_only=True)[0]
    logits = run(model, [0, 5, 9])[0][2]
    assert sum(parts) == pytest.approx(logits[3] - logits[4], abs=1e-4)


@pytest.mark.slow
def test_training_starts_from_the_plain_loss_and_moves_the_mixers_weights(model):
    settings, tokens = TrainingSettings(warmup=0), np.array([TEXTS[0]] * 2, np.int32)
    first = jax.tree.map(np.array, parameter_values(fresh_model(model.config, settings, 0, None)))
    state = first_state(jax.tree.map(jnp.asarray, first), settings)
    state, figures = language_step(model.config, settings, 0)(state, tokens[None], np.float32(0.01))
    loss = bits(with_parameters(model.config, jax.tree.map(jnp.asarray, first)), TEXTS[0]).mean()
    assert np.ravel(figures)[0] == pytest.approx(loss, rel=1e-4)
    for name in ("values", "gate", "output"):
        name = f"blocks.1.attention.{name}.weight"
        assert np.abs(state.values[name] - first[name]).max() > 1e-4
    spreads = [first[f"blocks.{layer}.attention.output.weight"].std() for layer in (0, 1)]
    assert spreads[1] == pytest.approx(spreads[0], rel=0.2)


@pytest.mark.parametrize(
    ("measure", "message"),
    [
        (lambda model: slice_curvature(model, TEXTS, bos=0), "has a layer of running_mean"),
        (lambda model: each_unit_and_all(model.config, "head"), "from 2 to 4 heads"),
        (lambda model: ablation_sweep(model, TEXTS, [Ablation("kv-group")], layers=[1], bos=0), "layers 0,2"),
        (lambda model: replace(model.config, layers=2), "a name for each of 2 layers, not 3"),
        (lambda model: replace(model.config, mixers=("lstm",) * 3), "unknown mixer 'lstm'"),
    ],
)
def test_what_has_no_meaning_for_a_layer_is_refused(model, measure, message):
    with pytest.raises(HeadwiseError, match=message):
        measure(model)


def test_a_site_that_has_the_name_of_a_carried_array_does_not_carry_it(model):
    cache = KVCache.empty(model.config, batch=1, slots=7)
    added, means = (
        extension_of(cache.mask, cache.filled, jnp.ones((1, 2), bool), 2, None),
        jnp.ones((1, 2, 4, 4)),
    )
    keeping = Keeping.of(cache, model.config, 1, model.blocks[1], by_slot=False)
    layer = LayerCache(cache.layers[1], keeping, added, untapped)
    assert layer.tap("mean", means) is means
    with pytest.raises(HeadwiseError, match=r"layer 1's mixer carries 'mean', so .*tap\('before.mean'"):
        layer.state()


def test_a_mixer_that_declares_no_state_cannot_decode(model, monkeypatch):
    monkeypatch.setattr(mixer_named("running_mean"), "decoding_state", Mixer.decoding_state)
    with pytest.raises(HeadwiseError, match="RunningMean declares no state"):
        generate_tokens(model, TEXTS, bos=0, max_new_tokens=2)


def test_a_parameter_that_would_be_taken_for_a_matrix_is_refused(model, monkeypatch):
    def with_taps(self, config, layer, init):
        self.taps = init.constant(0.25, config.width, 4)

    monkeypatch.setattr(mixer_named("running_mean"), "__init__", with_taps)
    with pytest.raises(HeadwiseError, match=r"RunningMean\.taps would be drawn and decayed as a matrix"):
        Decoder(model.config, rngs=None)
