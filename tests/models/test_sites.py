import jax
import jax.numpy as jnp
import numpy as np
import pytest
from tiny import TOKENS, random_model

from headwise.models import HeadwiseError, site_names

SHORT = TOKENS[:, :7]


@pytest.mark.parametrize("case", ["gpt2", "neox", "qwen2-moe-mixed-fused"])
def test_every_site_can_be_captured_and_an_edit_there_reaches_the_logits(case):
    model = random_model(case)
    names = site_names(model.config)

    @jax.jit
    def run(chosen):
        edits = {
            name: lambda x, i=i: jnp.where(chosen == i, jnp.roll(x, 1, 1) // 2, x)
            for i, name in enumerate(names)
        }
        return model(SHORT, capture=names, edit=edits)

    intact = run(-1)
    assert set(intact.captured) == set(names)
    for index, name in enumerate(names):
        assert np.abs(run(index).logits - intact.logits).max() > 1e-3, name


@pytest.mark.slow
def test_captured_values_fit_together_as_their_names_say():
    model = random_model("llama")
    got = {
        name[2:]: np.asarray(value)
        for name, value in model(SHORT, capture=site_names(model.config)).captured.items()
        if name[0] == "1"
    }
    k, v = (np.repeat(got[name], 3, axis=2) for name in "kv")
    np.testing.assert_allclose(got["scores"], np.einsum("bqhs,bkhs->bhqk", got["q"], k) / 8**0.5, atol=1e-5)
    np.testing.assert_allclose(got["head_output"], np.einsum("bhqk,bkhs->bqhs", got["pattern"], v), atol=1e-5)
    np.testing.assert_allclose(got["residual_mid"], got["residual_pre"] + got["attention_output"], atol=1e-6)
    np.testing.assert_allclose(got["residual_post"], got["residual_mid"] + got["ffn_output"], atol=1e-6)


def test_zeroing_value_head_0_equals_ablating_query_heads_0_to_2():
    model = random_model("llama")
    edits = [{"0.v": lambda v: v.at[:, :, 0].set(0)}, {"0.head_output": lambda x: x.at[:, :, :3].set(0)}]
    values, heads = jax.jit(lambda model: [model(SHORT, edit=edit) for edit in edits])(model)
    np.testing.assert_allclose(values.logits, heads.logits, atol=1e-6)


def test_a_name_without_a_layer_stacks_the_layers():
    captured = random_model("llama")(SHORT, capture=["pattern", "1.pattern"]).captured
    assert captured["pattern"].shape == (2, 1, 6, 7, 7)
    assert (captured["pattern"][1] == captured["1.pattern"]).all()


def test_edits_and_captures_work_under_jit_vmap_and_grad_together():
    model = random_model("llama")

    def value(scale):
        edit = {"0.head_output": lambda heads: heads * scale[None, None, :, None]}
        return model(SHORT, capture="1.residual_post", edit=edit).captured["1.residual_post"][0, -1, 0]

    step = 1e-2 * np.eye(6, dtype="f")
    batched = jax.jit(jax.vmap(value))
    slopes = (batched(1 + step) - batched(1 - step)) / 2e-2
    np.testing.assert_allclose(jax.jit(jax.vmap(jax.grad(value)))(jnp.ones((2, 6)))[1], slopes, atol=2e-3)


@pytest.mark.parametrize("name", ["0.heads", "2.pattern", "0.embedding", "0.residual_mid"])
def test_an_unknown_site_is_an_error_that_lists_the_known_ones(name):
    with pytest.raises(HeadwiseError, match=r"unknown site .* layers 0-1.* head_output"):
        random_model("neox")(SHORT, capture=[name])


def test_an_edit_of_the_wrong_shape_is_refused():
    with pytest.raises(HeadwiseError, match=r"'0.q' must return shape \(1, 7, 6, 8\), not \(7, 6, 8\)"):
        random_model("llama")(SHORT, edit={"0.q": lambda q: q[0]})
