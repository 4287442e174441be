"""A trainer that takes no steps, for tests of what a study stores, reuses and concludes."""

import zlib
from contextlib import nullcontext
from unittest import mock

import jax.numpy as jnp
import numpy as np

from headwise.experiments.papers.command import Pooling, StudyChoice
from headwise.experiments.papers.packaged import read_study
from headwise.experiments.studies.study import run_study
from headwise.experiments.studies.trainer import Trained, Trainer
from headwise.experiments.training.command import TrainingOptions
from headwise.experiments.training.evaluation import Evaluation
from headwise.experiments.training.initialisation import fresh_model
from headwise.experiments.training.run import model_folder
from headwise.models.decoder import parameter_values, with_parameters

BEST_RATE, CHANCE = 0.03, 3.0


class FakeTrainer(Trainer):
    """A run's loss is a formula of its rate, with noise by arm and seed. A rate above 1 diverges.

    Its model has random weights, and carries that loss as the norm of its embedding.
    """

    def loss(self, trial):
        noise = np.random.default_rng([trial.seed, zlib.crc32(trial.arm.encode())]).uniform(0, 0.05)
        if not self.study.is_trained(trial.arm):
            return CHANCE + noise
        return min(1 + 0.1 * np.log(trial.rate / BEST_RATE) ** 2, CHANCE) + noise

    def train(self, trials, watcher):
        return {trial: self.run(trial, watcher) for trial in trials}

    def run(self, trial, watcher):
        recipe = self.study.recipes[trial.arm]
        size = recipe.settings.sequences * recipe.data.length
        rows = [
            {"step": step, "tokens": step * size, "loss": loss, "gradient_norm": 1.0}
            for step, loss in ((0, CHANCE), (recipe.settings.steps, self.loss(trial)))
        ]
        watcher.log(trial, rows[0])
        if trial.rate > 1:
            return None
        watcher.log(trial, rows[1])
        with self.folder.create_folder(model_folder(trial.path)) as draft:
            (draft / "headwise.json").write_text("{}")
        return Trained(self.load(trial), rows)

    def load(self, trial):
        recipe = self.study.recipes[trial.arm]
        assert not recipe.settings.steps or (self.folder.path / model_folder(trial.path)).is_dir()
        values = parameter_values(fresh_model(recipe.config, recipe.settings, trial.seed, None))
        tokens = np.asarray(values["embedding.tokens"])
        scale = np.float32(self.loss(trial) / np.linalg.norm(tokens))
        values["embedding.tokens"] = jnp.asarray(scale * tokens)
        return with_parameters(recipe.config, values)

    def score(self, arm, model, split):
        loss = np.linalg.norm(parameter_values(model)["embedding.tokens"]).item()
        return Evaluation(np.full(4, loss), float(loss < 2), np.zeros(4), np.ones((1, 1)), 4 * loss)


def no_report():
    """A context in which `report.html` is not written, since its figures take seconds to draw."""
    return mock.patch("headwise.experiments.runs.job.write_report")


def fake_study(config, *, trainer=FakeTrainer, parallel=1, report=False, **options):
    """As `study`, but for the trainer and, unless one is asked for, the report."""
    with nullcontext() if report else no_report():
        definition, options = read_study(StudyChoice(config=config), Pooling(), TrainingOptions(**options))
        return run_study(definition, options, parallel, trainer)
