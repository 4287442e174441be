"""Tries the user's modules and optimiser before any long work."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array

from ...models.config import ModelConfig
from ...models.decoder import Decoder, parameters, with_parameters
from ...models.devices.placement import fetch
from ...models.errors import HeadwiseError
from ...models.own_code import Own, blaming
from ...models.own_parts import own_parts
from ...weights.files.supplied_code import final_states
from .optimisers import optimiser_at
from .settings import TrainingSettings

_TOKENS = 16


def check_own_code(config: ModelConfig, settings: TrainingSettings, length: int) -> None:
    """Traces them on shapes alone, so that an error comes with its line."""
    names = ", ".join(dict.fromkeys(own.name for own in own_parts(config).values()))
    if not names and settings.has_built_in_optimiser:
        return
    _require_stateless(Decoder(config, rngs=None))
    shapes = _shapes(config)
    if names:
        with blaming(f"the model with {names}"):
            tokens = np.zeros((2, length), np.int32)
            jax.eval_shape(lambda values: with_parameters(config, values)(tokens).logits, shapes)
    if not settings.has_built_in_optimiser:
        with blaming(f"the optimiser {getattr(settings.optimiser, 'name', settings.optimiser)}"):
            jax.eval_shape(partial(_update, settings), np.float32(1), shapes)
            _require_rateless_state(settings, shapes)


def _require_stateless(model: Decoder) -> None:
    """Training carries only the parameters from step to step, so dropout would keep one mask for ever."""
    for path, node in nnx.iter_graph(model):
        if isinstance(node, nnx.RngState | nnx.BatchStat):
            raise HeadwiseError(
                f"{'.'.join(map(str, path))} is state that changes from call to call, as in dropout or batch "
                "norm; headwise trains only modules whose output follows from their parameters and input"
            )


def _require_rateless_state(settings: TrainingSettings, shapes: dict[str, Array]) -> None:
    """A run makes the optimiser's state once, and then the optimiser anew at each step's rate."""

    def first_state(rate: Array) -> object:
        small = {name: jnp.ones([min(size, 2) for size in each.shape]) for name, each in shapes.items()}
        return optimiser_at(settings, rate).init(small)

    first, second = (jax.tree.leaves(jax.jit(first_state)(rate)) for rate in (1.0, 0.5))
    if any((a != b).any() for a, b in zip(first, second, strict=True)):
        raise HeadwiseError(
            "it keeps the rate in its state, as optax.inject_hyperparams does, and so would not follow the "
            "schedule; hand the rate straight to the optimiser"
        )


def follows_the_schedule(config: ModelConfig, settings: TrainingSettings) -> bool:
    """Whether the optimiser computes with the rate that it gets. The user's may have a rate of its own."""
    if not isinstance(settings.optimiser, Own):
        return True
    traced = jax.make_jaxpr(partial(_update, settings))(np.float32(1), _shapes(config)).jaxpr
    return any(each is traced.invars[0] for step in traced.eqns for each in step.invars)


def _shapes(config: ModelConfig) -> dict[str, Array]:
    return {name: each.get_value() for name, each in parameters(Decoder(config, rngs=None)).items()}


def _update(settings: TrainingSettings, rate: Array, values: dict[str, Array]) -> object:
    optimiser = optimiser_at(settings, rate)
    return optimiser.update(values, optimiser.init(values), values)


def require_causal(model: Decoder) -> None:
    """Refuses a custom model that can see the token which it is to predict: its loss would mean nothing."""
    if not own_parts(model.config):
        return
    config = model.config
    tokens = np.random.default_rng(0).integers(config.vocab_size, size=(1, min(config.context, _TOKENS)))
    half = tokens.shape[1] // 2
    changed = np.hstack([tokens[:, :half], (tokens[:, half:] + 1) % config.vocab_size])
    first, second = (fetch(final_states(model, each))[:half] for each in (tokens, changed))
    if np.abs(first - second).max() > 1e-4 * np.abs(first).max():
        raise HeadwiseError(
            "with this model's own code, a token's output depends on later tokens; mask attention with "
            "layout.visible(window)"
        )
