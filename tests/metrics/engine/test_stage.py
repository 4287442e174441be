"""The one stage's edits: arrays that are arguments, with a gradient in the mask."""

import jax
import numpy as np
import pytest
from tiny import random_model

from headwise.metrics.engine.stage import ArrayEdit, run_block
from headwise.models.layout import Layout

MODEL = random_model("llama")
X, VALUES = (
    np.random.default_rng(0).standard_normal(each, np.float32) for each in [(1, 5, 24), (1, 5, 6, 8)]
)
LAYOUT = Layout(*jax.device_put([np.arange(5)[None], np.ones((1, 5), int)]))


def staged(mask, **arrays):
    edit = ArrayEdit(mask[None, None, None], **{name: each[:, None] for name, each in arrays.items()})
    return run_block(MODEL.blocks[0], X, LAYOUT, edits={"head_output": [edit]})[0].sum()


@pytest.mark.parametrize("kind", ["change", "target"])
def test_an_edit_and_its_gradient_are_those_of_value_plus_mask_times_change(kind):
    def plain(mask):
        def tap(site, value):
            if site != "head_output":
                return value
            return value + mask[None, None, :, None] * (VALUES - value if kind == "target" else VALUES)

        return MODEL.blocks[0](jax.numpy.asarray(X), LAYOUT, tap).sum()

    mask = np.array([0, 1, 0.3, 0, 1, -2], np.float32)
    found = jax.jit(jax.value_and_grad(lambda mask: staged(mask, **{kind: VALUES})))(mask)
    expected = jax.jit(jax.value_and_grad(plain))(mask)
    assert np.abs(expected[1]).min() > 1e-3
    np.testing.assert_allclose(np.hstack(found), np.hstack(expected), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_other_masks_and_values_compile_nothing(compilations):
    first = float(staged(np.zeros(6, np.float32), change=VALUES))
    compilations.clear()
    assert float(staged(np.ones(6, np.float32), change=2 * VALUES)) != first
    assert not compilations
