"""Compiled results against eager ones and NumPy's, at sizes where XLA hands work to a kernel library.

Tiny models never reach those kernels, so a JAX release that gets them wrong passes every other test.
JAX 0.10.2 and 0.11.0 do (jax-ml/jax#39103, #39257), and pyproject.toml excludes them.
"""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from headwise.models import Decoder, ModelConfig

WIDTH, SUMS = 768, 36


def jacobian_through_the_decoder():
    sizes = {"width": WIDTH, "heads": 12, "kv_heads": 12, "head_size": 64, "ffn_width": 4 * WIDTH}
    config = ModelConfig(vocab_size=100, context=8, layers=1, norm="layer", **sizes)
    model, rng = Decoder(config, rngs=nnx.Rngs(0)), np.random.default_rng(0)
    tokens = rng.integers(100, size=(40, 5))
    weights = jnp.asarray(rng.normal(size=(SUMS, 40, 5, WIDTH)), jnp.float32)
    offset = jnp.zeros((40, 5, WIDTH))

    def sums(offset, model, weights):
        edit = {"0.residual_pre": lambda stream: stream + offset}
        return (model(tokens, edit=edit, capture="final").captured["final"] * weights).sum((1, 2, 3))

    compiled = np.asarray(jax.jit(jax.jacrev(sums))(offset, model, weights))
    backwards = jax.vjp(lambda offset: sums(offset, model, weights), offset)[1]
    eager = np.stack([backwards(row)[0] for row in jnp.eye(SUMS)])
    assert np.abs(compiled - eager).max() < 1e-4 * np.abs(eager).max()

    # The eager gradient itself, against a central difference along it.
    step = 1e-2 * eager[-1] / np.linalg.norm(eager[-1])
    rise = (sums(step, model, weights) - sums(-step, model, weights))[-1] / 2
    assert rise == pytest.approx((eager[-1] * step).sum(), rel=1e-2)


def sums_of_many_short_rows():
    rows = np.random.default_rng(0).normal(size=(2**15 + 1, 3)).astype(np.float32)
    turn = np.random.default_rng(1).normal(size=(3, 3)).astype(np.float32)
    compiled = jax.jit(jax.vmap(lambda row: jnp.sum((turn @ row) ** 2)))(rows)
    np.testing.assert_allclose(compiled, ((rows @ turn.T) ** 2).sum(1), rtol=1e-4, atol=1e-6)


def sums_of_products_with_many_axes():
    rng = np.random.default_rng(0)
    for shapes in ([(3, 1, 2, 2, 8, 8, 8)] * 2, [(8, 4, 6, 1, 1, 1, 1, 1), (8, 4, 6, 9, 9, 9, 9, 9)]):
        first, second = (rng.random(shape, np.float32) for shape in shapes)
        axis = 3 if first.ndim == 7 else 2
        compiled = jax.jit(lambda first, second, axis=axis: jnp.log((first * second).sum(axis)))
        np.testing.assert_allclose(compiled(first, second), np.log((first * second).sum(axis)), atol=1e-5)


CHECKS = (jacobian_through_the_decoder, sums_of_many_short_rows, sums_of_products_with_many_axes)


@pytest.mark.slow
def test_the_compiler_is_right_at_real_sizes():
    """In a process of its own, with the settings that users have. A faulty kernel may also crash it."""
    quickened = ("XLA_FLAGS", "JAX_DISABLE_MOST_OPTIMIZATIONS")
    environment = {name: value for name, value in os.environ.items() if name not in quickened}
    process = subprocess.run(
        [sys.executable, __file__], env=environment, capture_output=True, text=True, timeout=600
    )
    assert process.stdout.split() == [check.__name__ for check in CHECKS], process.stderr[-4000:]


if __name__ == "__main__":
    for check in CHECKS:
        check()
        print(check.__name__, flush=True)
