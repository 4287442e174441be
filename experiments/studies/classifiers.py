"""Small classifiers of noisy points in the plane: lift, attend, gate, pool, classify."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from flax import nnx
from jaxtyping import Array, Bool, Float

from ...metrics.curvature import Jet, jet_curvature, jet_proxy, push_jet
from ...models.decoder import parameters
from ...models.layers import Initialiser, Linear
from ...models.layout import Layout
from ..training.loop import Diverged
from ..training.settings import TrainingSettings
from ..training.step import Values, compile_step, first_state, schedule
from .constructions import one_head
from .definition import ClassifierSettings
from .runner import Outcome

TASKS = ("curved", "linear")
POINTS, NOISE, EDGE = 8, 0.2, 2.0
_HELD_OUT, _CENTRES = 4096, 256
_GRID = np.linspace(-EDGE, EDGE, 49)
_CLEARLY_POSITIVE = 0.01  # scale-free; rounding leaves a flat surface far below this


def label(centres: Float[Array, "... 2"], task: str | Array) -> Bool[Array, "..."]:
    """`task` is a name, or in compiled code its place in `TASKS`."""
    x, y = centres[..., 0], centres[..., 1]
    curved = jnp.sin(3 * jnp.arctan2(y, x) + 1.5 * jnp.hypot(x, y))
    return jnp.where((TASKS.index(task) if isinstance(task, str) else task) == 0, curved, x + 0.6 * y) > 0


def _draw(key: Array, count: int) -> tuple[Array, Array]:
    """Centres, and the noise of their copies."""
    keys = jax.random.split(key)
    return jax.random.uniform(keys[0], (count, 2), minval=-EDGE, maxval=EDGE), NOISE * jax.random.normal(
        keys[1], (count, POINTS, 2)
    )


@dataclass(frozen=True)
class Design:
    strength: float | None  # None: there is no gate
    wider: bool = False  # by as many parameters as a gate has
    nonlinear: bool = False  # SiLU where the gate would be
    residual_layers: int = 0  # 0: one layer, and no residual stream


class Classifier(nnx.Module):
    """The readout is linear, so whatever bends the boundary is in the pooled representation."""

    def __init__(self, design: Design, width: int, rngs: nnx.Rngs | None) -> None:
        init, self.design = Initialiser(rngs, jnp.float32), design
        gate = (
            {} if design.strength is None else {"attention_gate": "element", "gate_strength": design.strength}
        )
        size = width * 5 // 4 if design.wider else width
        self.lift, self.readout = Linear(2, width, init, bias=True), Linear(width, 1, init, bias=True)
        self.layers = nnx.List(
            [one_head(width, size, init, qkv_bias=False, **gate) for _ in range(design.residual_layers or 1)]
        )

    def represent(
        self, centres: Float[Array, "batch 2"], noise: Float[Array, "batch point 2"]
    ) -> Float[Array, "batch width"]:
        def tap(site: str, value: Array) -> Array:
            return jax.nn.silu(value) if site == "head_output" and self.design.nonlinear else value

        # The points are a set: each stands after all the keys, and so sees them all.
        same = jnp.zeros((1, POINTS), int)
        layout, x = Layout(same, same, (same, same, jnp.asarray(POINTS))), self.lift(centres[:, None] + noise)
        for attention in self.layers:
            x = attention(x, layout, tap) + (x if self.design.residual_layers else 0)
        return x.mean(1)

    def __call__(
        self, centres: Float[Array, "batch 2"], noise: Float[Array, "batch point 2"]
    ) -> Float[Array, " batch"]:
        return self.readout(self.represent(centres, noise))[:, 0]


def _first_values(design: Design, width: int, seed: int) -> Values:
    """Normal, with a variance of 1 / inputs, since no norm restores the scale. Arms share what they can."""
    shapes = {name: each.shape for name, each in parameters(Classifier(design, width, None)).items()}
    return {
        name: jnp.asarray(
            np.random.default_rng([seed, *name.encode()]).normal(size=shape)
            / np.sqrt(shape[-1])
            * (len(shape) > 1),
            jnp.float32,
        )
        for name, shape in shapes.items()
    }


@lru_cache(maxsize=64)
def _compiled(design: Design, width: int, settings: TrainingSettings) -> Callable[..., dict[str, Array]]:
    """A whole run is one call, which serves both tasks, every seed and every rate."""

    def built(values: Values) -> Classifier:
        model = Classifier(design, width, None)
        for name, slot in parameters(model).items():
            slot.set_value(values[name])
        return model

    def objective(values: Values, batch: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        logits = built(values)(*batch[:2])
        loss = optax.sigmoid_binary_cross_entropy(logits, batch[2].astype(logits.dtype)).mean()
        return loss, jnp.stack([loss / jnp.log(2), jnp.mean((logits > 0) == batch[2])])

    step = compile_step(objective, settings)

    @jax.jit
    def run(values: Values, key: Array, task: Array, rates: Array) -> dict[str, Array]:
        def sample(key: Array, count: int) -> tuple[Array, Array, Array]:
            centres, noise = _draw(key, count)
            return centres, noise, label(centres, task)

        def advance(state: object, at: tuple[Array, Array]) -> tuple[object, Array]:
            return step(state, jax.tree.map(lambda each: each[None], sample(at[0], settings.batch)), at[1])  # pyright: ignore[reportArgumentType]

        values = jax.lax.scan(
            advance, first_state(values, settings), (jax.random.split(key, len(rates)), rates)
        )[0].values  # pyright: ignore[reportAttributeAccessIssue]
        held_out = jax.lax.map(
            lambda key: objective(values, sample(key, _HELD_OUT))[1],
            jax.random.split(jax.random.key(0), 3)[:2],
        )
        model, (centres, noise) = built(values), _draw(jax.random.key(1), _CENTRES)
        plane = jnp.broadcast_to(jnp.eye(2)[:, None], (2, _CENTRES, 2))
        jets = push_jet(partial(model.represent, noise=noise), centres, Jet.of_plane(plane))
        grid = np.stack(np.meshgrid(_GRID, _GRID), axis=-1).reshape(-1, 2)
        return {
            "held_out": held_out,
            "curvature": jax.vmap(jet_curvature, 1)(jets),
            "proxy": jax.vmap(jet_proxy, 1)(jets),
            "variance": model.represent(centres, noise).var(0).sum(),
            "boundary": model(
                jnp.asarray(grid, jnp.float32),
                jnp.broadcast_to(noise[0] - noise[0].mean(0, keepdims=True), (len(grid), POINTS, 2)),
            ),
        }

    return run


def train_classifier(
    design: Design, task: str, plan: ClassifierSettings, seed: int, rate: float, *, boundary: bool
) -> Outcome:
    settings = TrainingSettings(steps=plan.steps, batch=plan.batch, weight_decay=1e-4)
    values = _first_values(design, plan.width, seed)
    key = jax.random.fold_in(jax.random.key(2), seed)
    found = jax.device_get(
        _compiled(design, plan.width, settings)(values, key, TASKS.index(task), schedule(settings, rate))
    )
    if not np.isfinite(found["held_out"]).all():
        raise Diverged
    (validation, _), (loss, accuracy) = found["held_out"].tolist()
    curvature = pd.Series(found["curvature"], dtype=float).dropna()
    scale_free = curvature * float(found["variance"])
    measures = {
        "loss": loss,
        "accuracy": accuracy,
        # Medians, because K grows without bound near a fold.
        "curvature": curvature.abs().median(),
        "scale_free": scale_free.abs().median(),
        "positive": (scale_free > _CLEARLY_POSITIVE).mean(),
        "proxy": found["proxy"].mean(),
        "singular": _CENTRES - len(curvature),
        "parameters": sum(each.size for each in values.values()),
    }
    x, y = (each.ravel() for each in np.meshgrid(_GRID, _GRID))
    truth = np.asarray(label(jnp.stack([x, y], axis=-1), task))
    tables = (
        {"boundaries": pd.DataFrame({"x": x, "y": y, "logit": found["boundary"], "label": truth})}
        if boundary
        else {}
    )
    return Outcome(validation, {name: float(value) for name, value in measures.items()}, tables)
