"""Carries out a study of language models in its folder."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import pandas as pd

from ...models.budget import count_budget
from ...models.own_code import Own
from ..analyses.calibration import AVERAGING_NOTE
from ..report.wording import counted, number
from ..runs.folder import RunFolder
from ..runs.growth import ARMS_WITHOUT_RUNS
from ..runs.job import Job
from ..runs.parts import FOLDER as PARTS
from ..training.checkpoints import KEPT
from ..training.fitted_start import is_merged
from ..training.logs import Logs
from ..training.memory import training_bytes
from .arms import comparisons
from .execution import executing
from .language import LanguageRuns, LanguageStudy, model_folder
from .language_tables import in_primary_unit, language_tables, question, runs_table
from .runner import Grid, Runs, run_arms
from .scheduling import Load, Schedule
from .summary import seeds_for_study
from .trials import Trial, name_key


def _grid(study: LanguageStudy) -> Grid:
    plan, controls = study.plan, {arm.name: arm.same_loss_as for arm in study.arms if arm.same_loss_as}
    rates = {name: design.rates for name, design in study.designs.items() if name not in controls}
    seeds = plan.seeds if study.has_training_noise else 1
    return Grid(rates, study.seed, seeds, plan.extend_search, controls)


def study_load(study: LanguageStudy) -> Load:
    grid, designs = _grid(study), study.designs.values()
    return Load(
        arms=len(designs),
        runs=grid.size,
        steps=sum(
            each.settings.steps * (len(each.rates) + grid.seeds - 1) for each in designs if each.is_trained
        ),
        flops=max(
            3 * count_budget(each.config, each.data.length).flops * each.settings.sequences * each.data.length
            for each in designs
        ),
        run_bytes=max(
            sum(training_bytes(each.config, each.settings, each.data.length, None)) for each in designs
        ),
    )


def run_language_study(
    study: LanguageStudy, schedule: Schedule, logs: Logs, job: Job
) -> tuple[dict[str, pd.DataFrame], list[str], str]:
    """Trains and measures every arm. Returns the tables, notes on them, and any error that stopped an arm."""
    plan, grid, notes = study.plan, _grid(study), []
    # Backwards, so that the baseline's tokenizer is the one in the record.
    for design in {id(each.data): each for each in reversed(study.designs.values())}.values():
        design.data.prepare(job, design.config)
    job.notes[:] = dict.fromkeys(job.notes)
    notes += study.pairs.notes if study.pairs else []
    notes += _merge_heads(study, job)

    def seeds_in_all(first_stage: Runs) -> int:
        assert plan.half_width is not None
        table = runs_table(study, first_stage)
        half_width = in_primary_unit(study, plan.half_width)
        needed = seeds_for_study(table, comparisons(study.arms), question(study), half_width)
        notes.append(_precision_note(study, half_width, needed))
        return max(min(needed, plan.max_seeds), plan.seeds)

    def log(trial: Trial, row: dict[str, float]) -> None:
        logs.add(trial.path, {"arm": trial.arm, "seed": trial.seed, "peak_rate": trial.rate}, row)
        if row["step"] == study.designs[trial.arm].settings.steps:
            logs.finish(trial.path, [])

    label = "training" if study.trains else "measuring"
    work, modules = partial(LanguageRuns, study), _own_modules(plan.model_dump())
    try:
        with executing(work, schedule, job, label, grid.size, log=log, modules=set(modules)) as execute:
            has_second_stage = plan.half_width and study.has_training_noise
            runs = run_arms(grid, execute, seeds_in_all if has_second_stage else None)
    finally:
        _free_names(list(grid.rates), job.storage())
    if not runs.crash:  # or a search may be unfinished
        _remove_what_lost(runs, job.storage())
    for trial, outcome in runs.chosen.items():
        if "curves" in outcome.tables:
            logs.finish(trial.path, outcome.tables["curves"].to_dict("records"))
    tables, more = language_tables(study, runs, job)
    return tables, notes + more, runs.crash


def _free_names(arms: Sequence[str], folder: RunFolder) -> None:
    """Records the arms of which nothing is stored but first weights, so that they may still be changed."""
    parts = " ".join(path.name for path in (folder.path / PARTS).glob("*.npy"))
    files = " ".join(name for name in folder.record["files"] if "/step-0/" not in name)
    if idle := [arm for arm in arms if name_key(arm) not in parts and f"/{arm}/seed-" not in files]:
        folder.record[ARMS_WITHOUT_RUNS] = idle
        folder.save_record()


def _merge_heads(study: LanguageStudy, job: Job) -> list[str]:
    """Makes the fits that the arms start from. Returns notes on how heads are merged."""
    notes = []
    for design in study.designs.values():
        if design.fitted:
            notes += design.fitted.prepare(job)
        elif is_merged(design.config, study.start):
            notes.append(AVERAGING_NOTE)
    return list(dict.fromkeys(notes))


def _own_modules(value: Any) -> Iterator[str]:
    if isinstance(value, Own):
        yield from value.modules
    elif isinstance(value, Mapping | list):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _own_modules(each)


def _precision_note(study: LanguageStudy, half_width: float, needed: int) -> str:
    plan = study.plan
    goal = f"intervals of ± {number(half_width)} for differences in {question(study).primary}"
    if needed <= plan.seeds:
        return f"The first {plan.seeds} seeds were enough for {goal}."
    note = f"By the spread of the first {plan.seeds} seeds, {goal} need {counted(needed, 'seed')}"
    if needed > plan.max_seeds:
        return f"{note}. But max_seeds is {plan.max_seeds}, so some intervals are wider."
    return f"{note}, and so many were run."


def _remove_what_lost(runs: Runs, folder: RunFolder) -> None:
    """Removes the models of the rates that lost their search, unless other seeds once ran at that rate."""
    folder.remove_empty_folders("checkpoints")
    for trial in runs.searched.keys() - runs.chosen.keys():
        if not folder.holds(model_folder(trial._replace(seed=(trial.seed + 1) % 2**32))):
            folder.remove(model_folder(trial))
            folder.remove(f"{KEPT}/{trial.path}")
