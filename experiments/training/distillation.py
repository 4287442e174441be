"""Training towards another model's predictions, as a merged model does towards the unmerged one."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ...models.config import ModelConfig


class Teacher(NamedTuple):
    config: ModelConfig
    load: Callable[[], dict[str, Array]]  # its weights by name, placed as the student's are


def teacher_divergence(
    teacher: Float[Array, "batch position vocab"], student: Float[Array, "batch position vocab"]
) -> Float[Array, "batch position"]:
    """Returns KL(teacher ‖ student) in nats, from their logits."""
    wanted = jax.nn.log_softmax(teacher)
    return jnp.sum(jnp.exp(wanted) * (wanted - jax.nn.log_softmax(student)), axis=-1)
