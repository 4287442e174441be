"""Reads measures from a model, keeps each reading so that a run resumes, and joins their numbers."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, TypeVar

from ...models.decoder import Decoder
from ...weights.files.checksums import digest
from ..runs.parts import Parts
from .catalogue import is_built_in
from .measure import Material, Measure, Reading

T = TypeVar("T")

# The columns that tables of runs and of steps have of their own.
_TAKEN = frozenset(
    (
        *("arm", "seed", "step", "tokens", "epochs", "learning_rate", "model", "revision", "part"),
        *("loss", "perplexity", "accuracy", "train_loss", "gradient_norm", "balance_loss", "z_loss"),
        *("teacher_kl", "lowest_load", "highest_load", "tokens_to_target", "reached_target", "learned"),
    )
)
RENAMED = "own_"


def read_measures(
    measures: Sequence[Measure],
    load: Callable[[], Decoder],
    material: Material,
    parts: Parts | None = None,
    model_key: str = "",
) -> Reading:
    """Returns all that the measures find in one model, which loads only if a reading is not stored.

    Each reading is kept apart in `parts`, under `model_key`, so that more measures can be added later.
    """
    model, stored = cache(load), []
    for measure in measures:

        def read(measure: Measure = measure) -> dict[str, Any]:
            return measure.read(model(), material).to_json()

        stored.append(parts.remember(_key(model_key, measure), read) if parts else read())
    return _joined(measures, stored)


def stored_reading(measures: Sequence[Measure], parts: Parts, model_key: str) -> Reading | None:
    """Returns what `read_measures` would, if it has stored every reading."""
    stored = [parts.recall(_key(model_key, measure)) for measure in measures]
    return None if None in stored else _joined(measures, stored)


def _key(model_key: str, measure: Measure) -> str:
    return f"{model_key}-{digest([measure.key, measure.version])[:16]}"


def _joined(measures: Sequence[Measure], stored: Sequence[Any]) -> Reading:
    readings = list(map(Reading.from_json, stored))
    return Reading(
        as_columns([(measure, each.numbers) for measure, each in zip(measures, readings, strict=True)]),
        {name: table for each in readings for name, table in each.tables.items()},
        as_columns(
            [
                (measure, {name: each.draws.get(name, []) for name in each.numbers})
                for measure, each in zip(measures, readings, strict=True)
            ]
        ),
    )


def is_taken(name: str) -> bool:
    return name in _TAKEN or is_built_in(name)


def as_columns(readings: list[tuple[Measure, Mapping[str, T]]]) -> dict[str, T]:
    """Joins several measures' numbers. One of the user's whose name is taken gets `own_` in front."""
    columns: dict[str, T] = {}
    for measure, numbers in sorted(readings, key=lambda each: each[0].is_own):
        for name, value in numbers.items():
            while measure.is_own and (name in columns or is_taken(name)):
                name = RENAMED + name
            columns[name] = value
    return columns
