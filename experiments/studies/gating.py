"""The gating study's classifiers and constructions. Its language models are a study like any other."""

import jax
import numpy as np
import pandas as pd

from ...metrics.batching import Progress
from ...metrics.curvature import gaussian_curvature
from ...metrics.paired import Correlation, correlation, over_seeds
from ...models.backend import host_device
from ..runs.job import Job
from . import constructions
from .arms import Comparison
from .classifiers import TASKS, Design, train_classifier
from .definition import ClassifierSettings
from .runner import Outcome, Trial, run_arms
from .summary import search_notes, summary_tables

TABLES = ("correlations", "boundaries", "constructions", "depth")
CONTROLS = {"ungated-wider": Design(None, wider=True), "ungated-nonlinear": Design(None, nonlinear=True)}
_CURVATURES = ("scale_free", "curvature", "proxy")
_CONSTRUCTED_DEPTHS = (1, 2, 4, 8, 16, 32)


def run_gating(plan: ClassifierSettings, seed: int, job: Job) -> tuple[dict[str, pd.DataFrame], list[str]]:
    """Arms are named `curved/alpha-0.5`, `linear/ungated-wider` and `depth/gated-4`."""
    strengths = {f"alpha-{each:g}": Design(each) for each in sorted({0.0, 1.0, *plan.strengths})}
    arms = {
        f"{task}/{name}": (design, task) for name, design in (strengths | CONTROLS).items() for task in TASKS
    }
    pairs = [(name, "alpha-0") for name in list(strengths)[1:]] + [("alpha-1", name) for name in CONTROLS]
    compared = [(f"{task}/{a}", f"{task}/{b}") for task in TASKS for a, b in pairs]
    depths = sorted(set(plan.depths))
    for depth in depths:
        for kind, strength in (("ungated", None), ("gated", 1.0)):
            arms[f"depth/{kind}-{depth}"] = (Design(strength, residual_layers=depth), "curved")
        compared.append((f"depth/gated-{depth}", f"depth/ungated-{depth}"))

    def train(trial: Trial, _: Progress | None) -> Outcome:
        pictured = trial.seed == seed and not trial.arm.startswith("depth")
        return train_classifier(*arms[trial.arm], plan, trial.seed, trial.rate, boundary=pictured)

    seeds = [(seed + each) % 2**32 for each in range(plan.seeds)]
    runs = run_arms("classifiers", list(arms), seeds, list(dict.fromkeys(plan.learning_rates)), train, job)
    table = runs.table().sort_values(
        "arm",
        key=lambda arm: arm.str.split("/").str[0].map([*TASKS, "depth"].index),
        kind="stable",
        ignore_index=True,
    )
    tables = summary_tables(runs, table, [Comparison(a, b, {a: 1, b: -1}) for a, b in compared])
    built = _constructions_table()
    tables |= runs.stacked() | {
        "correlations": _correlations_table(table),
        "constructions": built,
        "depth": _depth_table(table, built),
    }
    return tables, search_notes(runs)


def _correlations_table(runs: pd.DataFrame) -> pd.DataFrame:
    """Over all runs with a gate, where α drives both; and within arm, where only the seed does."""
    rows = []
    for task in TASKS:
        gated = runs[runs.arm.str.startswith(f"{task}/alpha")]
        values = gated[["accuracy", *_CURVATURES]]
        for scope, own in {
            "across α": values,
            "within α": values - values.groupby(gated.arm).transform("mean"),
        }.items():
            for measure in _CURVATURES:
                found = correlation(own[measure].to_numpy(), own.accuracy.to_numpy())
                if scope == "within α":  # the arms' means use up degrees of freedom that the test would count
                    found = Correlation(found.n, found.r, rho=found.rho)
                rows.append({"task": task, "scope": scope, "measure": measure} | found._asdict())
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
    return (
        np.polyfit(np.log(layers), np.log(values), 1)[0].item()
        if (values > 0).all() and len(values) > 1
        else np.nan
    )


def _depth_table(runs: pd.DataFrame, built: pd.DataFrame) -> pd.DataFrame:
    """The exponent of a power law in depth, fitted within each seed."""
    stack = built[built.surface == "stack"]
    rows = [
        {
            "stack": "constructed",
            "measure": "curvature",
            "n": 1,
            "mean": _exponent(stack.layers, stack.curvature),
        }
    ]
    for kind in ("gated", "ungated"):
        own = runs[runs.arm.str.startswith(f"depth/{kind}")]
        for measure in _CURVATURES:
            slopes = [
                _exponent(each.arm.str.split("-").str[-1].astype(int), each[measure])
                for _, each in own.groupby("seed")
            ]
            rows.append({"stack": kind, "measure": measure} | over_seeds(np.array(slopes))._asdict())
    return pd.DataFrame(rows).rename(columns={"mean": "exponent"})
