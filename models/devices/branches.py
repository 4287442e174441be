"""Updates a large array by one of several branches, without the copy that `lax.switch` would make of it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Int

Branches = Sequence[Callable[[Array, Any], Array]]  # each takes the array and the operands


def _unchanged(total: Array, _: Any) -> Array:
    return total


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def update_by_branch(branches: Branches, number: Int[Array, ""], total: Array, operands: Any) -> Array:
    """`total` after the branch with this `number`, counted from 1. With 0 it stays as it is."""
    # XLA updates in place only where the one other branch does nothing.
    for at, branch in enumerate(branches, 1):
        total = jax.lax.cond(number == at, branch, _unchanged, total, operands)
    return total


@partial(update_by_branch.defjvp, symbolic_zeros=True)
def _jvp(branches: Branches, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """By one switch: in the chain above, every branch that is not taken would add a gradient of zeros."""
    leaves, tree = jax.tree.flatten(primals)
    moving = {at: each for at, each in enumerate(jax.tree.leaves(tangents)) if type(each) is not SymbolicZero}

    def switch(moved: dict[int, Array]) -> Array:
        number, *arguments = tree.unflatten([moved.get(at, leaf) for at, leaf in enumerate(leaves)])
        return jax.lax.switch(number, [_unchanged, *branches], *arguments)

    return jax.jvp(switch, ({at: leaves[at] for at in moving},), (moving,))
