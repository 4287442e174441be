"""What every analysis returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

Tables = Mapping[str, pd.DataFrame]


@dataclass(frozen=True)
class Result:
    """`result["effects"]` is the table that a run folder holds as `effects.csv`."""

    finding: str  # in plain sentences
    tables: dict[str, pd.DataFrame] = field(repr=False)
    overview: pd.DataFrame = field(repr=False)  # the short table that the command prints
    notes: list[str] = field(repr=False)  # what was left out or left empty, and why
    run: dict[str, Any] = field(repr=False)  # the content of run.json
    folder: Path | None = None

    def __getitem__(self, table: str) -> pd.DataFrame:
        if table not in self.tables:
            raise KeyError(f"no table {table!r}; this result has {', '.join(self.tables)}")
        return self.tables[table]


def stacked(tables: Mapping[Any, pd.DataFrame], keys: Sequence[str]) -> pd.DataFrame:
    """Returns the tables end to end, with each one's key in front as the columns `keys`."""
    return pd.concat(tables, names=[*keys, None]).reset_index(list(keys)).reset_index(drop=True)
