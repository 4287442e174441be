"""A result's short table as plain text."""

import textwrap

import pandas as pd

_MAX_ROWS = 40
_HEADING_WIDTH = 12  # a longer heading is broken into lines, unless its column is wider anyway


def table_text(table: pd.DataFrame) -> str:
    columns = []
    for heading, values in table.head(_MAX_ROWS).items():
        cells = [" ".join(str(cell).split()) for cell in values]
        lines = textwrap.wrap(str(heading), max([_HEADING_WIDTH, *map(len, cells)]), break_long_words=False)
        width = max(map(len, [*lines, *cells]), default=0)
        columns.append([line.ljust(width) for line in (*lines, "-" * width, *cells)])
    height = max(map(len, columns), default=0)
    columns = [[" " * len(column[0])] * (height - len(column)) + column for column in columns]
    rows = ["  ".join(row).rstrip() for row in zip(*columns, strict=True)]
    if len(table) > _MAX_ROWS:
        rows.append(f"... and {len(table) - _MAX_ROWS} more rows")
    return "\n".join(rows)
