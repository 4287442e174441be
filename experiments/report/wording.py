"""Numbers and verdicts as a reader wants them."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from ...metrics.statistics import MIN_FOR_INTERVAL
from ...metrics.transition import MIN_TEXTS

TINY = 10**7  # parameters: below this, a report calls a model tiny


def number(value: Any) -> str:
    """Three significant digits, and nothing for what could not be computed."""
    if pd.isna(value):
        return ""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def with_interval(value: Any, low: Any, high: Any) -> str:
    return number(value) if pd.isna(low) else f"{number(value)} [{number(low)}, {number(high)}]"


def intervals(rows: pd.DataFrame, column: str) -> list[str]:
    return list(map(with_interval, rows[column], rows.ci_low, rows.ci_high))


def p_value(value: Any) -> str:
    return "" if pd.isna(value) else "< 0.0001" if value < 1e-4 else f"{value:.2g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(parts: Sequence[str]) -> str:
    return " and ".join([", ".join(parts[:-1]), parts[-1]] if len(parts) > 1 else parts)


def verdict_phrase(transitions: pd.DataFrame) -> str:
    """What a score does with length, in one layer or several; empty if there is no verdict."""
    judged = transitions.dropna(subset="verdict")
    if len(judged) == len(transitions) == 1:
        row = judged.iloc[0]
        return {
            "step": f"steps {row.direction} at {row['length']} tokens",
            "gradual": f"{'rises' if row.direction == 'up' else 'falls'} gradually",
            "none": "shows no transition",
        }[row.verdict]
    phrases = {"step": "steps", "gradual": "changes gradually", "none": "shows no transition"}
    counts = judged.verdict.value_counts()
    return listed(
        [f"{phrases[name]} in {counted(counts[name], 'layer')}" for name in phrases if name in counts]
    )


def verdict_name(row: Any) -> str:
    """Returns the verdict and direction in a row of a transitions table, such as "step up"."""
    return " ".join(part for part in (row.verdict, row.direction) if isinstance(part, str))


def verdict_columns(transitions: pd.DataFrame) -> dict[str, list[str]]:
    rows: list[Any] = list(transitions.itertuples())
    return {
        "verdict": list(map(verdict_name, rows)),
        "at length": [with_interval(row.length, row.length_low, row.length_high) for row in rows],
        "ratio": [with_interval(row.ratio, row.ratio_low, row.ratio_high) for row in rows],
    }


def verdict_notes(transitions: pd.DataFrame) -> list[str]:
    notes = [f"No verdict: {reason}." for reason in transitions[transitions.verdict.isna()].reason.unique()]
    if pd.notna(shortest := transitions.from_length.max()):
        notes.append(
            f"Verdicts leave out the lengths below {shortest} tokens: fewer than {MIN_TEXTS} texts differ "
            "there, so a step in that range cannot be found."
        )
    return notes


def contrast_interval_notes(scores: pd.DataFrame) -> list[str]:
    """From a table of R. The length contrast resamples together the texts that open alike at all."""
    first = scores.iloc[int(scores["length"].argmin())]
    if not first.distinct_prefixes < MIN_FOR_INTERVAL <= first.texts:
        return []
    return [
        f"The length contrast has no interval over texts: that needs {MIN_FOR_INTERVAL} different openings, "
        f"and these texts have {first.distinct_prefixes} at {counted(first['length'], 'token')}."
    ]


def shared_opening_notes(rows: pd.DataFrame) -> list[str]:
    """From a table with the columns `length`, `texts` and `distinct_prefixes`."""
    shared = rows[rows.distinct_prefixes < rows.texts]
    if shared.empty:
        return []
    ends = shared.iloc[[int(shared["length"].argmin()), int(shared["length"].argmax())]].drop_duplicates(
        "length"
    )
    counts = [
        f"{row.distinct_prefixes:,} of {row.texts:,} differ at {counted(row['length'], 'token')}"
        for _, row in ends.iterrows()
    ]
    return [f"Texts with the same first n tokens count once at length n; {listed(counts)}."]
