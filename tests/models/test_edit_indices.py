"""An index that is out of range in an edit is an error, and all other edits work as JAX has them."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from tiny import TOKENS, variant

from headwise.metrics import generate_tokens
from headwise.models import Decoder, HeadwiseError
from headwise.models.own_code import Own
from headwise.models.own_parts import with_parts
from headwise.models.sites import Probe

MODEL = variant("gpt2", layers=1)
HEADS, SHORT = MODEL.config.heads, TOKENS[:, :5]
VALUE = np.arange(2 * HEADS * 3, dtype=np.float32).reshape(1, 2, HEADS, 3) + 1


def edited(edit, value=VALUE):
    return Probe(MODEL.config, (), {"head_output": edit})("0.head_output", jnp.asarray(value))


def one_too_far(heads):
    return heads.at[:, :, HEADS].set(0)


@pytest.mark.parametrize(
    "edit",
    [
        one_too_far,
        lambda x: x.at[..., -HEADS - 1, :].multiply(2),
        lambda x: x.at[:, :, [0, HEADS]].set(0),
        lambda x: x.at[:, :, jnp.array([0, HEADS])].add(1),
        lambda x: x.at[:, 2].set(0),
        lambda x: x.at[:, :, 0].set(x[:, :, HEADS]),
        lambda x: x * jnp.ones(HEADS).at[HEADS].set(0)[None, None, :, None],
    ],
)
def test_an_index_out_of_range_is_refused(edit):
    with pytest.raises(HeadwiseError, match=r"edit of '0.head_output', index -?\d+ .*out of bounds for axis"):
        edited(edit)
    assert jnp.ones(2).at[2].set(0)[5] == 1  # outside an edit, JAX's rule holds


def test_it_is_refused_in_a_call_under_jit_in_generation_and_in_an_architectures_edit():
    edit = {"head_output": one_too_far}
    own = with_parts(MODEL.config, {"edits.head_output": Own(one_too_far)})
    for call in (
        partial(MODEL, SHORT, edit=edit),
        partial(jax.jit(lambda model: model(SHORT, edit=edit).logits), MODEL),
        partial(generate_tokens, MODEL, [[1]], bos=None, max_new_tokens=2, edit=edit),
        partial(jax.eval_shape, lambda model: model(SHORT).logits, Decoder(own, rngs=None)),
    ):
        with pytest.raises(HeadwiseError, match=f"index {HEADS} is out of bounds for axis 2"):
            call()


def test_an_edit_runs_once_on_a_real_array_and_may_use_numpy_or_choose_a_mode():
    seen = []

    def edit(heads):
        seen.append(np.asarray(heads))
        assert jnp.repeat(jnp.arange(3), jnp.array([1, 2, 0])).tolist() == [0, 1, 1]
        return np.asarray(heads.at[:, :, HEADS].set(0, mode="drop").at[heads > 4].set(4)) * 2

    np.testing.assert_array_equal(edited(edit), 2 * np.minimum(VALUE, 4))
    np.testing.assert_array_equal(seen, [VALUE])


def test_traced_indices_and_gradients_pass():
    def total(head, value):
        return edited(lambda x: x.at[:, :, [head]].set(0).at[:, 1, head].set(0), value).sum()

    totals = jax.vmap(total, (0, None))(jnp.arange(HEADS), VALUE)
    np.testing.assert_array_equal(totals, VALUE.sum() - VALUE.sum((0, 1, 3)))
    np.testing.assert_array_equal(jax.grad(total, 1)(1, VALUE)[0, 0, :, 0], np.arange(HEADS) != 1)


@pytest.mark.slow
def test_generation_may_edit_a_position_that_only_the_prompt_has():
    edit, prompt = {"residual_pre": lambda x: x.at[:, 2].multiply(-3)}, SHORT[0].tolist()
    (new,) = generate_tokens(MODEL, [prompt], bos=None, max_new_tokens=3, edit=edit)
    logits = jax.jit(lambda model: model([prompt + new], edit=edit).logits)(MODEL)
    assert new == logits[0, 4:-1].argmax(-1).tolist()
