"""JSON within bounds: a whole document, or JSON Lines as the rows of a table."""

import json
import os
import re
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

from ...models.errors import HeadwiseError
from . import limits
from .decoding import check_characters, decode, line_at
from .files import JSON_SUFFIXES, File, read_file
from .headers import NotText, Row, header_key

_VISIBLE = re.compile(r"\S")
_STRING_LINES = re.compile(r'(?:\s*+"(?:[^"\\\n]++|\\.)*+"[ \t]*+$)++\s*+', re.MULTILINE)


class _Number(str):
    """A number as it was typed, so that 1e5 and 1.10 reach a table unchanged."""


def load_json(source: str | os.PathLike[str] | File, notes: list[str] | None = None) -> Any:
    """The one JSON document in a file. Repeated keys and lone surrogates are refused."""
    file = source if isinstance(source, File) else read_file(source)
    values = _values(decode(file, notes), file.name, json.JSONDecoder(object_pairs_hook=_object), file.scale)
    number, document = next(values, (0, None))
    if not number:
        raise HeadwiseError(f"{file.name}: the file is empty")
    for number, _ in values:
        raise HeadwiseError(f"{file.name}, row {number}: a second JSON value starts here; keep one a file")
    return document


def is_json(file: File, text: str) -> bool:
    if file.suffix in JSON_SUFFIXES or re.match(r'\s*+(\[\s*+)?\{\s*+"', text):
        return True
    return not file.suffix and _STRING_LINES.fullmatch(text) is not None


def json_rows(text: str, source: str, expect: Collection[str]) -> tuple[list[str] | None, list[Row]]:
    """The keys (None for bare strings) and rows of JSON Lines, or of one JSON array.

    An object that has none of the keys in `expect`, and holds one list of objects, stands for that list.
    """
    decoder = json.JSONDecoder(
        object_pairs_hook=_object, parse_int=_Number, parse_float=_Number, parse_constant=_Number
    )
    records = list(_values(text, source, decoder))
    if len(records) == 1 and isinstance(entries := _unwrapped(records[0][1], expect), list):
        limits.ROWS.check(len(entries), source)
        records = list(enumerate(entries, 1))
    kind = dict if records and isinstance(records[0][1], dict) else str
    for number, record in records:
        if type(record) is not kind:
            raise HeadwiseError(
                f"{source}, row {number}: expected a JSON {'object' if kind is dict else 'string'}; "
                'make every row an object such as {"text": "..."}, or every row a string'
            )
    if kind is str:
        return None, [Row(number, (cell,)) for number, record in records if (cell := record.strip())]

    spellings = dict.fromkeys(key for _, record in records for key in record)
    limits.COLUMNS.check(len(spellings), source)
    limits.CELLS.check(len(spellings) * len(records), source)
    first: dict[str, str] = {}
    column_of = {key: first.setdefault(header_key(key), key) for key in spellings}
    rows = []
    for number, record in records:
        cells = {column_of[key]: _cell(value) for key, value in record.items()}
        if len(cells) < len(record):
            raise HeadwiseError(
                f"{source}, row {number}: two keys differ only in case or spacing; rename one"
            )
        if (row := Row.of(number, [cells.get(key, "") for key in first.values()])).filled:
            rows.append(row)
    return [key.strip() for key in first.values()], rows


def _unwrapped(value: Any, expect: Collection[str]) -> Any:
    if not isinstance(value, dict):
        return value
    tables = {key: each for key, each in value.items() if isinstance(each, list) and each}
    tables = {key: each for key, each in tables.items() if isinstance(each[0], dict)}
    is_a_row = set(map(header_key, value.keys() - tables)) & set(map(header_key, expect))
    return tables.popitem()[1] if len(tables) == 1 and not is_a_row else value


def _values(text: str, source: str, decoder: json.JSONDecoder, scale: int = 1) -> Iterator[tuple[int, Any]]:
    """Each top-level value, with the line on which it starts."""
    # Counted before parsing, because three bytes of JSON can ask for sixty of memory.
    limits.CELLS.times(scale).check(sum(text.count(mark) for mark in ",[{"), source)
    number, start, end, count = 1, 0, 0, 0
    while visible := _VISIBLE.search(text, end):
        number += text.count("\n", start, visible.start())
        start, count, where = visible.start(), count + 1, f"{source}, row {number}"
        limits.ROWS.check(count, source)
        try:
            value, end = decoder.raw_decode(text, start)
        except RecursionError:
            raise limits.JSON_DEPTH.refusal(where) from None
        except json.JSONDecodeError as error:
            # An unfinished line is noticed only at the next line's first character.
            line = max(number, line_at(text, len(text[: error.pos].rstrip())))
            cause = error.msg.removesuffix(" at").removesuffix(" starting")
            raise HeadwiseError(
                f"{source}, row {line}: not valid JSON ({cause}); check the quotes, commas and brackets"
            ) from None
        except HeadwiseError as error:
            raise HeadwiseError(f"{where}: {error}") from None
        except ValueError:
            raise HeadwiseError(f"{where}: a number has too many digits; put it in quotes") from None
        _check_contents(value, where)
        yield number, value


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise HeadwiseError(f"the key {key[:40]!r} appears twice in one object; remove one")
    return mapping


def _check_contents(value: Any, where: str) -> None:
    level, depth = [value], 0
    while level:
        below, depth = [], depth + 1
        for item in level:
            if isinstance(item, str):
                check_characters(item, where)
            elif isinstance(item, list | dict):
                limits.JSON_DEPTH.check(depth, where)
                below += [*item, *item.values()] if isinstance(item, dict) else item
        level = below


def _cell(value: Any) -> str:
    if isinstance(value, list | dict):
        return NotText(_dump(value))
    return str(value) if isinstance(value, str) else "" if value is None else _dump(value)


def _dump(value: Any) -> str:
    """As json.dumps, which would put the numbers in quotes."""
    if isinstance(value, list):
        return f"[{', '.join(map(_dump, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_dump(key)}: {_dump(item)}" for key, item in value.items()) + "}"
    return value if isinstance(value, _Number) else json.dumps(value, ensure_ascii=False)
