"""One compiled step of AdamW, and its schedule."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int

from ...models.config import ModelConfig
from ...models.decoder import with_parameters
from ...models.placement import mesh_of, shardings
from .loss import next_token_pass
from .settings import TrainingSettings

Values = dict[str, Array]
# The loss of some values on a micro-batch, and figures to log.
Objective = Callable[[Values, Any], tuple[Array, Array]]


class State(NamedTuple):
    values: Values  # the float32 master weights, by name; a dict costs less to pass than a model
    optimiser: Any


def _adamw(settings: TrainingSettings) -> optax.GradientTransformation:
    """At a rate of 1. The step scales the update, so that one compilation serves every rate."""
    adamw = optax.adamw(
        1.0,
        b1=settings.beta1,
        b2=settings.beta2,
        weight_decay=settings.weight_decay,
        mask=lambda values: jax.tree.map(lambda each: each.ndim > 1, values),
    )
    return optax.chain(optax.clip_by_global_norm(settings.clip), adamw)


def first_state(values: Values, settings: TrainingSettings) -> State:
    """Each moment lies where its parameter does."""
    moments, mesh = _adamw(settings).init(values), mesh_of(next(iter(values.values())))
    if mesh is not None:
        everywhere = jax.NamedSharding(mesh, jax.P())
        moments = jax.tree.map(
            lambda each: each if each.ndim else jax.device_put(np.asarray(each), everywhere), moments
        )
    return State(values, moments)


def schedule(settings: TrainingSettings, peak: float) -> Float[np.ndarray, " step"]:
    """A linear warm-up whose first step is above 0, then a cosine to `final_rate` times the peak."""
    warmup = max(round(settings.warmup * settings.steps), 1)
    curve = optax.warmup_cosine_decay_schedule(
        0, 1, warmup, max(settings.steps, warmup + 1), settings.final_rate
    )
    return peak * np.asarray(curve(np.arange(1, settings.steps + 1)), np.float32)


def arithmetic(settings: TrainingSettings) -> AbstractContextManager[object]:
    """In mixed precision, matmuls round their inputs to bfloat16 and sum in float32; all else is float32."""
    return jax.default_matmul_precision("BF16_BF16_F32") if settings.mixed_precision else nullcontext()


def compile_step(
    objective: Objective, settings: TrainingSettings, in_place: Callable[[Values], Values] = dict
) -> Callable[[State, Any, Any], tuple[State, Array]]:
    """The step takes micro-batches stacked in front. It adds the gradient's norm to the figures."""

    def gradient(values: Values, batch: Any) -> tuple[Values, Array]:
        with arithmetic(settings):
            gradients, figures = jax.grad(objective, has_aux=True)(values, batch)
        return in_place(gradients), figures

    @partial(jax.jit, donate_argnums=0)
    def step(state: State, batches: Any, rate: Array) -> tuple[State, Array]:
        first = jax.tree.map(lambda each: each[0], batches)
        if settings.accumulate == 1:
            gradients, figures = gradient(state.values, first)
        else:

            def add(total: Any, batch: Any) -> tuple[Any, None]:
                added = gradient(state.values, batch)
                return jax.tree.map(lambda a, b: a + b / settings.accumulate, total, added), None

            zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(gradient, state.values, first))
            gradients, figures = jax.lax.scan(add, zeros, batches)[0]
        updates, moments = _adamw(settings).update(gradients, state.optimiser, state.values)
        values = jax.tree.map(lambda value, update: value + rate * update, state.values, updates)
        return State(in_place(values), moments), jnp.append(figures, optax.tree.norm(gradients))

    return step


@lru_cache(maxsize=32)
def language_step(
    config: ModelConfig, settings: TrainingSettings, bos: int
) -> Callable[[State, Any, Any], tuple[State, Array]]:
    """Its figures are the loss in bits, the balance loss, the z loss and the gradient's norm."""

    def objective(values: Values, tokens: Int[Array, "batch position"]) -> tuple[Array, Array]:
        scored = next_token_pass(
            with_parameters(config, values), tokens, bos, rematerialise=settings.rematerialise
        )
        loss = scored.nats.mean()
        total = loss + settings.balance_loss * scored.balance + settings.z_loss * scored.z
        return total, jnp.stack([loss / jnp.log(2), scored.balance, scored.z])

    def in_place(values: Values) -> Values:
        if (mesh := mesh_of(values["embedding.tokens"])) is None:
            return values
        wanted = shardings(with_parameters(config, values), mesh, over_data=settings.shard_state)
        return jax.lax.with_sharding_constraint(values, wanted)

    return compile_step(objective, settings, in_place)
