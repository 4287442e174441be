"""Named intermediates: the one mechanism for reading and editing a forward pass."""

from collections.abc import Callable, Collection, Iterable, Mapping

import jax.numpy as jnp
from jaxtyping import Array

from .config import ModelConfig
from .errors import HeadwiseError

Edit = Callable[[Array], Array]
# A module hands each intermediate to its tap, by name, and carries on with what comes back.
Tap = Callable[[str, Array], Array]

MODEL_SITES = ("embedding", "final")
_ATTENTION_SITES = ("attention_input", "q", "k", "v", "scores", "pattern")
_EXPERT_SITES = ("router_logits", "experts", "expert_weights")


def untapped(site: str, value: Array) -> Array:
    return value


def layer_sites(config: ModelConfig, layer: int) -> tuple[str, ...]:
    """The sites of one layer, in the order of the computation."""
    middle = () if config.parallel_residual else ("residual_mid",)
    inner = _EXPERT_SITES if layer in config.sparse_layers else ("ffn_hidden",)
    attention = (
        *_ATTENTION_SITES,
        *["gate"] * bool(config.attention_gate),
        "head_output",
        "attention_output",
    )
    suffixes = ["", *(f"_{number}" for number in range(1, config.ffn_depth))]
    ffn = (site + suffix for suffix in suffixes for site in ("ffn_input", *inner, "ffn_output"))
    return ("residual_pre", *attention, *middle, *ffn, "residual_post")


def site_names(config: ModelConfig) -> list[str]:
    """Every site of a model: `embedding`, then `0.residual_pre` and so on, then `final`."""
    inner = [f"{layer}.{site}" for layer in range(config.layers) for site in layer_sites(config, layer)]
    return [MODEL_SITES[0], *inner, MODEL_SITES[1]]


def _expand(name: str, config: ModelConfig) -> list[str]:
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
        self._asked = {name: _expand(name, config) for name in capture}
        self._wanted: Collection[str] = {full for names in self._asked.values() for full in names}
        self._edits: dict[str, list[Edit]] = {}
        for name, function in edit.items():
            if not callable(function):
                raise HeadwiseError(f"the edit of {name!r} must be a function of the site's value")
            for full in _expand(name, config):
                self._edits.setdefault(full, []).append(function)
        self._seen: dict[str, Array] = {}

    def __call__(self, site: str, value: Array) -> Array:
        for function in self._edits.get(site, ()):
            edited = function(value)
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
