"""What an ablation cuts, as data: masks that one compiled block applies to a batch of variants."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ..models.backend import fused_kernels
from ..models.block import Block
from ..models.config import ModelConfig
from ..models.errors import HeadwiseError
from ..models.layout import Layout
from ..models.placement import split_batch

SITES = ("head", "kv-group", "channels")
BIAS = "bias"  # a control: the output projection's bias alone, which is always zeroed
# The decoder's sites at which ablations cut.
CUT_AT = ("head_output", "attention_output")


class Ablation(NamedTuple):
    site: str
    unit: int | Literal["all"] = "all"


def unit_count(config: ModelConfig, site: str) -> int:
    if site not in SITES:
        raise HeadwiseError(f"unknown ablation site {site!r}; choose from {', '.join(SITES)}")
    return config.kv_heads if site == "kv-group" else config.heads


def each_unit_and_all(config: ModelConfig, site: str) -> list[Ablation]:
    """Each unit of a site alone, then all of them at once."""
    return [*(Ablation(site, unit) for unit in range(unit_count(config, site))), Ablation(site)]


class Masks(NamedTuple):
    """True where a value is replaced."""

    heads: Bool[np.ndarray | Array, "variant head"]
    channels: Bool[np.ndarray | Array, "variant width"]
    bias: Bool[np.ndarray | Array, " variant"]

    def take(self, variants: np.ndarray) -> "Masks":
        return Masks(*(mask[variants] for mask in self))


def distinct_masks(config: ModelConfig, ablations: Sequence[Ablation]) -> tuple[Masks, np.ndarray]:
    """Masks without repeats (in MHA a KV group is a head), and each ablation's row in them."""
    cuts = np.zeros((len(ablations), config.heads + config.width + 1), bool)
    for cut, (site, unit) in zip(cuts, ablations, strict=True):
        if (site, unit) == (BIAS, "all"):
            cut[-1] = True
            continue
        count = unit_count(config, site)
        if unit != "all" and unit not in range(count):
            raise HeadwiseError(f"site {site} has units 0-{count - 1} and 'all', not {unit!r}")
        part = cut[config.heads : -1] if site == "channels" else cut[: config.heads]
        (part if unit == "all" else np.array_split(part, count)[unit])[:] = True
    cuts, rows = np.unique(cuts, axis=0, return_inverse=True)
    return Masks(cuts[:, : config.heads], cuts[:, config.heads : -1], cuts[:, -1]), rows.reshape(-1)


@jax.jit
def run_ablated_block(
    block: Block,
    x: Float[Array, "1 slot width"],
    layout: Layout,
    masks: Masks,
    replacement: dict[str, Array] | None,
) -> Float[Array, "variant slot width"]:
    """Attention is computed once; the variants part ways at the heads' outputs."""
    where = {"head_output": masks.heads[:, None, :, None], "attention_output": masks.channels[:, None, :]}

    def tap(site: str, value: Array) -> Array:
        if site not in where:
            return value
        if site == "attention_output" and (bias := block.attention.output.bias) is not None:
            value = value - masks.bias[:, None, None] * bias[...][None, None].astype(value.dtype)
        return split_batch(
            jnp.where(where[site], 0 if replacement is None else replacement[site][None], value)
        )

    with fused_kernels():
        return split_batch(block(x, layout, tap))
