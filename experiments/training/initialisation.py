"""The weights with which training starts: drawn afresh, or those of a trained model."""

import zlib
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jax.typing import ArrayLike

from ...models.config import ModelConfig
from ...models.decoder import Decoder, parameters, untrained
from ...models.devices.placement import putting
from ...models.layers import Initialiser
from ..runs.subject import Subject
from .parametrisation import is_hidden, multipliers
from .settings import TrainingSettings

_FIXED = 0.02  # GPT-2's standard deviation
# With tokens as small as the layers' first outputs, a small model stalls for hundreds of steps.
_EMBEDDING = 0.3
_HIDDEN = 0.5  # over the root of a matrix's inputs
_WRITES_TO_THE_STREAM = (".attention.output.weight", ".down.weight", ".experts.down")
_FINAL_GAIN = "readout.norm.weight"


@dataclass(frozen=True)
class _Undrawn(Initialiser):
    """Leaves placeholders for the random matrices, which are then drawn by their names."""

    def normal(self, *shape: int) -> nnx.Param:
        return nnx.Param(jax.ShapeDtypeStruct(shape, self.dtype))

    def constant(self, value: ArrayLike, *shape: int) -> nnx.Param:
        return nnx.Param(np.full(shape, value, np.float32))


def trained_weights(start: Subject, mesh: Mesh | None, *, over_data: bool = False) -> Decoder:
    return jax.tree.map(lambda each: each.astype(jnp.float32), start.load_on(mesh, over_data=over_data))


def fresh_model(config: ModelConfig, settings: TrainingSettings, seed: int, mesh: Mesh | None) -> Decoder:
    """Each matrix's draw depends on the seed and its name, so arms share the weights that they can."""
    if (settings.initialisation, settings.parametrisation) == ("fixed", "standard"):
        return untrained(config, seed, mesh, over_data=settings.shard_state)
    model = Decoder(config, rngs=_Undrawn(nnx.Rngs(seed), jnp.float32))
    slots, put = parameters(model), putting(model, mesh, over_data=settings.shard_state)
    # A tied embedding is the unembedding too. The final norm's gain then keeps the first logits small,
    # and its signs keep each token from predicting itself.
    has_gain = settings.initialisation == "scaled" and config.tied_embeddings and _FINAL_GAIN in slots
    for name, slot in slots.items():
        value = slot.get_value()
        if isinstance(value, jax.ShapeDtypeStruct):
            rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
            spread = _spread(name, value.shape, config, settings, has_gain)
            value = np.float32(spread) * rng.standard_normal(value.shape, np.float32)
        elif name == _FINAL_GAIN and has_gain:
            value = np.resize(np.array([1, -1], np.float32), value.shape) * np.float32(
                _FIXED / _EMBEDDING * config.embedding_scale
            ) - np.float32(config.norm_offset)
        slot.set_value(put(name, value))
    return model


def _spread(
    name: str, shape: tuple[int, ...], config: ModelConfig, settings: TrainingSettings, has_gain: bool
) -> float:
    """Returns the standard deviation of one matrix."""
    width, depth = multipliers(config, settings)
    if settings.initialisation == "fixed":
        return _FIXED / width**0.5 if is_hidden(name, len(shape)) else _FIXED
    if is_hidden(name, len(shape)):
        branches = (
            config.layers / depth * (1 + config.ffn_depth) if name.endswith(_WRITES_TO_THE_STREAM) else 1
        )
        return _HIDDEN / (shape[-1] * branches) ** 0.5
    if not name.startswith("embedding.") or (config.tied_embeddings and not has_gain):
        return _FIXED
    return _EMBEDDING / ((config.embedding_scale or 1) if name == "embedding.tokens" else 1)
