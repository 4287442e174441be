"""An embedding for each layer, as in Gemma 4's small models. It gates an addition after the layer's FFN."""

from typing import ClassVar

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from .config import Activation, ModelConfig
from .layers import ACTIVATIONS, Initialiser, Linear, Norm
from .sites import Tap
from .stream import EARLIER_EMBEDDING


class LayerEmbeddings(nnx.Module):
    """Makes them for all layers, from a table and from the tokens' ordinary embeddings."""

    AXES: ClassVar = {"tokens": ("vocab", "width"), "project": (None, "width")}

    def __init__(self, config: ModelConfig, size: int, init: Initialiser) -> None:
        self.size = size
        self.tokens = init.normal(config.vocab_size, config.layers * size)
        self.project = Linear(config.width, config.layers * size, init)
        self.norm = Norm(size, config, init)

    def __call__(
        self, tokens: Int[Array, "batch position"], x: Float[Array, "batch position width"]
    ) -> Float[Array, "batch position layer size"]:
        shape = (*tokens.shape, -1, self.size)
        projected = self.norm(self.project(x).reshape(shape) * x.shape[-1] ** -0.5)
        return (
            projected + self.tokens[...][tokens].astype(x.dtype).reshape(shape) * self.size**0.5
        ) * 0.5**0.5


class EmbeddingGate(nnx.Module):
    """One layer's use of its embedding."""

    def __init__(self, config: ModelConfig, size: int, init: Initialiser) -> None:
        self.activation: Activation = config.activation
        self.gate, self.down = Linear(config.width, size, init), Linear(size, config.width, init)
        self.norm = Norm(config.width, config, init)

    def __call__(self, x: Float[Array, "batch kept width"], tap: Tap) -> Float[Array, "batch kept width"]:
        """`x` may hold only the last positions."""
        embedding = tap("layer_embedding", tap(EARLIER_EMBEDDING, jnp.zeros(()))[:, -x.shape[1] :])
        gated = ACTIVATIONS[self.activation](self.gate(x)) * embedding
        return tap("layer_embedding_output", self.norm(self.down(gated)))
