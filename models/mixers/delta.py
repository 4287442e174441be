"""Gated DeltaNet (Yang et al. 2025): a token replaces what the state holds under its key."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ..config import ModelConfig
from ..layers import Initialiser, Linear
from .recurrence import Values
from .recurrent import Rates, RecurrentMixer


def _unit_length(x: Array) -> Array:
    return x * jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + 1e-6)


class Delta(RecurrentMixer):
    ERASES: ClassVar = True

    def __init__(self, config: ModelConfig, layer: int, init: Initialiser) -> None:
        super().__init__(config, layer, init)
        self.strongest = 2.0 if config.negative_eigenvalues else 1.0  # Grazzi et al. (2025)
        self.write = Linear(config.width, self.layer_config.heads, init, bias=self.settings.bias)
        self.norm = self.output_norm(self.layer_config.value_size, config, init)

    def keys_and_write(self, x: Array, q: Array, k: Array, step: Rates) -> tuple[Array, Array, Rates]:
        write = self.strongest * jax.nn.sigmoid(self.write(x))
        return _unit_length(q) * q.shape[-1] ** -0.5, _unit_length(k), write

    def finish(self, outputs: Values, v: Values, gate: Values) -> Values:
        return self.norm(outputs) * gate


MIXER = Delta
