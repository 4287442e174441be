"""Small classifiers of noisy points in the plane: lift, attend, gate, pool, classify."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from flax import nnx
from jaxtyping import Array, Bool, Float

from ....metrics.reading.curvature import Jet, jet_curvature, jet_proxy, push_jet
from ....models.decoder import filled, parameters
from ....models.layers import Initialiser, Linear
from ....models.layout import Layout
from ...studies.trials import Outcome
from ...training.optimisers import schedule
from ...training.settings import TrainingSettings
from ...training.step import State, Values, compile_step, first_state
from .constructions import one_head
from .settings import NONLINEAR, TASKS, WIDER, ClassifierArm, ClassifierSettings

POINTS, NOISE, EDGE = 8, 0.2, 2.0
_HELD_OUT, _CENTRES = 4096, 256
_GRID = np.stack(np.meshgrid(*[np.linspace(-EDGE, EDGE, 64)] * 2), axis=-1).reshape(-1, 2)
_CLEARLY_POSITIVE = 0.01  # scale-free; rounding leaves a flat surface far below this


def label(centres: Float[np.ndarray, "... 2"], task: str) -> Bool[np.ndarray, "..."]:
    x, y = centres[..., 0], centres[..., 1]
    return (np.sin(3 * np.arctan2(y, x) + 1.5 * np.hypot(x, y)) if task == "curved" else x + 0.6 * y) > 0


def _draw(rng: np.random.Generator, count: int, task: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns noisy copies of random centres, and the centres' labels."""
    centres = rng.uniform(-EDGE, EDGE, (count, 2))
    return (centres[:, None] + rng.normal(0, NOISE, (count, POINTS, 2))).astype("f"), label(centres, task)


class Classifier(nnx.Module):
    """Attention over points. The readout is linear, so only the representation can bend the boundary."""

    def __init__(self, width: int, head_size: int, layers: int) -> None:
        init = Initialiser(None, jnp.float32)
        self.lift, self.readout = Linear(2, width, init, bias=True), Linear(width, 1, init, bias=True)
        self.layers = nnx.List(
            [one_head(width, head_size, init, attention_gate="element") for _ in range(layers)]
        )

    def represent(
        self, points: Float[Array, "batch point 2"], switches: Array
    ) -> Float[Array, "batch width"]:
        strength, nonlinear, residual = switches

        def tap(site: str, value: Array) -> Array:
            if site == "gate":
                return 1 - strength + strength * value
            return jnp.where(nonlinear, jax.nn.silu(value), value) if site == "head_output" else value

        # The points are a set: each stands after all the keys, and so sees them all.
        same = jnp.zeros((1, POINTS), int)
        layout, x = Layout(same, same, (same, same, same + POINTS)), self.lift(points)
        for attention in self.layers:
            x = attention(x, layout, tap) + residual * x
        return x.mean(1)


Shape = tuple[int, int, int]  # a classifier's arguments


def _first_values(shape: Shape, seed: int) -> Values:
    """Draws weights of variance 1 / inputs, since no norm restores the scale. Arms share what they can."""
    values = {}
    for name, each in parameters(Classifier(*shape)).items():
        noise = np.random.default_rng([seed, *name.encode()]).normal(0, each.shape[-1] ** -0.5, each.shape)
        values[name] = jax.device_put(noise.astype("f") * (each.ndim > 1))
    return values


@partial(jax.jit, static_argnums=0)
def _logits(shape: Shape, values: Values, points: Array, switches: Array) -> Float[Array, " batch"]:
    model = filled(Classifier(*shape), values)
    return model.readout(model.represent(points, switches))[:, 0]


@lru_cache(maxsize=64)
def _step(shape: Shape, settings: TrainingSettings) -> Callable[[State, Any, Any], tuple[State, Array]]:
    def objective(values: Values, batch: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        points, labels, switches = batch
        logits = _logits(shape, values, points, switches)
        loss = optax.sigmoid_binary_cross_entropy(logits, 1.0 * labels).mean()
        return loss, loss

    return compile_step(objective, settings)


@partial(jax.jit, static_argnums=0)
def _jets(shape: Shape, values: Values, points: Array, switches: Array) -> tuple[Jet, Array]:
    """Returns the representation's derivatives as the centre moves under fixed noise, and its value."""
    represent = partial(filled(Classifier(*shape), values).represent, switches=switches)
    plane = jnp.broadcast_to(jnp.eye(2, dtype=points.dtype)[:, None, None], (2, *points.shape))
    return push_jet(represent, points, Jet.of_plane(plane)), represent(points)


_geometry = jax.jit(jax.vmap(lambda jet, value: (jet_curvature(jet, value), jet_proxy(jet)), (1, 0)))


def _loss(margins: np.ndarray) -> float:
    return np.logaddexp(0, -margins).mean() / np.log(2)


def train_classifier(
    arm: ClassifierArm, plan: ClassifierSettings, seed: int, rate: float, *, boundary: bool
) -> Outcome:
    task = arm.part if arm.part in TASKS else "curved"
    shape = (plan.width, plan.width * 5 // 4 if arm.kind == WIDER else plan.width, arm.layers or 1)
    # What arms of one shape differ in, as data, so that they share a compilation.
    switches = np.array([arm.strength, arm.kind == NONLINEAR, arm.layers > 0], "f")
    settings = TrainingSettings(steps=plan.steps, batch=plan.batch, weight_decay=1e-4)
    state, step = first_state(_first_values(shape, seed), settings), _step(shape, settings)
    rng = np.random.default_rng([0, seed])
    for step_rate in schedule(settings, rate):
        batch = (*_draw(rng, plan.batch, task), switches)
        state, _ = step(state, tuple(each[None] for each in batch), step_rate)

    def logits(points: np.ndarray) -> np.ndarray:
        return np.asarray(_logits(shape, state.values, points, switches), float)

    held_out = [_draw(np.random.default_rng([split]), _HELD_OUT, task) for split in (1, 2)]
    validation, test = margins = np.array(
        [np.where(labels, 1, -1) * logits(points) for points, labels in held_out]
    )
    if not np.isfinite(margins).all():
        return Outcome()  # it diverged
    points = held_out[1][0][:_CENTRES]
    jets, values = _jets(shape, state.values, points, switches)
    variance = np.asarray(values).var(0).sum()
    curvature, proxy = (pd.Series(np.asarray(each), dtype=float).dropna() for each in _geometry(jets, values))
    gated = not arm.kind.startswith("ungated")
    measures = {
        "loss": _loss(test),
        "accuracy": (test > 0).mean(),
        # Medians, because K grows without bound near a fold.
        "curvature": curvature.abs().median(),
        "scale_free": curvature.abs().median() * float(variance),
        "positive": (curvature * float(variance) > _CLEARLY_POSITIVE).mean(),
        "proxy": proxy.mean(),
        "singular": _CENTRES - len(curvature),
        "parameters": sum(each.size for name, each in state.values.items() if gated or ".gate." not in name),
    }
    outcome = Outcome(_loss(validation), {name: float(value) for name, value in measures.items()})
    if boundary:
        around = (_GRID[:, None] + points[0] - points[0].mean(0)).astype("f")
        grid = pd.DataFrame(_GRID, columns=["x", "y"])
        outcome.tables["boundaries"] = grid.assign(logit=logits(around).round(3), label=label(_GRID, task))
    return outcome
