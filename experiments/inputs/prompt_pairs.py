"""Pairs of a clean and a corrupted prompt: from a table of them, from garden-path stimuli, or from Python."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, cast

from ...models.errors import HeadwiseError
from .decoding import check_characters
from .files import File, read_file
from .lists import Names
from .stimuli import Sentence, Stimuli, read_stimuli
from .stimuli.cells import TYPE_NAMES, filled, find_column, labels, match_name, need_column, quoted
from .stimuli.layouts import HEADER_NAMES
from .stimuli.suites import is_suite
from .tables import Table, read_table
from .texts import SPREADSHEET_ERRORS

PACKAGED_PAIRS = "the packaged, model-written pairs"  # their `source`
# In place of a file, these name the packaged pairs and the packaged stimuli.
INDIRECT_OBJECT, GARDEN_PATH = "indirect-object", "garden-path"
_COLUMNS = ("clean", "corrupted", "answer", "foil")
_GIVEN = "the given pairs"
_PATH = Path(__file__).parents[1] / "data" / "pairs.csv"

PairSource = str | os.PathLike[str] | Stimuli | Iterable[Sequence[str] | Mapping[str, str]] | None


class TextPair(NamedTuple):
    """A text is empty if the file has no such column."""

    clean: str
    corrupted: str
    answer: str
    foil: str
    row: int  # in the file, from 1
    type: str
    columns: Mapping[str, str]  # the user's other columns, with the same keys in every pair


@dataclass(frozen=True)
class PromptPairs:
    source: str  # the file's name
    pairs: tuple[TextPair, ...]
    notes: tuple[str, ...] = ()
    # Stimuli and packaged pairs were not written for this model, so a pair that does not suit it is left out.
    may_leave_out: bool = False


def read_pairs(source: PairSource, *, types: Names | None = None, **design: Any) -> PromptPairs:
    """Reads a file or a list of pairs; None gives the packaged ones. `design` is for `read_stimuli`."""
    design = {name: value for name, value in design.items() if value is not None}
    is_a_name = isinstance(source, str | os.PathLike) and not os.path.isfile(source)
    if source is None or (is_a_name and str(source) == INDIRECT_OBJECT):
        given = replace(
            _of_table(read_table(_PATH, expect=_COLUMNS)), source=PACKAGED_PAIRS, may_leave_out=True
        )
    elif isinstance(source, Stimuli):
        given = _of_stimuli(source)
    elif not isinstance(source, str | os.PathLike):
        given = _of_table(_given_table(source))
    elif is_a_name and str(source) == GARDEN_PATH:
        return _of_types(_of_stimuli(read_stimuli(None, **design)), types)
    elif isinstance(content := _read(read_file(source), design), Stimuli):
        return _of_types(_of_stimuli(content), types)
    else:
        given = _of_table(content)
    if design:
        raise HeadwiseError(f"{given.source}: --{min(design)} is for a file of garden-path stimuli")
    return _of_types(given, types)


def _read(file: File, design: dict[str, Any]) -> Table | Stimuli:
    if is_suite(file):
        return read_stimuli(file, **design)
    if (table := read_table(file, expect=(*_COLUMNS[:2], *HEADER_NAMES))).find(*_COLUMNS[:2]):
        return table
    try:
        return read_stimuli(file, **design)
    except HeadwiseError as error:
        raise HeadwiseError(
            f"{file.name}: no columns 'clean' and 'corrupted' among {quoted(*table.header)}. Nor can it be "
            f"read as garden-path stimuli ({error})"
        ) from None


def _given_table(source: Any) -> Table:
    rows = source.to_dict("records") if hasattr(source, "columns") else source
    if isinstance(rows, Mapping | bytes) or not isinstance(rows, Iterable) or not (rows := list(rows)):
        raise HeadwiseError(f"{_GIVEN}: pass a path, a DataFrame, or a list of ({', '.join(_COLUMNS)})")
    rows = cast(
        list[Any],
        [
            dict(zip(_COLUMNS, row, strict=False)) if isinstance(row, tuple | list) and len(row) <= 4 else row
            for row in rows
        ],
    )
    for number, row in enumerate(rows, 1):
        if not isinstance(row, Mapping) or row.keys() != rows[0].keys():
            raise HeadwiseError(
                f"{_GIVEN}, row {number}: each pair is a tuple ({', '.join(_COLUMNS)}) or a dict, and all "
                "have the same parts"
            )
        for name in row.keys() & _COLUMNS:  # kept as they are, since a space or a line break is a token
            if not isinstance(row[name], str) or not row[name]:
                raise HeadwiseError(f"{_GIVEN}, row {number}: {name} must be a string that is not empty")
            check_characters(row[name], f"{_GIVEN}, row {number}")
    cells = tuple(tuple(str(row[name]) for name in rows[0]) for row in rows)
    return Table(_GIVEN, tuple(map(str, rows[0])), cells, tuple(range(1, len(rows) + 1)))


def _of_table(table: Table) -> PromptPairs:
    need_column(table, ["clean"], "holds the prompts on which the model shows the behaviour")
    names, blank = [find_column(table, [name]) for name in _COLUMNS], ("",) * len(table.rows)
    texts = [filled(table, name) if name and any(table.column(name)) else blank for name in names]
    for row, *cells in zip(table.rows, *texts, strict=True):
        if not cells[0]:
            raise HeadwiseError(f"{table.source}: the column 'clean' is empty")
        if errors := SPREADSHEET_ERRORS.intersection(cells):
            raise HeadwiseError(
                f"{table.source}, row {row}: a cell holds the spreadsheet error {min(errors)}"
            )
    types = labels(table.column(name)) if (name := find_column(table, TYPE_NAMES)) else blank
    others = [
        {name: cell for name, cell in zip(table.header, cells, strict=True) if name not in names}
        for cells in table.cells
    ]
    return PromptPairs(table.source, tuple(map(TextPair, *texts, table.rows, types, others)))


def _of_stimuli(stimuli: Stimuli) -> PromptPairs:
    """The control is clean and the garden path corrupted, each up to the critical words: the answer."""

    def cut(sentence: Sentence) -> tuple[str, str]:
        words, critical = sentence.text.split(), sentence.critical
        return " ".join(words[: critical.start]), " ".join(words[critical.start : critical.stop])

    pairs, differing = [], []
    for pair in stimuli.pairs:
        garden_path, control = stimuli.sentences[pair.garden_path], stimuli.sentences[pair.control]
        (clean, answer), (corrupted, other_answer) = cut(control), cut(garden_path)
        if answer != other_answer or not (clean and corrupted):
            differing.append(garden_path.row)
            continue
        columns = {"item": pair.item, "type": pair.type}
        pairs.append(TextPair(clean, corrupted, answer, "", garden_path.row, pair.type, columns))
    cause = "the two sentences need the same critical words, with other words before them"
    if not pairs:
        raise HeadwiseError(f"{stimuli.source}: no pair can be used, since {cause}")
    notes = [
        *stimuli.notes,
        "Of garden-path stimuli, the control is the clean prompt and the garden path the corrupted one. "
        "The critical words are the answer.",
        *([left_out_note(differing, cause)] if differing else []),
    ]
    return PromptPairs(stimuli.source, tuple(pairs), tuple(notes), may_leave_out=True)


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
