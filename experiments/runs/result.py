"""What every analysis returns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from ..report.page import notebook_view
from ..report.section import Section
from ..report.style import drawing
from ..report.text import table_text

Tables = Mapping[str, pd.DataFrame]


class _Figures(dict[str, Figure]):
    def __missing__(self, name: str) -> Figure:
        raise KeyError(f"no figure {name!r}; this result has {', '.join(self) or 'none'}")


@dataclass(frozen=True)
class Result:
    """A finding, with its tables and figures. A notebook shows it as a short report.

    `result["effects"]` is the table that a run folder holds as `effects.csv`.
    """

    finding: str  # in plain sentences
    tables: dict[str, pd.DataFrame] = field(repr=False)
    notes: list[str] = field(repr=False)  # what was left out or left empty, and why
    run: dict[str, Any] = field(repr=False)  # the content of run.json
    folder: Path | None = None
    # The short table that the command prints, with headings in plain words.
    table: pd.DataFrame = field(default_factory=pd.DataFrame, repr=False)
    sections: Callable[["Result"], Sequence[Section]] = field(default=lambda _: (), repr=False, compare=False)

    @cached_property
    def figures(self) -> dict[str, Figure]:
        """The report's figures by name, drawn under Matplotlib's rcParams when they are first asked for."""
        return self.draw()

    def draw(self) -> dict[str, Figure]:
        """Draws `figures` anew, under the rcParams that hold now, and returns them."""
        with drawing({}):
            sections = self.sections(self)
            figures = _Figures({each.name: each.figure for each in sections if each.figure is not None})
        vars(self)["figures"] = figures
        return figures

    def __str__(self) -> str:
        """What the command prints."""
        ending = [f"Note: {note}" for note in self.notes]
        if self.folder:
            ending.append(f"Report: {self.folder / 'report.html'}")
        return "\n".join([self.finding, "", table_text(self.table), "", *ending])

    def _repr_html_(self) -> str:
        return notebook_view(self)

    def __getitem__(self, table: str) -> pd.DataFrame:
        if table not in self.tables:
            raise KeyError(f"no table {table!r}; this result has {', '.join(self.tables)}")
        return self.tables[table]


def stacked(tables: Mapping[Any, pd.DataFrame], keys: Sequence[str]) -> pd.DataFrame:
    """Returns the tables end to end, with each one's key in front as the columns `keys`."""
    return pd.concat(tables, names=[*keys, None]).reset_index(list(keys)).reset_index(drop=True)


def stacked_by_name(by_key: Mapping[Any, Tables], keys: Sequence[str]) -> dict[str, pd.DataFrame]:
    """Returns the tables of each name, `stacked` over the keys that have one."""
    names = dict.fromkeys(name for tables in by_key.values() for name in tables)
    return {
        name: stacked({key: tables[name] for key, tables in by_key.items() if name in tables}, keys)
        for name in names
    }
