"""Named intermediates: the one mechanism for reading and editing a forward pass."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .config import MIXERS, LayerConfig, ModelConfig
from .devices.backend import Kernels
from .errors import HeadwiseError
from .indices import checked_edit
from .mixers.mixer import USERS_SITES, Site, mixer_named, mixer_of
from .mixers.mixer import Tap as Tap

Edit = Callable[[Array], Array]


def _has_output_norm(_: ModelConfig, layer: LayerConfig) -> bool:
    return layer.norm_placement in ("output", "both")


MODEL_SITES = ("embedding", "final")
EMBEDDING = -1  # its number as a layer; the readout's is `config.layers`
# In the order of the computation. A mixer's own sites follow `attention_input`.
# The later sub-blocks of an hourglass repeat the FFN's, as `ffn_hidden_1`.
SITES = {
    "embedding": Site("position embedding"),
    "residual_pre": Site("position width"),
    "attention_canon": Site("position width", lambda config, _: config.canon),
    "attention_input": Site("position width"),
    "head_output": Site("position head value_size"),
    "attention_output": Site("position width"),
    "attention_normed": Site("position width", _has_output_norm),
    "residual_mid": Site("position width", lambda config, _: not config.parallel_residual),
    "ffn_canon": Site("position width", lambda config, _: config.canon),
    "ffn_input": Site("position width"),
    "ffn_hidden": Site("position ffn", lambda _, layer: not layer.experts),
    "router_logits": Site("position expert", lambda _, layer: layer.experts),
    "choice_scores": Site(
        "position expert", lambda _, layer: layer.experts and not layer.experts.chooses_by_logits
    ),
    "experts": Site("position rank", lambda _, layer: layer.experts),
    "expert_weights": Site("position rank", lambda _, layer: layer.experts),
    "expert_output": Site("position choice width", lambda _, layer: layer.experts),
    "routed_output": Site("position width", lambda _, layer: layer.experts and layer.experts.own_norms),
    "shared_expert_output": Site(
        "position width", lambda _, layer: layer.experts and layer.experts.shared_width
    ),
    "ffn_output": Site("position width"),
    "ffn_normed": Site("position width", _has_output_norm),
    "layer_embedding": Site("position layer_embedding", lambda config, _: config.layer_embedding),
    "layer_embedding_output": Site("position width", lambda config, _: config.layer_embedding),
    "residual_post": Site("position width"),
    "final": Site("position embedding"),
}


def untapped(site: str, value: Array) -> Array:
    return value


def site_kind(site: str) -> str:
    """A site's name in `SITES`: without the number of an hourglass's sub-block."""
    return re.sub(r"_\d+$", "", site)


def site_axes(site: str) -> list[str]:
    """Mixers that give a site the same name have its position and key axes in the same places."""
    tables, kind = (SITES, *(mixer_named(name).SITES for name in MIXERS), USERS_SITES), site_kind(site)
    return next((table[kind].axes.split() for table in tables if kind in table), [])


def unit_shape(config: ModelConfig, site: str, layer: int) -> tuple[int, ...]:
    """The sizes of a site's axes in one layer, units first, without those that depend on the text."""
    if site in MODEL_SITES:
        return (config.embedding_width or config.width,)
    own = config.layer(layer)
    sizes = {"width": config.width, "head": own.heads, "value_size": own.value_size, "ffn": own.ffn_width}
    if own.experts:
        sizes |= {"expert": own.experts.count, "choice": own.experts.count, "rank": own.experts.top_k}
    mixer = mixer_of(config, own)
    sizes |= {"layer_embedding": config.layer_embedding or 0} | mixer.axis_sizes(config, own)
    axes = mixer.SITES[site].axes.split() if site in mixer.SITES else site_axes(site)
    return tuple(sizes[axis] for axis in axes if axis not in ("position", "key"))


def kernels_for(sites: Iterable[str], kernels: Kernels) -> Kernels:
    """`kernels`, changed where they would skip one of `sites`."""
    sites = set(sites)
    return replace(
        kernels,
        expert_outputs=kernels.expert_outputs or "expert_output" in sites,
        unrolled=kernels.unrolled | (sites & {"state", "pattern"}),
    )


def layer_sites(config: ModelConfig, layer: int) -> tuple[str, ...]:
    """The sites of one layer, in the order of the computation."""
    settings, table = config.layer(layer), list(SITES.items())
    at = list(SITES).index("head_output")
    table[at:at] = mixer_of(config, settings).SITES.items()
    sites = [name for name, site in table[1:-1] if site.present(config, settings)]
    end = sites.index("layer_embedding" if config.layer_embedding else "residual_post")
    ffn = sites[sites.index("ffn_input") : end]
    further = (f"{site}_{number}" for number in range(1, config.ffn_depth) for site in ffn)
    return (*sites[:end], *further, *sites[end:])


def site_names(config: ModelConfig) -> list[str]:
    """Every site of a model: `embedding`, then `0.residual_pre` and so on, then `final`."""
    inner = [f"{layer}.{site}" for layer in range(config.layers) for site in layer_sites(config, layer)]
    return [MODEL_SITES[0], *inner, MODEL_SITES[1]]


def expand_site(name: str, config: ModelConfig) -> list[str]:
    """`3.pattern` is itself; `pattern` is that site in every layer that has it."""
    known, (layer, _, site) = site_names(config), name.rpartition(".")
    matches = [full for full in known if name in (full, full.rpartition(".")[2])]
    if not matches and layer.isdecimal() and int(layer) < config.layers:
        having = [full.partition(".")[0] for full in known if full.endswith(f".{site}")]
        if having:
            raise HeadwiseError(f"layer {layer} has no site {site!r}; layers {', '.join(having)} have it")
    if not matches:
        kinds = dict.fromkeys(full.rpartition(".")[2] for full in known if full not in MODEL_SITES)
        raise HeadwiseError(
            f"unknown site {name!r}. This model has {' and '.join(MODEL_SITES)}, and in layers "
            f"0-{config.layers - 1}, written as in '0.pattern': {', '.join(kinds)}"
        )
    return matches


def at_positions(site: str, value: Array, positions: Array | np.ndarray | None) -> Array:
    """A site's value at only those of the tokens' columns. None stands for all."""
    return value if positions is None else jnp.take(value, positions, 1 + site_axes(site).index("position"))


def full_name(layer: int, site: str) -> str:
    return site if site in MODEL_SITES else f"{layer}.{site}"


class Probe:
    """The captures and edits of one call. The embedding is layer −1, and the readout follows the last."""

    def __init__(self, config: ModelConfig, capture: Iterable[str], edit: Mapping[str, Edit]) -> None:
        self.asked = {name: expand_site(name, config) for name in capture}
        if not isinstance(edit, Mapping):
            raise HeadwiseError(
                "in a call, `edit` is a dict from sites to functions; for an Intervention, call "
                "headwise.metrics.with_edits(model, intervention) instead of the model"
            )
        self._edits: dict[str, list[Edit]] = {}
        for name, function in edit.items():
            if not callable(function):
                raise HeadwiseError(f"the edit of {name!r} must be a function of the site's value")
            for full in expand_site(name, config):
                self._edits.setdefault(full, []).append(function)
        self._captured = _by_layer((full for names in self.asked.values() for full in names), config)
        self._edited = _by_layer(self._edits, config)

    def __call__(self, site: str, value: Array) -> Array:
        """Applies the edits of the site with this full name."""
        for function in self._edits.get(site, ()):
            value = checked_edit(site, function, value)
        return value

    def captured(self, layer: int) -> tuple[str, ...]:
        return self._captured.get(layer, ())

    def edited(self, layer: int) -> tuple[str, ...]:
        return self._edited.get(layer, ())

    def sites(self, layer: int) -> set[str]:
        return {*self.captured(layer), *self.edited(layer)}


def _by_layer(names: Iterable[str], config: ModelConfig) -> dict[int, tuple[str, ...]]:
    ends, sites = {"embedding": EMBEDDING, "final": config.layers}, {}
    for layer, _, site in (name.rpartition(".") for name in sorted(set(names))):
        at = int(layer) if layer else ends[site]
        sites[at] = (*sites.get(at, ()), site)
    return sites
