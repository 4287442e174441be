"""Interventions as data: where a forward pass is changed, and what goes in."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Bool

from ...models.config import ModelConfig
from ...models.decoder import Decoder
from ...models.errors import HeadwiseError
from ...models.sites import EMBEDDING, MODEL_SITES, Edit, layer_sites
from .packing import Tokens

Indices = int | slice | Sequence[int] | np.ndarray


@dataclass(frozen=True, eq=False, kw_only=True)
class OtherRun:
    """The values of another run: of other `texts`, of another `model` of the same sizes, or of both.

    Each text takes its values from the one at the same place in `texts`, which must be as long.
    """

    texts: Sequence[Tokens] | None = None
    model: Decoder | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.model, Decoder | None) or (self.texts is None and self.model is None):
            raise HeadwiseError("an OtherRun needs `texts`, as token ids, a loaded `model`, or both")


@dataclass(frozen=True, eq=False)
class Intervention:
    """Puts `value` into some units of a site, in some layers, at some positions. None stands for all.

    `units` count along the site's first axis that is not the position: heads, neurons, experts or channels;
    a boolean array [text, unit] gives each text its own. `positions` count the model's input, so that BOS
    is 0 and the last token is -1; they may also be one list for each text. `value` is "zero", "mean",
    "resample", an `OtherRun`, a number or array that broadcasts to the site's shape, whose batch is the
    texts, or a function of the site's value that treats each token alone. With `add`, it is added to the
    site's value instead.
    """

    site: str
    _: KW_ONLY
    layers: Indices | None = None
    units: Indices | None = None
    positions: Indices | Sequence[Indices] | None = None
    value: str | OtherRun | ArrayLike | Edit = "zero"
    add: bool = False


# One run of a sweep: the interventions that it makes together, in order.
Variant = Intervention | Sequence[Intervention]


def check_intervention(intervention: object) -> Intervention:
    """Refuses what is wrong whatever the model and the texts."""
    if not isinstance(intervention, Intervention):
        raise HeadwiseError(f"a variant is an Intervention or a list of them, not {intervention!r:.60}")
    site, value = intervention.site, intervention.value
    if site == "experts" and (intervention.add or (isinstance(value, str) and value != "resample")):
        raise HeadwiseError(
            "the site 'experts' holds the numbers of experts, which cannot be zeroed, averaged or added "
            "to; to remove an expert, change 'expert_output', or set its 'router_logits' to -inf"
        )
    if site == "choice_scores" and isinstance(value, str) and value == "mean":
        raise HeadwiseError(
            "the site 'choice_scores' can be -inf, so it has no mean; take that of 'router_logits'"
        )
    return intervention


def as_numbers(values: Any, what: str) -> np.ndarray:
    """`values` as one array. `what` names them in an error."""
    try:
        array = np.asarray(values)
    except ValueError:
        raise HeadwiseError(f"the rows of {what} differ in length") from None
    if array.dtype.kind in "OSU":
        raise HeadwiseError(f"{what} must be a number or an array of numbers, not {values!r:.60}")
    return array


def checked_data(data: Mapping[str, Any] | None, rows: int, noun: str) -> dict[str, np.ndarray]:
    """A metric's `data`, whose entries have a row for each text or pair, as arrays."""
    if data is not None and not hasattr(data, "items"):
        raise HeadwiseError(f"`data` must be a dict, such as {{'answer': [one token id for each {noun}]}}")
    arrays = {
        name: as_numbers(values, f"data[{name!r}]") for name, values in ({} if data is None else data).items()
    }
    for name, array in arrays.items():
        if array.shape[:1] != (rows,):
            raise HeadwiseError(
                f"data[{name!r}] needs a row for each of the {rows} {noun}s, not shape {array.shape}"
            )
    return arrays


def marked(indices: Any, count: int, name: str, owner: str = "") -> Bool[np.ndarray, " count"]:
    """Marks `indices` among `count` layers, units or positions, which belong to `owner`."""
    chosen = np.zeros(count, bool)
    if indices is None or isinstance(indices, slice):
        chosen[indices or slice(None)] = True
        if name != "position" and not chosen.any():
            raise HeadwiseError(f"{indices} holds no {name}{owner}: choose from 0-{count - 1}")
        return chosen
    numbers = np.atleast_1d(as_numbers(indices, f"the {name}s"))
    if numbers.ndim > 1 or (numbers.size and not np.issubdtype(numbers.dtype, np.integer)):
        raise HeadwiseError(f"for the {name}s, give whole numbers or a slice, not {indices!r:.60}")
    if (wrong := numbers[(numbers >= count) | (numbers < (-count if name == "position" else 0))]).size:
        raise HeadwiseError(f"{name} {wrong[0]}{owner} is out of range: choose from 0-{count - 1}")
    chosen[numbers.astype(int)] = True
    return chosen


def layers_of(intervention: Intervention, config: ModelConfig, known: dict[str, list[int]]) -> list[int]:
    """The layers that an intervention changes, as the layer loop numbers them. `known` is `site_layers`."""
    site = intervention.site
    if not isinstance(site, str) or site not in known:
        raise HeadwiseError(f"unknown site {site!r}. This model has: {', '.join(known)}")
    if intervention.layers is None:
        return known[site]
    if site in MODEL_SITES:
        raise HeadwiseError(f"the site {site!r} lies outside the layers, so it takes no `layers`")
    layers = np.flatnonzero(marked(intervention.layers, config.layers, "layer")).tolist()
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


def unit_mask(intervention: Intervention, count: int, texts: int) -> Bool[np.ndarray, "*text unit"]:
    site, units = intervention.site, intervention.units
    if not (isinstance(units, np.ndarray) and units.dtype == bool and units.ndim == 2):
        return marked(units, count, "unit", f" of {site}")
    if units.shape != (texts, count):
        raise HeadwiseError(
            f"a mask of the units of {site} must be [text, unit], {(texts, count)}, not {units.shape}"
        )
    return units


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple | range) or np.ndim(value) > 0


def positions_by_text(positions: Any, texts: int) -> Sequence[Any]:
    """`positions` are the same for all texts, or a list for each."""
    is_by_text = _is_list(positions) and all(_is_list(each) or isinstance(each, slice) for each in positions)
    if not (is_by_text and len(positions)):
        return [positions] * texts
    if len(positions) != texts:
        raise HeadwiseError(f"there are {len(positions)} lists of positions for {texts} texts")
    return positions


def position_mask(positions: Any, lengths: Sequence[int]) -> Bool[np.ndarray, "text position"]:
    """Marks `positions` in texts of these `lengths`."""
    mask = np.zeros((len(lengths), max(lengths)), bool)
    for text, chosen in enumerate(positions_by_text(positions, len(lengths))):
        mask[text, : lengths[text]] = marked(chosen, lengths[text], "position", f" of text {text}")
    return mask
