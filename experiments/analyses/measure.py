"""What an analysis exports as `MEASURE`, so that `train`, `study` and `track` can name it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import pandas as pd
from jaxtyping import Int
from matplotlib.figure import Figure

from ...metrics.causal.patching.pairs import PromptPair
from ...models.config import ModelConfig
from ...models.decoder import Decoder
from ..inputs.minimal_pairs import MinimalPairs
from ..inputs.prompt_pairs import PromptPairs, read_pairs
from ..inputs.stimuli import Stimuli
from ..report.section import Section
from ..runs.result import Tables
from .corpus import Corpus


class Material(NamedTuple):
    """What a model is measured on."""

    corpus: Corpus  # the openings of texts, for measures by length
    sequences: Int[np.ndarray, "text position"]  # whole held-out sequences, without their BOS
    stimuli: Callable[[], Stimuli]  # garden paths that the model can read
    layer: int  # the one that is ablated
    seed: int
    minimal_pairs: Callable[[], MinimalPairs]  # that the model can read
    prompt_pairs: Callable[[], PromptPairs | list[PromptPair]] = partial(read_pairs, None)  # likewise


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


class Label(NamedTuple):
    """One of a measure's numbers, in words for a reader."""

    title: str = ""  # without one, the number goes by its name
    unit: str = ""
    bounds: tuple[float, float] = (-math.inf, math.inf)  # the least and the most that it can be
    better: int = 0  # 1 if more is better, −1 if less is
    figure: str = ""  # the name of its figure in a study's report, if that is not the number's
    in_table: bool = False  # whether a study's short table always shows it
    in_finding: bool = False  # likewise, a study's finding
    is_yes_or_no: bool = False  # whether a run has 0 or 1, so that the mean is a share of seeds

    @property
    def heading(self) -> str:
        return f"{self.title} ({self.unit})" if self.unit else self.title


SHARE, POSITIVE = (0, 1), (0, math.inf)


class Arms(Protocol):
    """A study's results, from which a measure makes its sections of the report."""

    tables: Tables  # a measure's own tables have `arm` and `seed` in front
    several_seeds: bool

    def between(self, name: str, heading: str, text: str = "") -> Section:
        """Compares the arms in one number."""
        ...

    def means(self, headings: Mapping[str, str]) -> pd.DataFrame:
        """Returns each arm's mean, with its interval, for those numbers in `headings` that were measured."""
        ...

    def styles(self) -> dict[str, dict[str, Any]]:
        """Returns how each arm is drawn."""
        ...

    def ratio_by_length(self, rows: pd.DataFrame, column: str, ylabel: str) -> Figure: ...


@dataclass(frozen=True, eq=False)
class Measure:
    key: str  # its name, to which a run adds any settings that change the readings
    read: Callable[[Decoder, Material], Reading]
    check: Callable[[ModelConfig, Material], object] = lambda *_: None  # refuses before any long work
    labels: Mapping[str, Label] = field(default_factory=dict)  # by number; a name may be a glob
    sections: Callable[[Arms], Sequence[Section]] | None = None  # None compares the arms in each number
    notes: Callable[[Tables], list[str]] = lambda _: []  # on a study's tables
    ablates: bool = False  # whether it uses `Material.layer`
    version: int = 4  # raise it with a correction, so that stored readings are made again
    is_own: bool = False  # whether it is the user's function
