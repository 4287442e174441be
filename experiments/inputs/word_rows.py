"""Reading corpora with a word in each row, such as Natural Stories, MECO and Provo, joined into texts."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from ...models.errors import HeadwiseError
from . import limits
from .cells import MISSING, POSITION_NAMES, filled, labels, named_column, quoted, whole_number
from .files import JSON_SUFFIXES, read_file
from .lists import Names
from .remarks import in_rows, spelling_notes
from .scripts import are_unspaced, keeps_space
from .tables import Table, read_table
from .texts import PUNCTUATION, TEXT_NAMES, WORD_NAMES, Texts, text_column

_READERS = ("participant", "participant_id", "subject", "subject_id", "subj", "subid", "reader", "worker_id")
_SHORT = 60  # words: a text no longer than this is unlikely to say its first three again

Span = tuple[int, int]  # of characters
Place = tuple[int, int]  # a text, and a word in it
_Words = dict[int, int]  # of one text: by position, the index of a row that has its word


@dataclass(frozen=True)
class WordRows:
    texts: Texts  # joined; their columns are those that group the rows
    spans: list[list[Span]]  # of each text's words
    places: list[Place | None]  # of each row's word; None for a row that has none
    rows: tuple[int, ...]  # each row's number in the file, from 1
    words: tuple[str, ...]  # each row's cell
    columns: Mapping[str, tuple[str, ...]]  # the user's columns, by row


def read_word_rows(
    path: str | os.PathLike[str],
    group: Names,
    *,
    column: str | None = None,
    position: str | None = None,
    allow_gaps: bool = False,
    sheet: str | None = None,
    encoding: str | None = None,
) -> WordRows:
    """Joins the rows that agree in the `group` columns into a text, ordered by `position` or as given.

    Rows with the same group and position, as those of several participants, are one word.
    """
    file = read_file(path, sheet=sheet, encoding=encoding, scale=limits.WORD_ROWS_SCALE)
    table = read_table(file, expect=(*WORD_NAMES, *TEXT_NAMES), named=column)
    name = text_column(table, column, WORD_NAMES if table.find(*WORD_NAMES) else TEXT_NAMES)
    asked = [group] if group in table.header else group.split(",") if isinstance(group, str) else list(group)
    groups = list(dict.fromkeys(named_column(table, str(each), "--group") for each in asked or [""]))
    if name in groups:
        raise HeadwiseError(f"{table.source}: --group must name a text's label, and not the words' column")
    reader, notes = _Reader(table, name, groups, allow_gaps), list(table.notes)
    positions, by_text = reader.arrange(position and named_column(table, position, "--position"), notes)

    in_order = [[reader.words[row] for row in words.values()] for words in by_text.values()]
    joined = list(map(_join, in_order))
    place_of: dict[object, Place] = {
        (key, at): (text, word)
        for text, (key, words) in enumerate(by_text.items())
        for word, at in enumerate(words)
    }
    places = [place_of.get(each) for each in zip(reader.keys, positions, strict=True)]
    used = [row for words in by_text.values() for row in words.values()]
    typed = {table.rows[row]: reader.words[row] for row in used}
    for row in used if file.suffix not in JSON_SUFFIXES else ():  # JSON has null for a missing value
        for cell in {"NA", "NaN", "N/A"} & {reader.words[row], *reader.keys[row]}:
            raise HeadwiseError(
                f"{table.source}, row {table.rows[row]}: the word or its text's label is {cell}, as R writes "
                "a missing one; type it or empty the word's cell, or if it is meant, use JSON Lines"
            )
    notes += spelling_notes(list(typed.values()), list(typed))
    if marks := [row for row, word in typed.items() if not word.strip(PUNCTUATION)]:
        notes.append(f"In {in_rows(marks)}, punctuation stands alone. It is joined to the word before it.")
    if any(map(are_unspaced, in_order)):
        notes.append("Words of a script that is written without spaces are joined without them.")
    if lacking := [row for row, place in zip(table.rows, places, strict=True) if place is None]:
        notes.append(f"With no word or no position, and so with no surprisal: {in_rows(lacking)}.")
    texts = Texts(
        table.source,
        tuple(text for text, _ in joined),
        tuple(table.rows[min(words.values())] for words in by_text.values()),
        dict(zip(groups, zip(*by_text, strict=True), strict=True)),
        f"{len(table.rows):,} rows of column {quoted(name)}, grouped by {quoted(*groups)}",
        tuple(notes),
    )
    columns = table.columns(without=[name] if name == "word" else [])
    return WordRows(texts, [spans for _, spans in joined], places, table.rows, reader.words, columns)


class _Reader:
    """Puts a table's rows in their places. A row is an index into the table."""

    def __init__(self, table: Table, name: str, groups: Sequence[str], allow_gaps: bool) -> None:
        self.table, self.groups, self.allow_gaps = table, groups, allow_gaps
        self.words = filled(table, name, may_be_empty=True)
        self.keys = list(zip(*(labels(filled(table, each)) for each in groups), strict=True))
        for row, word in enumerate(self.words):
            if "\n" in word:
                raise HeadwiseError(
                    f"{self._where(row)}: the word runs over several lines, as when a quote is taken to open "
                    'a cell; put quotes around such a word, and double its own ("")'
                )

    def arrange(
        self, column: str | None, notes: list[str]
    ) -> tuple[Sequence[int | None], dict[tuple[str, ...], _Words]]:
        """Returns each row's position, and each text's words in order."""
        usual = [name for name in self.table.find(*POSITION_NAMES) if name not in self.groups]
        if not column and len(usual) > 1:
            raise HeadwiseError(
                f"{self.table.source}: any of {quoted(*usual)} could order the words; choose with --position"
            )
        if not column and not usual:
            by_text = self._by_text(positions := range(len(self.words)))
            self._check_file_order(by_text)
            notes.append("Words are in the order of the rows; --position names a column that orders them.")
            return positions, by_text
        column = column or usual[0]
        by_text = self._by_text(positions := self._positions(column), column)
        notes.append(
            f"Words are in the order of column {quoted(column)}, and rows that share it are one word."
        )
        self._check_gaps(positions, notes)
        return positions, by_text

    def _positions(self, column: str) -> list[int | None]:
        cells = self.table.column(column)
        numbers = {cell: whole_number(cell) for cell in dict.fromkeys(cells)}
        for cell, number in numbers.items():
            if number is None and cell.casefold() not in {*MISSING, "."}:
                raise HeadwiseError(
                    f"{self._where(cells.index(cell))}: {quoted(cell)} in column {quoted(column)} is not a "
                    "word's position; write a whole number, or name another column with --position"
                )
        return [numbers[cell] for cell in cells]

    def _by_text(self, positions: Sequence[int | None], column: str = "") -> dict[tuple[str, ...], _Words]:
        by_text: dict[tuple[str, ...], _Words] = {}
        for row, (key, at, word) in enumerate(zip(self.keys, positions, self.words, strict=True)):
            if at is not None and word:
                first = by_text.setdefault(key, {}).setdefault(at, row)
                if word != self.words[first]:
                    raise HeadwiseError(
                        f"{self._where(row)}: {self._name(key)} has {quoted(word)} at {quoted(column)} {at}, "
                        f"but {quoted(self.words[first])} in row {self.table.rows[first]}; correct one, add "
                        "the column that tells the texts apart to --group, or choose another --position"
                    )
        if not by_text:
            raise HeadwiseError(f"{self.table.source}: no row has both a word and a position")
        return {key: dict(sorted(words.items())) for key, words in by_text.items()}

    def _check_file_order(self, by_text: Mapping[tuple[str, ...], _Words]) -> None:
        readers = [self.table.column(name) for name in self.table.find(*_READERS)]
        for key, rows in by_text.items():
            has_several_readers = any(len({column[row] for row in rows}) > 1 for column in readers)
            is_apart = len(set(self.keys[min(rows) : max(rows)])) > 1
            if is_apart or has_several_readers or _is_repeated([self.words[row] for row in rows]):
                raise HeadwiseError(
                    f"{self._where(min(rows))}: the words of {self._name(key)} repeat or lie apart, as "
                    "for several participants; name the column of a word's position with --position, or add "
                    "the participant's column to --group"
                )

    def _check_gaps(self, positions: Sequence[int | None], notes: list[str]) -> None:
        """Provo leaves out each text's first word, and many corpora drop the rows of excluded words."""
        texts: dict[tuple[str, ...], set[int]] = {}
        for key, at in zip(self.keys, positions, strict=True):
            if at is not None:
                texts.setdefault(key, set()).add(at)
        ends, start = set(map(max, texts.values())), min(1, *map(min, texts.values()))
        for key, present in texts.items():
            before = min(present) - 1 if min(present) - 1 in ends else start - 1  # a count may run on
            for at in (low + 1 for low, high in pairwise([before, *sorted(present)]) if high > low + 1):
                gap = f"{self._name(key)} lacks position {at}, so its later words lack some of their context"
                if not self.allow_gaps:
                    raise HeadwiseError(f"{self.table.source}: {gap}; add the missing words, or --allow-gaps")
                return notes.append(f"Positions are missing. For example, {gap}.")

    def _where(self, row: int) -> str:
        return f"{self.table.source}, row {self.table.rows[row]}"

    def _name(self, key: Sequence[str]) -> str:
        return ", ".join(f"{name[:40]} {quoted(cell)}" for name, cell in zip(self.groups, key, strict=True))


def _is_repeated(words: Sequence[str]) -> bool:
    """Whether a text is one passage several times over, perhaps with gaps, or has each word several times."""
    doubled = sum(first == second for first, second in pairwise(words))
    phrases = list(zip(*(words[start:] for start in range(4)), strict=False))
    periods = (size for size in range(2, min(len(words) // 2, 12) + 1) if len(words) % size == 0)
    return (
        (doubled > 1 and 4 * doubled >= len(words))
        or (len(words) <= _SHORT and any(words[at : at + 3] == words[:3] for at in range(3, len(words))))
        or 4 * len(set(phrases)) < 3 * len(phrases)
        or any(words[size:] == words[:-size] for size in periods)
    )


def _join(words: Sequence[str]) -> tuple[str, list[Span]]:
    """Returns the text, and where each word lies in it."""
    unspaced, parts, spans, end = are_unspaced(words), [], [], 0
    for before, word in zip(["", *words], words, strict=False):
        is_apart = before and word.strip(PUNCTUATION) and (not unspaced or keeps_space(before, word))
        space = " " if is_apart else ""
        parts.append(space + word)
        spans.append((end + len(space), end := end + len(space) + len(word)))
    return "".join(parts), spans
