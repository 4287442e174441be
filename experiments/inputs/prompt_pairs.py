"""Pairs of a clean and a corrupted prompt: from a table of them, from garden-path stimuli, or from Python."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from ...models.errors import HeadwiseError
from .cells import TYPE_NAMES, filled, find_column, labels, match_name, need_column, quoted
from .files import File, read_file, refuse_file_options
from .given import given_table
from .lists import Names
from .remarks import excerpt, spelling_notes, what_was_read
from .stimuli import Sentence, Stimuli, read_stimuli
from .stimuli.layouts import HEADER_NAMES
from .stimuli.suites import REGION_NUMBER, is_suite
from .tables import Table, read_table
from .texts import SPREADSHEET_ERRORS

PACKAGED_PAIRS = "the packaged, model-written pairs"  # their `source`
# In place of a file, these name the packaged pairs and the packaged stimuli.
INDIRECT_OBJECT, GARDEN_PATH = "indirect-object", "garden-path"
_COLUMNS = ("clean", "corrupted", "answer", "foil")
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
    is_attached: bool = False  # whether the answer is known to follow the prompt with no space


@dataclass(frozen=True)
class PromptPairs:
    source: str  # the file's name
    pairs: tuple[TextPair, ...]
    notes: tuple[str, ...] = ()
    # Stimuli and packaged pairs were not written for this model, so a pair that does not suit it is left out.
    may_leave_out: bool = False
    reading: tuple[str, ...] = ()  # the notes that show what was read


def read_pairs(
    source: PairSource,
    *,
    types: Names | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
    **design: Any,
) -> PromptPairs:
    """Reads a file or a list of pairs; None gives the packaged ones. `design` is for `read_stimuli`."""
    design = {name: value for name, value in design.items() if value is not None}
    is_a_name = isinstance(source, str | os.PathLike) and not os.path.isfile(source)
    if not isinstance(source, str | os.PathLike) or (
        is_a_name and str(source) in (INDIRECT_OBJECT, GARDEN_PATH)
    ):
        refuse_file_options("a file of pairs (--pairs)", sheet=sheet, encoding=encoding)
    if source is None or (is_a_name and str(source) == INDIRECT_OBJECT):
        table = replace(read_table(_PATH, expect=_COLUMNS), source=PACKAGED_PAIRS)
        given = replace(_of_table(table), may_leave_out=True)
    elif isinstance(source, Stimuli):
        given = _of_stimuli(source)
    elif not isinstance(source, str | os.PathLike):
        given = _of_table(given_table(source, _COLUMNS, _COLUMNS))
    elif is_a_name and str(source) == GARDEN_PATH:
        return _of_types(_of_stimuli(read_stimuli(None, **design)), types)
    elif isinstance(content := _read(read_file(source, sheet=sheet, encoding=encoding), design), Stimuli):
        return _of_types(_of_stimuli(content), types)
    else:
        given = _of_table(content)
    if design:
        raise HeadwiseError(f"{given.source}: --{min(design)} is for a file of garden-path stimuli")
    return _of_types(given, types)


def _read(file: File, design: dict[str, Any]) -> Table | Stimuli:
    if is_suite(file):
        return read_stimuli(file, **design)
    if (table := read_table(file, expect=(*_COLUMNS[:2], *HEADER_NAMES, REGION_NUMBER))).find(*_COLUMNS[:2]):
        return table
    try:
        return read_stimuli(file, **design)
    except HeadwiseError as error:
        raise HeadwiseError(
            f"{file.name}: no columns 'clean' and 'corrupted' among {quoted(*table.header)}. Nor can it be "
            f"read as garden-path stimuli ({error})"
        ) from None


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
    pairs, place = tuple(map(TextPair, *texts, table.rows, types, others)), quoted(*filter(None, names))
    read = what_was_read(len(pairs), "pair", table.source, f"columns {place}", excerpt(pairs[0].clean))
    slips = spelling_notes([*texts[0], *texts[1]], table.rows * 2)
    return PromptPairs(table.source, pairs, reading=(read, *table.notes, *slips))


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
