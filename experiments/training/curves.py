"""Learning curves: stored rows, and the table that they make."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from ...models.decoder import Decoder
from ..analyses.measure import Material, Measure
from ..analyses.readings import as_columns, read_measures

Row = dict[str, Any]
# A row holds each measure's numbers under the measure's key, so that those of other code are never shown.
MEASURED = "measured"


def measured(measures: Sequence[Measure], model: Decoder, material: Material) -> Row:
    """Returns what the measures add to a row. Rows are stored with the checkpoints, and resume with them."""
    return {MEASURED: {each.key: read_measures([each], lambda: model, material).numbers for each in measures}}


def flat_row(row: Row, measures: Sequence[Measure]) -> dict[str, float]:
    stored = row.get(MEASURED, {})
    numbers = as_columns([(each, stored[each.key]) for each in measures if each.key in stored])
    return {name: value for name, value in row.items() if name != MEASURED} | numbers


def curve_table(rows: Sequence[Row], measures: Sequence[Measure]) -> pd.DataFrame:
    return pd.DataFrame(flat_row(row, measures) for row in rows)


def measured_columns(curves: pd.DataFrame) -> list[str]:
    """Returns the names of the columns that measures have added."""
    after = curves.columns[curves.columns.tolist().index("gradient_norm") + 1 :]
    return [name for name in after if name not in ("balance_loss", "z_loss", "teacher_kl")]
