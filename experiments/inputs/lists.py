"""Options that hold lists: `0,5,11`, `1-16` or `all`, and their Python equivalents."""

import operator
import re
from collections.abc import Iterable, Sequence

from ...models.errors import HeadwiseError, parse_choice

Numbers = str | int | Iterable[int]
Names = str | Iterable[str]


def parse_numbers(value: Numbers, noun: str, allowed: range, why: str) -> list[int]:
    """Sorted and without repeats. `why` explains `allowed` to a user who goes beyond it."""
    if isinstance(value, str) and value.strip().lower() == "all":
        return list(allowed)
    spans = _spans(value)
    if not spans:
        raise HeadwiseError(f"cannot read {value!r:.60} as {noun}s; write a list as 0,5,11 or 1-16 or all")
    for span in spans:
        for end in span:
            if end not in allowed:
                raise HeadwiseError(f"{noun} {end} is out of range: {why}")
    return sorted({number for first, last in spans for number in range(first, last + 1)})


def _spans(value: Numbers) -> list[tuple[int, int]]:
    """Empty if the value cannot be read."""
    if not isinstance(value, str):
        try:
            numbers = [operator.index(each) for each in (value if isinstance(value, Iterable) else [value])]
        except TypeError:
            return []
        return [(number, number) for number in numbers]
    spans = []
    for part in value.split(","):
        match = re.fullmatch(r"\s*(-?\d{1,18})\s*(?:[-–]\s*(\d{1,18})\s*)?", part)
        if match is None or int(match[1]) > int(match[2] or match[1]):
            return []
        spans.append((int(match[1]), int(match[2] or match[1])))
    return spans


def parse_counts(value: Numbers, noun: str) -> int | list[int]:
    """One number, or several in their order."""
    spans = _spans(value)
    if not spans or any(first != last for first, last in spans):
        raise HeadwiseError(f"cannot read {value!r:.60} as {noun}; write one number, or a list as 4,2,2,1")
    return [first for first, _ in spans] if len(spans) > 1 else spans[0][0]


def parse_names(
    value: Names, noun: str, allowed: Sequence[str], *, all_means: Sequence[str] = ()
) -> list[str]:
    """Returns the names in the order of `allowed`, without repeats. "all" is every one, or `all_means`."""
    names = [str(name).strip().lower() for name in (value.split(",") if isinstance(value, str) else value)]
    if "all" in names:
        names = [*(all_means or allowed), *(name for name in names if name != "all")]
    for name in names:
        parse_choice(name, noun, allowed)
    return [name for name in allowed if name in names]


def format_numbers(numbers: Sequence[int]) -> str:
    """The inverse of `parse_numbers`."""
    present = set(numbers)
    firsts = [number for number in numbers if number - 1 not in present]
    lasts = [number for number in numbers if number + 1 not in present]
    return ",".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=True))


def parse_heads(value: str) -> list[tuple[int, int]]:
    """Reads heads that are written as `9.6,10.0`, each a layer and a head."""
    matches = [re.fullmatch(r"\s*(\d{1,9})\.(\d{1,9})\s*", part) for part in str(value).split(",")]
    if not isinstance(value, str) or not all(matches):
        raise HeadwiseError(f"cannot read {value!r:.60} as heads; write each as LAYER.HEAD, as in '9.6,10.0'")
    return [(int(match[1]), int(match[2])) for match in matches if match]
