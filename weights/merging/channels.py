"""Which of a head's channels may be mixed, so that the mixing can be undone in the queries or the output."""

from typing import Any, Literal, NamedTuple

import numpy as np

from ...models.block import Block
from ...models.config import ModelConfig
from ...models.errors import HeadwiseError

Part = Literal["keys", "values"]
PARTS: tuple[Part, ...] = ("keys", "values")


class Channels(NamedTuple):
    """`blocks` runs of `size` channels from `start` on. Channels mix only within a block.

    If `is_complex`, each block is one rotary pair as a complex number, whose imaginary part lies `blocks`
    channels further on. A complex factor is the only map that commutes with the rotation.
    """

    part: Part
    start: int
    blocks: int
    size: int
    is_complex: bool = False
    signs_only: bool = False  # a norm or a clip follows the projection, and lets only a sign through

    @property
    def _stop(self) -> int:
        return self.start + self.blocks * self.size

    def take(self, heads: Any) -> Any:
        """Turns [..., head_size] into [..., blocks, size], in NumPy or in JAX."""
        taken = heads[..., self.start : self._stop]
        if self.is_complex:
            taken = taken + 1j * heads[..., self._stop : self._stop + self.blocks]
        return taken.reshape(*heads.shape[:-1], self.blocks, self.size)

    def put(self, heads: np.ndarray, taken: np.ndarray) -> None:
        """The inverse of `take`, in place."""
        flat = taken.reshape(*taken.shape[:-2], -1)
        heads[..., self.start : self._stop] = np.real(flat)
        if self.is_complex:
            heads[..., self._stop : self._stop + self.blocks] = np.imag(flat)


def channel_sets(block: Block) -> tuple[Channels, ...]:
    """Returns sets that together cover a key's channels and a value's."""
    config, size, turned = block.config, block.layer_config.head_size, block.layer_config.rotary_size
    is_clipped = config.clip_qkv is not None
    keys_limited = is_clipped or config.qk_norm is not None

    def unturned(part: Part, start: int, apart: bool, signs_only: bool) -> Channels:
        blocks = size - start if apart or signs_only else 1
        return Channels(part, start, blocks, (size - start) // blocks, signs_only=signs_only)

    sets = [Channels("keys", 0, turned // 2, 1, is_complex=True, signs_only=keys_limited)] if turned else []
    if turned < size:
        sets.append(unturned("keys", turned, False, keys_limited))
    return (*sets, unturned("values", 0, config.attention_gate == "element", is_clipped))


def obstacle(config: ModelConfig) -> str | None:
    """What keeps a model's layers from being merged one by one, or their keys apart from their values."""
    obstacles = {
        "shares keys between layers": config.kv_from,
        "uses keys as values": config.keys_as_values,
        "norms its values": config.value_norm,
        "has an embedding for each layer": config.layer_embedding,
    }
    return next(filter(obstacles.get, obstacles), None)


def require_own_keys(config: ModelConfig, what: str, advice: str = "") -> None:
    if cause := obstacle(config):
        raise HeadwiseError(f"this model {cause}, which {what} cannot follow{advice}")


def require_fittable(config: ModelConfig) -> None:
    require_own_keys(config, "a fit of KV heads", "; the KV method mean can average them")


def limits(config: ModelConfig) -> list[str]:
    """Says what this architecture keeps the fit from doing."""
    notes = []
    if config.clip_qkv is not None:
        notes.append(
            "This model clips its keys and values, and no map but a change of sign passes through that. "
            "They were averaged once their signs agreed, and only the output projection was fitted, so "
            "expect much of the damage of averaging."
        )
    elif config.qk_norm is not None:
        notes.append(
            "This model has a QK-norm, through which no fitted map passes. Its keys were only averaged, "
            "with their signs made to agree where the norm allows it. Values and the output projection were "
            "fitted. Expect more damage than in a model without that norm."
        )
    if config.attention_gate == "element" and config.clip_qkv is None:
        notes.append("This model gates each channel of a head, so its values were fitted channel by channel.")
    return notes
