"""Pairs of a clean and a corrupted prompt: from a table of them, from garden-path stimuli, or from Python."""

import ast
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ...models.errors import HeadwiseError
from .cells import TYPE_NAMES, filled, find_column, labels, match_name, named_column, quoted
from .files import DATA, File, read_file, refuse_file_options
from .given import given_table
from .headers import NotText
from .lists import Names
from .remarks import excerpt, spelling_notes, what_was_read
from .stimuli import Sentence, Stimuli, read_stimuli
from .stimuli.layouts import HEADER_NAMES
from .stimuli.suites import REGION_NUMBER, is_suite
from .tables import Table, read_table

PACKAGED_PAIRS = "the packaged, model-written pairs"  # their `source`
# In place of a file, these name the packaged pairs and the packaged stimuli.
INDIRECT_OBJECT, GARDEN_PATH = "indirect-object", "garden-path"
PAIR_COLUMNS = ("clean", "corrupted", "answer", "foil")
_LIKE_A_LIST = re.compile(
    r"""\[['"].*['"]\]|\[\s*+\d++([\s,]++\d++)++\s*+\]""", re.DOTALL
)  # as NumPy prints one, too
_OPTIONS = "--clean, --corrupted, --answer and --foil"

PairSource = str | os.PathLike[str] | Stimuli | Iterable[Sequence[Any] | Mapping[str, Any]] | None
Answer = str | tuple[str, ...]  # one, or a set of which any is right


class PairColumns(NamedTuple):
    """The user's names for the columns of a table of pairs. None is the usual name."""

    clean: str | None = None
    corrupted: str | None = None
    answer: str | None = None
    foil: str | None = None
    answer_ids: bool | None = None  # whether the answer and the foil are token ids

    @property
    def given(self) -> tuple[str | None, ...]:
        return self.clean, self.corrupted, self.answer, self.foil

    @property
    def names(self) -> list[str]:
        return [name or usual for name, usual in zip(self.given, PAIR_COLUMNS, strict=True)]


class TextPair(NamedTuple):
    """A text is empty if the file has no such column."""

    clean: str
    corrupted: str
    answer: Answer
    foil: Answer
    row: int  # in the file, from 1
    type: str
    columns: Mapping[str, str]  # the user's other columns, with the same keys in every pair
    is_attached: bool = False  # whether the answer is known to follow the prompt with no space


@dataclass(frozen=True)
class PromptPairs:
    source: str  # the file's name
    pairs: tuple[TextPair, ...]
    notes: tuple[str, ...] = ()
    # Stimuli and packaged pairs were not written for this model, so a pair that does not suit it is left out.
    may_leave_out: bool = False
    reading: tuple[str, ...] = ()  # the notes that show what was read
    answer_ids: bool = False


def read_pairs(
    source: PairSource,
    columns: PairColumns = PairColumns(),  # noqa: B008  (a tuple)
    *,
    types: Names | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
    **design: Any,
) -> PromptPairs:
    """Reads a file or a list of pairs; None gives the packaged ones. `design` is for `read_stimuli`."""
    design = {name: value for name, value in design.items() if value is not None}
    is_path = isinstance(source, str | os.PathLike)
    packaged = str(source) if is_path and not os.path.isfile(source) else None
    if not is_path or packaged in (INDIRECT_OBJECT, GARDEN_PATH):
        refuse_file_options("a file of pairs (--pairs)", sheet=sheet, encoding=encoding)
    if source is None or packaged == INDIRECT_OBJECT:
        content = replace(read_table(DATA / "pairs.csv", expect=PAIR_COLUMNS), source=PACKAGED_PAIRS)
    elif isinstance(source, Stimuli):
        content = source
    elif not is_path:
        names = columns.names
        content = given_table(
            source, PAIR_COLUMNS, names[: 2 if columns.answer_ids else 4], names[2:], names[:2]
        )
    elif packaged == GARDEN_PATH:
        content, design = read_stimuli(None, **design), {}
    else:
        content = _read(read_file(source, sheet=sheet, encoding=encoding), columns, design)
        design = {} if isinstance(content, Stimuli) else design
    if design:
        raise HeadwiseError(f"{content.source}: --{min(design)} is for a file of garden-path stimuli")
    if isinstance(content, Table):
        return _of_types(_of_table(content, columns), types)
    if any(columns):
        raise HeadwiseError(f"{content.source}: {_OPTIONS}, and --answer-ids, are for a table of prompts")
    return _of_types(_of_stimuli(content), types)


def _read(file: File, columns: PairColumns, design: dict[str, Any]) -> Table | Stimuli:
    if is_suite(file):
        return read_stimuli(file, **design)
    table = read_table(file, expect=(*columns.names[:2], *HEADER_NAMES, REGION_NUMBER))
    if any(columns) or table.find(*PAIR_COLUMNS[:2]):
        return table
    try:
        return read_stimuli(file, **design)
    except HeadwiseError as error:
        raise HeadwiseError(
            f"{file.name}: no columns 'clean' and 'corrupted' among {quoted(*table.header)}; name yours with "
            f"{_OPTIONS}. Nor can it be read as garden-path stimuli ({error})"
        ) from None


def _of_table(table: Table, columns: PairColumns) -> PromptPairs:
    names = [
        named_column(table, name or usual, f"--{usual}")
        if name or usual == "clean"
        else find_column(table, [usual])
        for name, usual in zip(columns.given, PAIR_COLUMNS, strict=True)
    ]
    typed, blank = table.as_typed(), ("",) * len(table.rows)
    clean, corrupted = (
        filled(typed, name) if name and any(typed.column(name)) else blank for name in names[:2]
    )
    answer_cells = (cell for name in names[2:] if name for cell in typed.column(name))
    has_sets = any(_listed(cell, columns.answer_ids)[1:] for cell in answer_cells)
    answers = [_answers(typed, name, columns.answer_ids, has_sets) if name else blank for name in names[2:]]
    if not clean[0]:
        raise HeadwiseError(f"{table.source}: the column {quoted(str(names[0]))} is empty")
    types = labels(table.column(name)) if (name := find_column(table, TYPE_NAMES)) else blank
    others = [
        {name: cell for name, cell in zip(table.header, cells, strict=True) if name not in names}
        for cells in table.cells
    ]
    pairs = tuple(map(TextPair, clean, corrupted, *answers, table.rows, types, others))
    place = f"columns {quoted(*filter(None, names))}"
    read = what_was_read(len(pairs), "pair", table.source, place, excerpt(clean[0]))
    reading = (read, *table.notes, *spelling_notes([*clean, *corrupted], table.rows * 2))
    is_packaged = table.source == PACKAGED_PAIRS
    return PromptPairs(table.source, pairs, (), is_packaged, reading, bool(columns.answer_ids))


def _listed(cell: str, are_ids: bool | None) -> list[str]:
    """The members of a list, if the cell is one: in JSON or Parquet, or as pandas writes it into a text."""
    for parse in (json.loads, ast.literal_eval) if cell.lstrip().startswith(("[", "(", "{")) else ():
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            values = parse(cell.strip())
            kinds = {str, int} if are_ids or isinstance(cell, NotText) else {str}
            if (
                isinstance(values, list | tuple | set)
                and set(map(type, values)) <= kinds
                and "" not in values
            ):
                texts = list(dict.fromkeys(map(str, values)))
                return sorted(texts) if isinstance(values, set) else texts
    return []


def _answers(table: Table, name: str, are_ids: bool | None, are_sets: bool) -> Sequence[Answer]:
    """Unless they `are_sets`, a list of one is that answer. A space after an answer is a file's padding."""
    answers: list[Answer] = []
    for row, cell in zip(table.rows, table.column(name), strict=True):
        if (are_sets or isinstance(cell, NotText)) and (listed := _listed(cell, are_ids)):
            answers.append(tuple(listed) if are_sets else listed[0])
        elif not isinstance(cell, NotText) and _LIKE_A_LIST.fullmatch(cell.strip()):
            raise HeadwiseError(
                f"{table.source}, row {row}: cannot tell whether {quoted(cell)} is a set or a text; "
                'write a set as ["53", "54"], or save the pairs as JSON, with such a text in a list of one'
            )
        elif isinstance(cell, NotText) or (are_sets and cell.strip() == "[]"):
            raise HeadwiseError(
                f"{table.source}, row {row}: column {quoted(name)} holds {quoted(cell)}; it needs a text, or "
                "a list of texts of which none is empty"
            )
        else:
            text = (cell.rstrip(" ") or " ") if table.typed and cell.endswith(" ") else cell
            answers.append((text,) if are_sets and text else text)
    if not any(answers):
        return answers
    filled(replace(table, header=(name,), cells=tuple(zip(map("".join, answers)))), name)
    are_numbers = all(each.strip().isdecimal() for answer in answers for each in members(answer))
    if are_ids and not are_numbers:
        raise HeadwiseError(
            f"{table.source}: with --answer-ids, column {quoted(name)} must hold whole numbers"
        )
    if are_ids is None and are_numbers and re.search(r"(^|[\W_])(ids?|idx|index)$", name, re.IGNORECASE):
        raise HeadwiseError(
            f"{table.source}: column {quoted(name)} seems to hold token ids; say so with --answer-ids, or "
            "with --no-answer-ids that its numbers are text"
        )
    return answers


def members(answer: Answer) -> tuple[str, ...]:
    return (answer,) if isinstance(answer, str) else answer


def _of_stimuli(stimuli: Stimuli) -> PromptPairs:
    """The control is clean and the garden path corrupted, each up to the critical words: the answer."""

    def cut(sentence: Sentence) -> tuple[str, str]:
        return sentence.phrase(0, sentence.critical.start), sentence.critical_words

    pairs, differing = [], []
    for pair in stimuli.pairs:
        garden_path, control = stimuli.sentences[pair.garden_path], stimuli.sentences[pair.control]
        (clean, answer), (corrupted, other_answer) = cut(control), cut(garden_path)
        if answer != other_answer or not (clean and corrupted):
            differing.append(garden_path.row)
            continue
        columns = {"item": pair.item, "type": pair.type}
        is_attached = control.phrase(0, control.critical.stop) == clean + answer
        pairs.append(TextPair(clean, corrupted, answer, "", garden_path.row, pair.type, columns, is_attached))
    cause = "the two sentences need the same critical words, with other words before them"
    if not pairs:
        raise HeadwiseError(f"{stimuli.source}: no pair can be used, since {cause}")
    notes = [
        *stimuli.notes,
        "Of garden-path stimuli, the control is the clean prompt and the garden path the corrupted one. "
        "The critical words are the answer.",
        *([left_out_note(differing, cause)] if differing else []),
    ]
    return PromptPairs(
        stimuli.source, tuple(pairs), tuple(notes), may_leave_out=True, reading=tuple(stimuli.reading)
    )


def left_out_note(rows: Sequence[int], cause: str) -> str:
    shown = ", ".join(map(str, rows[:12])) + (", ..." if rows[12:] else "")
    count = f"{len(rows)} pairs (rows" if rows[1:] else "1 pair (row"
    return f"Left out: {count} {shown}), since {cause}."


def _of_types(given: PromptPairs, types: Names | None) -> PromptPairs:
    if types is None:
        return given
    present = list(dict.fromkeys(pair.type for pair in given.pairs if pair.type))
    if not present:
        raise HeadwiseError(f"{given.source}: --types needs a column 'type'")
    asked = {
        name: match_name(name, present) for name in (types.split(",") if isinstance(types, str) else types)
    }
    if unknown := [name for name, match in asked.items() if match is None] or ([] if asked else [""]):
        raise HeadwiseError(f"{given.source}: no type {quoted(unknown[0])} among {quoted(*present)}")
    return replace(given, pairs=tuple(pair for pair in given.pairs if pair.type in asked.values()))
