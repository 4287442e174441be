"""The texts that an analysis runs on."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from ...models.errors import HeadwiseError
from . import limits
from .cells import POSITION_NAMES, filled, named_column, no_such_column, quoted
from .decoding import check_characters
from .files import JSON_SUFFIXES, read_file, refuse_file_options
from .listed_prompts import ListedPrompt
from .remarks import are_single_words, excerpt, refuse_markup, spelling_notes, what_was_read
from .tables import Table, read_table

TEXT_NAMES = (
    "text",
    "texts",
    "sentence",
    "sentences",
    "stimulus",
    "stimuli",
    "prompt",
    "passage",
    "utterance",
)
WORD_NAMES = ("word", "words", "token")
PUNCTUATION = ",.;:!?"  # the marks that belong to the word before them
_GIVEN = "the given texts"


@dataclass(frozen=True)
class Texts:
    source: str  # the file's name, or "the given texts"
    texts: tuple[str, ...]  # in file order, duplicates kept, outer whitespace stripped
    rows: tuple[int, ...]  # each text's row or line in the file, from 1
    columns: Mapping[str, tuple[str, ...]]  # the user's other columns, by header
    place: str = field(default="", compare=False)  # where in the file, such as "column 'text'"
    remarks: tuple[str, ...] = field(default=(), compare=False)  # on what was skipped, or looks like a slip

    @property
    def notes(self) -> list[str]:
        """What a run tells the user about its input."""
        return [
            what_was_read(len(self.texts), "text", self.source, self.place, excerpt(self.texts[0])),
            *self.remarks,
        ]


def read_texts(
    source: str | os.PathLike[str] | Sequence[str],
    *,
    column: str | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
) -> Texts:
    """Read texts from a file (a string is a path), or check a sequence of them.

    `column` names the text column of a table, where it is not the only one and has no usual name.
    """
    if not isinstance(source, str | os.PathLike):
        refuse_file_options("a file, and not a list of texts", sheet=sheet, encoding=encoding)
        return _given(source, column)
    file = read_file(source, sheet=sheet, encoding=encoding)
    table = read_table(file, expect=TEXT_NAMES, named=column)
    positions = table.find(*POSITION_NAMES)
    name = text_column(table, column, WORD_NAMES if positions and not table.find(*TEXT_NAMES) else TEXT_NAMES)
    texts = filled(table, name)
    if positions and are_single_words(texts):
        raise HeadwiseError(
            f"{table.source}: each row is one word of a longer text, as column {quoted(positions[0])} shows; "
            "join them with `headwise surprisal --group COLUMN`, naming the column that labels a text, or to "
            f"score each word with no context, delete {quoted(positions[0])}"
        )
    if file.suffix not in JSON_SUFFIXES:
        refuse_markup(texts, table.rows, table.source)
    notes = [*table.notes, *spelling_notes(texts, table.rows)]
    if are_single_words(texts):
        notes.append("Each row is one word, and has no context; `surprisal --group` joins rows into texts.")
    place = f"column {quoted(name)}" if table.has_header else "a text a line"
    return Texts(table.source, texts, table.rows, table.columns(without=[name]), place, tuple(notes))


def text_column(table: Table, column: str | None, usual: Sequence[str]) -> str:
    """The header that `column` names; or else the only one, or the only one with a `usual` name."""
    if column is not None:
        return named_column(table, column, "--column")
    matches = table.header if len(table.header) == 1 else table.find(*usual)
    if len(matches) != 1:
        raise no_such_column(table, "cannot tell which column holds the texts", "--column")
    return matches[0]


def _given(source: object, column: str | None) -> Texts:
    if column is not None:
        raise HeadwiseError(f"{_GIVEN}: a list has no column {column!r}; leave `column` out")
    # Arrays and pandas series are welcome; iterating over these others would not give texts in order.
    unordered = isinstance(source, bytes | Mapping | set | frozenset) or hasattr(source, "columns")
    if unordered or not isinstance(source, Iterable):
        raise HeadwiseError(f"{_GIVEN}: got a {type(source).__name__}; pass a path or a list of strings")
    texts = []
    for row, text in enumerate(source, 1):
        where = f"{_GIVEN}, row {row}"
        limits.ROWS.check(row, _GIVEN)
        if listed := ListedPrompt.of(text, where):
            texts.append(listed)
            continue
        if not isinstance(text, str):
            raise HeadwiseError(
                f"{where}: expected a string, got {type(text).__name__}; pass a list, in which each text "
                "is a string, a list of token ids or a list of messages"
            )
        if not (text := str(text).strip()):
            raise HeadwiseError(f"{where}: the text is blank; remove it")
        limits.CELL_LENGTH.check(len(text), where)
        check_characters(text, where)
        texts.append(text)
    if not texts:
        raise HeadwiseError(f"{_GIVEN}: the list is empty; pass at least one text")
    rows = tuple(range(1, len(texts) + 1))
    return Texts(_GIVEN, tuple(texts), rows, {}, remarks=tuple(spelling_notes(texts, rows)))
