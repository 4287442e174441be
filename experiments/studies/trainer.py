"""Trains, loads and scores the models of a study. `work.py` decides which, and stores the results."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from ...models.decoder import Decoder
from ..runs.folder import RunFolder
from ..training.checkpoints import read_trained
from ..training.curves import Row
from ..training.data.base import Split
from ..training.evaluation import Evaluation, evaluate_model
from ..training.loop import train_runs
from ..training.run import TrainingRun, model_folder
from .language import LanguageStudy
from .trials import Trial, Watcher


class Trained(NamedTuple):
    model: Decoder
    rows: list[Row]  # of its learning curve


@dataclass(frozen=True)
class Trainer:
    study: LanguageStudy
    folder: RunFolder

    def train(self, trials: Sequence[Trial], watcher: Watcher) -> dict[Trial, Trained | None]:
        """Trains runs of one arm at once, and saves their models. One that diverged gets None."""
        study, arm = self.study, self.study.arms[trials[0].arm]
        recipe, material = study.recipes[arm.name], study.material(arm.name)
        measures = study.curve_measures(arm.name) if recipe.settings.measure_every else []
        run = partial(TrainingRun, recipe, self.folder, study.mesh, measures, material)
        runs = {
            each: run(arm.seed(each.seed), each.rate, partial(watcher.log, each), each.path)
            for each in trials
        }
        train_runs(list(runs.values()), watcher.advance)
        return {trial: each.model and Trained(each.model, each.log["rows"]) for trial, each in runs.items()}

    def load(self, trial: Trial) -> Decoder:
        """Returns the run's saved model, or its first weights if it takes no steps."""
        study, recipe = self.study, self.study.recipes[trial.arm]
        if not recipe.settings.steps:
            return recipe.first_weights(study.arms[trial.arm].seed(trial.seed), self.folder, study.mesh)
        saved = self.folder.path / model_folder(trial.path)
        return read_trained(saved, recipe.config, recipe.settings, study.mesh)

    def score(self, arm: str, model: Decoder, split: Split) -> Evaluation:
        recipe = self.study.recipes[arm]
        return evaluate_model(model, recipe.data, recipe.data.held_out(split), recipe.settings.batch)
