"""Wide and long tables, the SAP Benchmark's among them, as sentences."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from ....models.errors import HeadwiseError
from ..cells import ITEM_NAMES, TYPE_NAMES, filled, find_column, labels, need_column, quoted
from ..remarks import spelling_notes
from ..tables import Table
from ..texts import TEXT_NAMES
from .factorial import factorial_contrasts
from .factors import Design, choose_design
from .marking import MARKER_FIX, Marked, read_markers, read_position
from .pairing import pair_sentences
from .positions import SAP_POSITION, choose_positions
from .records import UNTYPED, Sentence, Stimuli

_GARDEN_PATH = ("garden_path", "ambiguous")
_CONTROL = ("control", "unambiguous")
_SAP_POSITIONS = {"ambiguous": "disambPositionAmb", "unambiguous": "disambPositionUnamb"}
HEADER_NAMES = ("item", *_GARDEN_PATH, *_CONTROL, *TEXT_NAMES)  # any of them marks the header row


def table_stimuli(
    table: Table, factors: str | Sequence[str] | None, contrast: str | None, region: str | None
) -> Stimuli:
    notes: list[str] = []
    layout, type_name, sentences = _sentences(table, region, notes)
    design = choose_design(table.source, sentences, type_name, factors, contrast, notes)
    names = _carried_names(sentences[0].columns, type_name, design)
    sentences = [
        replace(
            sentence,
            type=design.types[index],
            condition="/".join(levels[index] for levels in design.factors.values()),
            columns={
                carried: design.factors[name][index] if name in design.factors else sentence.columns[name]
                for name, carried in names.items()
            },
        )
        for index, sentence in enumerate(sentences)
    ]
    pairs = pair_sentences(f"{table.source}, row", sentences, design, notes)
    contrasts = factorial_contrasts(sentences, design, notes)
    return Stimuli(table.source, layout, tuple(sentences), pairs, contrasts, str(design), (), tuple(notes))


def _carried_names(columns: Collection[str], type_name: str | None, design: Design) -> dict[str, str]:
    """A sentence has its own type and condition: such a column is dropped if the same, or else renamed."""
    names = {name: name for name in columns}
    for name in names.keys() & {type_name or "condition", "condition"}:
        if list(design.factors) == [name] or (name == type_name and name not in design.factors):
            del names[name]
        else:
            names[name] = f"{name}_label"
    return names


def _sentences(table: Table, region: str | None, notes: list[str]) -> tuple[str, str | None, list[Sentence]]:
    """The layout, the type column, and sentences whose type and condition are still among their columns."""
    sides = find_column(table, _GARDEN_PATH), find_column(table, _CONTROL)
    text = find_column(table, TEXT_NAMES)
    sap = all(table.find(name) for name in ("condition", *_SAP_POSITIONS.values()))
    if sap:
        table = _with_sap_types(table)
    type_name = find_column(table, TYPE_NAMES)
    if sides[0] and sides[1]:
        if region is not None:
            raise HeadwiseError(f"{table.source}: with a pair in each row, leave --region out; {MARKER_FIX}")
        columns = dict(zip(_SAP_POSITIONS if sap else ("garden_path", "control"), sides, strict=True))
        sentences = _wide(table, {level: name for level, name in columns.items() if name}, sap)
    elif text:
        sentences = _long(table, text, region, notes)
    else:
        raise HeadwiseError(
            f"{table.source}: cannot find the sentences among {quoted(*table.header)}; name the columns "
            "'garden_path' and 'control' for a pair a row, or 'item' and 'sentence' for a sentence a row"
        )
    notes += spelling_notes([each.text for each in sentences], [each.row for each in sentences])
    if any(each.cuts for each in sentences):
        notes.append(
            "In text without spaces, the marked span is the critical region. What comes before it counts as "
            "one word, and so does what follows, which is then spill-over word 1."
        )
    return f"{'SAP ' * sap}{'wide' if all(sides) else 'long'} file", type_name, sentences


def _with_sap_types(table: Table) -> Table:
    """SAP's condition is the type and a suffix, which in the wide file is _UAMB for both sentences."""
    if table.find(*TYPE_NAMES):
        return table
    at = table.header.index(table.find("condition")[0])
    cells = tuple((*row[:at], re.sub("(?i)_U?AMB$", "", row[at]), *row[at + 1 :]) for row in table.cells)
    return replace(table, header=(*table.header[:at], "type", *table.header[at + 1 :]), cells=cells)


def _wide(table: Table, sides: Mapping[str, str], sap: bool) -> list[Sentence]:
    item = find_column(table, ITEM_NAMES)
    items = labels(filled(table, item)) if item else [str(place + 1) for place in range(len(table.rows))]
    positions = {level: table.find(_SAP_POSITIONS[level])[0] for level in sides} if sap else {}
    others = _other_columns(table, {item, *sides.values(), *positions.values()})
    factor = "ambiguity" if sap else "condition"
    halves = [
        [
            Sentence(item, UNTYPED, "", text, row, critical, _with_level(columns, factor, level), {}, cuts)
            for item, row, columns, (text, critical, cuts) in zip(
                items, table.rows, others, _marked(table, name, positions.get(level), 1), strict=True
            )
        ]
        for level, name in sides.items()
    ]
    return [sentence for pair in zip(*halves, strict=True) for sentence in pair]


def _with_level(columns: Mapping[str, str], factor: str, level: str) -> dict[str, str]:
    """A column of the user's that has the factor's name describes the whole row, and is renamed so."""
    return {factor: level} | {f"row_{name}" if name == factor else name: columns[name] for name in columns}


def _long(table: Table, text: str, region: str | None, notes: list[str]) -> list[Sentence]:
    item = need_column(table, ITEM_NAMES, "gives the sentences of a pair the same label")
    # Beside asterisks, a position may well be the order of trials.
    starred = 2 * sum(cell.count("*") > 1 for cell in table.column(text)) >= len(table.rows)
    position, base = (None if starred and not region else choose_positions(table, region, notes)) or (None, 1)
    marked = _marked(table, text, position, base)
    used = {item, text, position}
    if position in table.find(SAP_POSITION):
        used |= {*table.find(*_SAP_POSITIONS.values()), "column 1"}  # the last is a row index
    return [
        Sentence(item, UNTYPED, "", text, row, critical, columns, {}, cuts)
        for item, row, columns, (text, critical, cuts) in zip(
            labels(filled(table, item)), table.rows, _other_columns(table, used), marked, strict=True
        )
    ]


def _marked(table: Table, text: str, position: str | None, base: int) -> list[Marked]:
    places = [f"{table.source}, row {row}, column {quoted(position or text)}" for row in table.rows]
    if position is None:
        return list(map(read_markers, filled(table, text), places))
    return [
        Marked(sentence, read_position(cell, base, sentence, where))
        for sentence, cell, where in zip(filled(table, text), table.column(position), places, strict=True)
    ]


def _other_columns(table: Table, used: Collection[str | None]) -> list[dict[str, str]]:
    kept = [(at, name) for at, name in enumerate(table.header) if name not in used]
    names = {name: "condition" for name in table.find("condition")[:1] if "condition" not in table.header}
    return [{names.get(name, name): row[at] for at, name in kept} for row in table.cells]
