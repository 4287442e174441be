"""Trains one model to the end, from its start or from its last checkpoint."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from jax.sharding import Mesh

from ...metrics.batching import Progress
from ...models.budget import count_budget
from ...models.config import ModelConfig
from ...models.decoder import Decoder, parameter_values, with_parameters
from ...models.errors import HeadwiseError
from ...models.mesh import MeshSpec, make_mesh
from ...models.placement import fetch
from ...weights.hosts import on_first
from ..memory import mesh_sizes, require_memory, shard_parameters
from .checkpoints import Checkpoints, read_checkpoint, write_trained
from .data import Data
from .evaluation import evaluate
from .settings import TrainingSettings
from .step import first_state, language_step, schedule

_STEPS_BETWEEN_CHECKS = 20  # reading a loss makes the host wait for the device
_SECONDS_BETWEEN_CHECKPOINTS = 120
_RUNAWAY_BITS = 1000  # beyond this, a perplexity is infinite too


class Diverged(HeadwiseError):
    """The loss or the gradient is NaN or infinite."""


def training_mesh(spec: MeshSpec, configs: Sequence[ModelConfig]) -> Mesh | None:
    """By default, one on which the weights, their gradient and two moments fit."""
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
    require_memory(
        weights=weights,
        # The gradient and two moments, and the activations of one micro-batch.
        working=3 * weights * bool(settings.steps)
        + 4 * tokens * (layers + 3 * config.vocab_size) // sizes["model"],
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

    def run(
        self, start: Callable[[], Decoder], name: str, progress: Progress | None
    ) -> tuple[Decoder, list[dict[str, Any]]]:
        """Saves the model in the run's folder as `name`. Returns it, and a row for each evaluation."""
        on_first(self.checkpoints.clear_drafts)
        try:
            model, rows = self._run(start, progress)
            with self.checkpoints.folder.create_folder(name) as draft:
                write_trained(model, self.data, draft)
            return model, rows
        except (HeadwiseError, OSError) as error:
            if (latest := self.checkpoints.latest()) is None or str(latest) in str(error):
                raise
            kind = Diverged if isinstance(error, Diverged) else HeadwiseError
            raise kind(f"{error}. The last good checkpoint is {latest}") from error

    def _run(
        self, start: Callable[[], Decoder], progress: Progress | None
    ) -> tuple[Decoder, list[dict[str, Any]]]:
        config, settings, data = self.config, self.settings, self.data
        samples, rates = data.held_out("test"), schedule(settings, self.rate)
        every = settings.evaluate_every or max(settings.steps // 10, 1)

        def row(step: int, values: dict[str, Any], figures: list[list[float]]) -> dict[str, Any]:
            found = evaluate(config, values, data, samples, settings.batch)
            _check_finite([[found.losses.mean() if found.losses.max() < _RUNAWAY_BITS else np.inf]], step)
            loss, balance, z, norm = np.mean(figures, axis=0).tolist() if figures else [np.nan] * 4
            return {
                "step": step,
                "tokens": step * settings.sequences * data.length,
                "epochs": data.epochs(step * settings.sequences),
                "learning_rate": rates[step - 1].item() if step else np.nan,
                "train_loss": loss,
                "loss": found.losses.mean().item(),
                "accuracy": found.accuracy,
                "gradient_norm": norm,
            } | ({"balance_loss": balance, "z_loss": z} if config.sparse_layers else {})

        if latest := on_first(self.checkpoints.latest):
            state, log = read_checkpoint(latest, settings, self.mesh)
        else:
            values = parameter_values(model := start())
            # `figures` are those of the steps since the last row.
            log = {"step": 0, "rows": [row(0, values, [])], "figures": []}
            if not settings.steps:
                return model, log["rows"]
            state = first_state(values, settings)

        advance, waiting, saved = language_step(config, settings, data.bos), [], time.monotonic()
        for step in range(log["step"] + 1, settings.steps + 1):
            tokens = data.batch(self.seed, step - 1, settings.sequences).astype(np.int32)
            state, figures = advance(
                state, tokens.reshape(settings.accumulate, settings.batch, -1), rates[step - 1]
            )
            waiting.append(figures)
            evaluates = step % every == 0 or step == settings.steps
            saves = bool(settings.checkpoint_every and step % settings.checkpoint_every == 0)
            if not (evaluates or saves or step % _STEPS_BETWEEN_CHECKS == 0):
                continue
            log["figures"] += _check_finite(np.array(fetch(waiting)).tolist(), step)
            waiting.clear()
            saves |= not settings.checkpoint_every and on_first(partial(_is_due, saved))
            if evaluates or saves:
                latest_row = row(step, state.values, log["figures"])  # a checkpoint must be good too
                if evaluates:
                    log |= {"rows": [*log["rows"], latest_row], "figures": []}
            if saves:
                self.checkpoints.save(
                    step, with_parameters(config, state.values), state.optimiser, log | {"step": step}, data
                )
                saved = time.monotonic()
            if progress is not None:
                progress(step / settings.steps)
        return with_parameters(config, state.values), log["rows"]


def _is_due(saved: float) -> bool:
    return time.monotonic() - saved > _SECONDS_BETWEEN_CHECKPOINTS


def _check_finite(figures: list[list[float]], last_step: int) -> list[list[float]]:
    if not (finite := np.isfinite(figures).all(1)).all():
        step = last_step - len(figures) + 1 + finite.argmin()
        raise Diverged(
            f"the loss or its gradient became NaN or infinite at step {step}; lower training.learning_rate"
        )
    return figures
