"""Interventions as data: where a forward pass is changed, and what goes in."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Bool

from ...models.config import ModelConfig
from ...models.decoder import Decoder
from ...models.errors import HeadwiseError
from ...models.sites import MODEL_SITES, layer_sites, unit_shape
from .packing import Tokens
from .passes import EMBEDDING

Indices = int | slice | Sequence[int] | np.ndarray


@dataclass(frozen=True, eq=False, kw_only=True)
class OtherRun:
    """The values of another run: of other `texts`, of another `model` of the same sizes, or of both.

    Each text takes its values from the one at the same place in `texts`, which must be as long.
    """

    texts: Sequence[Tokens] | None = None
    model: Decoder | None = None


@dataclass(frozen=True, eq=False)
class Intervention:
    """Puts `value` into some units of a site, in some layers, at some positions. None stands for all.

    `units` count along the site's first axis that is not the position: heads, neurons, experts or
    channels. `positions` count the model's input, so that BOS is 0 and the last token is -1; they may
    also be one list for each text. `value` is "zero", "mean", "resample", an `OtherRun`, or a number or
    array that broadcasts to the site's shape, whose batch is the texts. With `add`, it is added to the
    site's value instead.
    """

    site: str
    _: KW_ONLY
    layers: Indices | None = None
    units: Indices | None = None
    positions: Indices | Sequence[Indices] | None = None
    value: str | OtherRun | ArrayLike = "zero"
    add: bool = False


# One run of a sweep: the interventions that it makes together, in order.
Variant = Intervention | Sequence[Intervention]


def _chosen(indices: Any, count: int, what: str, *, from_end: bool = False) -> Bool[np.ndarray, " count"]:
    """Marks `indices` among `count` things. `what` describes one of them in an error, given its number."""
    chosen = np.zeros(count, bool)
    if indices is None or isinstance(indices, slice):
        chosen[indices or slice(None)] = True
        return chosen
    numbers = np.atleast_1d(indices)
    if numbers.ndim > 1 or (numbers.size and not np.issubdtype(numbers.dtype, np.integer)):
        raise HeadwiseError(f"{what.format(repr(indices)[:40])}: give whole numbers, or a slice")
    if (wrong := numbers[(numbers >= count) | (numbers < (-count if from_end else 0))]).size:
        raise HeadwiseError(f"{what.format(wrong[0])} is out of range: choose from 0-{count - 1}")
    chosen[numbers.astype(int)] = True
    return chosen


def layers_of(intervention: Intervention, config: ModelConfig, known: dict[str, list[int]]) -> list[int]:
    """The layers that an intervention changes, as the layer loop numbers them. `known` is `site_layers`."""
    site = intervention.site
    if site not in known:
        raise HeadwiseError(f"unknown site {site!r}. This model has: {', '.join(known)}")
    if intervention.layers is None:
        return known[site]
    if site in MODEL_SITES:
        raise HeadwiseError(f"the site {site!r} lies outside the layers, so it takes no `layers`")
    layers = np.flatnonzero(_chosen(intervention.layers, config.layers, "layer {}")).tolist()
    if lacking := set(layers) - set(known[site]):
        raise HeadwiseError(f"layer {min(lacking)} has no site {site!r}; layers {known[site]} have it")
    return layers


def site_layers(config: ModelConfig) -> dict[str, list[int]]:
    """For each site of a model, the layers that have it."""
    layers = {"embedding": [EMBEDDING]}
    for layer in range(config.layers):
        for site in layer_sites(config, layer):
            layers.setdefault(site, []).append(layer)
    return layers | {"final": [config.layers]}


def unit_mask(intervention: Intervention, config: ModelConfig) -> Bool[np.ndarray, " unit"]:
    site = intervention.site
    return _chosen(intervention.units, unit_shape(config, site)[0], f"unit {{}} of {site}")


def position_mask(positions: Any, lengths: Sequence[int]) -> Bool[np.ndarray, "text position"]:
    """Marks `positions` in texts of these `lengths`. They are the same for all, or a list for each."""
    if isinstance(positions, Sequence | np.ndarray) and not all(
        map(np.isscalar, np.asarray(positions, object))
    ):
        if len(positions) != len(lengths):
            raise HeadwiseError(f"there are {len(positions)} lists of positions for {len(lengths)} texts")
    else:
        positions = [positions] * len(lengths)
    mask = np.zeros((len(lengths), max(lengths)), bool)
    for text, (chosen, length) in enumerate(zip(positions, lengths, strict=True)):
        mask[text, :length] = _chosen(chosen, length, f"position {{}} of text {text}", from_end=True)
    return mask
