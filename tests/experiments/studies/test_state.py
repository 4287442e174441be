"""Training and studies on each way to spend a cache, and the state of the user's own modules."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from browser import assert_displays_well
from manual_commands import ROOT, blocks
from plain_interventions import check_random_variants
from tiny import randomised, variant

from headwise.experiments import study, train
from headwise.experiments.training.initialisation import fresh_model
from headwise.experiments.training.settings import TrainingSettings
from headwise.metrics import generate_tokens
from headwise.models import Attention, DecodingState, FeedForward, HeadwiseError, count_budget, match_budget
from headwise.models.own_parts import with_parts
from headwise.weights.files.supplied_code import as_own

exec(blocks(ROOT / "docs/caches.md", 'py title="leaky.py"')[0], manual := {"__name__": "leaky"})
Leaky = manual["Leaky"]


class Shifted(FeedForward):
    """It reads the token before, which no cache holds for it."""

    def __call__(self, x, tap):
        return super().__call__(jnp.pad(x, ((0, 0), (1, 0), (0, 0)))[:, :-1], tap)


class SameTwice(Attention):
    """It uses its keys as its values, and so has half of what a cache would hold."""

    def __call__(self, x, layout, tap):
        kept = {}
        return super().__call__(
            x, layout, lambda site, value: tap(site, kept.setdefault("k", value) if site in "kv" else value)
        )


class Untapped(Attention):
    def __call__(self, x, layout, tap):
        return super().__call__(x, layout, lambda _, value: value)


class Plain(Attention):
    pass


class Lagging(Leaky):
    """It also reads ten tokens back, which it does not declare."""

    def mix_tokens(self, x, layout, tap):
        return super().mix_tokens(x + jnp.pad(x, ((0, 0), (10, 0), (0, 0)))[:, :-10], layout, tap)


class Overreaching(Attention):
    """It declares the config's window, and its pattern spreads over every earlier token."""

    @classmethod
    def decoding_state(cls, layer):
        return DecodingState(("k", "v"), window=layer.window)

    def __call__(self, x, layout, tap):
        return super().__call__(
            x, layout, lambda site, value: tap(site, spread(value, layout) if site == "pattern" else value)
        )


def spread(pattern, layout):
    visible = layout.visible(None)[:, None]
    return (pattern + visible / visible.sum(-1, keepdims=True)) / 2


def with_own(changes, **parts):
    return with_parts(
        variant("llama", **changes).config, {place: as_own(each) for place, each in parts.items()}
    )


def with_leaky(mixer=Leaky):
    return with_parts(replace(variant("llama").config, mixers=("own", "attention")), {"mixer": as_own(mixer)})


@pytest.mark.slow
def test_the_state_of_the_users_code_is_true_or_empty():
    assert count_budget(with_leaky(), 10)[-2:] == (32, 48 + 10 * 32)
    assert count_budget(with_own({"window": 3}, attention=Plain), 10)[-2:] == (64, 10 * 64)
    for parts in ({"ffn": Shifted}, {"attention": SameTwice}, {"attention": Untapped}):
        assert count_budget(with_own({}, **parts), 10)[-2:] == (None, None), parts
    with pytest.raises(HeadwiseError, match="the state of this model is not known"):
        match_budget(with_own({}, ffn=Shifted), 1000, measure="state", adjust="head_size")


@pytest.mark.slow
def test_what_reads_further_back_than_it_declares_has_no_state_and_does_not_generate():
    for config in (with_leaky(Lagging), with_own({"window": 9}, attention=Overreaching)):
        assert count_budget(config, 20).state is None
        with pytest.raises(HeadwiseError, match="read more of the earlier tokens"):
            generate_tokens(randomised(config), [[5, 9]], bos=0, max_new_tokens=16)


@pytest.mark.slow
def test_an_edit_of_the_pattern_that_looks_beyond_the_window_keeps_every_token():
    config = with_own({"window": 2}, **{"edits.pattern": spread})
    assert count_budget(config, 10).state == 10 * 64
    [new] = generate_tokens(model := randomised(config), [[5, 9]], bos=0, max_new_tokens=7)
    assert model([[0, 5, 9, *new]]).logits[0, 2:-1].argmax(-1).tolist() == new


@pytest.mark.slow
def test_the_manuals_mixer_decodes_and_is_swept_as_plain_calls_have_it():
    model, prompts = randomised(with_leaky()), [[5, 9, 20], [8]]
    for prompt, new in zip(prompts, generate_tokens(model, prompts, bos=0, max_new_tokens=5), strict=True):
        assert model([[0, *prompt, *new]]).logits[0, len(prompt) : -1].argmax(-1).tolist() == new
    check_random_variants(model, 1, sites=["values", "head_output"])


@pytest.mark.slow
@pytest.mark.parametrize("mixer", ["delta", "mamba2"])
def test_first_weights_give_heads_that_forget_over_one_to_a_thousand_tokens(mixer):
    config = variant("llama", layers=1, heads=12, mixers=(mixer,)).config
    model = fresh_model(config, TrainingSettings(), 0, None)
    seen = jax.jit(lambda model: model(np.arange(64)[None], capture=["log_decay", "head_output"]).captured)(
        model
    )
    spans = -1 / np.mean(seen["log_decay"], (0, 1, 2))
    assert 0.5 < spans.min() < 2
    assert 300 < spans.max() < 1000
    assert 0.01 < np.std(seen["head_output"]) < 2


@pytest.mark.slow
@pytest.mark.usefixtures("unreported")
@pytest.mark.parametrize("mixer", ["delta", "mamba2"])
def test_a_recurrent_model_learns_to_repeat_what_no_convolution_reaches(mixer, tmp_path):
    def first_again(rng, count):
        tokens = rng.integers(1, 9, (count, 12))
        tokens[:, 0] += 8
        tokens[:, -1] = tokens[:, 0]
        return tokens, np.broadcast_to(np.arange(12) == 11, tokens.shape)

    model = {"width": 32, "layers": 1, "heads": 2, "mixers": mixer}
    result = train({"model": model, "data": {"task": first_again}, "training": {"steps": 600}}, out=tmp_path)
    assert result["summary"].accuracy.item() > 0.95


@pytest.mark.slow
def test_a_study_matches_arms_by_state_and_measures_what_each_has(tmp_path):
    arms = {
        "attention": {},
        "across": {"model": {"kv_from": [0, 0], "kv_heads": [1, 1]}, "adjust": "head_size"},
        "mamba2": {
            "model": {"mixers": "mamba2", "recurrent": {"heads": 1, "key_size": 1, "taps": 1}},
            "adjust": "recurrent.value_size",
        },
        "convolution": {"model": {"mixers": "convolution"}},
        "unknown": {"model": {"attention": SameTwice}},
    }
    config = {
        "model": {"width": 8, "heads": 2},
        "data": {"task": "recall", "length": 16, "samples": 8},
        "arms": arms,
    }
    config |= {"training": {"steps": 2}, "seeds": 1, "budget": "state", "measures": ["heads", "first_token"]}
    result = study(config=config, out=tmp_path)
    table = result["arms"].set_index("arm")
    assert table.state.fillna(-1).tolist() == [512, 512, 512, 2 * 2 * 8, -1]
    assert table.kv_cache.fillna(-1).tolist() == [32, 32, 0, 0, -1]
    runs = result["runs"].set_index("arm")
    assert runs.best_induction.isna().tolist() == [False, False, False, True, False]
    assert runs.first_token_attention.isna().tolist() == [False, False, True, True, False]
    assert any(note.startswith("The arm mamba2 has no value for ") for note in result.notes)
    entropy = result["differences"].query("measure == 'attention_entropy'").set_index("arm")
    assert "mamba2" in entropy.reason["mamba2"]
    assert "Loss against the state" in (result.folder / "report.html").read_text("utf-8")
    assert_displays_well(result)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"negative_eigenvalues": True}, "no layer's mixer is delta"),
        ({"mixers": "delta", "window": 4}, "no layer's mixer is attention"),
        ({"mixers": "delta", "recurrent": {"key_sise": 4}}, "key_size"),
        ({"mixers": "delta", "recurrent": {"key_heads": 3}}, r"recurrent.key_heads \(3\) must divide"),
        ({"kv_heads": [2, "many"]}, "kv_heads: input should be a valid integer"),
        ({"norm_placement": "before"}, "norm_placement: Input should be 'pre'"),
        ({"mixers": ["own", "attention"]}, "needs a subclass of headwise.models.Mixer"),
    ],
)
def test_a_model_table_that_cannot_be_is_refused(model, message):
    with pytest.raises(HeadwiseError, match=message):
        train({"model": model, "data": {"task": "recall"}, "training": {"steps": 1}})
