"""SyntaxGym's suites (github.com/cpllab/syntactic-generalization), as JSON or with a region a row."""

import re
from collections.abc import Sequence
from typing import Any

from ....models.errors import HeadwiseError
from ..cells import ITEM_NAMES, filled, find_column, labels, need_column, quoted, whole_number
from ..decoding import decode
from ..files import File
from ..json_files import load_json
from ..tables import Table, is_text
from .formulas import parse_formula
from .records import UNTYPED
from .regions import Entry, Suite

REGION_NUMBER = "region_number"  # the column by which a suite's table is known
_MOST_REGIONS = 100_000
_KINDS = {list: "a list", dict: "an object", str: "text"}


def is_suite(file: File) -> bool:
    """Known by its keys, since JSON may also hold a table, and a broken suite deserves a suite's message."""
    text = decode(file).lstrip() if is_text(file) else ""
    keys = set(re.findall(r'"(items|conditions|predictions|region_meta)"\s*+:', text))
    return text.startswith("{") and len(keys) > 1


def json_suite(file: File, notes: list[str]) -> Suite:
    suite, source = load_json(file, notes), file.name
    meta = _field(suite, "meta", dict, source, {})
    if meta.get("metric") not in (None, "sum", ["sum"]):
        raise HeadwiseError(
            f"{source}: the metric is {quoted(str(meta['metric']))}, but a region's surprisal is only ever "
            "summed here; set it to 'sum' if the predictions hold for sums"
        )
    predictions = []
    # The first published suites have their formulas in `meta`.
    given = _field(suite, "predictions", list, source, [])
    given = given or _field(meta, "string_predictions", list, source, [])
    for number, entry in enumerate(given, 1):
        where = f"{source}, prediction {number}"
        formula = entry if isinstance(entry, str) else _field(entry, "formula", str, where)
        predictions.append(parse_formula(formula, where))
    kind = _field(meta, "name", str, source, "").strip() or UNTYPED
    entries = _entries(source, _field(suite, "items", list, source))
    names = {number: str(name) for number, name in _field(suite, "region_meta", dict, source, {}).items()}
    return Suite(source, "entry", kind, entries, names, predictions)


def table_suite(table: Table) -> Suite:
    """This form has no predictions."""
    item = need_column(table, ITEM_NAMES, "gives an item's sentences the same label")
    condition = need_column(table, ("condition_name", "condition"), "tells an item's sentences apart")
    content = need_column(table, ("content",), "holds each region's words")
    numbers = filled(table, need_column(table, (REGION_NUMBER,), "numbers the regions"))
    keys = zip(labels(filled(table, item)), labels(filled(table, condition)), strict=True)
    sentences: dict[tuple[str, str], tuple[int, dict[int, str]]] = {}
    for row, key, number, words in zip(
        table.rows, keys, numbers, filled(table, content, may_be_empty=True), strict=True
    ):
        _add_region(sentences.setdefault(key, (row, {}))[1], number, words, f"{table.source}, row {row}")
    name = find_column(table, ("region_name",))
    named = zip(numbers, table.column(name), strict=True) if name else ()
    names = {number: each for number, each in named if each}
    return Suite(table.source, "row", UNTYPED, [Entry(*key, *rest) for key, rest in sentences.items()], names)


def _field(owner: Any, key: str, kind: type, where: str, default: Any = None) -> Any:
    value = owner.get(key) if isinstance(owner, dict) else None
    value = default if value is None else value
    if kind is str and type(value) in (int, float):
        return str(value)
    if not isinstance(value, kind):
        raise HeadwiseError(
            f"{where}: {key!r} is missing or is not {_KINDS[kind]}; follow SyntaxGym's format"
        )
    return value


def _entries(source: str, items: Sequence[Any]) -> list[Entry]:
    if not items:
        raise HeadwiseError(f"{source}: 'items' is empty; add at least one")
    entries: list[Entry] = []
    places: dict[str, int] = {}
    for place, given in enumerate(items, 1):
        where = f"{source}, entry {place}"
        [item] = labels([_field(given, "item_number", str, where, place)])
        if places.setdefault(item, place) != place:
            raise HeadwiseError(f"{where}: item {quoted(item)} repeats entry {places[item]}; renumber one")
        by_name: dict[str, Entry] = {}
        for condition in _field(given, "conditions", list, where):
            name = _field(condition, "condition_name", str, where).strip()
            within, contents = f"{where}, condition {quoted(name)}", {}
            if name in by_name:
                raise HeadwiseError(f"{within}: the item has this condition twice; delete or rename one")
            for region in _field(condition, "regions", list, within):
                number = _field(region, REGION_NUMBER, str, within)
                # An empty region may be null, but a misspelt key must not empty one.
                words = _field(region, "content", str, within, "" if "content" in region else None)
                _add_region(contents, number, words, within)
            by_name[name] = Entry(item, name, place, contents)
        if not by_name:
            raise HeadwiseError(f"{where}: 'conditions' is empty; add them or delete the item")
        entries += by_name.values()
    return entries


def _add_region(contents: dict[int, str], cell: str, words: str, where: str) -> None:
    number = whole_number(cell.strip())
    if number is None or number in contents or number > _MOST_REGIONS:
        raise HeadwiseError(f"{where}: a region's number is repeated or not whole; number them 1, 2, 3")
    contents[number] = words
