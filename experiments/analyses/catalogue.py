"""The measures that a config or `--measures` can name, and the labels of their numbers."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from importlib import import_module

import numpy as np

from ...models.decoder import Decoder
from ...models.errors import HeadwiseError
from ...models.own_code import Own
from ..inputs.minimal_pairs import MinimalPairs
from . import MEASURE_NAMES
from .measure import POSITIVE, SHARE, Label, Material, Measure, Reading
from .minimal_pairs.measure import measure_on

MEASURES: dict[str, Measure] = {
    name: import_module(f".{name}.measure", __package__).MEASURE for name in MEASURE_NAMES
}
# The first are the numbers that training itself gives.
_LABELS = {
    "loss": Label("held-out loss", "bits per token", POSITIVE, better=-1),
    "bits_per_byte": Label("held-out loss per byte", "bits per byte", POSITIVE, better=-1),
    "perplexity": Label(bounds=(1, math.inf), better=-1),
    "accuracy": Label("accuracy", "share", SHARE, better=1),
    "tokens_to_target": Label("tokens to the target loss", "tokens", POSITIVE, -1, figure="time-to-learn"),
    **dict.fromkeys(("lowest_load", "highest_load"), Label(bounds=POSITIVE)),
    **{name: label for measure in MEASURES.values() for name, label in measure.labels.items()},
}


def _listed(name: str) -> Label | None:
    return _LABELS.get(name) or next((_LABELS[each] for each in _LABELS if fnmatchcase(name, each)), None)


def is_built_in(name: str) -> bool:
    return _listed(name) is not None


def described(name: str) -> Label:
    """The user's own numbers keep their names, and nothing else is known of them."""
    found = _listed(name) or Label()
    return found._replace(title=found.title or name)


def unit(name: str) -> str:
    """Returns the unit in brackets after a space, or nothing if it is unknown."""
    return f" ({known})" if (known := described(name).unit) else ""


def label(name: str) -> str:
    return described(name).heading


def chosen_measures(
    entries: Sequence[str | Own], layer: int, pairs: MinimalPairs | None = None
) -> list[Measure]:
    """Returns the measures for a config's `measures`. Speed is not among them: it is of an architecture.

    `layer` is the one to ablate, and `pairs` are the user's own minimal pairs.
    """
    if pairs is not None and "minimal_pairs" not in entries:
        raise HeadwiseError("minimal pairs are given, but minimal_pairs is not among the measures; add it")
    built_in = MEASURES if pairs is None else MEASURES | {"minimal_pairs": measure_on(pairs)}
    named = [measure for name, measure in built_in.items() if name in entries]
    return [
        *(replace(each, key=f"{each.key}-{layer}") if each.ablates else each for each in named),
        *(_own_measure(each) for each in dict.fromkeys(entries) if isinstance(each, Own)),
    ]


def _own_measure(function: Own) -> Measure:
    """`function(model, texts)` returns a number, which gets the function's name, or numbers by name."""

    def read(model: Decoder, material: Material) -> Reading:
        result = function(model, material.sequences.copy())
        by_name = result if isinstance(result, Mapping) else {function.name: result}
        for value in by_name.values():
            is_array = hasattr(value, "dtype") and hasattr(value, "shape")
            if not (isinstance(value, int | float) or (is_array and value.size == 1)):
                given = f"an array of shape {value.shape}" if is_array else f"{value!r:.40}"
                raise HeadwiseError(
                    f"the measure {function.name} must return a number, or a dict of numbers, not {given}"
                )
        return Reading({str(name): float(np.asarray(value).item()) for name, value in by_name.items()})

    return Measure(f"own-{function!r}", read, is_own=True)
