"""One training run of a study, what it showed, and what a kind of study must do with it."""

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import pandas as pd

from ..analyses.measure import Reading

# Raised whenever a run's own evaluation is corrected, so that it is made again from the saved model.
MEASURES_VERSION = 4


def name_key(name: str) -> str:
    return hashlib.sha256(name.encode()).hexdigest()[:16]


class Trial(NamedTuple):
    arm: str
    seed: int
    rate: float
    sources: tuple["Trial", ...] = ()  # of a control: the baseline's run, and the one whose loss it gets

    @property
    def path(self) -> str:
        return f"{self.arm}/seed-{self.seed}-rate-{self.rate}"

    @property
    def key(self) -> str:
        """The trial's name among the stored parts."""
        name = "\n".join([self.arm, *(each.key for each in self.sources)])
        return f"{name_key(name)}-{self.seed}-{self.rate}"

    @property
    def columns(self) -> dict[str, Any]:
        return {"arm": self.arm, "seed": self.seed, "learning_rate": self.rate}


@dataclass(frozen=True)
class Outcome:
    """What one training run showed. One that diverged or crashed has no measures."""

    validation_loss: float = math.nan
    measures: dict[str, float] = field(default_factory=dict)
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    draws: dict[str, list[float]] = field(default_factory=dict)  # bootstrap draws of measures, over texts
    version: int = MEASURES_VERSION
    crash: str = ""  # the error that stopped its arm. It is never stored, so the next command tries again

    def to_json(self) -> dict[str, Any]:
        stored = Reading(self.measures, self.tables, self.draws).to_json()
        return stored | {"validation_loss": self.validation_loss, "version": self.version}

    @staticmethod
    def from_json(stored: Mapping[str, Any]) -> "Outcome":
        reading, version = Reading.from_json(stored), stored["version"]
        return Outcome(stored["validation_loss"], reading.numbers, reading.tables, reading.draws, version)


class Watcher(NamedTuple):
    advance: Callable[[float], None]  # takes the share that is done of the trials being computed
    log: Callable[[Trial, dict[str, float]], None]  # takes a row of a learning curve


class Work(Protocol):
    """A trial that is not `measured` needs only its validation loss, as in a search for the rate."""

    def stored(self, trials: Sequence[Trial], *, measured: bool) -> dict[Trial, Outcome]:
        """Returns the outcomes of those trials that are finished."""
        ...

    def compute(self, trials: Sequence[Trial], watcher: Watcher, *, measured: bool) -> None:
        """Finishes trials of one arm, and stores them. It may run in another process."""
