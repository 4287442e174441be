"""Leaves out the layers for which a measure has no meaning, and says so."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import pandas as pd

from ...metrics.causal.ablations import check_ablations
from ...metrics.engine.units import UNITS
from ...models.config import RECURRENT_MIXERS, ModelConfig
from ...models.errors import HeadwiseError
from ..inputs.lists import format_numbers


def named_layers(layers: Sequence[int], singular: str, plural: str) -> str:
    """As in "Layers 0-2 have"."""
    return f"Layers {format_numbers(layers)} {plural}" if len(layers) > 1 else f"Layer {layers[0]} {singular}"


def left_out(layers: Sequence[int], what: str) -> list[str]:
    """The note on `layers` that have no `what`, if there are any."""
    if not layers:
        return []
    return [
        f"{named_layers(layers, 'has', 'have')} no {what}, and {'are' if len(layers) > 1 else 'is'} left out."
    ]


def layers_with(
    layers: Sequence[int], has: Callable[[int], object], what: str
) -> tuple[list[int], list[str]]:
    """Returns those of `layers` that have `what`, and a note on the rest. Refuses if none has it."""
    if not (kept := list(filter(has, layers))):
        raise HeadwiseError(f"{named_layers(layers, 'has', 'have').lower()} no {what}")
    return kept, left_out([layer for layer in layers if layer not in kept], what)


class Alike(NamedTuple):
    """Layers that have the same `sites`, each with one number of units, so that one sweep serves them."""

    layers: list[int]
    sites: list[str]


_LACKING = {
    "head": "heads",
    "kv-group": "KV groups",
    "ffn": "dense FFN",
    "expert": "experts",
    "channels": "runs of channels",
}


def alike_layers(
    config: ModelConfig, sites: Sequence[str], layers: Sequence[int], *, least: int = 1
) -> tuple[list[Alike], list[str]]:
    """Groups the layers for ablation, with notes on those that lack a site, or have under `least` units."""
    counts: dict[int, dict[str, int]] = {layer: {} for layer in layers}
    notes = []
    for site in sites:
        having = [at for at in layers if UNITS[site].is_in(config, at)]
        check_ablations(config, [site], having or layers, "zero")
        sizes = {at: UNITS[site].count_in(config, [at]) for at in having}
        real = [at for at in having if site != "head" or config.layer(at).mixer != "convolution"]
        kept = [at for at in real if sizes[at] >= least] or real
        for layer in kept:
            counts[layer][site] = sizes[layer]
        notes += left_out([at for at in layers if at not in real], _LACKING[site])
        notes += left_out([at for at in real if at not in kept], f"two {_LACKING[site]} to compare")
    groups: dict[tuple, list[int]] = {}
    for layer in filter(counts.get, layers):
        groups.setdefault(tuple(counts[layer].items()), []).append(layer)
    if not groups:
        raise HeadwiseError(f"{notes[0].rpartition(', and')[0].lower()}; choose others with --layers")
    return [Alike(members, list(dict(key))) for key, members in groups.items()], notes


def by_layer(parts: Sequence[pd.DataFrame], *keys: str) -> pd.DataFrame:
    """Joins the groups' tables: by `keys`, in the order in which their values appear, and then by layer."""
    if len(parts) == 1:
        return parts[0]
    return pd.concat(parts, ignore_index=True).sort_values(
        [*keys, "layer"],
        kind="stable",
        key=lambda column: column if column.name == "layer" else pd.Series(column.factorize()[0]),
        ignore_index=True,
    )


def recurrent_note(config: ModelConfig, more: str = "") -> list[str]:
    """Says how the scores of heads are taken where a layer has no softmax, and which layers have no heads."""
    with_pattern = UNITS["pattern"].layers_in(config)
    notes = left_out([at for at in range(config.layers) if at not in with_pattern], "heads with a pattern")
    if layers := [at for at, own in enumerate(config.each_layer) if own.mixer in RECURRENT_MIXERS]:
        notes.append(
            f"{named_layers(layers, 'is', 'are')} recurrent. A head's attention there is the size of each "
            "weight in its unrolled recurrence, as a share of their sum. What it reads at a token has passed "
            f"through a short convolution, and so holds the tokens just before it too.{more}"
        )
    return notes
