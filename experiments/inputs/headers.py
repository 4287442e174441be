"""Which row of a table is its header."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ...models.errors import HeadwiseError

SEARCHED_ROWS = 30
_TITLE_ROWS = 3


class NotText(str):
    """How a list, a record or bytes are shown in a cell. They are carried along, but never scored."""

    def strip(self, chars: str | None = None, /) -> "NotText":
        return self


class Row(NamedTuple):
    """A row that is not empty, its cells stripped."""

    number: int
    cells: Sequence[str]
    typed: Sequence[str] = ()  # the cells with their outer white space, if any has some

    @classmethod
    def of(cls, number: int, typed: list[str]) -> "Row":
        cells = [cell.strip() for cell in typed]
        return cls(number, cells, () if cells == typed else typed)

    @property
    def filled(self) -> int:
        return len(self.cells) - self.cells.count("")

    @property
    def extent(self) -> int:
        """The number of cells up to the last filled one."""
        return next(end for end in range(len(self.cells), 0, -1) if self.cells[end - 1])


def header_key(name: str) -> str:
    """What is left of a column's name without its case, spacing and stray marks."""
    return re.sub(r"[\s_\-\u200b]+", "", name).strip(":*#").casefold()


def is_sentence(cell: str) -> bool:
    return " " in cell and cell.rstrip("\"'”’»)").endswith((".", "!", "?", "…"))


def find_header(rows: Sequence[Row], expect: Collection[str]) -> int | None:
    """The index of the row that holds an expected name and has only a title above it."""
    keys = {header_key(name) for name in expect}
    top = rows[:SEARCHED_ROWS]
    for index, row in enumerate(top):
        if not any(len(cell) < 200 and header_key(cell) in keys for cell in row.cells):
            continue
        below = top[index + 1 :]
        # A title may itself be an expected word, as "Sentences" is.
        if row.filled == 1 and 2 * sum(other.extent > row.extent for other in below) > len(below):
            continue
        if _is_title(top[:index], row):
            return index
    return None


def guess_header(rows: Sequence[Row], source: str) -> int | None:
    """The header's index where no name is known, or None for one column of texts with no header."""
    top = rows[:SEARCHED_ROWS]
    widest = max(row.filled for row in top)
    if widest > 1:
        return next(index for index, row in enumerate(top) if row.filled >= max(2, widest / 2))
    first, *rest = ("".join(row.cells) for row in top[:2])
    prose_follows = all(len(cell.split()) > 2 or is_sentence(cell) for cell in rest)
    if prose_follows and is_sentence(first):
        return None
    # Two bare words are a name above a full sentence, but may be a text above other fragments.
    name = r"[\w-]+( [\w-]+)?" if all(map(is_sentence, rest)) else r"[\w-]+"
    if prose_follows and rest and re.fullmatch(name, first):
        return 0
    raise HeadwiseError(
        f"{source}, row {top[0].number}: cannot tell whether {first[:40]!r} is a header or a text; "
        "make the first row the header 'text', or name the header with --column"
    )


def check_title(rows: Sequence[Row], index: int, source: str) -> None:
    """Refuses a list of texts among which one merely happens to be a usual name of a column."""
    header, above, below = rows[index], rows[:index], rows[index + 1 : SEARCHED_ROWS]
    if header.filled > 1 or not above or above[-1].number + 1 < header.number:
        return

    def kind(row: Row) -> str:
        return "sentence" if is_sentence(cell := "".join(row.cells)) else "phrase" if " " in cell else "word"

    if set(map(kind, above)) & set(map(kind, below)):
        name = "".join(header.cells)
        raise HeadwiseError(
            f"{source}, row {header.number}: cannot tell whether {name[:40]!r} is a header below a title, or "
            "one of the texts; make the first row the header 'text', or name the header with --column"
        )


def _is_title(above: Sequence[Row], header: Row) -> bool:
    """Whether rows can be dropped without losing data: a cell of data may also read "text"."""
    if not above:
        return True
    if header.filled == 1:
        lone = all(row.filled == 1 for row in above)
        return lone and len(above) <= _TITLE_ROWS and not all(is_sentence("".join(r.cells)) for r in above)
    if any(is_sentence(cell) and not cell.endswith("?") and cell.count(" ") > 2 for cell in header.cells):
        return False
    set_apart = above[-1].number + 1 < header.number
    return set_apart or all(row.filled < header.filled for row in above)
