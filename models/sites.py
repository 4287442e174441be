"""Named intermediates: the one mechanism for reading and editing a forward pass."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from .config import LayerConfig, ModelConfig
from .devices.backend import Kernels
from .errors import HeadwiseError
from .indices import with_checked_indices

Edit = Callable[[Array], Array]
# A module hands each intermediate to its tap, by name, and carries on with what comes back.
Tap = Callable[[str, Array], Array]


class Site(NamedTuple):
    """The axes of an intermediate after its batch axis, and which layers have it.

    The first axis that is not `position` numbers the site's units. A `choice` axis lists a token's
    chosen experts, and the units there are the experts.
    """

    axes: str
    present: Callable[[ModelConfig, LayerConfig], object] = lambda config, layer: True


def _has_output_norm(config: ModelConfig, _: LayerConfig) -> bool:
    return config.norm_placement in ("output", "both")


MODEL_SITES = ("embedding", "final")
# In the order of the computation. The later sub-blocks of an hourglass repeat the FFN's, as `ffn_hidden_1`.
SITES = {
    "embedding": Site("position embedding"),
    "residual_pre": Site("position width"),
    "attention_input": Site("position width"),
    "query_latent": Site("position query_rank", lambda config, _: config.latent and config.latent.query_rank),
    "kv_latent": Site("position kv_rank", lambda config, _: config.latent),
    "shared_key": Site("position shared_key", lambda config, _: config.latent),
    "q": Site("position head size"),
    "k": Site("position kv_head size"),
    "v": Site("position kv_head value_size"),
    "uncapped_scores": Site("head position key", lambda config, _: config.score_cap),
    "scores": Site("head position key"),
    "sink_scores": Site("position head", lambda config, _: config.attention_sinks),
    "pattern": Site("head position key"),
    "gate": Site("position head gate", lambda config, _: config.attention_gate),
    "head_output": Site("position head value_size"),
    "attention_output": Site("position width"),
    "attention_normed": Site("position width", _has_output_norm),
    "residual_mid": Site("position width", lambda config, _: not config.parallel_residual),
    "ffn_input": Site("position width"),
    "ffn_hidden": Site("position ffn", lambda _, layer: not layer.experts),
    "router_logits": Site("position expert", lambda _, layer: layer.experts),
    "choice_scores": Site(
        "position expert", lambda _, layer: layer.experts and not layer.experts.chooses_by_logits
    ),
    "experts": Site("position rank", lambda _, layer: layer.experts),
    "expert_weights": Site("position rank", lambda _, layer: layer.experts),
    "expert_output": Site("position choice width", lambda _, layer: layer.experts),
    "shared_expert_output": Site(
        "position width", lambda _, layer: layer.experts and layer.experts.shared_width
    ),
    "ffn_output": Site("position width"),
    "ffn_normed": Site("position width", _has_output_norm),
    "residual_post": Site("position width"),
    "final": Site("position embedding"),
}


def untapped(site: str, value: Array) -> Array:
    return value


def site_kind(site: str) -> str:
    """A site's name in `SITES`: without the number of an hourglass's sub-block."""
    return re.sub(r"_\d+$", "", site)


def site_axes(site: str) -> list[str]:
    return SITES[site_kind(site)].axes.split()


def unit_shape(config: ModelConfig, site: str) -> tuple[int, ...]:
    """The sizes of a site's axes, units first, without those that depend on the text."""
    sizes = {
        "embedding": config.embedding_width or config.width,
        "width": config.width,
        "head": config.heads,
        "kv_head": config.kv_heads,
        "size": config.head_size,
        "gate": 1 if config.attention_gate == "head" else config.value_size,
        "value_size": config.value_size,
        "ffn": config.ffn_width,
    }
    if latent := config.latent:
        sizes |= {
            "query_rank": latent.query_rank or 0,
            "kv_rank": latent.kv_rank,
            "shared_key": latent.shared_key_size,
        }
    if config.experts:
        sizes |= {
            "expert": config.experts.count,
            "choice": config.experts.count,
            "rank": config.experts.top_k,
        }
    return tuple(sizes[axis] for axis in site_axes(site) if axis not in ("position", "key"))


def kernels_for(sites: Iterable[str], kernels: Kernels) -> Kernels:
    """`kernels`, changed where they would skip one of `sites`."""
    return replace(kernels, expert_outputs=True) if "expert_output" in sites else kernels


def layer_sites(config: ModelConfig, layer: int) -> tuple[str, ...]:
    """The sites of one layer, in the order of the computation."""
    settings = config.layer(layer)
    *sites, last = (
        name for name, site in SITES.items() if name not in MODEL_SITES and site.present(config, settings)
    )
    ffn = sites[sites.index("ffn_input") :]
    return (*sites, *(f"{site}_{number}" for number in range(1, config.ffn_depth) for site in ffn), last)


def site_names(config: ModelConfig) -> list[str]:
    """Every site of a model: `embedding`, then `0.residual_pre` and so on, then `final`."""
    inner = [f"{layer}.{site}" for layer in range(config.layers) for site in layer_sites(config, layer)]
    return [MODEL_SITES[0], *inner, MODEL_SITES[1]]


def expand_site(name: str, config: ModelConfig) -> list[str]:
    """`3.pattern` is itself; `pattern` is that site in every layer that has it."""
    known = site_names(config)
    matches = [full for full in known if name in (full, full.rpartition(".")[2])]
    if not matches:
        kinds = dict.fromkeys(full.rpartition(".")[2] for full in known if full not in MODEL_SITES)
        raise HeadwiseError(
            f"unknown site {name!r}. This model has {' and '.join(MODEL_SITES)}, and in layers "
            f"0-{config.layers - 1}, written as in '0.pattern': {', '.join(kinds)}"
        )
    return matches


class Probe:
    """Carries out the captures and edits of one call. A capture sees the value after any edit."""

    def __init__(self, config: ModelConfig, capture: Iterable[str], edit: Mapping[str, Edit]) -> None:
        self._asked = {name: expand_site(name, config) for name in capture}
        self._wanted: Collection[str] = {full for names in self._asked.values() for full in names}
        self._edits: dict[str, list[Edit]] = {}
        for name, function in edit.items():
            if not callable(function):
                raise HeadwiseError(f"the edit of {name!r} must be a function of the site's value")
            for full in expand_site(name, config):
                self._edits.setdefault(full, []).append(function)
        self._seen: dict[str, Array] = {}
        self.sites = {full.rpartition(".")[2] for full in (*self._wanted, *self._edits)}  # without layers

    def __call__(self, site: str, value: Array) -> Array:
        for function in self._edits.get(site, ()):
            edited = with_checked_indices(site, function, value)
            if (shape := getattr(edited, "shape", None)) != value.shape:
                raise HeadwiseError(f"the edit of {site!r} must return shape {value.shape}, not {shape}")
            value = jnp.asarray(edited).astype(value.dtype)
        if site in self._wanted:
            self._seen[site] = value
        return value

    def at(self, layer: int) -> Tap:
        return lambda site, value: self(f"{layer}.{site}", value)

    def captured(self) -> dict[str, Array]:
        """By the names that were asked for. A name without a layer has its layers stacked in front."""
        return {
            name: self._seen[name] if names == [name] else jnp.stack([self._seen[full] for full in names])
            for name, names in self._asked.items()
        }
