"""The cells of an xlsx workbook, as text."""

import datetime
import io
import re
import warnings
import zipfile
from collections.abc import Collection, Iterator
from contextlib import closing
from typing import Any

from ...models.errors import HeadwiseError
from . import limits
from .decoding import SAVE_AS
from .files import File
from .headers import Row, find_header

_UNCOMPUTED = "\0"  # XML cannot hold this character, so no real cell equals it


def is_archive(file: File) -> bool:
    return file.data.startswith((b"PK\x03\x04", b"PK\x05\x06"))


def workbook_rows(file: File, expect: Collection[str], notes: list[str]) -> list[Row]:
    """The rows of the chosen sheet; or of the only visible one that is filled, or has an expected header."""
    try:
        _check_archive(file)
        # openpyxl warns of each style and extension that it drops; none bears on the cells.
        with warnings.catch_warnings(action="ignore"):
            sheets = _filled_sheets(file)
    except HeadwiseError:
        raise
    except Exception as error:  # zipfile, zlib, the XML parser and openpyxl share no narrower class
        raise HeadwiseError(f"{file.name}: the workbook is damaged; open it and save it again") from error
    titles = list(sheets)
    if len(titles) > 1:
        titles = [title for title in titles if find_header(sheets[title], expect) is not None]
        if len(titles) != 1:
            listed = ", ".join(map(repr, (titles or list(sheets))[:10]))
            raise HeadwiseError(
                f"{file.name}: several sheets are filled ({listed}); choose one with --sheet, or hide the "
                "others"
            )
        others = ", ".join(repr(title) for title in sheets if title != titles[0])
        notes.append(
            f"Of {file.name}, the sheet {titles[0]!r} is read, and not {others}; --sheet chooses another."
        )
    elif titles and file.sheet is not None:
        notes.append(f"Of {file.name}, the sheet {titles[0]!r} is read.")
    if not titles:
        return []
    for number, cells, _ in sheets[titles[0]]:
        if _UNCOMPUTED in cells:
            raise HeadwiseError(
                f"{file.name}, row {number}: the formula in column {cells.index(_UNCOMPUTED) + 1} has no "
                "saved value; open the workbook in a spreadsheet and save it, or store the cell as text"
            )
    return sheets[titles[0]]


def _check_archive(file: File) -> None:
    with zipfile.ZipFile(io.BytesIO(file.data)) as archive:
        members = archive.infolist()
        if not any(member.filename.startswith("xl/") and "workbook" in member.filename for member in members):
            raise HeadwiseError(
                f"{file.name}: this is a Word, OpenDocument or zip file, not an xlsx workbook; {SAVE_AS}"
            )
        limits.WORKBOOK_BYTES.check(sum(member.file_size for member in members), file.name)
        tags = 0
        for member in members:
            # zipfile unpacks the other methods without a bound, and no spreadsheet writes them.
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise zipfile.BadZipFile("unusual compression")
            with archive.open(member) as stream:
                content = stream.read(member.file_size)
            if b"<!ENTITY" in content and "/media/" not in member.filename:  # would outgrow the limit
                raise zipfile.BadZipFile("XML entities")
            limits.WORKBOOK_TAGS.check(tags := tags + content.count(b"<"), file.name)
            # openpyxl builds a whole row before it shows any of it.
            for row in re.split(rb"<(?:\w{1,16}:)?row\b", content)[1:]:
                if len(row) > limits.COLUMNS.most:
                    limits.COLUMNS.check(len(re.findall(rb"<(?:\w{1,16}:)?c[\s/>]", row)), file.name)


def _filled_sheets(file: File) -> dict[str, list[Row]]:
    sheets: dict[str, list[Row]] = {}
    # openpyxl shows either the formulas or their saved values. A second pass runs only as far as needed.
    saved = enumerate(_sheet_rows(file, data_only=True))
    cells = characters = 0
    for index, (title, number, row) in enumerate(_sheet_rows(file, data_only=False)):
        limits.ROWS.check(number, file.name)
        limits.CELLS.check(cells := cells + max(len(row), 1), file.name)
        values = row
        if any(cell.data_type == "f" for cell in row):
            values = next(saved_row for at, (_, _, saved_row) in saved if at == index)
        texts = [_text(cell, value) for cell, value in zip(row, values, strict=True)]
        # A shared string is stored once, however many cells show it.
        limits.WORKBOOK_BYTES.check(characters := characters + sum(map(len, texts)), file.name)
        if (read := Row.of(number, texts)).filled:
            sheets.setdefault(title, []).append(read)
    return sheets


def _sheet_rows(file: File, *, data_only: bool) -> Iterator[tuple[str, int, tuple[Any, ...]]]:
    import openpyxl  # slow to import, and most input is not a workbook

    book: Any = openpyxl.load_workbook(io.BytesIO(file.data), read_only=True, data_only=data_only)
    with closing(book):
        for sheet in _chosen(file, book.worksheets):
            sheet.reset_dimensions()  # some programs state a wrong size, which would cut rows off
            for number, row in enumerate(sheet.iter_rows(), 1):
                yield sheet.title, number, row


def _chosen(file: File, sheets: list[Any]) -> list[Any]:
    """The sheet with the given name, or else the given number; without a choice, every visible one."""
    if file.sheet is None:
        return [sheet for sheet in sheets if sheet.sheet_state == "visible"]
    named = [sheet for sheet in sheets if sheet.title.strip().casefold() == file.sheet.strip().casefold()]
    if chosen := named or [sheet for place, sheet in enumerate(sheets, 1) if str(place) == file.sheet]:
        return chosen
    listed = ", ".join(repr(sheet.title) for sheet in sheets[:30])
    raise HeadwiseError(f"{file.name}: there is no sheet {file.sheet!r:.40}; choose among {listed}")


def _text(cell: Any, saved: Any) -> str:
    match value := saved.value:
        case None:
            # A formula whose result is the empty string has the type "str".
            return _UNCOMPUTED if cell.data_type == "f" and saved.data_type != "str" else ""
        case bool():
            return str(value).upper()
        case float():
            return f"{value:.15g}"  # the digits that a spreadsheet keeps
        case datetime.datetime():
            return str(value).removesuffix(" 00:00:00")
        case _:
            return str(value).replace("_x000D_", "").replace("\r\n", "\n")
