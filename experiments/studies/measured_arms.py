"""A study's results as its measures see them, and what those add to its report."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from ..analyses.catalogue import MEASURES, described, is_built_in
from ..analyses.measure import Measure
from ..report.section import Section
from ..report.wording import intervals
from ..runs.identity import slug
from ..runs.result import Tables
from . import figures
from .verdicts import differences_table


def means(tables: Tables, name: str) -> list[str]:
    return intervals(tables["summary"][tables["summary"].measure == name], "mean")


def figure_name(name: str) -> str:
    return described(name).figure or name if is_built_in(name) else f"own-{slug(name)}"


def measures_in(tables: Tables) -> list[Measure]:
    return [each for each in MEASURES.values() if each.labels.keys() & set(tables["runs"])]


class MeasuredArms:
    """The `Arms` that a measure's sections take."""

    def __init__(self, tables: Tables, paired: str) -> None:
        self.tables, self.paired, self.several_seeds = tables, paired, tables["runs"].seed.nunique() > 1

    def between(self, name: str, heading: str, text: str = "") -> Section:
        figure, table = (
            figures.measure(self.tables, name),
            differences_table(self.tables["differences"], name),
        )
        return Section(heading, f"{text} {self.paired}".strip(), figure, figure_name(name), table)

    def means(self, headings: Mapping[str, str]) -> pd.DataFrame:
        columns = {
            heading: cells for name, heading in headings.items() if (cells := means(self.tables, name))
        }
        return self.tables["arms"][["arm"]].assign(**columns)

    def styles(self) -> dict[str, dict[str, Any]]:
        return figures._styles(self.tables)

    def ratio_by_length(self, rows: pd.DataFrame, column: str, ylabel: str) -> Figure:
        return figures._ratio_by_length(self.tables, rows, column, ylabel)

    def sections(self, measure: Measure) -> list[Section]:
        if measure.sections:
            return list(measure.sections(self))
        names = [name for name in measure.labels if means(self.tables, name)]
        return [self.between(name, described(name).title.capitalize()) for name in names]
