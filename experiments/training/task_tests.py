"""`data.tests`: a task at other lengths and difficulties than it was trained on."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ...metrics.statistics.intervals import mean_draws
from ...models.config import ModelConfig
from ...models.decoder import Decoder, count_parameters
from ...models.errors import HeadwiseError, naming
from ...models.own_code import Own
from ...weights.files.checksums import digest
from ..analyses.measure import Material, Measure, Reading
from ..analyses.readings import RENAMED
from ..inputs.configs import refuse_unknown, validated
from .data.base import Data, Samples
from .data.own_task import OwnTask
from .data.sources import TASK_CLASSES
from .evaluation import evaluate_model
from .settings import DIFFICULTIES, DataSettings, TestSettings

MEAN_ACCURACY, CAPACITY = "mean_test_accuracy", "capacity"
RESULT_COLUMNS = ("arm", "seed", "test", "scored", "loss", "accuracy")  # the others say what a test is


def accuracy_name(test: str) -> str:
    return f"accuracy_{test}"


class TaskTest(NamedTuple):
    task: Data
    samples: Samples
    changes: Mapping[str, Any]  # to the task, as the config gives them
    score_from: int
    content: str  # a digest of what is asked


def open_tests(settings: DataSettings, data: Data, config: ModelConfig) -> dict[str, TaskTest]:
    tests = {}
    for name, given in settings.tests.items():
        with naming(f"data.tests.{name}"):
            tests[name] = _open_test(given, settings, data)
            _require_positions(tests[name].task.positions, config)
    return tests


def _open_test(given: Mapping[str, Any], settings: DataSettings, data: Data) -> TaskTest:
    own = {key: value for key, value in given.items() if key in TestSettings.model_fields}
    test, changes = validated(TestSettings, own, ""), {key: given[key] for key in given if key not in own}
    same = {"task": settings.task, "vocab_size": data.vocab_size, "loss_on": settings.loss_on}
    same["samples"] = test.samples or settings.samples
    if isinstance(settings.task, Own):
        task = OwnTask(validated(DataSettings, same, ""), changes)
    else:
        difficulties = [key for key, tasks in DIFFICULTIES.items() if settings.task in tasks]
        refuse_unknown(changes, ["length", *difficulties, *TestSettings.model_fields])
        trained = {"length": data.length, **data.difficulty}
        task = TASK_CLASSES[str(settings.task)](validated(DataSettings, same | trained | changes, ""))
    if task.vocab_size != data.vocab_size:
        raise HeadwiseError("this changes the task's vocabulary, which a trained model cannot follow")
    samples = task.held_out("test")
    scored = samples.scored & (np.arange(task.length) >= test.score_from)
    if not scored.any():
        raise HeadwiseError(
            f"no token is scored from position {test.score_from} on, in sequences of {task.length}; lower "
            "score_from"
        )
    content = digest([each.tolist() for each in (samples.tokens, samples.answers, scored)])
    return TaskTest(task, samples._replace(scored=scored), changes, test.score_from, content)


def _require_positions(positions: int, config: ModelConfig) -> None:
    """A model runs beyond its context, unless it has weights for each position."""
    longer = replace(config, context=max(positions, config.context))
    if longer != config and count_parameters(longer) != count_parameters(config):
        raise HeadwiseError(
            f"the model learns weights for each of {config.context} positions, and this test has "
            f"{positions}; set model.context = {positions}"
        )


def tests_measure(tests: Mapping[str, TaskTest], tokens_in_a_batch: int) -> Measure:
    """Reads each test's accuracy, their mean, and the table `tests`."""

    def read(model: Decoder, material: Material) -> Reading:
        rows, draws = [], {}
        for name, (task, samples, changes, score_from, _) in tests.items():
            found = evaluate_model(model, task, samples, max(tokens_in_a_batch // task.length, 1))
            scored = samples.scored.sum(1)
            # Sequences differ in how many tokens they score, so each enters by its pull on the accuracy.
            pulls = (found.right - found.accuracy * scored) / scored.mean()
            draws[accuracy_name(name)] = found.accuracy + mean_draws(pulls, material.seed)
            numbers = {
                RENAMED * (key in RESULT_COLUMNS) + key: value
                for key, value in {**task.difficulty, **changes}.items()
                if isinstance(value, int | float)
            }
            rows.append(
                numbers
                | {"test": name, "length": task.length, "score_from": score_from, "scored": scored.sum()}
                | {"loss": found.scored_bits / scored.sum(), "accuracy": found.accuracy}
            )
        table = pd.DataFrame(rows)
        table = table[list(dict.fromkeys(["test", "length", *table]))]
        accuracies = dict(zip(map(accuracy_name, tests), table.accuracy, strict=True))
        draws[MEAN_ACCURACY] = np.mean(list(draws.values()), axis=0)
        return Reading(
            accuracies | {MEAN_ACCURACY: table.accuracy.mean()},
            {"tests": table},
            {name: each.tolist() for name, each in draws.items()},
        )

    content = [[name, repr(test.changes), test.score_from, test.content] for name, test in tests.items()]
    return Measure(f"tests-{digest(content)}", read)


def pairs_by_test(tests: Mapping[str, TaskTest]) -> dict[str, int]:
    """Of the tests that set one number of `pairs`."""
    return {name: each for name, test in tests.items() if isinstance(each := test.changes.get("pairs"), int)}


def capacity(tests: Mapping[str, TaskTest], numbers: Mapping[Any, float], target: float) -> float | None:
    """The most pairs up to which every test reaches the `target` accuracy; None if no test sets `pairs`."""
    if not (pairs := pairs_by_test(tests)):
        return None
    accuracies = np.array([numbers.get(accuracy_name(name), np.nan) for name in pairs])
    if np.isnan(accuracies).any():  # the run diverged
        return np.nan
    counts = np.array(list(pairs.values()), float)
    return counts[counts < counts[accuracies < target].min(initial=np.inf)].max(initial=0).item()
