"""Trains one model to the end, from its start or from its last checkpoint."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from ...metrics.engine.batching import Progress
from ...models.config import ModelConfig
from ...models.decoder import Decoder, parameter_values, with_parameters
from ...models.devices.placement import fetch
from ...models.errors import HeadwiseError
from ...weights.files.hosts import on_first
from ...weights.files.interrupts import HeldSignal, held_signals
from ..measures.measure import Material, Measure
from .checkpoints import Checkpoints, read_checkpoint, write_trained
from .curves import MEASURED, Row, flat_row
from .data.base import Batch, Data, Samples
from .distillation import Teacher
from .evaluation import evaluate
from .settings import TrainingSettings
from .step import State, Step, Values, first_state, language_step, schedule

# The `step` reached, the `rows` of the learning curve, and the `figures` of the steps since the last row.
Log = dict[str, Any]

_STEPS_BETWEEN_CHECKS = 20  # reading a loss makes the host wait for the device
_SECONDS_BETWEEN_CHECKPOINTS = 120
_RUNAWAY_BITS = 1000  # beyond this, a perplexity is infinite too


class Diverged(HeadwiseError):
    """The loss or the gradient is NaN or infinite."""


class Watch(NamedTuple):
    """How a run is looked at while it trains."""

    measures: Sequence[Measure]
    material: Material
    kept_in: str  # the folder, within the run's, for the models that `keep_every` keeps
    report: Callable[[dict[str, float]], None]  # gets each row of the learning curve


class Trained(NamedTuple):
    model: Decoder
    rows: list[Row]


@dataclass(frozen=True)
class Training:
    config: ModelConfig
    settings: TrainingSettings
    data: Data
    seed: int
    rate: float
    checkpoints: Checkpoints
    mesh: Mesh | None
    watch: Watch
    teacher: Teacher | None = None

    def run(self, start: Callable[[], Decoder], name: str, progress: Progress | None) -> Trained:
        """Saves the model in the run's folder as `name`.

        On Ctrl-C or SIGTERM it saves a checkpoint, and then lets the signal take its course.
        """
        with self._naming_the_checkpoint():
            if not self.settings.steps:
                rows = [self._record(0, parameter_values(model := start()), [])]
                self._save_model(model, name)
                return Trained(model, rows)
            state, log = self.begin(start)
            while True:  # again only if the program's own handler lets it go on after a signal
                with held_signals() as signal:
                    state = self._take_steps(state, log, signal, progress)
                    if trained := self.end(state, log, name, signal):
                        return trained

    @contextmanager
    def _naming_the_checkpoint(self) -> Iterator[None]:
        try:
            yield
        except (HeadwiseError, OSError) as error:
            if (latest := self.checkpoints.latest()) is None or f"checkpoint {latest}" in str(error):
                raise
            kind = Diverged if isinstance(error, Diverged) else HeadwiseError
            raise kind(f"{error}. The last good checkpoint is {latest}") from error
        except BaseException as error:
            if not isinstance(error, Exception) and (latest := self.checkpoints.latest()):  # an interrupt
                error.add_note(f"the last checkpoint is {latest}")
            raise

    def begin(self, start: Callable[[], Decoder]) -> tuple[State, Log]:
        """Returns the last checkpoint, or else the state at step 0."""
        on_first(self.checkpoints.clear_drafts)
        if latest := on_first(self.checkpoints.latest):
            return read_checkpoint(latest, self.config, self.settings, self.mesh)
        values = parameter_values(start())
        log = {"step": 0, "rows": [self._record(0, values, [])], "figures": []}
        return first_state(values, self.settings), log

    def end(self, state: State, log: Log, name: str, signal: HeldSignal) -> Trained | None:
        """Saves the finished model; or after a signal a checkpoint, and then returns None."""
        if signal.has_reached_any_process():
            return self._save_checkpoint(state, log)
        self._save_model(model := with_parameters(self.config, state.values), name)
        if signal.has_reached_any_process():  # the caller will not get to store the rows
            self._save_checkpoint(state, log)
        return Trained(model, log["rows"])

    def inputs(self, step: int) -> tuple[Batch, np.ndarray]:
        """Returns the micro-batches and the rate of a step, which counts from 1."""
        settings = self.settings
        batch = self.data.training_batch(self.seed, step - 1, settings.sequences)
        stacked = jax.tree.map(lambda each: each.reshape(settings.accumulate, settings.batch, -1), batch)
        return stacked, self._rates[step - 1]

    def compiled_step(self, *, together: bool = False) -> tuple[Step, list[Values]]:
        """Returns the step, and what it takes after the `inputs`: any teacher's weights."""
        teacher = self.teacher
        step = language_step(
            self.config, self.settings, self.data.bos, together=together, teacher=teacher and teacher.config
        )
        return step, [teacher.load()] if teacher else []

    def _take_steps(self, state: State, log: Log, signal: HeldSignal, progress: Progress | None) -> State:
        """Trains to the end, or until a signal arrives. Keeps `log` up to date with the state."""
        advance, fixed = self.compiled_step()
        waiting, clock = [], CheckpointClock(self.settings)
        for step in range(log["step"] + 1, self.settings.steps + 1):
            state, figures = advance(state, *self.inputs(step), *fixed)
            waiting.append(figures)
            if not self.pauses_at(step, signal):
                continue
            saves, stops = clock.is_due(step), signal.has_reached_any_process()
            self.review(step, np.array(fetch(waiting)), lambda now=state: now, log, saves=saves, stops=stops)
            waiting.clear()
            if stops:
                break
            if saves:
                clock.restart()
            if progress is not None:
                progress(step / self.settings.steps)
        return state

    def pauses_at(self, step: int, signal: HeldSignal) -> bool:
        """Whether the host looks at the run. Several hosts can agree to stop only where all do."""
        return (
            self._has_row(step)
            or _falls_on(step, self.settings.checkpoint_every)
            or step % _STEPS_BETWEEN_CHECKS == 0
            or (jax.process_count() == 1 and signal.number != 0)
        )

    def review(
        self,
        step: int,
        figures: np.ndarray,
        state: Callable[[], State],
        log: Log,
        *,
        saves: bool,
        stops: bool,
    ) -> None:
        """Adds the `figures` of the steps up to `step` to the log, and evaluates and saves what is due."""
        log["figures"] += _check_finite(figures.tolist(), step)
        log["step"] = step
        if self._has_row(step):
            log |= {"rows": [*log["rows"], self._record(step, state().values, log["figures"])], "figures": []}
        elif saves or stops:
            self._row(step, state().values, log["figures"])  # a checkpoint must be good too
        if saves and not stops:
            self._save_checkpoint(state(), log)

    def _has_row(self, step: int) -> bool:
        settings = self.settings
        intervals = (
            settings.evaluate_every or max(settings.steps // 10, 1),
            settings.measure_every,
            settings.keep_every,
        )
        return step == settings.steps or any(_falls_on(step, every) for every in intervals)

    @cached_property
    def _rates(self) -> np.ndarray:
        return schedule(self.settings, self.rate)

    @cached_property
    def _samples(self) -> Samples:
        return self.data.held_out("test")

    def _record(self, step: int, values: Values, figures: list[list[float]]) -> Row:
        """Returns a row with the measures that are due, reports it, and keeps the model if that is due."""
        settings, watch, row = self.settings, self.watch, self._row(step, values, figures)
        is_last = step == settings.steps
        if watch.measures and (is_last or _falls_on(step, settings.measure_every or 1)):
            model = with_parameters(self.config, values)
            row[MEASURED] = {
                each.key: {
                    name: float(value) for name, value in each.read(model, watch.material).numbers.items()
                }
                for each in watch.measures
            }
        if settings.keep_every and (is_last or _falls_on(step, settings.keep_every)):
            self._save_model(with_parameters(self.config, values), f"{watch.kept_in}/step-{step}")
        watch.report(flat_row(row, watch.measures))
        return row

    def _row(self, step: int, values: Values, figures: list[list[float]]) -> Row:
        """Returns a row of the learning curve: the held-out loss now, and the means of `figures`."""
        settings, data = self.settings, self.data
        held_out = evaluate(self.config, values, data, self._samples, settings.batch)
        _check_finite([[held_out.losses.mean() if held_out.losses.max() < _RUNAWAY_BITS else np.inf]], step)
        loss, balance, z, *divergence, norm = np.mean(figures, axis=0).tolist() if figures else [np.nan] * 5
        row = {
            "step": step,
            "tokens": step * settings.sequences * data.length,
            "epochs": data.epochs(step * settings.sequences),
            "learning_rate": self._rates[step - 1].item() if step and not settings.has_own_rate else np.nan,
            "train_loss": loss,
            "loss": held_out.losses.mean().item(),
            "accuracy": held_out.accuracy,
            "gradient_norm": norm,
        }
        if self.config.sparse_layers:
            row |= {"balance_loss": balance, "z_loss": z}
        if self.teacher:
            row["teacher_kl"] = divergence[0]
        return row

    def _save_checkpoint(self, state: State, log: Log) -> None:
        model = with_parameters(self.config, state.values)
        self.checkpoints.save(model, state.optimiser, self.settings, log, self.data)

    def _save_model(self, model: Decoder, name: str) -> None:
        with self.checkpoints.folder.create_folder(name) as draft:
            write_trained(model, self.data, draft)


class CheckpointClock:
    """Says when a checkpoint is due: every so many steps if the settings say so, and otherwise by time."""

    def __init__(self, settings: TrainingSettings) -> None:
        self._every = settings.checkpoint_every
        self.restart()

    def restart(self) -> None:
        self._since = time.monotonic()

    def is_due(self, step: int) -> bool:
        if self._every:
            return _falls_on(step, self._every)
        return on_first(lambda: time.monotonic() - self._since > _SECONDS_BETWEEN_CHECKPOINTS)


def _falls_on(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0


def _check_finite(figures: list[list[float]], last_step: int) -> list[list[float]]:
    if not (finite := np.isfinite(figures).all(1)).all():
        step = last_step - len(figures) + 1 + finite.argmin()
        raise Diverged(
            f"the loss or its gradient became NaN or infinite at step {step}; lower training.learning_rate"
        )
    return figures
