"""The one table of what can be ablated or patched, by the names that commands take."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from ...models.config import ModelConfig
from ...models.errors import HeadwiseError, parse_choice
from ...models.sites import layer_sites, unit_shape


class Units(NamedTuple):
    site: str  # of the decoder
    unit: str = ""  # what one is called; nothing if the site is taken whole
    blocks: str = ""  # `heads` or `kv_heads`. If given, the units are so many runs of this site's own

    def is_in(self, config: ModelConfig, layer: int) -> bool:
        sites = layer_sites(config, layer)
        return self.site in sites and (self.blocks != "kv_heads" or "q" in sites)

    def layers_in(self, config: ModelConfig) -> list[int]:
        return [layer for layer in range(config.layers) if self.is_in(config, layer)]

    def count_in(self, config: ModelConfig, layers: Iterable[int]) -> int:
        """How many units each of `layers` has. Refuses layers that differ in that."""
        counts = {self._count(config, layer) for layer in layers}
        if self.unit and len(counts) > 1:
            raise HeadwiseError(
                f"these layers have from {min(counts)} to {max(counts)} {self.unit}s, and this measure needs "
                "one number of them; take layers of one size at a time"
            )
        return max(counts, default=0) if self.unit else 1

    def _count(self, config: ModelConfig, layer: int) -> int:
        count, own = unit_shape(config, self.site, layer)[0], config.layer(layer)
        sizes = config if own.mixer == "convolution" else own  # which has no heads to go by
        return min(count, getattr(sizes, self.blocks)) if self.blocks else count

    def members(self, config: ModelConfig, layer: int, chosen: Bool[np.ndarray, "... unit"]) -> np.ndarray:
        """Marks the site's own heads, channels or experts that belong to the `chosen` units."""
        runs = np.array_split(np.arange(unit_shape(config, self.site, layer)[0]), chosen.shape[-1])
        return np.repeat(chosen, list(map(len, runs)), axis=-1)


UNITS = {
    "head": Units("head_output", "head"),
    "kv-group": Units("head_output", "KV group", blocks="kv_heads"),
    "channels": Units("attention_output", "block", blocks="heads"),
    "ffn": Units("ffn_hidden", "block", blocks="heads"),
    "q": Units("q", "head"),
    "k": Units("k", "KV head"),
    "v": Units("v", "KV head"),
    "pattern": Units("pattern", "head"),
    "residual": Units("residual_pre"),
    "attention-output": Units("attention_output"),
    "ffn-output": Units("ffn_output"),
    "neuron": Units("ffn_hidden", "neuron"),
    "expert": Units("expert_output", "expert"),
    "routing": Units("router_logits"),
}
PATCH_SITES = [name for name, units in UNITS.items() if not units.blocks]


def patch_site(name: str) -> Units:
    """The later sub-blocks of an hourglass are numbered, as in `neuron-1`."""
    if match := re.fullmatch(r"(ffn-output|neuron)-(\d+)", name):
        return UNITS[match[1]]._replace(site=f"{UNITS[match[1]].site}_{match[2]}")
    return UNITS[parse_choice(name, "site", PATCH_SITES)]
