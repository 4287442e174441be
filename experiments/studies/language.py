"""A study of language models: its arms as architectures, one arm's training, and the tables."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ...metrics.batching import Progress
from ...metrics.statistics import bootstrap_means
from ...models.budget import Budget, count_budget, match_budget
from ...models.config import ModelConfig
from ...models.decoder import Decoder, parameter_values
from ...models.errors import HeadwiseError
from ...models.mesh import MeshSpec
from ...weights.checkpoint import open_checkpoint
from ...weights.hosts import on_first
from ..analyses.corpus import DEFAULT_LONGEST
from ..inputs.lists import parse_choice
from ..report.wording import listed, number
from ..runs.job import Job
from ..training.architecture import first_weights, head_notes, open_start, read_architecture
from ..training.checkpoints import Checkpoints
from ..training.evaluation import evaluate
from ..training.loop import Training, require_training_memory, training_mesh
from ..training.sources import open_data
from . import probes
from .arms import Arm, comparisons, expand_arms
from .definition import StudyConfig
from .runner import MEASURES_VERSION, Outcome, Trial, run_arms
from .speed import with_speeds
from .summary import search_notes, summary_tables

TABLES = ("runs", "summary", "differences", "arms", "search", "curves")
_PROBED_TEXTS = 64
# The default target: this much above a task's optimal loss, or on text above the baseline's loss.
_ABOVE_OPTIMAL, _ABOVE_BASELINE = 1.05, 1.02


class LanguageStudy:
    """Making one checks every arm, and does no long work."""

    def __init__(self, plan: StudyConfig, base: Path, seed: int, mesh: MeshSpec) -> None:
        self.plan, self.seed = plan, seed
        parse_choice(plan.budget, "budget", Budget._fields)
        self.start = open_start(plan.model, base)
        self.data = open_data(plan.data, base, self.start, plan.training.steps)
        self.arms = expand_arms(plan)
        self._read_architectures()
        if not comparisons(self.arms):
            raise HeadwiseError("no arm is compared with another; give one an 'against'")
        self.mesh = training_mesh(mesh, list(self.configs.values()))

    @property
    def has_training_noise(self) -> bool:
        """Whether another seed would give other models."""
        return self.plan.training.steps > 0 or self.start is None

    def _read_architectures(self) -> None:
        self.configs: dict[str, ModelConfig] = {}
        for arm in self.arms:
            try:
                self.configs[arm.name] = self._architecture(arm)
            except HeadwiseError as error:
                raise HeadwiseError(f"arm {arm.name}: {error}") from None

    def _architecture(self, arm: Arm) -> ModelConfig:
        fixed = ("from", "revision")
        if any(arm.model.get(key) != self.plan.model.get(key) for key in fixed):
            raise HeadwiseError("all arms must start from the same MODEL; name it under [model]")
        config, length = read_architecture(arm.model, self.data, self.start), self.data.length
        if arm.adjust and self.start:
            raise HeadwiseError("a trained model's sizes cannot be adjusted")
        if arm.adjust and self.configs:
            target = getattr(count_budget(self.configs[self.arms[0].name], length), self.plan.budget)
            config = match_budget(config, target, measure=self.plan.budget, adjust=arm.adjust, length=length)
        if "redundancy" in self.plan.measures:
            config.check_layer(self.plan.ablate_layer)
        return config

    def require_memory(self) -> None:
        for config in self.configs.values():
            require_training_memory(config, self.plan.training, self.data.length, self.mesh)

    def keep_stored_head(self) -> None:
        """Gives every arm the starting model's own output head, if it has one. Fetches its weights."""
        if self.start and self.start.keep_stored_head():
            self._read_architectures()
            self.require_memory()

    def run(self, job: Job) -> tuple[dict[str, pd.DataFrame], list[str]]:
        """The tables, and notes on them."""
        plan, folder = self.plan, job.storage()
        self.data.prepare(job)
        self.data.describe(job, self.configs[self.arms[0].name])
        trains = plan.training.steps > 0
        rates = list(dict.fromkeys(plan.learning_rates if trains else [])) or [plan.training.learning_rate]
        seeds = [(self.seed + each) % 2**32 for each in range(plan.seeds if self.has_training_noise else 1)]
        runs = run_arms(
            "training",
            list(self.configs),
            seeds,
            rates,
            partial(self._trial, job),
            job,
            label="training" if trains else "measuring",
            measure_again=partial(self._measure_again, job),
        )
        folder.remove("checkpoints")
        for trial in runs.searched.keys() - runs.chosen.keys():
            folder.remove(f"models/{trial.path}")

        table, own, notes = runs.table(), runs.stacked(), head_notes(self.start) + search_notes(runs)
        if old := [
            trial.path
            for trial, outcome in runs.chosen.items()
            if outcome.measures and outcome.version < MEASURES_VERSION
        ]:
            notes.append(
                f"The saved models of {listed(old)} are gone, so their measures are still those of release "
                "0.1.0, whose intervals for R are too narrow."
            )
        if trains:
            target = self._target(table)
            reached = {key: _tokens_to(target, rows) for key, rows in own["curves"].groupby(["arm", "seed"])}
            table["tokens_to_target"] = [
                reached.get((trial.arm, trial.seed), np.nan) for trial in runs.chosen
            ]
            table["reached_target"] = table.tokens_to_target.notna()
            table["model"] = [
                f"models/{trial.path}" if outcome.measures else "" for trial, outcome in runs.chosen.items()
            ]
            missed = table[~table.reached_target].arm.unique().tolist()
            notes.append(
                f"The target loss is {number(target)} bits."
                + f" It is missed, in one seed or more, by {listed(missed)}." * bool(missed)
            )
        tables = summary_tables(
            runs, table, comparisons(self.arms), has_training_noise=self.has_training_noise
        )
        if not trains:
            for name in ("runs", "search"):
                tables[name] = tables[name].assign(learning_rate=np.nan)
        return tables | {"arms": self._arms_table(table, job)} | own, notes

    def _trial(self, job: Job, trial: Trial, progress: Progress | None) -> Outcome:
        settings, checkpoints = self.plan.training, Checkpoints(job.storage(), f"checkpoints/{trial.path}")
        config = self.configs[trial.arm]
        start = partial(
            first_weights, config, self.start, trial.seed, self.mesh, over_data=settings.shard_state
        )
        if not settings.steps:
            return self._measure(start(), {})
        training = Training(config, settings, self.data, trial.seed, trial.rate, checkpoints, self.mesh)
        saved = job.storage().path / "models" / trial.path
        # Stored before the measures, so that a run that is stopped during those does not train again.
        rows = (
            job.storage()
            .parts("curves")
            .remember(
                trial.key,
                lambda: training.run(start, f"models/{trial.path}", progress)[1],
                stale=not on_first(saved.is_dir),
            )
        )
        checkpoints.remove()
        return self._measure_saved(saved, pd.DataFrame(rows))

    def _measure_again(self, job: Job, trial: Trial, stored: Outcome) -> Outcome:
        """Trains nothing. If the saved model is gone, the stored outcome stands."""
        settings, saved = self.plan.training, job.storage().path / "models" / trial.path
        if not settings.steps:
            return self._trial(job, trial, None)
        if not on_first(saved.is_dir):
            return stored
        return self._measure_saved(saved, stored.tables["curves"])

    def _measure_saved(self, saved: Path, curves: pd.DataFrame) -> Outcome:
        model = open_checkpoint(saved).model(self.mesh, over_data=self.plan.training.shard_state)
        return self._measure(model, {"curves": curves})

    def _measure(self, model: Decoder, tables: dict[str, pd.DataFrame]) -> Outcome:
        plan, data, config, settings = self.plan, self.data, model.config, self.plan.training
        score = partial(evaluate, config, parameter_values(model), data, batch=settings.batch)
        test = score(data.held_out("test"))
        loss = test.losses.mean().item()
        outcome = Outcome(
            score(data.held_out("validation")).losses.mean().item() if settings.steps else loss,
            {"loss": loss, "perplexity": 2**loss, "accuracy": test.accuracy},
            tables,
            {
                "loss": (draws := bootstrap_means(test.losses, self.seed)).tolist(),
                "perplexity": (2**draws).tolist(),
            },
        )
        if config.sparse_layers:
            relative = test.load * test.load.shape[1]
            outcome.measures.update(lowest_load=relative.min().item(), highest_load=relative.max().item())
        texts = data.openings(_PROBED_TEXTS, min(DEFAULT_LONGEST, data.length, config.context - 1))
        if "redundancy" in plan.measures:
            probes.add_redundancy(outcome, model, texts, data.bos, plan.ablate_layer, self.seed)
        if "routing" in plan.measures and config.sparse_layers:
            probes.add_routing(outcome, model, texts, data.bos, self.seed)
        if "first_token" in plan.measures:
            outcome.measures["first_token_attention"] = probes.first_token_attention(model, texts, data.bos)
        return outcome

    def _target(self, runs: pd.DataFrame) -> float:
        if (optimal := self.data.held_out("test").optimal) is not None:
            return self.plan.target_loss or _ABOVE_OPTIMAL * optimal.mean()
        return self.plan.target_loss or _ABOVE_BASELINE * runs[runs.arm == self.arms[0].name].loss.mean()

    def _arms_table(self, runs: pd.DataFrame, job: Job) -> pd.DataFrame:
        settings, data, optimal = self.plan.training, self.data, self.data.held_out("test").optimal
        rows: list[dict[str, Any]] = []
        for arm in self.arms:
            config, own = self.configs[arm.name], runs[runs.arm == arm.name]
            sizes = (
                "width",
                "layers",
                "heads",
                "kv_heads",
                "kv_ratio",
                "head_size",
                "ffn_width",
                "ffn_depth",
            )
            experts = config.experts
            rows.append(
                {
                    "arm": arm.name,
                    "group": arm.group,
                    **{f"factor_{name}": level for name, level in arm.levels.items()},
                }
                | {name: getattr(config, name) for name in sizes}
                | (
                    {"experts": experts.count, "top_k": experts.top_k, "expert_width": experts.width}
                    if experts
                    else {}
                )
                | count_budget(config, data.length)._asdict()
                | {
                    "tokens": settings.steps * settings.sequences * data.length,
                    "epochs": data.epochs(settings.steps * settings.sequences),
                }
                | {"learning_rate": own.learning_rate.iloc[0], "loss": own.loss.mean()}
                | ({} if optimal is None else {"optimal_loss": optimal.mean()})
                | ({"reached_target": own.reached_target.all()} if settings.steps else {})
                | {"held_out_tokens": data.held_out("test").tokens.size}
            )
        table = pd.DataFrame(rows)
        if "speed" not in self.plan.measures:
            return table
        with job.stage("timing") as (_, advance):
            return with_speeds(table, [*self.configs.values()], settings, data.length, self.mesh, advance)


def _tokens_to(target: float, curve: pd.DataFrame) -> float:
    """Where the held-out loss first reaches the target, between two evaluations."""
    if not (curve.loss <= target).any():
        return np.nan
    at = int((curve.loss <= target).argmax())
    ends = curve.iloc[[at, max(at - 1, 0)]]
    return float(np.interp(target, ends.loss, ends.tokens))
