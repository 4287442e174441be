import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from tiny import TOKENS, random_model

from headwise.models import Decoder, HeadwiseError, ModelConfig, Rotary, count_parameters
from headwise.models.devices.weight_slices import slice_rows
from headwise.models.layout import Layout
from headwise.models.mixers.rotary import rotate

SHORT = TOKENS[:, :10]
SIZES = {"vocab_size": 11, "context": 8, "width": 8, "layers": 2, "heads": 4, "head_size": 2, "ffn_width": 6}
run = jax.jit(lambda model, tokens, mask=None: model(tokens, mask=mask).logits)


@pytest.mark.parametrize("case", ["gpt2", "neox", "llama"])
def test_no_position_depends_on_a_later_one(case):
    model = random_model(case)

    def logit(shift):
        return model(SHORT, edit={"embedding": lambda x: x + shift[None]}).logits[0, 4, 0]

    sizes = np.abs(jax.jit(jax.grad(logit))(jnp.zeros((10, model.config.width)))).sum(-1)
    assert (sizes[:5] > 0).all()
    assert (sizes[5:] == 0).all()


@pytest.mark.parametrize("case", ["gpt2", "llama"])
def test_padding_on_either_side_changes_nothing_even_if_the_pad_id_is_bos(case):
    model, text = random_model(case), np.array([0, 5, 9, 7, 3])
    tokens = np.array([np.pad(text, (3, 0)), np.pad(text, (0, 3))])
    mask = np.array([np.pad(np.ones(5, bool), (3, 0)), np.pad(np.ones(5, bool), (0, 3))])
    padded, alone = np.asarray(run(model, tokens, mask)), run(model, text[None])[0]
    np.testing.assert_allclose(padded[0, 3:], alone, atol=1e-5)
    np.testing.assert_allclose(padded[1, :5], alone, atol=1e-5)


def test_a_row_of_padding_leaves_outputs_and_gradients_finite():
    tokens, mask = TOKENS[:, :12].reshape(2, 6), np.array([[True] * 6, [False] * 6])
    total, grads = jax.jit(jax.value_and_grad(lambda model: run(model, tokens, mask).sum()))(
        random_model("llama")
    )
    assert all(np.isfinite(leaf).all() for leaf in [total, *jax.tree.leaves(grads)])


def test_every_matmul_asks_for_the_highest_precision_unless_told_otherwise():
    def dots():
        lowered = jax.jit(jax.grad(lambda model: model(SHORT).logits.sum())).lower(random_model("llama"))
        return [line for line in lowered.as_text().splitlines() if "dot_general" in line]

    assert len(dots()) > 30
    assert all("[HIGHEST, HIGHEST]" in line for line in dots())
    with jax.default_matmul_precision("default"):
        assert not any("HIGHEST" in line for line in dots())


def test_rotary_angles_at_position_2047_agree_with_float64():
    x = jnp.concatenate([jnp.ones((1, 2048, 1, 16)), jnp.zeros((1, 2048, 1, 16))], axis=-1)
    turned = rotate(x, Layout.from_mask(jnp.ones((1, 2048), bool)), Rotary(), 32)[0, -1, 0]
    angles = 2047 / 10_000 ** (np.arange(16) / 16)
    np.testing.assert_allclose(turned, np.concatenate([np.cos(angles), np.sin(angles)]), atol=1e-7)


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        ([[1, 320]], "token id 320 is outside the vocabulary, 0-319"),
        ([[-1]], "token id -1"),
        (np.array([[1.5]]), "integer ids"),
        (np.array([1, 2]), r"must be \[batch, position\].*add a batch axis, as in model\(\[tokens\]\)"),
        ([[1, 2], [3]], "differ in length"),
        ([[1] * 129], "129 tokens exceed the model's context of 128"),
    ],
)
def test_bad_tokens_are_refused(tokens, message):
    with pytest.raises(HeadwiseError, match=message):
        random_model("gpt2")(tokens)


@pytest.mark.parametrize("wrong", [-1, 320])
def test_a_traced_id_out_of_range_gives_nan_not_another_token(wrong):
    assert np.isnan(run(random_model("gpt2"), np.array([[1, wrong]]))[0, 1]).all()


def test_heads_that_do_not_divide_are_refused_by_name():
    with pytest.raises(HeadwiseError, match=r"kv_heads \(3\) must divide heads \(4\)"):
        ModelConfig(**SIZES, kv_heads=3)


def test_parameters_are_counted_as_by_hand():
    layer = 8 * 8 + 2 * 8 * 4 + 8 * 8 + 3 * 8 * 6 + 2 * 8
    assert count_parameters(ModelConfig(**SIZES, kv_heads=2)) == 2 * 11 * 8 + 2 * layer + 8


def test_an_untrained_model_depends_on_its_seed_and_predicts_almost_uniformly():
    config = ModelConfig(**SIZES, kv_heads=1)
    first, again, other = (
        run(Decoder(config, rngs=nnx.Rngs(seed)), np.array([[1, 2]])) for seed in (0, 0, 1)
    )
    assert (first == again).all()
    assert (first != other).any()
    np.testing.assert_allclose(jax.nn.softmax(first), 1 / 11, rtol=0.25)


def test_a_slice_of_bfloat16_weights_has_their_values_and_their_gradient():
    weights = jnp.linspace(-3, 3, 12).astype(jnp.bfloat16).reshape(6, 2)
    assert (slice_rows(weights, jnp.array(1), 2) == weights[1:3].astype("float32")).all()
    gradient = jax.grad(lambda weights: slice_rows(weights, jnp.array(1), 2).sum())(weights)
    assert gradient[:, 0].tolist() == [0, 1, 1, 0, 0, 0]
