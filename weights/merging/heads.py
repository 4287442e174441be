"""One layer's attention weights on the host, head by head."""

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Float, Int

from ...models.block import Block
from ...models.decoder import filled, parameter_values
from ...models.devices.placement import fetch
from .channels import Part

_WRITER = {"keys": "k", "values": "v"}


class Heads:
    """A float32 copy of a block's attention weights, which can be changed and then made into a block."""

    def __init__(self, block: Block) -> None:
        self.block, self.config, self.own = block, block.config, block.layer_config
        stored = fetch(parameter_values(block.attention))
        self.values: dict[str, np.ndarray] = {name: each.astype(np.float32) for name, each in stored.items()}

    def as_block(self) -> Block:
        block, stored = nnx.clone(self.block), parameter_values(self.block.attention)
        filled(block.attention, {name: jnp.asarray(self.values[name], stored[name].dtype) for name in stored})
        return block

    def reorder(self, order: Int[np.ndarray, " kv_head"]) -> None:
        """Puts the KV heads in this order, each with its query heads. That changes no logit."""
        for name, value in self.values.items():
            if name == "output.weight":
                self.values[name] = value.reshape(len(value), len(order), -1)[:, order].reshape(value.shape)
            elif name != "output.bias" and ("_norm" not in name or self.config.qk_norm == "projection"):
                self.values[name] = value.reshape(len(order), -1)[order].reshape(value.shape)

    def writers(self, part: Part) -> Float[np.ndarray, "kv_head input head_size"]:
        """Returns the weights that make the keys or the values. A bias is the last input."""
        return self._projection(_WRITER[part])

    def set_writers(self, part: Part, heads: np.ndarray) -> None:
        self._set_projection(_WRITER[part], heads)

    def readers(self, part: Part) -> Float[np.ndarray, "head row head_size"]:
        """Returns the weights that meet them: the queries' for keys, and the output's for values."""
        if part == "keys":
            return self._projection("q")
        output = self.values["output.weight"].astype(float)
        return output.reshape(len(output), self.own.heads, -1).swapaxes(0, 1)

    def set_readers(self, part: Part, heads: np.ndarray) -> None:
        if part == "keys":
            self._set_projection("q", heads)
        else:
            self.values["output.weight"][:] = heads.swapaxes(0, 1).reshape(heads.shape[1], -1)

    def average_key_norm(self, kv_heads: int) -> None:
        """Gives the heads of each group the same gains, if they have gains of their own."""
        for name, value in self.values.items():
            if name.startswith("k_norm") and self.config.qk_norm == "projection":
                groups = value.reshape(kv_heads, -1, self.own.head_size)
                groups[:] = groups.mean(1, keepdims=True)

    def _projection(self, name: str) -> np.ndarray:
        columns = [self.values[key] for key in (f"{name}.weight", f"{name}.bias") if key in self.values]
        matrix = np.column_stack(columns).astype(float)
        return matrix.reshape(-1, self.own.head_size, matrix.shape[1]).swapaxes(1, 2)

    def _set_projection(self, name: str, heads: np.ndarray) -> None:
        matrix, width = heads.swapaxes(1, 2).reshape(-1, heads.shape[1]), self.config.width
        self.values[f"{name}.weight"][:] = matrix[:, :width]
        if f"{name}.bias" in self.values:
            self.values[f"{name}.bias"][:] = matrix[:, width]
