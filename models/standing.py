"""Edits that stay in a model, and so hold in every measure of it.

Each acts on a token alone, so whatever the engine shares between texts stays valid. Their arrays are leaves
of the model, as its weights are, so other values compile nothing.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Shaped

from .layout import Layout
from .sites import EMBEDDING, Tap, full_name, site_axes
from .token_functions import TokenFunction

if TYPE_CHECKING:
    from .decoder import Decoder


class StandingEdit(NamedTuple):
    """Puts in `value`, or adds it. An array by text needs a row for each text, as generation has."""

    value: TokenFunction | Shaped[Array, "#text 1 unit ..."]
    adds: Bool[Array, ""]
    units: Bool[Array, "#text 1 unit"]
    positions: Bool[Array, "#text context"]

    def applied(self, site: str, value: Array, layout: Layout | None, experts: Array | None) -> Array:
        def by_choice(by_expert: Array) -> Array:
            if experts is None or "choice" not in site_axes(site):
                return by_expert
            return jnp.take_along_axis(by_expert, jnp.expand_dims(experts, range(3, by_expert.ndim)), 2)

        new = self.value(value) if isinstance(self.value, TokenFunction) else by_choice(self.value)
        is_edited = by_choice(self.units)
        if layout is not None:
            # Latent attention makes keys for all of a cache's tokens; and a pass may keep only its last ones.
            positions = (layout.keys if value.shape[1] > layout.positions.shape[1] else layout).positions
            is_edited &= jnp.take_along_axis(self.positions, positions[:, -value.shape[1] :], 1)[..., None]
        elif value.ndim != 3:  # the readout takes tokens in any shape
            return self.applied(site, value.reshape(1, -1, value.shape[-1]), None, None).reshape(value.shape)
        new = jnp.where(self.adds, value + new, new).astype(value.dtype)
        return jnp.where(jnp.expand_dims(is_edited, range(3, value.ndim)), new, value)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Standing:
    """One stage's edits, in their order, and the site of each."""

    edits: tuple[StandingEdit, ...] = ()
    sites: tuple[str, ...] = field(default=(), metadata={"static": True})

    def before(self, tap: Tap, layout: Layout | None) -> Tap:
        """Returns a tap that makes these edits first, so that `tap` sees them as the model's own values."""
        seen: dict[str, Array] = {}

        def edited_tap(site: str, value: Array) -> Array:
            for name, edit in zip(self.sites, self.edits, strict=True):
                if name == site:
                    value = edit.applied(site, value, layout, seen.get("experts"))
            seen[site] = value = tap(site, value)
            return value

        return edited_tap if self.edits else tap


def stage_modules(model: "Decoder") -> dict[int, Any]:
    """The embedding, the blocks and the readout, by their numbers as layers."""
    return dict(enumerate((model.embedding, *model.blocks, model.readout), EMBEDDING))


def edited_sites(model: "Decoder") -> str:
    """Those with a standing edit, as a list for people. It is empty if there are none."""
    return ", ".join(dict.fromkeys(full_name(layer, site) for layer, site, _ in standing_edits(model)))


def standing_edits(model: "Decoder") -> Iterator[tuple[int, str, StandingEdit]]:
    """Yields each with its layer and its site."""
    for layer, module in stage_modules(model).items():
        standing = getattr(module, "standing", Standing())
        for site, edit in zip(standing.sites, standing.edits, strict=True):
            yield layer, site, edit
