"""The gating study's classifiers and constructions. Its language models are a study like any other."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd

from ....metrics.reading.curvature import gaussian_curvature
from ....metrics.statistics.paired import Correlation, correlation, over_seeds
from ....models.devices.backend import backend, host_device
from ....models.errors import HeadwiseError
from ...runs.folder import RunFolder
from ...runs.job import Job
from ...studies.arms import Comparison
from ...studies.definition import ClassifierSettings
from ...studies.execution import executing
from ...studies.looks import at_this_look
from ...studies.runner import Grid, run_arms
from ...studies.scheduling import Load, Schedule, choose_schedule
from ...studies.summary import Question, search_notes, summary_tables
from ...studies.trials import Outcome, Trial, Watcher
from ...training.loop import Diverged
from . import constructions
from .classifiers import TASKS, Design, train_classifier

TABLES = ("correlations", "boundaries", "constructions", "depth")
CONTROLS = {"ungated-wider": Design(None, wider=True), "ungated-nonlinear": Design(None, nonlinear=True)}
_CURVATURES = ("scale_free", "curvature", "proxy")
_CONSTRUCTED_DEPTHS = (1, 2, 4, 8, 16, 32)


class ClassifierArm(NamedTuple):
    part: str  # a task, or "depth" for the residual stacks
    kind: str  # "alpha" for a gate of some strength, a control's name, or for a stack "gated" or "ungated"
    design: Design

    @property
    def name(self) -> str:
        """Such as `curved/alpha-0.5`, `linear/ungated-wider` or `depth/gated-4`."""
        level = self.design.strength if self.kind == "alpha" else self.design.residual_layers or None
        return f"{self.part}/{self.kind}" + ("" if level is None else f"-{level:g}")


def classifier_arms(plan: ClassifierSettings) -> dict[str, ClassifierArm]:
    designs = [*(("alpha", Design(each)) for each in sorted({0.0, 1.0, *plan.strengths})), *CONTROLS.items()]
    arms = [ClassifierArm(task, kind, design) for kind, design in designs for task in TASKS]
    for depth, (kind, strength) in product(sorted(set(plan.depths)), (("ungated", None), ("gated", 1.0))):
        arms.append(ClassifierArm("depth", kind, Design(strength, residual_layers=depth)))
    return {arm.name: arm for arm in arms}


def arm_rows(table: pd.DataFrame, arms: Mapping[str, ClassifierArm], part: str, kind: str) -> pd.DataFrame:
    """Returns the rows of the arms of one part and kind, with their `strength` and `layers`."""
    rows = table[table.arm.isin([name for name, arm in arms.items() if (arm.part, arm.kind) == (part, kind)])]
    designs = [arms[name].design for name in rows.arm]
    return rows.assign(
        strength=[each.strength or 0 for each in designs], layers=[each.residual_layers for each in designs]
    )


def _compared(arms: Mapping[str, ClassifierArm]) -> Iterator[tuple[str, str]]:
    """Yields each gate against none, the full gate against each control, and each stack against its twin."""
    for task in TASKS:
        weakest, *gates = (name for name, arm in arms.items() if (arm.part, arm.kind) == (task, "alpha"))
        yield from ((gate, weakest) for gate in gates)
        yield from ((gates[-1], f"{task}/{control}") for control in CONTROLS)
    yield from (
        (name, arm._replace(kind="ungated").name) for name, arm in arms.items() if arm.kind == "gated"
    )


@dataclass(frozen=True)
class _Classifiers:
    """The runner's `Work`."""

    plan: ClassifierSettings
    seed: int  # the one whose boundaries are drawn
    folder: RunFolder

    def stored(self, trials: Sequence[Trial], *, measured: bool) -> dict[Trial, Outcome]:
        parts = self.folder.parts("classifiers")
        return {trial: Outcome.from_json(kept) for trial in trials if (kept := parts.recall(trial.key))}

    def compute(self, trials: Sequence[Trial], watcher: Watcher, *, measured: bool) -> None:
        parts = self.folder.parts("classifiers")
        for trial in trials:
            parts.remember(trial.key, partial(self._train, trial))

    def _train(self, trial: Trial) -> dict[str, Any]:
        part, _, design = classifier_arms(self.plan)[trial.arm]
        task, pictured = (part, trial.seed == self.seed) if part in TASKS else ("curved", False)
        try:
            return train_classifier(
                design, task, self.plan, trial.seed, trial.rate, boundary=pictured
            ).to_json()
        except Diverged:
            return Outcome().to_json()


def run_gating(
    plan: ClassifierSettings, seed: int, extensions: int, parallel: int | None, job: Job
) -> tuple[dict[str, pd.DataFrame], list[str]]:
    """Trains the classifiers and builds the constructions. Returns the tables, and notes on them."""
    arms = classifier_arms(plan)
    grid = Grid(dict.fromkeys(arms, plan.learning_rates), seed, plan.seeds, extensions)
    load = Load(len(arms), grid.size, grid.size * plan.steps, flops=0, run_bytes=0)
    schedule = choose_schedule(parallel, load, on_mesh=False) if backend().is_cpu else Schedule()
    with executing(partial(_Classifiers, plan, seed), schedule, job, "classifiers", grid.size) as execute:
        runs = run_arms(grid, execute)
    if runs.crash:
        raise HeadwiseError(runs.crash)
    places = {name: [*TASKS, "depth"].index(arm.part) for name, arm in arms.items()}
    table = runs.table().sort_values("arm", key=lambda arm: arm.map(places), kind="stable", ignore_index=True)
    compared = [Comparison(a, b, {a: 1, b: -1}) for a, b in _compared(arms)]
    ranges = dict.fromkeys([*_CURVATURES, "singular", "parameters"], (0, np.inf)) | {"positive": (0, 1)}
    tabulate = partial(summary_tables, runs, table, compared, Question(ranges=ranges))
    tables = at_this_look(job.storage(), "classifiers", plan.seeds, tabulate)
    built = _constructions_table()
    tables |= runs.stacked() | {
        "correlations": _correlations_table(table, arms),
        "constructions": built,
        "depth": _depth_table(table, arms, built),
    }
    return tables, search_notes(runs)


def _correlations_table(runs: pd.DataFrame, arms: Mapping[str, ClassifierArm]) -> pd.DataFrame:
    """Correlates over all runs with a gate, where α drives both; and within arm, where only seeds do."""
    rows = []
    for task in TASKS:
        gated = arm_rows(runs, arms, task, "alpha")
        values = gated[["accuracy", *_CURVATURES]]
        within = values - values.groupby(gated.arm).transform("mean")
        for scope, points in {"across α": values, "within α": within}.items():
            for measure in _CURVATURES:
                test = correlation(points[measure].to_numpy(), points.accuracy.to_numpy())
                if scope == "within α":  # the arms' means use up degrees of freedom that the test would count
                    test = Correlation(test.n, test.r, rho=test.rho)
                rows.append({"task": task, "scope": scope, "measure": measure} | test._asdict())
    return pd.DataFrame(rows)


def _constructions_table() -> pd.DataFrame:
    cases = [
        ("flat", 1, constructions.flat, [0.3, -0.7], 0),
        ("sphere", 1, constructions.sphere, [0.6, 0.9], 1),
    ]
    cases += [
        ("stack", depth, lambda depth=depth: constructions.stack(depth), [0.0, 0.0], depth**2)
        for depth in _CONSTRUCTED_DEPTHS
    ]
    with jax.enable_x64(), jax.default_device(host_device()):
        rows = [
            (name, depth, float(gaussian_curvature(build(), np.array(point))), exact)
            for name, depth, build, point, exact in cases
        ]
    return pd.DataFrame(rows, columns=["surface", "layers", "curvature", "closed_form"])


def _exponent(layers: pd.Series, values: pd.Series) -> float:
    if len(values) < 2 or not (values > 0).all():
        return np.nan
    return np.polyfit(np.log(layers), np.log(values), 1)[0].item()


def _depth_table(runs: pd.DataFrame, arms: Mapping[str, ClassifierArm], built: pd.DataFrame) -> pd.DataFrame:
    """Returns the exponent of a power law in depth, fitted within each seed."""
    stack = built[built.surface == "stack"]
    exponent = _exponent(stack.layers, stack.curvature)
    rows = [{"stack": "constructed", "measure": "curvature", "n": 1, "mean": exponent}]
    for kind in ("gated", "ungated"):
        by_seed = arm_rows(runs, arms, "depth", kind).groupby("seed")
        for measure in _CURVATURES:
            slopes = [_exponent(each.layers, each[measure]) for _, each in by_seed]
            rows.append({"stack": kind, "measure": measure} | over_seeds(np.array(slopes))._asdict())
    return (
        pd.DataFrame(rows)
        .drop(columns=["ci90_low", "ci90_high", "freedom"])
        .rename(columns={"mean": "exponent"})
    )
