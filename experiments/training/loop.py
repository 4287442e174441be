"""Trains one model to the end, from its start or from its last checkpoint."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from ...metrics.engine.batching import Progress
from ...models.budget import count_budget
from ...models.config import ModelConfig
from ...models.decoder import Decoder, parameter_values, with_parameters
from ...models.errors import HeadwiseError
from ...models.mesh import MeshSpec, make_mesh
from ...models.placement import fetch
from ...weights.hosts import on_first
from ...weights.interrupts import HeldSignal, held_signals
from ..runs.memory import mesh_sizes, require_memory, shard_parameters
from .checkpoints import Checkpoints, read_checkpoint, write_trained
from .data import Data, Samples
from .evaluation import evaluate
from .settings import TrainingSettings
from .step import State, first_state, language_step, schedule

_STEPS_BETWEEN_CHECKS = 20  # reading a loss makes the host wait for the device
_SECONDS_BETWEEN_CHECKPOINTS = 120
_RUNAWAY_BITS = 1000  # beyond this, a perplexity is infinite too


class Diverged(HeadwiseError):
    """The loss or the gradient is NaN or infinite."""


def training_mesh(spec: MeshSpec, configs: Sequence[ModelConfig]) -> Mesh | None:
    """Returns the mesh that `spec` names, or one that fits the weights, their gradient and two moments."""
    return make_mesh(spec, configs, 16 * max(count_budget(config).parameters for config in configs))


def require_training_memory(
    config: ModelConfig, settings: TrainingSettings, length: int, mesh: Mesh | None
) -> None:
    sizes = mesh_sizes(mesh)
    tokens = -(-settings.batch // sizes["data"]) * length
    hidden = config.experts.top_k * config.experts.width if config.experts else config.ffn_width
    layer = (
        6 * config.heads * config.head_size
        + 3 * config.heads * length
        + config.ffn_depth * (6 * config.width + 4 * hidden)
    )
    layers = layer + config.layers * config.width if settings.rematerialise else config.layers * layer
    weights = 4 * shard_parameters(config, sizes, over_data=settings.shard_state)
    state = 3 * weights if settings.steps else 0  # the gradient and two moments
    require_memory(
        weights=weights,
        working=state + 4 * tokens * (layers + 3 * config.vocab_size) // sizes["model"],  # one micro-batch
        rows=0,
        mesh=mesh,
        advice="use a smaller model, a smaller batch with more accumulation, or rematerialise",
    )


@dataclass(frozen=True)
class Training:
    config: ModelConfig
    settings: TrainingSettings
    data: Data
    seed: int
    rate: float
    checkpoints: Checkpoints
    mesh: Mesh | None

    def run(self, start: Callable[[], Decoder], name: str, progress: Progress | None) -> list[dict[str, Any]]:
        """Saves the model in the run's folder as `name`. Returns a row for each evaluation.

        On Ctrl-C or SIGTERM it saves a checkpoint, and then lets the signal take its course.
        """
        on_first(self.checkpoints.clear_drafts)
        try:
            return self._run(start, name, progress)
        except (HeadwiseError, OSError) as error:
            if (latest := self.checkpoints.latest()) is None or f"checkpoint {latest}" in str(error):
                raise
            kind = Diverged if isinstance(error, Diverged) else HeadwiseError
            raise kind(f"{error}. The last good checkpoint is {latest}") from error
        except BaseException as error:
            if not isinstance(error, Exception) and (latest := self.checkpoints.latest()):  # an interrupt
                error.add_note(f"the last checkpoint is {latest}")
            raise

    def _run(
        self, start: Callable[[], Decoder], name: str, progress: Progress | None
    ) -> list[dict[str, Any]]:
        if latest := on_first(self.checkpoints.latest):
            state, log = read_checkpoint(latest, self.settings, self.mesh)
        else:
            values = parameter_values(model := start())
            # `figures` are those of the steps since the last row.
            log = {"step": 0, "rows": [self._row(0, values, [])], "figures": []}
            if not self.settings.steps:
                self._save_model(model, name)
                return log["rows"]
            state = first_state(values, self.settings)

        while True:  # again only if the program's own handler lets it go on after a signal
            with held_signals() as signal:
                state = self._take_steps(state, log, signal, progress)
                if signal.has_reached_any_process():
                    self._save_checkpoint(state, log)
                    continue
                self._save_model(with_parameters(self.config, state.values), name)
                if signal.has_reached_any_process():  # the caller will not get to store the rows
                    self._save_checkpoint(state, log)
                return log["rows"]

    def _take_steps(
        self, state: State, log: dict[str, Any], signal: HeldSignal, progress: Progress | None
    ) -> State:
        """Trains to the end, or until a signal arrives. Keeps `log` up to date with the state."""
        settings, alone = self.settings, jax.process_count() == 1
        every = settings.evaluate_every or max(settings.steps // 10, 1)
        advance = language_step(self.config, settings, self.data.bos)
        waiting, saved = [], time.monotonic()
        for step in range(log["step"] + 1, settings.steps + 1):
            tokens = self.data.batch(self.seed, step - 1, settings.sequences).astype(np.int32)
            state, figures = advance(
                state, tokens.reshape(settings.accumulate, settings.batch, -1), self._rates[step - 1]
            )
            waiting.append(figures)
            evaluates = step % every == 0 or step == settings.steps
            saves = bool(settings.checkpoint_every and step % settings.checkpoint_every == 0)
            # Several processes can agree to stop only at a step at which all of them check.
            if not (evaluates or saves or step % _STEPS_BETWEEN_CHECKS == 0 or (alone and signal.number)):
                continue
            log["figures"] += _check_finite(np.array(fetch(waiting)).tolist(), step)
            log["step"] = step
            waiting.clear()
            saves |= not settings.checkpoint_every and on_first(partial(_is_due, saved))
            stops = signal.has_reached_any_process()
            if evaluates or saves or stops:
                row = self._row(step, state.values, log["figures"])  # a checkpoint must be good too
                if evaluates:
                    log |= {"rows": [*log["rows"], row], "figures": []}
            if stops:
                break
            if saves:
                self._save_checkpoint(state, log)
                saved = time.monotonic()
            if progress is not None:
                progress(step / settings.steps)
        return state

    @cached_property
    def _rates(self) -> np.ndarray:
        return schedule(self.settings, self.rate)

    @cached_property
    def _samples(self) -> Samples:
        return self.data.held_out("test")

    def _row(self, step: int, values: dict[str, Any], figures: list[list[float]]) -> dict[str, Any]:
        """Returns a row of the learning curve: the held-out loss now, and the means of `figures`."""
        settings, data = self.settings, self.data
        held_out = evaluate(self.config, values, data, self._samples, settings.batch)
        _check_finite([[held_out.losses.mean() if held_out.losses.max() < _RUNAWAY_BITS else np.inf]], step)
        loss, balance, z, norm = np.mean(figures, axis=0).tolist() if figures else [np.nan] * 4
        return {
            "step": step,
            "tokens": step * settings.sequences * data.length,
            "epochs": data.epochs(step * settings.sequences),
            "learning_rate": self._rates[step - 1].item() if step else np.nan,
            "train_loss": loss,
            "loss": held_out.losses.mean().item(),
            "accuracy": held_out.accuracy,
            "gradient_norm": norm,
        } | ({"balance_loss": balance, "z_loss": z} if self.config.sparse_layers else {})

    def _save_checkpoint(self, state: State, log: dict[str, Any]) -> None:
        model = with_parameters(self.config, state.values)
        self.checkpoints.save(log["step"], model, state.optimiser, log, self.data)

    def _save_model(self, model: Decoder, name: str) -> None:
        with self.checkpoints.folder.create_folder(name) as draft:
            write_trained(model, self.data, draft)


def _is_due(saved: float) -> bool:
    return time.monotonic() - saved > _SECONDS_BETWEEN_CHECKPOINTS


def _check_finite(figures: list[list[float]], last_step: int) -> list[list[float]]:
    if not (finite := np.isfinite(figures).all(1)).all():
        step = last_step - len(figures) + 1 + finite.argmin()
        raise Diverged(
            f"the loss or its gradient became NaN or infinite at step {step}; lower training.learning_rate"
        )
    return figures
