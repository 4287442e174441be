"""Outcomes with two modes: whether a run solves its task and each test, and its capacity."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from ..analyses.measure import SHARE, Label
from ..training.recipe import Recipe
from ..training.task_tests import CAPACITY, accuracy_name, capacity, pairs_by_test
from .runner import Runs

SOLVED = "solved"
_ACCURACY = Label(bounds=SHARE, better=1)
_SOLVED = _ACCURACY._replace(is_yes_or_no=True)


def solved_name(test: str) -> str:
    return f"{SOLVED}_{test}"


def task_outcomes(recipes: Mapping[str, Recipe], runs: Runs) -> tuple[pd.DataFrame, dict[str, Label]]:
    """Returns a row for each chosen run, and the labels of its columns and of the tests' accuracies.

    A run that diverged has solved nothing. A name that a measure of the user's has is left to that.
    """
    rows, labels = [], {}
    tested = [pairs for recipe in recipes.values() for pairs in pairs_by_test(recipe.tests).values()]
    for trial, outcome in runs.chosen.items():
        recipe, row = recipes[trial.arm], {}
        target = recipe.plan.data.target_accuracy
        if recipe.data.has_answers and recipe.settings.steps:
            names = {SOLVED: "accuracy"} | {solved_name(each): accuracy_name(each) for each in recipe.tests}
            for name, accuracy in names.items():
                row[name] = np.nan if outcome.crash else float(outcome.measures.get(accuracy, -1) >= target)
            labels |= dict.fromkeys(names, _SOLVED)
        if (most := capacity(recipe.tests, outcome.measures, target)) is not None:
            row[CAPACITY], labels[CAPACITY] = most, Label(bounds=(0, max(tested)), better=1)
        rows.append(row)
    taken = {name for outcome in runs.chosen.values() for name in outcome.measures}
    labels = {name: each for name, each in labels.items() if name not in taken}
    accuracies = [accuracy_name(test) for recipe in recipes.values() for test in recipe.tests]
    return pd.DataFrame(rows, columns=list(labels)), labels | dict.fromkeys(accuracies, _ACCURACY)
