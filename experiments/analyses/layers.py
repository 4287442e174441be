"""Leaves out the layers for which a measure has no meaning, and says so."""

from collections.abc import Callable, Sequence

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
