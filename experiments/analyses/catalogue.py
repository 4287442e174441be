"""The measures that a config or `--measures` can name, and the labels of their numbers."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from importlib import import_module
from typing import Any

import numpy as np

from ...metrics.statistics.intervals import mean_draws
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
    "mean_test_accuracy": Label("mean accuracy over the tests", "share", SHARE, better=1),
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


def _by_example(value: Any, measure: str) -> np.ndarray:
    is_list = isinstance(value, list) and all(np.ndim(each) == 0 for each in value)
    if is_list or isinstance(value, int | float) or hasattr(value, "dtype"):
        array = np.asarray(value)
        if array.size and array.squeeze().ndim <= 1 and np.can_cast(array.dtype, float):
            return array.astype(float).ravel()
    given = f"an array of shape {np.shape(value)}" if getattr(value, "ndim", 0) else f"{value!r:.40}"
    raise HeadwiseError(
        f"the measure {measure} must return a number, one number for each example, or a dict of those; "
        f"not {given}"
    )


def _own_measure(function: Own) -> Measure:
    """`function(model, texts)` returns a value, which gets the function's name, or values by name.

    A value is a number; or one for each example, whose mean then has an interval over the examples.
    """

    def read(model: Decoder, material: Material) -> Reading:
        result = function(model, material.sequences.copy())
        by_name = result if isinstance(result, Mapping) else {function.name: result}
        values = {str(name): _by_example(value, function.name) for name, value in by_name.items()}
        with np.errstate(invalid="ignore"):  # a value that is not finite, which leaves no interval
            draws = {name: mean_draws(each, material.seed) for name, each in values.items() if len(each) > 1}
            means = {name: each.mean() for name, each in values.items()}
        return Reading(means, draws={name: each.tolist() for name, each in draws.items()})

    return Measure(f"own-{function!r}", read, is_own=True)
