"""The two sites that the chunked recurrence never forms: every token's state, and the pattern."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ..layers import contract
from ..layout import Layout
from .recurrence import Recurrence, State, Values, in_chunks

States = Float[Array, "batch position head key_size value_size"]


class Unrolled(NamedTuple):
    """What a recurrent layer's pattern follows from, as attention's does from its `Scoring`."""

    recurrence: Recurrence
    layout: Layout  # of the queries
    queries: Int[Array, "#batch query"]

    def at(self, queries: Int[Array, "#batch query"]) -> "Unrolled":
        """That of some of the queries alone."""
        return Unrolled(self.recurrence, self.layout.at(queries), queries)

    def pair_sites(self) -> dict[str, Array]:
        return {"pattern": _pattern(self.recurrence, self.queries)}


@jax.jit
def _pattern(recurrence: Recurrence, queries: Array) -> Float[Array, "batch head query key"]:
    """Outputs are linear in the values, so a row is a gradient. Each query takes one of their channels."""
    (batch, length, heads), dtype = recurrence.write.shape, recurrence.write.dtype
    picks = jax.nn.one_hot(queries, length, dtype=dtype, axis=1)[:, :, None]
    picks = jnp.broadcast_to(picks, (batch, length, heads, queries.shape[1]))
    transposed = jax.vjp(lambda v: in_chunks(recurrence, v, recurrence.empty_state(v))[0], picks)[1]
    return transposed(picks)[0].transpose(0, 2, 3, 1)


def with_edited_states(
    recurrence: Recurrence, v: Values, state: State, is_text: Bool[Array, "#batch position"], edit: Callable
) -> tuple[Values, State] | None:
    """As `in_chunks`, after every token's state has passed through `edit`; or None if that only read them.

    An entry that the edit changes is set to its new value. The others follow the recurrence from there.
    """
    states = _each_state(recurrence, v, state, None)
    if (edited := edit(states)) is states:
        return None
    edited = jnp.where(is_text[..., None, None, None], edited, states)
    states = _each_state(recurrence, v, state, (states, edited))
    q = jnp.repeat(recurrence.q, v.shape[2] // recurrence.q.shape[2], axis=2)
    return contract("bthk,bthkv->bthv", q, states), states[:, -1]


@jax.jit
def _each_state(
    recurrence: Recurrence, v: Values, state: State, edit: tuple[States, States] | None
) -> States:
    """`edit` has the states before and after it."""

    def step(state: State, token: tuple) -> tuple[State, State]:
        (_, k, log_decay, write, erase), v, edit = token
        k, state = (
            jnp.repeat(k, v.shape[1] // k.shape[1], axis=1),
            jnp.exp(log_decay)[..., None, None] * state,
        )
        written = write[..., None] * v
        if erase is not None:
            written -= erase[..., None] * contract("bhk,bhkv->bhv", k, state)
        state += k[..., None] * written[:, :, None]
        if edit is not None:  # the difference that is added is 0, but a gradient passes through it
            state = jnp.where(edit[0] != edit[1], edit[1], state + (edit[1] - edit[0]))
        return state, state

    by_token = jax.tree.map(lambda each: each.swapaxes(0, 1), (recurrence, v, edit))
    return jax.lax.scan(step, state, by_token)[1].swapaxes(0, 1)
