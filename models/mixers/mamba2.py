"""Mamba-2 (Dao and Gu 2024). Its C, B and x are the queries, keys and values here, and its D is `skip`."""

from typing import ClassVar

from jaxtyping import Array

from ..config import ModelConfig
from ..layers import Initialiser, unit_rms
from .recurrence import Values
from .recurrent import Rates, RecurrentMixer


class Mamba2(RecurrentMixer):
    ERASES: ClassVar = False

    def __init__(self, config: ModelConfig, layer: int, init: Initialiser) -> None:
        super().__init__(config, layer, init)
        own = self.layer_config
        # At Mamba-2's own 1, it is hundreds of times what the state gives, and small models learn slowly.
        self.skip = init.constant(0, own.heads)
        self.norm = self.output_norm(own.heads * own.value_size, config, init)

    def keys_and_write(self, x: Array, q: Array, k: Array, step: Rates) -> tuple[Array, Array, Rates]:
        return q, k, step

    def finish(self, outputs: Values, v: Values, gate: Values) -> Values:
        """The heads that share keys are normed together."""
        gated = (outputs + self.skip[...].astype(v.dtype)[None, None, :, None] * v) * gate
        normed = unit_rms(gated.reshape(*v.shape[:2], self.layer_config.kv_heads, -1), self.norm.eps)
        return self.norm.gained(normed.reshape(*v.shape[:2], -1)).reshape(v.shape)


MIXER = Mamba2
