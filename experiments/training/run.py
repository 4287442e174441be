"""One run in the training loop: its batches, its learning curve, and what it saves."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from ...models.decoder import Decoder, parameter_values, with_parameters
from ...models.errors import HeadwiseError
from ...weights.files.hosts import on_first
from ...weights.files.interrupts import HeldSignal
from ..analyses.measure import Material, Measure
from ..runs.folder import RunFolder
from .checkpoints import KEPT, Checkpoints, read_checkpoint, write_trained
from .curves import Row, flat_row, measured
from .data.base import Batch, Samples
from .evaluation import evaluate
from .optimisers import schedule
from .recipe import Recipe
from .step import State, Values, first_state

_RUNAWAY_BITS = 1000  # beyond this, a perplexity is infinite too


class Diverged(HeadwiseError):
    """The loss or the gradient is NaN or infinite."""


def model_folder(path: str) -> str:
    """Returns where the finished model of the run at `path` lies, within the run folder."""
    return f"models/{path}" if path else "model"


@dataclass(eq=False)
class TrainingRun:
    recipe: Recipe
    folder: RunFolder
    mesh: Mesh | None
    measures: Sequence[Measure]  # those that are read while it trains
    material: Material
    seed: int
    rate: float
    report: Callable[[dict[str, float]], None]  # gets each row of the learning curve
    path: str = ""  # among the folder's runs, if there are several

    def __post_init__(self) -> None:
        self.checkpoints = Checkpoints(self.folder, self.path)
        # The `step` reached, the `rows` of the curve, and the `figures` of the steps since the last row.
        self.log: dict[str, Any] = {"step": 0, "rows": [], "figures": []}
        self.state: Callable[[], State]  # gives the weights and the optimiser's state at that step
        self.model: Decoder | None = None  # once it is finished and saved
        self.diverged: Diverged | None = None

    def begin(self) -> None:
        """Takes up the last checkpoint, or else starts at step 0."""
        config, settings = self.recipe.config, self.recipe.settings
        on_first(self.checkpoints.clear_drafts)
        if latest := on_first(self.checkpoints.latest):
            state, self.log = read_checkpoint(latest, config, settings, self.mesh)
        else:
            values = parameter_values(self.recipe.first_weights(self.seed, self.folder, self.mesh))
            with self._noting_divergence():
                self._record(0, values)
                if not settings.steps:  # it needs no optimiser, nor the memory for one
                    self.model = self._save(values, model_folder(self.path))
            if self.model or self.diverged:
                return
            state = first_state(values, settings)
        self.state = lambda: state

    def inputs(self, step: int) -> tuple[Batch, np.ndarray]:
        """Returns the micro-batches and the rate of a step, which counts from 1."""
        settings = self.recipe.settings
        batch = self.recipe.data.training_batch(self.seed, step - 1, settings.sequences)
        stacked = jax.tree.map(lambda each: each.reshape(settings.accumulate, settings.batch, -1), batch)
        return stacked, self._rates[step - 1]

    def has_row(self, step: int) -> bool:
        settings = self.recipe.settings
        evaluate_every = settings.evaluate_every or max(settings.steps // 10, 1)
        intervals = (evaluate_every, settings.measure_every, settings.keep_every)
        return step == settings.steps or any(falls_on(step, every) for every in intervals)

    def review(
        self, step: int, state: Callable[[], State], figures: np.ndarray, saves: bool, stops: bool
    ) -> None:
        """Adds the `figures` of the steps up to `step` to the log, and evaluates and saves what is due."""
        with self._noting_divergence():
            self.log["figures"] += _check_finite(figures.tolist(), step)
            self.log["step"], self.state = step, state
            if self.has_row(step):
                self._record(step, state().values)
            elif saves or stops:
                self._row(step, state().values)  # a checkpoint must be good too
            if saves and not stops:
                self._save_checkpoint()

    def end(self, signal: HeldSignal) -> None:
        """Saves the finished model, or after a signal a checkpoint."""
        if not signal.has_reached_any_process():
            self.model = self._save(self.state().values, model_folder(self.path))
        if signal.has_reached_any_process():  # even with the model saved, the caller will not store the rows
            self._save_checkpoint()
        if self.model:
            del self.state  # which frees the optimiser's memory

    @contextmanager
    def _noting_divergence(self) -> Iterator[None]:
        try:
            yield
        except Diverged as error:
            self.diverged = error

    @cached_property
    def _rates(self) -> np.ndarray:
        return schedule(self.recipe.settings, self.rate)

    @cached_property
    def _samples(self) -> Samples:
        return self.recipe.data.held_out("test")

    def _record(self, step: int, values: Values) -> None:
        """Adds a row with the measures that are due, reports it, and keeps the model if that is due."""
        settings, row = self.recipe.settings, self._row(step, values)
        is_last = step == settings.steps
        if self.measures and (is_last or falls_on(step, settings.measure_every or 1)):
            row |= measured(self.measures, with_parameters(self.recipe.config, values), self.material)
        if settings.keep_every and (is_last or falls_on(step, settings.keep_every)):
            self._save(values, f"{PurePosixPath(KEPT, self.path)}/step-{step}")
        self.report(flat_row(row, self.measures))
        self.log |= {"rows": [*self.log["rows"], row], "figures": []}

    def _row(self, step: int, values: Values) -> Row:
        """Returns a row of the learning curve: the held-out loss now, and the means since the last row."""
        config, settings, data = self.recipe.config, self.recipe.settings, self.recipe.data
        held_out, figures = evaluate(config, values, data, self._samples, settings.batch), self.log["figures"]
        _check_finite([[held_out.loss if held_out.losses.max() < _RUNAWAY_BITS else np.inf]], step)
        loss, balance, z, *divergence, norm = np.mean(figures, axis=0).tolist() if figures else [np.nan] * 5
        row = {
            "step": step,
            "tokens": step * settings.sequences * data.length,
            "epochs": data.epochs(step * settings.sequences),
            "learning_rate": self._rates[step - 1].item()
            if step and self.recipe.follows_the_schedule
            else np.nan,
            "train_loss": loss,
            "loss": held_out.loss,
            "accuracy": held_out.accuracy,
            "gradient_norm": norm,
        }
        if config.sparse_layers:
            row |= {"balance_loss": balance, "z_loss": z}
        if self.recipe.teacher:
            row["teacher_kl"] = divergence[0]
        return row

    def _save_checkpoint(self) -> None:
        recipe, (values, optimiser) = self.recipe, self.state()
        model = with_parameters(recipe.config, values)
        self.checkpoints.save(model, optimiser, recipe.settings, self.log, recipe.data)

    def _save(self, values: Values, name: str) -> Decoder:
        with self.folder.create_folder(name) as draft:
            write_trained(model := with_parameters(self.recipe.config, values), self.recipe.data, draft)
        return model


def falls_on(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0


def _check_finite(figures: list[list[float]], last_step: int) -> list[list[float]]:
    if not (finite := np.isfinite(figures).all(1)).all():
        step = last_step - len(figures) + 1 + finite.argmin()
        raise Diverged(
            f"the loss or its gradient became NaN or infinite at step {step}; lower training.learning_rate"
        )
    return figures
