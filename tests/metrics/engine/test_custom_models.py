"""A model with the user's own modules is measured as it is, or refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from tiny import TEXTS, byte_level_tokenizer, random_model

from headwise.experiments import redundancy, surprisal
from headwise.metrics import (
    Ablation,
    Intervention,
    ablation_sweep,
    intervention_sweep,
    slice_curvature,
    token_surprisals,
)
from headwise.models import Decoder, HeadwiseError
from headwise.models.decoder import placed
from headwise.models.layout import Layout
from headwise.models.mixers.attention import Attention
from headwise.models.sites import untapped
from headwise.weights import Tokenizer, load_model, save_model, with_kv_heads

TOKENS = [[5, 9, 200, 31], [7, 8]]
GAIN = {"value": 3.0}


class Amplified(Attention):
    def __call__(self, x, layout, tap):
        return GAIN["value"] * super().__call__(x, layout, tap)


class Untapped(Attention):
    def __call__(self, x, layout, tap):
        return super().__call__(x, layout, untapped)


class OwnMask(Attention):
    def __call__(self, x, layout, tap):
        return super().__call__(x, Layout.from_mask(jnp.ones(layout.positions.shape, bool)), tap)


class Tempered(Decoder):
    def __call__(self, tokens, **options):
        output = super().__call__(tokens, **options)
        return output._replace(logits=output.logits / 2)


class Described(Decoder):
    def describe(self):
        return f"{self.config.layers} layers"


def as_class(kind, module):
    object.__setattr__(module, "__class__", kind)
    return module


def with_attention(kind):
    model = random_model("llama")
    as_class(kind, model.blocks[1].attention)
    return model


def with_change(change):
    change(model := random_model("llama"))
    return model


def plain_surprisals(model, text):
    logits = np.asarray(model([[0, *text]]).logits[0, :-1], np.float64)
    return (np.log(np.exp(logits).sum(1)) - logits[range(len(text)), text]) / np.log(2)


CUSTOM = {
    "blocks.1.attention is a custom module, Amplified": lambda: with_attention(Amplified),
    "the model is a custom module, Tempered": lambda: as_class(Tempered, random_model("llama")),
    "blocks.0.attention.scale is not": lambda: with_change(
        lambda model: setattr(model.blocks[0].attention, "scale", 1.0)
    ),
    "readout.extra is not part": lambda: with_change(
        lambda model: setattr(model.readout, "extra", nnx.Param(jnp.ones(2)))
    ),
    "probes.0 is not part": lambda: with_change(
        lambda model: setattr(model, "probes", nnx.data([nnx.Param(jnp.ones(2))]))
    ),
    "blocks.1.attention.* is shared": lambda: with_change(
        lambda model: setattr(model.blocks[1], "attention", model.blocks[0].attention)
    ),
}


@pytest.mark.parametrize("message", CUSTOM)
def test_a_custom_model_is_not_saved_or_pooled_as_a_stock_one(message, tmp_path):
    model = CUSTOM[message]()
    for format in ("orbax", "safetensors"):
        with pytest.raises(HeadwiseError, match=message):
            save_model(model, tmp_path / "saved", format=format)
    assert not list(tmp_path.iterdir())
    with pytest.raises(HeadwiseError, match=message):
        with_kv_heads(model, 1)


@pytest.mark.slow
def test_a_subclass_that_changes_no_arithmetic_is_saved(tmp_path):
    model = as_class(Described, random_model("llama"))
    loaded = load_model(save_model(model, tmp_path))
    np.testing.assert_array_equal(loaded([[1, 2]]).logits, model([[1, 2]]).logits)


@pytest.mark.slow
def test_custom_attention_is_measured_with_the_values_that_it_reads_now(monkeypatch):
    model, cache = with_attention(Amplified), {}
    for gain in (3.0, -1.0):
        monkeypatch.setitem(GAIN, "value", gain)
        measured = token_surprisals(model, TOKENS, bos=0, cache=cache)[0].tokens
        np.testing.assert_allclose(measured, plain_surprisals(model, TOKENS[0]), atol=1e-4)


def test_custom_attention_survives_being_put_on_a_mesh():
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]).reshape(1, 1), ("data", "model"))
    assert type(placed(with_attention(Amplified), mesh).blocks[1].attention) is Amplified


def test_a_custom_model_makes_a_different_run_and_has_no_untrained_baseline(tmp_path):
    stock = random_model("llama")
    tokenizer = Tokenizer(byte_level_tokenizer(), stock.config)
    surprisal(stock, TEXTS[:1], tokenizer=tokenizer, out=tmp_path)
    with pytest.raises(HeadwiseError, match="model revision changed"):
        surprisal(with_attention(Amplified), TEXTS[:1], tokenizer=tokenizer, out=tmp_path)
    with pytest.raises(HeadwiseError, match="untrained baseline"):
        redundancy(with_attention(Amplified), TEXTS[:1], tokenizer=tokenizer, baselines="untrained")


def test_a_decoders_own_call_is_refused():
    model = as_class(Tempered, random_model("llama"))
    for measure in (
        lambda: token_surprisals(model, TOKENS, bos=0),
        lambda: slice_curvature(model, TOKENS, bos=0),
        lambda: redundancy(model, TEXTS[:1], tokenizer=Tokenizer(byte_level_tokenizer(), model.config)),
    ):
        with pytest.raises(HeadwiseError, match=r"Tempered overrides Decoder\.__call__"):
            measure()


@pytest.mark.parametrize(
    ("kind", "message"), [(Untapped, "needs the site 'head_output'"), (OwnMask, "on other texts in its row")]
)
def test_custom_attention_that_a_sweep_would_measure_wrongly_is_refused(kind, message):
    with pytest.raises(HeadwiseError, match=message):
        ablation_sweep(with_attention(kind), TOKENS, [Ablation("head")], layers=[1], bos=0)


class Halved(Attention):
    """It taps a site a second time, and a part of it has another use for the name `kernels`."""

    def __call__(self, x, layout, tap):
        return tap("attention_output", self.gain.kernels[...] * super().__call__(x, layout, tap))


@pytest.mark.slow
def test_a_module_that_taps_a_site_twice_is_swept_as_a_plain_call_edits_it():
    model, gain = with_attention(Halved), type("Gain", (nnx.Module,), {})()
    gain.kernels = nnx.Param(jnp.array(0.5))
    model.blocks[1].attention.gain = gain
    shift = Intervention("attention_output", layers=1, positions=-1, value=0.3, add=True)
    swept = intervention_sweep(model, TOKENS[:1], [shift], bos=None, metric=lambda _, logits, data: logits[7])
    plain = model(TOKENS[:1], edit={"1.attention_output": lambda x: x.at[:, -1].add(0.3)}).logits
    np.testing.assert_allclose(swept[:, 0], plain[..., 7], atol=1e-5)
