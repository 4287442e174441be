"""Writing files so that they appear whole or not at all."""

import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TextIO, cast

import pandas as pd

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")


def draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


@contextmanager
def whole_file(path: Path) -> Iterator[BinaryIO]:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = draft_of(path)
    try:
        with draft.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(path)
    except OSError as error:
        if error.errno and error.filename in (None, str(draft)):
            error.filename = str(path)  # a failed write names no file
        raise
    finally:
        draft.unlink(missing_ok=True)


def _escape(cell: object) -> object:
    """Spreadsheets show a cell that starts with an apostrophe as text."""
    if isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell):
        return f"'{cell}"
    return cell


class _Rows(io.TextIOBase):
    """Takes CSV rows, one at a time, that end in CR LF, and writes them ending in LF.

    The csv module quotes a cell with a carriage return only if its rows end in one.
    """

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream

    def write(self, row: str, /) -> int:
        self._stream.write(row.removesuffix("\r\n").encode() + b"\n")
        return len(row)


def write_csv(table: pd.DataFrame, stream: BinaryIO, *, has_header: bool = True) -> None:
    safe = table.copy(deep=False)
    for name in table.select_dtypes(exclude=["number", "bool"]):
        safe[name] = table[name].map(_escape, na_action="ignore")
    header = [str(_escape(name)) for name in table.columns]
    safe.to_csv(cast(TextIO, _Rows(stream)), index=False, header=has_header and header, lineterminator="\r\n")
