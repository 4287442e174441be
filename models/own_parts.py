"""An architecture with modules or edits of the user's."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any

import jax
from jaxtyping import Array

from .config import OWN_MIXER, ModelConfig
from .errors import HeadwiseError
from .indices import checked_edit
from .layout import Layout
from .own_code import Own, blaming
from .sites import Tap, expand_site

MODULES = ("attention", "mixer", "ffn", "router")
EDITS = "edits."


@dataclass(frozen=True, kw_only=True)
class CustomConfig(ModelConfig):
    """`Decoder(config)` builds this architecture too, so it is trained, counted and measured as any other."""

    # By place: one of `MODULES`, or `edits.` and a site.
    parts: tuple[tuple[str, Own], ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        places = dict(self.parts)
        if "mixer" in places and OWN_MIXER not in self.mixers:
            raise HeadwiseError(
                f"mixer is for the layers that `mixers` calls {OWN_MIXER!r}, and there are none"
            )
        if "attention" in places and not self.attention_layers:
            raise HeadwiseError("attention replaces the layers of attention, and this model has none")
        if "router" in places and not self.sparse_layers:
            raise HeadwiseError("a router needs experts, and this model has none")
        if "ffn" in places and len(self.sparse_layers) == self.layers:
            raise HeadwiseError("ffn replaces the dense FFNs, and every layer of this model has experts")
        for place, own in self.parts:
            if place.startswith(EDITS):
                sites = expand_site(place.removeprefix(EDITS), self)
                if sites == ["final"] and _takes_layout(own):
                    raise HeadwiseError("an edit of 'final' takes the value alone, without the layout")


def with_parts(config: ModelConfig, parts: Mapping[str, Own]) -> ModelConfig:
    """Returns the config with these parts in place of any that it had."""
    settings = {each.name: getattr(config, each.name) for each in fields(ModelConfig)}
    return CustomConfig(**settings, parts=tuple(parts.items())) if parts else ModelConfig(**settings)


def own_parts(config: ModelConfig) -> dict[str, Own]:
    return dict(config.parts) if isinstance(config, CustomConfig) else {}


def module_for(config: ModelConfig, place: str, stock: Callable[..., Any]) -> Callable[..., Any]:
    """Returns the class to build at `place`. The user's takes the same arguments as `stock`."""
    if (own := own_parts(config).get(place)) is None:
        return stock

    def build(*arguments: Any) -> Any:
        # Models are also built inside compiled code, where NNX would not take a traced constant for an array.
        with jax.ensure_compile_time_eval():
            return own(*arguments)

    return build


SiteEdits = tuple[tuple[str, Own], ...]


def edits_of(config: ModelConfig, prefix: str) -> SiteEdits:
    """Returns the edits of the sites whose full names start with `prefix`, such as `3.` or `final`."""
    return tuple(
        (site.rpartition(".")[2], own)
        for place, own in own_parts(config).items()
        if place.startswith(EDITS)
        for site in expand_site(place.removeprefix(EDITS), config)
        if site.startswith(prefix)
    )


def _takes_layout(edit: Own) -> bool:
    with blaming(edit.name):
        taken = inspect.signature(edit.value).parameters.values()
    return sum(each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD for each in taken) > 1


def editing(edits: SiteEdits, layout: Layout | None, tap: Tap) -> Tap:
    """Returns a tap that applies `edits` first, so that `tap` sees the architecture's own values."""

    def edited_tap(site: str, value: Array) -> Array:
        for edit in (own for name, own in edits if name == site):
            value = checked_edit(site, edit, value, *([layout] if _takes_layout(edit) else []))
        return tap(site, value)

    return edited_tap if edits else tap
