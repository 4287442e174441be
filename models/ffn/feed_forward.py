"""The dense feed-forward network, plain or gated."""

from typing import ClassVar

from flax import nnx
from jaxtyping import Array, Float

from ..config import ModelConfig
from ..layers import ACTIVATIONS, Initialiser, Linear
from ..sites import Tap


class FeedForward(nnx.Module):
    AXES: ClassVar = {"gate": ("ffn", "width"), "up": ("ffn", "width"), "down": ("width", "ffn")}

    def __init__(self, config: ModelConfig, hidden: int, init: Initialiser) -> None:
        self.config = config
        self.gate = Linear(config.width, hidden, init, bias=config.ffn_bias) if config.gated_ffn else None
        self.up = Linear(config.width, hidden, init, bias=config.ffn_bias)
        self.down = Linear(hidden, config.width, init, bias=config.ffn_bias)

    def __call__(
        self, x: Float[Array, "batch position width"], tap: Tap
    ) -> Float[Array, "batch position width"]:
        activation = ACTIVATIONS[self.config.activation]
        hidden = activation(self.up(x)) if self.gate is None else activation(self.gate(x)) * self.up(x)
        return self.down(tap("ffn_hidden", hidden))
