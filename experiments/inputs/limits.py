"""Bounds on input, far above real use, under which reading fits in 2 GB. docs/input.md lists them."""

from typing import NamedTuple

from ...models.errors import HeadwiseError


class Limit(NamedTuple):
    most: int
    unit: str
    fix: str = "split the file"

    def check(self, count: int, where: str) -> None:
        if count > self.most:
            raise self.refusal(where)

    def times(self, scale: int) -> "Limit":
        return self._replace(most=scale * self.most)

    def refusal(self, where: str) -> HeadwiseError:
        return HeadwiseError(f"{where}: over the limit of {self.most:,} {self.unit}; {self.fix}")


FILE_BYTES = Limit(64_000_000, "bytes")
# Rows and columns are Excel's own bounds, since its exports may be padded with empty ones up to them.
ROWS = Limit(1_048_576, "rows")
COLUMNS = Limit(16_384, "columns", "remove those that are not needed")
CELLS = Limit(5_000_000, "cells or JSON values")
CELL_LENGTH = Limit(1_000_000, "characters in a cell or line", "split the text")
JSON_DEPTH = Limit(100, "levels of JSON nesting", "flatten the data")
WORKBOOK_BYTES = Limit(128_000_000, "bytes in an unpacked workbook", "save the sheet as CSV")
UNPACKED_BYTES = Limit(
    128_000_000, "bytes in an unpacked Parquet file", "keep only the columns that are needed"
)
WORKBOOK_TAGS = Limit(4_000_000, "XML tags in a workbook", "save the sheet as CSV")
CONFIG_BYTES = Limit(100_000, "bytes in a config", "shorten it")

# A file with a row for each word and participant may have this many times the bytes, rows and cells.
WORD_ROWS_SCALE = 4
CIRCUIT_SCALE = 3  # likewise, a circuit that lists every edge
