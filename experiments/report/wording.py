"""Numbers, intervals and lists as a reader wants them."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from ..inputs.lists import format_numbers

TINY = 10**7  # parameters: below this, a report calls a model tiny


def number(value: Any) -> str:
    """Returns three significant digits, or nothing for what could not be computed."""
    if pd.isna(value):
        return ""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def with_interval(value: Any, low: Any, high: Any) -> str:
    """Adds up to two digits where three would not tell the value from an end of its interval."""
    if pd.isna(low):
        return number(value)
    numbers = (value, low, high)
    if len(set(map(number, numbers))) < len(set(numbers)) and abs(value) < 100:
        for digits in (4, 5):
            if len({f"{each:.{digits}g}" for each in numbers}) == len(set(numbers)):
                return f"{value:#.{digits}g} [{low:#.{digits}g}, {high:#.{digits}g}]"
    return f"{number(value)} [{number(low)}, {number(high)}]"


def intervals(rows: pd.DataFrame, column: str, ends: str = "ci", scale: int = 1) -> list[str]:
    """Each row's value with its interval, which is in the columns `ends`_low and `ends`_high."""
    names = (column, f"{ends}_low", f"{ends}_high")
    return list(map(with_interval, *(scale * rows[name].astype(float) for name in names)))


def p_value(value: Any) -> str:
    return "" if pd.isna(value) else "< 0.0001" if value < 1e-4 else f"{value:.2g}"


def holm_tests(rows: pd.DataFrame, heading: str = "difference") -> dict[str, Any]:
    """Returns the columns that show each row's `difference`, and its p before and after Holm's correction."""
    return {
        heading: intervals(rows, "difference"),
        "p": rows.p.map(p_value),
        "p after Holm's correction": rows.p_holm.map(p_value),
    }


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def layer_list(layers: Sequence[int]) -> str:
    """Such as "layers 0-3 and 11"."""
    return f"layer{'s' if len(layers) > 1 else ''} {listed(format_numbers(layers).split(','))}"


def unit_name(noun: str, layer: int, unit: int) -> str:
    """Heads are named as the field names them. For a neuron, "11.2926" would look like a fraction."""
    return f"head {layer}.{unit}" if noun == "head" else f"{noun} {unit} of layer {layer}"


def sentence(clause: str) -> str:
    return f"{clause[0].upper()}{clause[1:]}."


def listed(parts: Sequence[str]) -> str:
    return " and ".join([", ".join(parts[:-1]), parts[-1]] if len(parts) > 1 else parts)
