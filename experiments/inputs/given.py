"""Pairs that are given in Python, as a table."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from ...models.errors import HeadwiseError
from .decoding import check_characters
from .headers import NotText
from .listed_prompts import ListedPrompt
from .tables import Table

_GIVEN = "the given pairs"


def given_table(
    source: Any,
    parts: Sequence[str],
    texts: Collection[str | None],
    lists: Collection[str] = (),
    prompts: Collection[str] = (),
) -> Table:
    """Takes a DataFrame, or a list of dicts, or of tuples of `parts`. The columns `texts` must hold text.

    Those in `lists` may hold several values in place of one, and those in `prompts` token ids or messages.
    """
    given = source.to_dict("records") if hasattr(source, "columns") else source
    if isinstance(given, Mapping | bytes) or not isinstance(given, Iterable) or not (given := list(given)):
        raise HeadwiseError(f"{_GIVEN}: pass a path, a DataFrame, or a list of ({', '.join(parts)})")

    def by_name(row: Any) -> Any:
        is_positional = isinstance(row, tuple | list) and len(row) <= len(parts)
        return dict(zip(parts, row, strict=False)) if is_positional else row

    rows = [dict(row) if isinstance(row, Mapping) else row for row in map(by_name, given)]
    for number, row in enumerate(rows, 1):
        if not isinstance(row, dict) or row.keys() != rows[0].keys():
            raise HeadwiseError(
                f"{_GIVEN}, row {number}: each pair is a tuple ({', '.join(parts)}) or a dict, and all "
                "have the same parts"
            )
        for name in row.keys() & texts:  # kept as they are, since a space or a line break is a token
            if name in prompts and (listed := ListedPrompt.of(row[name], f"{_GIVEN}, row {number}")):
                row[name] = listed
            if name in lists and _is_list(row[name]):
                check_characters("".join(map(str, row[name])), f"{_GIVEN}, row {number}")
                continue
            if not isinstance(row[name], str) or not row[name]:
                raise HeadwiseError(f"{_GIVEN}, row {number}: {name} must be a string that is not empty")
            check_characters(row[name], f"{_GIVEN}, row {number}")
    cells = tuple(tuple(_cell(row[name], name in lists) for name in rows[0]) for row in rows)
    return Table(_GIVEN, tuple(map(str, rows[0])), cells, tuple(range(1, len(rows) + 1)))


def _is_list(value: object) -> bool:
    return isinstance(value, list | tuple | set | frozenset | range) or getattr(value, "ndim", 0) == 1


def _cell(value: Any, may_be_list: bool) -> str:
    if not (may_be_list and _is_list(value)):
        return value if isinstance(value, ListedPrompt) else str(value)
    values = [each.item() if hasattr(each, "item") else each for each in value]
    return NotText(sorted(values, key=str) if isinstance(value, set | frozenset) else values)
