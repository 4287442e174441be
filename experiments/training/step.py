"""One compiled step of the optimiser."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache, partial
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from ...models.config import ModelConfig
from ...models.decoder import with_parameters
from ...models.devices.backend import Kernels, backend
from ...models.devices.placement import mesh_of, shardings
from ...models.errors import HeadwiseError
from ...models.ffn.routing import CHOICE_BIAS
from .loss import Labelled, next_token_pass
from .optimisers import optimiser_at
from .parametrisation import Multipliers, multipliers
from .settings import TrainingSettings

Values = dict[str, Array]
# Takes the values, a micro-batch and any weights that are not trained. Returns the loss, and figures to log.
Objective = Callable[..., tuple[Array, Array]]


class State(NamedTuple):
    values: Values  # the float32 master weights, by name; a dict costs less to pass than a model
    optimiser: Any


# Takes the state, micro-batches, the rate, and any weights that are not trained.
Step = Callable[..., tuple[State, Array]]

_UNSCALED = Multipliers()
_KERNELS_UNDER_VMAP = Kernels(experts="tiled", outliers_apart=False)  # no shape depends on the routing
# Runs that differ only in these share a compilation.
_OF_THE_RATE = ("steps", "learning_rate", "warmup", "final_rate", "schedule", "decay_share")
_NOT_IN_A_STEP: dict[str, int] = dict.fromkeys(
    (*_OF_THE_RATE, "evaluate_every", "measure_every", "keep_every"), 1
)


@partial(jax.jit, static_argnums=1)
def _first_moments(values: Values, settings: TrainingSettings) -> Any:
    return optimiser_at(settings, 1.0).init(values)


def first_state(values: Values, settings: TrainingSettings) -> State:
    """Each moment lies where its parameter does."""
    if (mesh := mesh_of(next(iter(values.values())))) is None:
        return State(values, _first_moments(values, settings))
    everywhere = jax.NamedSharding(mesh, jax.P())

    def on_mesh(each: Array) -> Array:
        return jnp.copy(each) if mesh_of(each) else jax.device_put(np.asarray(each), everywhere)

    return State(values, jax.tree.map(on_mesh, optimiser_at(settings, 1.0).init(values)))


def arithmetic(settings: TrainingSettings) -> AbstractContextManager[object]:
    """In mixed precision, matmuls round their inputs to bfloat16 and sum in float32; all else is float32."""
    if not settings.mixed_precision:
        return nullcontext()
    if not backend().has_bfloat16:
        raise HeadwiseError(
            "mixed_precision needs bfloat16 matmuls, which GPUs before Ampere, such as the V100 and the T4, "
            "do not have; remove it from [training]"
        )
    return jax.default_matmul_precision("BF16_BF16_F32")


def compile_step(
    objective: Objective,
    settings: TrainingSettings,
    in_place: Callable[[Values], Values] = dict,
    scale: Multipliers = _UNSCALED,
) -> Step:
    """The step takes micro-batches stacked in front. It adds the gradient's norm to the figures."""

    def gradient(values: Values, batch: Any, *fixed: Values) -> tuple[Values, Array]:
        with arithmetic(settings):
            gradients, figures = jax.grad(objective, has_aux=True)(values, batch, *fixed)
        return in_place(gradients), figures

    @partial(jax.jit, donate_argnums=0)
    def step(state: State, batches: Any, rate: Array, *fixed: Values) -> tuple[State, Array]:
        first = jax.tree.map(lambda each: each[0], batches)
        if settings.accumulate == 1:
            gradients, figures = gradient(state.values, first, *fixed)
        else:

            def add(total: Any, batch: Any) -> tuple[Any, None]:
                added = gradient(state.values, batch, *fixed)
                return jax.tree.map(lambda a, b: a + b / settings.accumulate, total, added), None

            zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(gradient, state.values, first, *fixed))
            gradients, figures = jax.lax.scan(add, zeros, batches)[0]
        # In the place of its gradient, a choice bias has its experts' excess loads (DeepSeek-AI 2024).
        excess = {name: each for name, each in gradients.items() if name.endswith(CHOICE_BIAS)}
        gradients |= jax.tree.map(jnp.zeros_like, excess)
        with jax.default_matmul_precision("highest"), arithmetic(settings):  # Muon multiplies matrices
            optimiser = optimiser_at(settings, rate, scale)
            updates, moments = optimiser.update(gradients, state.optimiser, state.values)
        nudges = {name: -settings.choice_bias_rate * jnp.sign(each) for name, each in excess.items()}
        values = jax.tree.map(jnp.add, state.values, cast(Values, updates) | nudges)
        return State(in_place(values), moments), jnp.append(figures, optax.tree.norm(gradients))

    return step


def language_step(
    config: ModelConfig,
    settings: TrainingSettings,
    bos: int,
    *,
    together: bool = False,
    teacher: ModelConfig | None = None,
) -> Step:
    """Its figures are the loss in bits, the balance loss, the z loss and the gradient's norm.

    With a `teacher`, the step also takes that model's weights, and its KL in bits comes before the norm.
    With `together`, every other argument and every result has an axis of runs in front.
    """
    return _language_step(config, settings.model_copy(update=_NOT_IN_A_STEP), bos, together, teacher)


@lru_cache(maxsize=32)
def _language_step(
    config: ModelConfig, settings: TrainingSettings, bos: int, together: bool, teacher: ModelConfig | None
) -> Step:
    kernels = _KERNELS_UNDER_VMAP if together else None

    def objective(values: Values, batch: Any, *fixed: Values) -> tuple[Array, Array]:
        mask = batch.labels >= 0 if isinstance(batch, Labelled) else None

        def mean(nats: Array) -> Array:
            return nats.mean() if mask is None else (nats * mask).sum() / jnp.maximum(mask.sum(), 1)

        scored = next_token_pass(
            with_parameters(config, values),
            batch,
            bos,
            teacher=teacher and with_parameters(teacher, *fixed),
            rematerialise=settings.rematerialise,
            kernels=kernels,
        )
        loss = mean(scored.nats)
        figures = [loss / jnp.log(2), scored.balance, scored.z]
        if scored.divergence is not None:
            divergence = mean(scored.divergence)
            loss = (1 - settings.distil) * loss + settings.distil * divergence
            figures.append(divergence / jnp.log(2))
        if config.experts and config.experts.choice_bias:
            for layer, load in zip(config.sparse_layers, scored.load, strict=True):
                loss += jnp.sum(values[f"blocks.{layer}.ffn.{CHOICE_BIAS}"] * (load - load.mean()))
        return loss + settings.balance_loss * scored.balance + settings.z_loss * scored.z, jnp.stack(figures)

    def in_place(values: Values) -> Values:
        if (mesh := mesh_of(values["embedding.tokens"])) is None:
            return values
        wanted = shardings(with_parameters(config, values), mesh, over_data=settings.shard_state)
        return jax.lax.with_sharding_constraint(values, wanted)

    step = compile_step(objective, settings, in_place, multipliers(config, settings))
    by_run = (0, 0, 0) if teacher is None else (0, 0, 0, None)
    return jax.jit(jax.vmap(step, by_run), donate_argnums=0) if together else step
