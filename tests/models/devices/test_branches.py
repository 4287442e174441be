import jax
import jax.numpy as jnp
import numpy as np
import pytest

from headwise.models.devices.branches import update_by_branch

BRANCHES = (lambda total, given: total * given[0], lambda total, given: total.at[given[1]].add(given[0] ** 2))


@jax.jit
def summed_with_gradients(number):
    def summed(total, x):
        return update_by_branch(BRANCHES, number, total, (x, jnp.array(1))).sum()

    return jax.value_and_grad(summed, (0, 1))(jnp.array([2.0, 3.0]), 4.0)


@pytest.mark.parametrize(
    ("number", "wanted"), [(0, [5, 1, 1, 0]), (1, [20, 4, 4, 5]), (2, [21, 1, 1, 8])], ids=str
)
def test_only_the_numbered_branch_acts_on_the_value_and_the_gradient(number, wanted):
    assert np.hstack(jax.tree.leaves(summed_with_gradients(number))).tolist() == wanted
    given = (4.0, jnp.array(1))
    assert update_by_branch(BRANCHES, jnp.array(number), jnp.array([2.0, 3.0]), given).sum() == wanted[0]
