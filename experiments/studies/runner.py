"""The one runner: every arm gets the same learning-rate search and the same seeds."""

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import pandas as pd

from ...metrics.engine.batching import Progress
from ...models.errors import HeadwiseError
from ..runs.job import Job
from ..runs.result import stacked
from ..training.loop import Diverged

MEASURES_VERSION = 2


@dataclass(frozen=True)
class Outcome:
    """What one training run showed."""

    validation_loss: float = math.nan  # NaN if it diverged
    measures: dict[str, float] = field(default_factory=dict)
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    draws: dict[str, list[float]] = field(default_factory=dict)  # bootstrap draws of measures, over texts
    # Raised whenever a measure's method is corrected, so that stored outcomes are measured again.
    version: int = MEASURES_VERSION


class Trial(NamedTuple):
    arm: str
    seed: int
    rate: float

    @property
    def path(self) -> str:
        return f"{self.arm}/seed-{self.seed}-rate-{self.rate}"

    @property
    def key(self) -> str:
        """The trial's name among the stored parts."""
        return f"{hashlib.sha256(self.arm.encode()).hexdigest()[:16]}-{self.seed}-{self.rate}"


class Runs(NamedTuple):
    chosen: dict[Trial, Outcome]  # each arm's seeds, at its best rate
    searched: dict[Trial, Outcome]  # each arm's first seed, at every rate

    def table(self) -> pd.DataFrame:
        return pd.DataFrame(_keys(trial) | outcome.measures for trial, outcome in self.chosen.items())

    def search_table(self) -> pd.DataFrame:
        return pd.DataFrame(
            _keys(trial) | {"validation_loss": outcome.validation_loss, "chosen": trial in self.chosen}
            for trial, outcome in self.searched.items()
        )

    def stacked(self) -> dict[str, pd.DataFrame]:
        """Returns the runs' own tables, each with `arm` and `seed` in front."""
        parts: dict[str, dict[tuple[str, int], pd.DataFrame]] = {}
        for trial, outcome in self.chosen.items():
            for name, table in outcome.tables.items():
                parts.setdefault(name, {})[trial.arm, trial.seed] = table
        return {name: stacked(tables, ["arm", "seed"]) for name, tables in parts.items()}


def _keys(trial: Trial) -> dict[str, Any]:
    return {"arm": trial.arm, "seed": trial.seed, "learning_rate": trial.rate}


Train = Callable[[Trial, Progress | None], Outcome]


def _encoded(compute: Callable[[], Outcome]) -> dict[str, Any]:
    try:
        outcome = compute()
    except Diverged:
        outcome = Outcome()
    tables = {
        name: {
            column: (str(cells.dtype), cells.astype(object).where(cells.notna(), None).tolist())
            for column, cells in table.items()
        }
        for name, table in outcome.tables.items()
    }
    return vars(outcome) | {"tables": tables}


def _decoded(stored: dict[str, Any]) -> Outcome:
    tables = {
        name: pd.DataFrame(
            {column: pd.Series(cells, dtype=dtype) for column, (dtype, cells) in table.items()}
        )
        for name, table in stored["tables"].items()
    }
    return Outcome(
        stored["validation_loss"], stored["measures"], tables, stored["draws"], stored.get("version", 1)
    )


def run_arms(
    name: str,
    arms: Sequence[str],
    seeds: Sequence[int],
    rates: Sequence[float],
    train: Train,
    job: Job,
    *,
    label: str | None = None,
    measure_again: Callable[[Trial, Outcome], Outcome] | None = None,
) -> Runs:
    """Trains every arm. The first seed tries every rate, and the others take the best on validation.

    `name` is that of the stored parts, and `label` that of the progress bar. `measure_again` brings up to
    date an outcome that an earlier release stored.
    """
    parts, runs = job.storage().parts(name), Runs({}, {})
    total, done = len(arms) * (len(rates) + len(seeds) - 1), 0
    with job.stage(label or name) as advance:

        def run(trial: Trial) -> Outcome:
            nonlocal done

            def progress(share: float) -> None:
                if advance is not None:
                    advance((done + 0.99 * share) / total)

            outcome = _decoded(parts.remember(trial.key, partial(_encoded, partial(train, trial, progress))))
            done += 1
            if advance is not None:
                advance(done / total)
            return outcome

        for arm in arms:
            tried = {trial: run(trial) for trial in (Trial(arm, seeds[0], rate) for rate in rates)}
            runs.searched.update(tried)
            if not (usable := [trial for trial in tried if tried[trial].measures]):
                raise HeadwiseError(
                    f"arm {arm}: the loss became NaN or infinite at every learning rate; try lower ones"
                )
            best = min(usable, key=lambda trial: tried[trial].validation_loss)
            runs.chosen[best] = tried[best]
            runs.chosen.update(
                {trial: run(trial) for trial in (best._replace(seed=seed) for seed in seeds[1:])}
            )
    for trial, outcome in runs.chosen.items():
        if measure_again and outcome.measures and outcome.version < MEASURES_VERSION:
            compute = partial(_encoded, partial(measure_again, trial, outcome))
            runs.chosen[trial] = _decoded(parts.remember(trial.key, compute, stale=True))
    return runs
