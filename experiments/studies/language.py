"""A study of language models: its checked design, and the training and measuring of its runs."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import pandas as pd

from ...metrics.statistics.intervals import mean_draws
from ...models.config import ModelConfig
from ...models.decoder import Decoder, parameter_values
from ...models.devices.mesh import MeshSpec
from ...models.errors import HeadwiseError
from ...weights.files.hosts import on_first
from ...weights.files.supplied_code import Code
from ..inputs.configs import naming
from ..measures.built_in import chosen_measures
from ..measures.measure import Material, Measure, Reading, as_columns
from ..runs.folder import RunFolder
from ..runs.identity import digest
from ..runs.parts import Parts
from ..training.architecture import first_weights, open_start, teacher_of
from ..training.checkpoints import KEPT, Checkpoints, read_trained
from ..training.curves import Row, curve_table
from ..training.data.base import checked_material
from ..training.evaluation import evaluate
from ..training.loop import Diverged, Trained, Training, Watch
from ..training.memory import require_training_memory, training_mesh
from ..training.together import Member, train_together
from .arms import comparisons, expand_arms
from .controls import matching_noise, with_noise
from .definition import StudyConfig
from .designs import DataShelf, Design, read_designs
from .scoring import PER_BYTE, Scoring
from .trials import MEASURES_VERSION, Outcome, Trial, Watcher


class LanguageStudy:
    """The constructor checks every arm, and does no long work."""

    def __init__(self, plan: StudyConfig, base: Path, seed: int, mesh: MeshSpec, code: Code = None) -> None:
        self.plan, self.seed = plan, seed
        self.start = open_start(plan.model, base, code)
        self.shelf = DataShelf(plan, base, self.start)
        self.arms = expand_arms(plan)
        self.designs = read_designs(plan, self.arms, self.shelf, self.start)
        self.pairs = plan.read_minimal_pairs(base)
        self.measures = chosen_measures(plan.measures, plan.ablate_layer, self.pairs)
        for design in self.designs.values():
            if design.data.is_ready:
                self.material(design)
        if not comparisons(self.arms):
            raise HeadwiseError("no arm is compared with another; give one an 'against'")
        self.mesh = training_mesh(mesh, list(self.configs.values()))

    @property
    def configs(self) -> dict[str, ModelConfig]:
        return {name: design.config for name, design in self.designs.items()}

    @cached_property
    def scoring(self) -> Scoring:
        return Scoring(self.designs)

    def final_measures(self, arm: str) -> list[Measure]:
        """Returns what is read from the arm's finished models."""
        return [*self.scoring.measures(arm), *self.measures]

    @property
    def trains(self) -> bool:
        return any(design.settings.steps for design in self.designs.values())

    @property
    def has_training_noise(self) -> bool:
        """Whether another seed would give other models."""
        return self.trains or self.start is None

    def material(self, design: Design) -> Material:
        with naming(f"arm {design.arm.name}"):
            return checked_material(
                self.measures, design.data, design.config, self.plan.ablate_layer, self.seed
            )

    def require_memory(self) -> None:
        for design in self.designs.values():
            require_training_memory(design.config, design.settings, design.data.length, self.mesh)
            if design.fitted:
                design.fitted.require_memory()

    def keep_stored_head(self) -> None:
        """Gives every arm the starting model's own output head, if it has one. Fetches its weights."""
        if self.start and self.start.keep_stored_head():
            self.designs = read_designs(self.plan, self.arms, self.shelf, self.start)
            self.require_memory()


@dataclass(frozen=True)
class LanguageRuns:
    """The runner's `Work`. Each measure of a run is stored apart, so that more can be added."""

    study: LanguageStudy
    folder: RunFolder

    def stored(self, trials: Sequence[Trial], *, measured: bool) -> dict[Trial, Outcome]:
        evaluations, readings = self.folder.parts("training"), self.folder.parts("measure")
        outcomes = {trial: self._outcome(trial, evaluations, readings, measured) for trial in trials}
        return {trial: outcome for trial, outcome in outcomes.items() if outcome}

    def _outcome(self, trial: Trial, evaluations: Parts, readings: Parts, measured: bool) -> Outcome | None:
        if (stored := evaluations.recall(trial.key)) is None:
            return None
        outcome = Outcome.from_json(stored)
        if not (measured and outcome.measures):
            return outcome
        if outcome.version < MEASURES_VERSION:
            return None
        is_trained, scoring = self.study.designs[trial.arm].is_trained, self.study.scoring
        if (size := scoring.bytes_per_token.get(trial.arm)) and not scoring.passages:
            outcome.measures[PER_BYTE] = outcome.measures["loss"] / size
            outcome.draws[PER_BYTE] = [each / size for each in outcome.draws["loss"]]
        if is_trained and not self.folder.holds(model_folder(trial)):  # it once lost a search
            return None
        measures = self.study.final_measures(trial.arm)
        kept = [readings.recall(_reading_key(trial, measure)) for measure in measures]
        if None in kept:
            return None
        if trial.sources:
            outcome.tables["controls"] = pd.DataFrame([stored["match"]])
        if stored["rows"]:
            outcome.tables["curves"] = curve_table(stored["rows"], self.study.measures)
        for reading in (read := list(map(Reading.from_json, kept))):
            outcome.tables.update(reading.tables)
            outcome.draws.update(reading.draws)
        outcome.measures.update(
            as_columns([(measure, each.numbers) for measure, each in zip(measures, read, strict=True)])
        )
        return outcome

    def _is_saved(self, trial: Trial) -> bool:
        return on_first((self.folder.path / model_folder(trial)).is_dir)

    def compute(self, trials: Sequence[Trial], watcher: Watcher, *, measured: bool) -> None:
        study, design = self.study, self.study.designs[trials[0].arm]
        material, curves = study.material(design), self.folder.parts("curves")
        evaluations, readings = self.folder.parts("training"), self.folder.parts("measure")
        members = {trial: self._member(trial, design, material, watcher) for trial in trials}

        def finish(trial: Trial, model: Decoder, rows: list[Row], **more: Any) -> None:
            is_current = (evaluations.recall(trial.key) or {}).get("version") == MEASURES_VERSION
            evaluations.remember(
                trial.key,
                lambda: self._evaluate(design, model).to_json() | {"rows": rows} | more,
                stale=not is_current,
            )
            for measure in study.final_measures(trial.arm) if measured else ():
                readings.remember(
                    _reading_key(trial, measure), lambda each=measure: each.read(model, material).to_json()
                )

        untrained = []
        for trial in trials:
            if trial.sources:
                if control := self._control(trial, design):
                    finish(trial, control[0], [], match=control[1])
                else:
                    evaluations.remember(trial.key, Outcome().to_json, stale=True)
            elif not design.settings.steps:
                finish(trial, members[trial].start(), [])
            elif (rows := _stored_rows(trial, curves, evaluations)) and self._is_saved(trial):
                saved = self.folder.path / model_folder(trial)
                finish(trial, read_trained(saved, design.config, design.settings, study.mesh), rows)
            else:
                untrained.append(trial)
        results = dict(zip(untrained, _train([members[each] for each in untrained], watcher), strict=True))
        # Stored before the measures, so that a study that is stopped during those does not train again.
        for trial, trained in results.items():
            if trained is None:
                evaluations.remember(trial.key, Outcome().to_json, stale=True)
            else:
                curves.remember(trial.key, lambda rows=trained.rows: rows, stale=True)
            members[trial].training.checkpoints.remove()
        for trial, trained in results.items():
            if trained:
                finish(trial, *trained)

    def _member(self, trial: Trial, design: Design, material: Material, watcher: Watcher) -> Member:
        study, settings, seed = self.study, design.settings, design.seed(trial.seed)
        measures = study.measures if settings.measure_every else []
        watch = Watch(measures, material, f"{KEPT}/{trial.path}", partial(watcher.log, trial))
        checkpoints = Checkpoints(self.folder, f"checkpoints/{trial.path}")
        teacher = teacher_of(study.start, study.mesh, settings)
        training = Training(
            design.config, settings, design.data, seed, trial.rate, checkpoints, study.mesh, watch, teacher
        )
        return Member(training, partial(self._first_weights, design, trial.seed), model_folder(trial))

    def _first_weights(self, design: Design, seed: int) -> Decoder:
        study = self.study
        if design.fitted:
            return design.fitted.load(self.folder, design.settings, study.mesh)
        return first_weights(design.config, study.start, design.seed(seed), study.mesh, design.settings)

    def _control(self, trial: Trial, design: Design) -> tuple[Decoder, dict[str, Any]] | None:
        """Returns the model and its row of `controls.csv`, unless a run that it needs has diverged."""
        evaluations, (source, matched) = self.folder.parts("training"), trial.sources
        intact, target = (
            Outcome.from_json(evaluations.recall(each.key)).measures.get("loss") for each in trial.sources
        )
        if intact is None or target is None:
            return None
        baseline = self.study.designs[source.arm]
        if baseline.is_trained:
            saved = self.folder.path / model_folder(source)
            model = read_trained(saved, design.config, design.settings, self.study.mesh)
        else:
            model = self._first_weights(baseline, source.seed)
        test = design.data.held_out("test")

        def loss_at(noise: float) -> float:
            values = parameter_values(with_noise(model, noise, trial.seed))
            return (
                evaluate(model.config, values, design.data, test, design.settings.batch).losses.mean().item()
            )

        def match() -> dict[str, Any]:
            found = matching_noise(loss_at, intact, target)
            row = {"same_loss_as": matched.arm, "noise": found.noise, "loss": found.loss}
            return row | {"target_loss": target, "matched": found.is_met}

        row = self.folder.parts("noise").remember(trial.key, match)
        return with_noise(model, row["noise"], trial.seed), row

    def _evaluate(self, design: Design, model: Decoder) -> Outcome:
        data, settings = design.data, design.settings
        score = partial(evaluate, model.config, parameter_values(model), data, batch=settings.batch)
        test = score(data.held_out("test"))
        loss = test.losses.mean().item()
        draws = mean_draws(test.losses, self.study.seed)
        outcome = Outcome(
            score(data.held_out("validation")).losses.mean().item() if settings.steps else loss,
            {"loss": loss, "perplexity": 2**loss, "accuracy": test.accuracy},
            draws={"loss": draws.tolist(), "perplexity": (2**draws).tolist()},
        )
        if model.config.sparse_layers:
            relative = test.load * test.load.shape[1]
            outcome.measures.update(lowest_load=relative.min().item(), highest_load=relative.max().item())
        return outcome


def model_folder(trial: Trial) -> str:
    return f"models/{trial.path}"


def _reading_key(trial: Trial, measure: Measure) -> str:
    return f"{trial.key}-{digest([measure.key, MEASURES_VERSION])[:16]}"


def _stored_rows(trial: Trial, curves: Parts, evaluations: Parts) -> list[Any] | None:
    if rows := curves.recall(trial.key):
        return rows
    stored = evaluations.recall(trial.key)
    if stored and "curves" in stored["tables"]:  # as release 0.1.0 kept them
        return Outcome.from_json(stored).tables["curves"].to_dict("records")
    return stored and stored.get("rows")


def _train(members: Sequence[Member], watcher: Watcher) -> list[Trained | None]:
    """Returns None for a run that diverged."""
    if len(members) != 1:
        return train_together(members, watcher.advance)
    with suppress(Diverged):
        return [members[0].training.run(members[0].start, members[0].name, watcher.advance)]
    return [None]
