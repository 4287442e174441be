"""What a measure takes and gives, and how the user's own function becomes one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Int

from ...models.config import ModelConfig
from ...models.decoder import Decoder
from ...models.errors import HeadwiseError
from ...models.own_code import Own
from ..analyses.corpus import Corpus
from ..inputs.minimal_pairs import MinimalPairs
from ..inputs.stimuli import Stimuli
from .labels import is_built_in


class Material(NamedTuple):
    """What a model is measured on."""

    corpus: Corpus  # the openings of texts, for measures by length
    sequences: Int[np.ndarray, "text position"]  # whole held-out sequences, without their BOS
    stimuli: Callable[[], Stimuli]  # garden paths that the model can read
    layer: int  # the one that is ablated
    seed: int
    minimal_pairs: Callable[[], MinimalPairs]  # that the model can read


@dataclass(frozen=True)
class Reading:
    """What a measure found in one model."""

    numbers: dict[str, float] = field(default_factory=dict)
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    draws: dict[str, list[float]] = field(default_factory=dict)  # bootstrap draws of numbers, over texts

    def to_json(self) -> dict[str, Any]:
        tables = {
            name: {
                column: (str(cells.dtype), cells.astype(object).where(cells.notna(), None).tolist())
                for column, cells in table.items()
            }
            for name, table in self.tables.items()
        }
        numbers = {name: float(value) for name, value in self.numbers.items()}
        return {"measures": numbers, "tables": tables, "draws": self.draws}

    @staticmethod
    def from_json(stored: Mapping[str, Any]) -> "Reading":
        tables = {
            name: pd.DataFrame(
                {column: pd.Series(cells, dtype=dtype) for column, (dtype, cells) in table.items()}
            )
            for name, table in stored["tables"].items()
        }
        return Reading(stored["measures"], tables, stored["draws"])


class Measure(NamedTuple):
    key: str  # the same only for the same measure, under which its readings are stored
    read: Callable[[Decoder, Material], Reading]
    check: Callable[[ModelConfig, Material], object] = lambda *_: None  # refuses before any long work

    @property
    def is_own(self) -> bool:
        return self.key.startswith("own-")


def own_measure(function: Own) -> Measure:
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

    return Measure(f"own-{function!r}", read)


# The columns that tables of runs and of steps have of their own.
_TAKEN = frozenset(
    (
        *("arm", "seed", "step", "tokens", "epochs", "learning_rate", "model", "revision", "part"),
        *("loss", "perplexity", "accuracy", "train_loss", "gradient_norm", "balance_loss", "z_loss"),
        *("teacher_kl", "lowest_load", "highest_load", "tokens_to_target", "reached_target", "learned"),
    )
)


RENAMED = "own_"


def is_taken(name: str) -> bool:
    return name in _TAKEN or is_built_in(name)


def as_columns(readings: list[tuple[Measure, Mapping[str, float]]]) -> dict[str, float]:
    """Joins several measures' numbers. One of the user's whose name is taken gets `own_` in front."""
    columns: dict[str, float] = {}
    for measure, numbers in sorted(readings, key=lambda each: each[0].is_own):
        for name, value in numbers.items():
            while measure.is_own and (name in columns or is_taken(name)):
                name = RENAMED + name
            columns[name] = value
    return columns
