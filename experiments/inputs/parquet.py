"""The cells of a Parquet file, as text."""

import io
from typing import Any

from ...models.errors import HeadwiseError
from . import limits
from .decoding import check_characters
from .files import File
from .headers import NotText, Row

_ROWS_AT_ONCE = 256


def is_parquet(file: File) -> bool:
    return file.data.startswith(b"PAR1") and (file.suffix == ".parquet" or file.data.endswith(b"PAR1"))


def parquet_rows(file: File) -> tuple[list[str], list[Row]]:
    """The columns' names, and the rows that are not empty. The first row of data is row 1."""
    import pyarrow.parquet  # slow to import, and most input is not Parquet

    unpacked, rows, number, characters = limits.UNPACKED_BYTES.times(file.scale), [], 0, 0
    try:
        reader = pyarrow.parquet.ParquetFile(io.BytesIO(file.data))
        sizes = reader.metadata
        limits.ROWS.times(file.scale).check(sizes.num_rows, file.name)
        limits.COLUMNS.check(sizes.num_columns, file.name)
        groups = [sizes.row_group(at) for at in range(sizes.num_row_groups)]
        values = sum(group.column(at).num_values for group in groups for at in range(sizes.num_columns))
        limits.CELLS.times(file.scale).check(values, file.name)
        unpacked.check(sum(group.total_byte_size for group in groups), file.name)
        for batch in reader.iter_batches(_ROWS_AT_ONCE):
            # A repeated text is stored once, however many cells show it.
            unpacked.check(characters := characters + batch.nbytes, file.name)
            for record in zip(*(column.to_pylist() for column in batch.columns), strict=True):
                number += 1
                if (row := Row.of(number, [_text(value) for value in record])).filled:
                    check_characters("".join(row.cells), f"{file.name}, row {number}")
                    rows.append(row)
        return reader.schema_arrow.names, rows
    except HeadwiseError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise HeadwiseError(f"{file.name}: the Parquet file cannot be read ({error!s:.80})") from None


def _text(value: Any) -> str:
    if isinstance(value, bytes | list | dict):
        return NotText(value)
    return "" if value is None or value != value else str(value)  # NaN is how pandas leaves a gap
