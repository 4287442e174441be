"""The optimiser that a config names, and the schedule of its rate."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import jax
import numpy as np
import optax
from jaxtyping import Float
from optax import contrib

from ...models.errors import HeadwiseError
from ...models.layers import is_matrix
from ...models.own_code import Own
from .optax_names import OPTAX_OPTIMISERS, arguments_of
from .parametrisation import Multipliers, is_hidden
from .settings import TrainingSettings

_EPSILON = 1e-8
_UNSCALED = Multipliers()
_ADAM_RMS = 0.2  # of a typical update of Adam's. Muon's get the same, so that one rate serves both
_LIKE_ROUTERS = (".router.", ".shared_gate.")


def optimiser_at(
    settings: TrainingSettings, rate: Any, scale: Multipliers = _UNSCALED
) -> optax.GradientTransformation:
    """Returns the optimiser of one step. The rate is traced, so one compilation serves every rate."""
    clip = optax.clip_by_global_norm(settings.clip)
    if isinstance(own := settings.optimiser, Own):
        optimiser = own.value if settings.has_own_rate else own.value(rate)
        if not isinstance(optimiser, optax.GradientTransformation):
            raise HeadwiseError(f"it must return an Optax optimiser, not {optimiser!r:.40}")
        return optax.chain(clip, optimiser)
    if not settings.has_built_in_optimiser:
        names = arguments_of(settings.optimiser)
        values = vars(settings) | {"decay_mask": _where(is_matrix)}
        given = {name: values[key] for key, name in names.items() if values[key] is not None}
        return optax.chain(clip, OPTAX_OPTIMISERS[settings.optimiser](rate, **given))
    epsilon = _EPSILON / (scale.width * scale.depth)
    directions = [
        optax.scale_by_adam(settings.beta1, settings.beta2, epsilon),
        optax.masked(optax.scale(1 / scale.width), _where(is_hidden)),
    ]
    if settings.optimiser == "muon":
        directions = [
            optax.masked(optax.chain(*directions), _where(lambda *each: not takes_muon(*each))),
            optax.masked(_muon(settings, epsilon, scale.width), _where(takes_muon)),
        ]
    # The decay comes after the scaling, which is CompleteP's rate over w with a decay of w times the base's.
    return optax.chain(
        clip,
        *directions,
        optax.add_decayed_weights(settings.weight_decay, _where(is_matrix)),
        optax.scale_by_learning_rate(rate),
    )


def _where(is_chosen: Callable[[str, int], bool]) -> Callable[[Any], Any]:
    return lambda values: {name: is_chosen(name, np.ndim(each)) for name, each in values.items()}


def takes_muon(name: str, axes: int) -> bool:
    """Hidden matrices do, each expert's too. Routers do not, nor a stack such as a convolution's kernel."""
    is_router = any(each in name for each in _LIKE_ROUTERS)
    return is_hidden(name, axes) and not is_router and (axes == 2 or ".experts." in name)


def _muon(settings: TrainingSettings, epsilon: float, width: float) -> optax.GradientTransformation:
    """An orthogonal update of a fixed RMS has a spectral norm that grows as the root of the `width`."""
    matrix = contrib.MuonDimensionNumbers(reduction_axis=-1, output_axis=-2)
    orthogonal = contrib.scale_by_muon(
        beta=0.95 if settings.momentum is None else settings.momentum,
        eps=epsilon,
        weight_dimension_numbers=lambda updates: jax.tree.map(lambda _: matrix, updates),
    )

    def sized(update: Any, _: object) -> jax.Array:
        return update * _ADAM_RMS * (max(update.shape[-2:]) / width) ** 0.5

    return optax.chain(orthogonal, optax.stateless_with_tree_map(sized))


def schedule(settings: TrainingSettings, peak: float) -> Float[np.ndarray, " step"]:
    """A linear warm-up whose first step is above 0, and then the way down to `final_rate` times the peak."""
    decay_share = settings.decay_share if settings.schedule == "wsd" else None
    return peak * _curve(settings.steps, settings.warmup, settings.final_rate, decay_share)


@lru_cache(maxsize=8)
def _curve(steps: int, warmup_share: float, final: float, decay_share: float | None) -> np.ndarray:
    warmup, at = max(round(warmup_share * steps), 1), np.arange(1, steps + 1)
    last = max(steps, warmup + 1)
    if decay_share is None:
        curve = optax.warmup_cosine_decay_schedule(0, 1, warmup, last, final)
        return np.asarray(jax.jit(curve)(at), np.float32)
    decay = np.clip(round(decay_share * steps), 1, last - warmup)
    return np.interp(at, [0, warmup, last - decay, last], [0, 1, 1, final]).astype(np.float32)
