"""Pairs of an acceptable and an unacceptable sentence: BLiMP's files, and any table of them."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from ...models.errors import HeadwiseError
from .cells import ITEM_NAMES, filled, find_column, labels, named_column, need_column, quoted
from .files import DATA, TABLE_SUFFIXES, read_file, refuse_file_options
from .given import given_table
from .headers import header_key
from .remarks import are_single_words, excerpt, spelling_notes, what_was_read
from .tables import Table, read_table
from .texts import TEXT_NAMES

POOLED, UNNAMED = "all", "unnamed"  # the paradigm of the pooled row, and of pairs that have none
PACKAGED = "the packaged, model-written minimal pairs"  # their `source`
_GOOD = ("sentence_good", "good_sentence", "good", "grammatical", "acceptable")
_BAD = ("sentence_bad", "bad_sentence", "bad", "ungrammatical", "unacceptable")
_PARADIGM = ("paradigm", "UID", "phenomenon", "linguistics_term", "type", "construction")

MinimalPairSource = str | os.PathLike[str] | Iterable[Sequence[str] | Mapping[str, str]] | None


class MinimalPair(NamedTuple):
    good: str
    bad: str
    paradigm: str
    file: str  # its name
    row: int  # in the file, from 1
    columns: Mapping[str, str]  # the user's other columns


@dataclass(frozen=True)
class MinimalPairs:
    source: str  # the name of the file or folder
    pairs: tuple[MinimalPair, ...]
    place: str = ""  # where in the file, such as "columns 'good', 'bad'"
    remarks: tuple[str, ...] = ()  # on what was skipped, or looks like a slip

    @property
    def notes(self) -> list[str]:
        """What a run tells the user about its input."""
        first = f"{excerpt(self.pairs[0].good)} (good) against {excerpt(self.pairs[0].bad)} (bad)"
        return [what_was_read(len(self.pairs), "pair", self.source, self.place, first), *self.remarks]

    def content(self) -> list[object]:
        """All that the tables depend on. Row numbers are left out, so a title row changes nothing."""
        return [[*pair[:3], dict(pair.columns)] for pair in self.pairs]


def read_minimal_pairs(
    source: MinimalPairSource,
    *,
    good: str | None = None,
    bad: str | None = None,
    paradigm: str | None = None,
    good_line: int | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
) -> MinimalPairs:
    """Reads a table, a folder of tables or a list of pairs; None gives the packaged ones.

    `good`, `bad` and `paradigm` name the columns, where those have no usual names. With `good_line`, 1 or
    2, each pair is two lines of a text file.
    """
    if not isinstance(source, str | os.PathLike):
        refuse_file_options("a file of pairs (--pairs)", good_line=good_line, sheet=sheet, encoding=encoding)
        if source is None:
            refuse_file_options("a file of pairs (--pairs)", good=good, bad=bad)
            table = replace(read_table(DATA / "minimal-pairs.csv", expect=_GOOD), source=PACKAGED)
        else:
            table = given_table(source, ("good", "bad", "paradigm"), (*_GOOD, *_BAD, good, bad))
        return replace(_of_table(table, good, bad, paradigm, UNNAMED), place="")

    def read(path: Any, unnamed: str) -> MinimalPairs:
        file = read_file(path, sheet=sheet, encoding=encoding)
        table = read_table(file, expect=(*_GOOD, *_BAD, *TEXT_NAMES), named=good or bad)
        table = table if good_line is None else _of_lines(table, good_line)
        pairs = _of_table(table, good, bad, paradigm, unnamed)
        return pairs if good_line is None else replace(pairs, place="two lines a pair")

    if not os.path.isdir(os.path.expanduser(source)):
        return read(source, UNNAMED)
    folder = Path(source).expanduser().resolve()
    present = [path for path in sorted(folder.iterdir()) if not path.name.startswith((".", "~$"))]
    paths = [path for path in present if path.suffix.lower() in ((".txt",) if good_line else TABLE_SUFFIXES)]
    if not paths:
        raise HeadwiseError(f"{folder.name}: the folder has no table; .txt files of pairs need --good-line")
    parts = [read(path, path.stem) for path in paths]
    remarks = [f"{part.source}: {remark}" for part in parts for remark in part.remarks]
    if others := [path.name for path in present if path not in paths]:
        remarks.append(f"Not read, as they are not tables: {quoted(*others)}.")
    pairs = tuple(pair for part in parts for pair in part.pairs)
    return MinimalPairs(
        folder.name, pairs, f"{len(paths)} file{'s' if paths[1:] else ''}, {parts[0].place}", tuple(remarks)
    )


def _of_lines(table: Table, good_line: int) -> Table:
    if good_line not in (1, 2) or len(table.header) > 1 or len(table.rows) % 2:
        raise HeadwiseError(
            f"{table.source}: --good-line is 1 or 2, and needs an even number of lines that each hold only a "
            f"sentence; this file has {len(table.rows):,} rows of {quoted(*table.header)}"
        )
    lines, header = filled(table, *table.header), ("good", "bad") if good_line == 1 else ("bad", "good")
    cells = tuple(lines[at : at + 2] for at in range(0, len(lines), 2))
    return replace(table, header=header, cells=cells, rows=table.rows[::2])


def _of_table(
    table: Table, good: str | None, bad: str | None, paradigm: str | None, unnamed: str
) -> MinimalPairs:
    names, label, is_good = _layout(table, good, bad)
    usual = [name for name in _PARADIGM if label not in table.find(name)]
    kind = find_column(table, usual) if paradigm is None else named_column(table, paradigm, "--paradigm")
    kinds = labels(filled(table, kind)) if kind else [unnamed] * len(table.rows)
    if POOLED in map(str.casefold, kinds):
        raise HeadwiseError(
            f"{table.source}: the paradigm {POOLED!r} is the name of the pooled row; rename it"
        )
    members = _members(table, is_good, kinds) if label else [(row, row) for row in range(len(table.rows))]
    goods, bads = (filled(table, name) for name in names)
    others = table.columns(without=[*names, label, "paradigm" if kind == "paradigm" else None])
    pairs = []
    for first, second in members:
        columns = {name: cells[first] for name, cells in others.items()}
        pairs.append(
            MinimalPair(goods[first], bads[second], kinds[first], table.source, table.rows[first], columns)
        )

    sentences = [text for pair in pairs for text in pair[:2]]
    remarks = [
        *table.notes,
        *spelling_notes(sentences, [table.rows[row] for both in members for row in both]),
    ]
    contexts = [name for name, cells in others.items() if name != kind and all(" " in cell for cell in cells)]
    if contexts and are_single_words(sentences):
        raise HeadwiseError(
            f"{table.source}: the good and bad cells are single words, with no context; join column "
            f"{quoted(contexts[0])} to them if it holds the rest of the sentence, or else delete it"
        )
    place = (
        f"column {quoted(names[0])}, labelled by {quoted(label)}" if label else f"columns {quoted(*names)}"
    )
    place += f"; paradigms from {quoted(kind)}" if kind else ""
    return MinimalPairs(table.source, tuple(pairs), place, tuple(remarks))


def _layout(table: Table, good: str | None, bad: str | None) -> tuple[list[str], str | None, list[bool]]:
    """The good and bad sentences' columns. With a sentence a row, also the label's, and what it says."""
    first, second = (
        find_column(table, usual) if given is None else named_column(table, given, option)
        for given, option, usual in ((good, "--good", _GOOD), (bad, "--bad", _BAD))
    )
    text = find_column(table, TEXT_NAMES)
    if first and second and not (text and _says_good(table, first)):
        if first == second:
            raise HeadwiseError(f"{table.source}: the good and the bad sentences need a column each")
        return [first, second], None, []
    for name in table.header:
        if text and (is_good := _says_good(table, name)):
            return [text, text], name, is_good
    long = ", or add a column 'label' that says 'good' or 'bad'" if text else ""
    if len(table.header) == 1:
        long = ", or if each pair is two lines, say which is the good one with --good-line 1 or 2"
    raise HeadwiseError(
        f"{table.source}: cannot find the good and the bad sentences among {quoted(*table.header)}; name "
        f"their columns with --good and --bad{long}"
    )


def _says_good(table: Table, name: str) -> list[bool] | None:
    """For each row, whether this column calls its sentence good; None if it judges no sentences."""
    goods, bads = set(map(header_key, _GOOD)), set(map(header_key, _BAD))
    if header_key(name) in {*goods, "label", "grammaticality", "acceptability"}:
        goods, bads = goods | {"1", "1.0", "true", "yes"}, bads | {"0", "0.0", "false", "no"}
    keys = list(map(header_key, table.column(name)))
    return [key in goods for key in keys] if set(keys) <= goods | bads else None


def _members(table: Table, is_good: Sequence[bool], kinds: Sequence[str]) -> list[tuple[int, int]]:
    """Each item's good and bad row."""
    items = labels(filled(table, need_column(table, ITEM_NAMES, "gives the sentences of a pair one label")))
    rows: dict[tuple[str, str], list[int]] = {}
    for row, key in enumerate(zip(items, kinds, strict=True)):
        rows.setdefault(key, []).append(row)
    for (item, _), members in rows.items():
        if sorted(is_good[row] for row in members) != [False, True]:
            raise HeadwiseError(
                f"{table.source}, row {table.rows[members[-1]]}: item {quoted(item)} needs one good and one "
                "bad sentence; mend its labels, or name the column that tells its pairs apart with --paradigm"
            )
    return [(a, b) if is_good[a] else (b, a) for a, b in rows.values()]
