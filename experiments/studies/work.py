"""Which of a study's runs and measures its folder lacks, and how each is stored."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from ...metrics.statistics.intervals import mean_draws
from ...models.decoder import Decoder
from ...weights.files.hosts import on_first
from ..analyses.readings import read_measures, stored_reading
from ..runs.folder import RunFolder
from ..runs.parts import Parts
from ..training.checkpoints import Checkpoints
from ..training.curves import curve_table
from ..training.run import model_folder
from .controls import matching_noise, with_noise
from .language import LanguageStudy
from .scoring import PER_BYTE
from .trainer import Trainer
from .trials import MEASURES_VERSION, Outcome, Trial, Watcher


class LanguageWork:
    """The runner's `Work`. Each measure of a run is stored apart, so that more can be added."""

    def __init__(self, study: LanguageStudy, trainer: type[Trainer], folder: RunFolder) -> None:
        self.study, self.trainer, self.folder = study, trainer(study, folder), folder

    def stored(self, trials: Sequence[Trial], *, measured: bool) -> dict[Trial, Outcome]:
        evaluations, readings = self.folder.parts("training"), self.folder.parts("measure")
        outcomes = {trial: self._outcome(trial, evaluations, readings, measured) for trial in trials}
        return {trial: outcome for trial, outcome in outcomes.items() if outcome}

    def _outcome(self, trial: Trial, evaluations: Parts, readings: Parts, measured: bool) -> Outcome | None:
        if (stored := evaluations.recall(trial.key)) is None:
            return None
        outcome, study = Outcome.from_json(stored), self.study
        if not (measured and outcome.measures):
            return outcome
        if outcome.version < MEASURES_VERSION:
            return None
        if (size := study.scoring.bytes_per_token.get(trial.arm)) and not study.scoring.passages:
            outcome.measures[PER_BYTE] = outcome.measures["loss"] / size
            outcome.draws[PER_BYTE] = [each / size for each in outcome.draws["loss"]]
        if study.is_trained(trial.arm) and not self.folder.holds(model_folder(trial.path)):
            return None  # it once lost a search
        if (reading := stored_reading(study.final_measures(trial.arm), readings, trial.key)) is None:
            return None
        if trial.sources:
            outcome.tables["controls"] = pd.DataFrame([stored["match"]])
        if stored["rows"]:
            outcome.tables["curves"] = curve_table(stored["rows"], study.curve_measures(trial.arm))
        outcome.measures.update(reading.numbers)
        outcome.tables.update(reading.tables)
        outcome.draws.update(reading.draws)
        return outcome

    def compute(self, trials: Sequence[Trial], watcher: Watcher, *, measured: bool) -> None:
        study, arm = self.study, trials[0].arm
        measures, material = study.final_measures(arm) if measured else [], study.material(arm)
        curves, evaluations, readings = map(self.folder.parts, ("curves", "training", "measure"))
        lacking = [each for each in trials if not (curves.recall(each.key) and self._is_saved(each))]
        trained = self.trainer.train(lacking, watcher) if lacking and study.is_trained(arm) else {}
        # Stored before the measures, so that a study that is stopped during those does not train again.
        for trial, result in trained.items():
            if result:
                curves.remember(trial.key, result.rows.copy, stale=True)
            Checkpoints(self.folder, trial.path).remove()
        for trial in trials:
            if trial.sources:
                model, more = self._control(trial)
            elif trial in trained:
                model, more = (result := trained[trial]) and result.model, {}
            else:
                model, more = self.trainer.load(trial), {}
            if model is None:  # it diverged, or a run that it is made from did
                evaluations.remember(trial.key, Outcome().to_json, stale=True)
                continue
            if (evaluations.recall(trial.key) or {}).get("version") != MEASURES_VERSION:
                stored = self._evaluate(arm, model).to_json() | {"rows": curves.recall(trial.key) or []}
                evaluations.remember(trial.key, (stored | more).copy, stale=True)
            read_measures(measures, lambda same=model: same, material, readings, trial.key)

    def _is_saved(self, trial: Trial) -> bool:
        return on_first((self.folder.path / model_folder(trial.path)).is_dir)

    def _control(self, trial: Trial) -> tuple[Decoder | None, dict[str, Any]]:
        """Returns the model and its row of `controls.csv`, unless a run that it needs has diverged."""
        evaluations, (source, matched) = self.folder.parts("training"), trial.sources
        intact, target = (
            Outcome.from_json(evaluations.recall(each.key)).measures.get("loss") for each in trial.sources
        )
        if intact is None or target is None:
            return None, {}
        model = self.trainer.load(source)

        def loss_at(noise: float) -> float:
            return self.trainer.score(trial.arm, with_noise(model, noise, trial.seed), "test").loss

        def match() -> dict[str, Any]:
            found = matching_noise(loss_at, intact, target)
            row = {"same_loss_as": matched.arm, "noise": found.noise, "loss": found.loss}
            return row | {"target_loss": target, "matched": found.is_met}

        row = self.folder.parts("noise").remember(trial.key, match)
        return with_noise(model, row["noise"], trial.seed), {"match": row}

    def _evaluate(self, arm: str, model: Decoder) -> Outcome:
        validation = test = self.trainer.score(arm, model, "test")
        if self.study.recipes[arm].settings.steps:
            validation = self.trainer.score(arm, model, "validation")
        losses = mean_draws(test.losses, self.study.seed)
        draws = {"loss": losses.tolist(), "perplexity": (2**losses).tolist()}
        measures = {"loss": test.loss, "perplexity": 2**test.loss, "accuracy": test.accuracy}
        if model.config.sparse_layers:
            relative = test.load * test.load.shape[1]
            measures |= {"lowest_load": relative.min().item(), "highest_load": relative.max().item()}
        return Outcome(validation.loss, measures, draws=draws)
