"""What can be patched, and the change that a patch makes there."""

import re
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ....models.config import ModelConfig
from ....models.errors import HeadwiseError
from ....models.layers import contract
from ....models.sites import layer_sites, unit_shape


class PatchSite(NamedTuple):
    tap: str  # the model's site to which the change is added
    unit: str = ""  # what its units are called; none if it is patched whole
    reads: tuple[str, ...] = ()  # the model's other sites from which the change is computed


PATCH_SITES = {
    "head": PatchSite("head_output", "head"),
    "q": PatchSite("q", "head"),
    "k": PatchSite("k", "KV head"),
    "v": PatchSite("v", "KV head"),
    "pattern": PatchSite("pattern", "head"),
    "residual": PatchSite("residual_pre"),
    "attention-output": PatchSite("attention_output"),
    "ffn-output": PatchSite("ffn_output"),
    "neuron": PatchSite("ffn_hidden", "neuron"),
    "expert": PatchSite("ffn_output", "expert", ("experts", "expert_output")),
    "routing": PatchSite("ffn_output", reads=("router_logits",)),
}


def patch_site(name: str) -> PatchSite:
    """The later sub-blocks of an hourglass are numbered, as in `neuron-1`."""
    if match := re.fullmatch(r"(ffn-output|neuron)-(\d+)", name):
        return PATCH_SITES[match[1]]._replace(tap=f"{PATCH_SITES[match[1]].tap}_{match[2]}")
    if name not in PATCH_SITES:
        raise HeadwiseError(f"unknown site {name!r:.60}; choose from {', '.join(PATCH_SITES)}")
    return PATCH_SITES[name]


def layers_with(config: ModelConfig, site: PatchSite) -> list[int]:
    return [at for at in range(config.layers) if {site.tap, *site.reads} <= set(layer_sites(config, at))]


def unit_count(config: ModelConfig, site: PatchSite) -> int:
    if not site.unit:
        return 1
    return unit_shape(config, "expert_output" if site.unit == "expert" else site.tap)[0]


class Change(NamedTuple):
    """The donor's values at a site minus the patched run's own, and 0 at tokens that are not patched.

    Each part is a unit, unless `units` says whose each part is. The parts are then summed.
    """

    values: Float[Array, "pair tail part size"]
    units: Int[Array, "pair tail part"] | None = None

    def weighted(self, mask: Float[Array, "#pair variant tail unit"]) -> Float[Array, "pair variant tail n"]:
        """The change in each variant, which takes the share `mask` of each unit's."""
        if self.units is None:
            return (self.values[:, None] * mask[..., None]).reshape(len(self.values), *mask.shape[1:3], -1)
        mask = jnp.broadcast_to(mask, (len(self.values), *mask.shape[1:]))
        return contract("pvtc,ptcs->pvts", jnp.take_along_axis(mask, self.units[:, None], 3), self.values)
