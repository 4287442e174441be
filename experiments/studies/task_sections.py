"""The sections of a study's report on a task's tests, and on the seeds that solve it."""

import pandas as pd

from ...metrics.statistics.shares import FEWEST_SEEDS
from ..analyses.catalogue import label
from ..report.section import Section
from ..report.wording import intervals, number
from ..runs.result import Tables
from ..training.report import TESTS, draw_tests
from ..training.task_tests import CAPACITY, MEAN_ACCURACY, accuracy_name
from .arm_sections import means
from .figures import by_group
from .solving import SOLVED, solved_name


def _rows(tables: Tables, measure: str) -> pd.DataFrame:
    """Returns the summary of one of headwise's measures, in which more is better; not of the user's."""
    return tables["summary"].query("measure == @measure and better > 0")


def task_sections(tables: Tables) -> list[Section]:
    sections = [_tests(tables)] if "tests" in tables else []
    solved = _rows(tables, SOLVED)
    if len(solved) and solved.n.max() > 1 and (sections or (solved["mean"] < 1).any()):
        sections.append(_solving(tables))
    return sections


def _tests(tables: Tables) -> Section:
    tests, arms = tables["tests"], tables["arms"]
    columns = {
        name: _rows(tables, accuracy_name(name))["mean"].map(number).tolist() for name in tests.test.unique()
    }
    columns = {f"test {name}": cells for name, cells in columns.items()}
    columns[label(MEAN_ACCURACY)] = means(tables, MEAN_ACCURACY)
    text = f"{TESTS} Lines are means over seeds, and bands reach from the lowest seed to the highest."
    if len(capacities := _rows(tables, CAPACITY)):
        columns["capacity (pairs)"] = intervals(capacities, "mean")
        columns["best run's capacity"] = capacities.best.map(number).tolist()
        text += (
            " Capacity is the most pairs up to which a run solves every test, so it cannot show more than "
            "were tested."
        )
    figure, _ = by_group(
        tables,
        arms,
        "",
        "accuracy (share)",
        lambda axes, arm, style: draw_tests(axes, tests, tests.arm == arm, style),
    )
    return Section(
        "Tests at other lengths and difficulties", text, figure, "tests", arms[["arm"]].assign(**columns)
    )


def _solving(tables: Tables) -> Section:
    def counts(rows: pd.DataFrame) -> list[str]:
        return [
            f"{share * seeds:.0f} of {seeds}" if seeds else ""
            for share, seeds in zip(rows["mean"], rows.n, strict=True)
        ]

    solved = _rows(tables, SOLVED)
    columns = {"seeds that solve it": counts(solved), "their share": intervals(solved, "mean")}
    columns["best run's accuracy"] = _rows(tables, "accuracy").best.map(number).tolist()
    for test in tables["tests"].test.unique() if "tests" in tables else ():
        seeds, best = counts(_rows(tables, solved_name(test))), _rows(tables, accuracy_name(test)).best
        columns[f"test {test}"] = [
            each and f"{each}; best {top:.2f}" for each, top in zip(seeds, best, strict=False)
        ]
    text = (
        "A run often either finds the solution or does not, and a mean then describes no run. A seed solves "
        "the task if it reaches data.target_accuracy. The share's interval is exact, and differences.csv has "
        "an exact paired test. "
    )
    if (seeds := solved.n.max()) < FEWEST_SEEDS:
        text += f"With {seeds} seeds that test cannot show any difference: it needs {FEWEST_SEEDS} or more."
    else:
        text += "That test is weak even with 20 seeds; accuracy over several difficulties is a finer measure."
    return Section("Seeds that solve the task", text, table=tables["arms"][["arm"]].assign(**columns))
