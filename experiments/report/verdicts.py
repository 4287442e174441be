"""Words for the verdict on a score against length, and for the texts that limit it."""

from collections import Counter
from typing import Any

import pandas as pd

from ...metrics.statistics.intervals import MIN_FOR_INTERVAL
from ...metrics.statistics.transition import MIN_TEXTS
from .wording import counted, intervals, listed

_ROUNDING = 1.001  # an interval that ends this near to 1 shows no direction
# Each `course`, as what a score does.
_PHRASES = {
    "step up": "steps up",
    "step down": "steps down",
    "gradual rise": "rises gradually",
    "gradual fall": "falls gradually",
    "rise without a clear transition": "rises without a clear transition",
    "fall without a clear transition": "falls without a clear transition",
    "small rise": "rises a little",
    "small fall": "falls a little",
    "little or no change": "changes little or not at all",
    "no clear change": "shows no clear change",
}


def verdict_phrase(transitions: pd.DataFrame) -> str:
    """Says what a score does with length, in one layer or several; empty if there is no verdict."""
    judged: list[Any] = list(transitions.dropna(subset="verdict").itertuples())
    if len(judged) == len(transitions) == 1:
        row = judged[0]
        return _PHRASES[course(row)] + (f" at {row.length} tokens" if row.verdict == "step" else "")
    counts = Counter(map(course, judged))
    return listed(
        [f"{_PHRASES[name]} in {counted(counts[name], 'layer')}" for name in _PHRASES if name in counts]
    )


def course(row: Any) -> str:
    """Says in a few words how a row of a transitions table changes with length."""
    if pd.isna(row.verdict):
        return "cannot be judged"
    if row.verdict == "gradual":
        return f"gradual {'rise' if row.direction == 'up' else 'fall'}"
    if row.verdict == "step":
        return f"step {row.direction}"
    is_small = row.within_factor in (True,)  # it may be empty
    if row.ratio_low > _ROUNDING or row.ratio_high < 1 / _ROUNDING:
        change = "rise" if row.ratio_low > 1 else "fall"
        return f"small {change}" if is_small else f"{change} without a clear transition"
    return "little or no change" if is_small else "no clear change"


def course_columns(transitions: pd.DataFrame) -> dict[str, list[str]]:
    """Returns the columns that show a reader how each row changes with length, and by how much."""
    rows = zip(transitions.itertuples(), intervals(transitions, "length", "length"), strict=True)
    courses = [f"{course(row)} at {at} tokens" if at else course(row) for row, at in rows]
    return {
        "as inputs grow": courses,
        "size of the change (factor)": intervals(transitions, "ratio", "ratio"),
    }


def course_rule(factor: float) -> str:
    """Explains `course_columns`."""
    return (
        f"A step is a jump between two neighbouring lengths, and a gradual change is one from the shortest "
        "length to the longest. Either is a transition only if its whole interval lies beyond a factor of "
        f"{factor:g}. A change is small if its whole interval lies within that factor, and a rise or a fall "
        "if the interval leaves out 1. No clear change means that neither was shown, not that there is none."
    )


def verdict_notes(transitions: pd.DataFrame) -> list[str]:
    notes = [
        f"A change with length cannot be judged: {reason}."
        for reason in transitions[transitions.verdict.isna()].reason.unique()
    ]
    if pd.notna(shortest := transitions.from_length.max()):
        notes.append(
            f"The test for a change with length leaves out the lengths below {shortest} tokens: fewer than "
            f"{MIN_TEXTS} texts differ there, so a step in that range cannot be found."
        )
    return notes


def contrast_interval_notes(scores: pd.DataFrame) -> list[str]:
    """Notes if the texts in a table of R have too few openings for an interval of the length contrast."""
    first = scores.iloc[int(scores["length"].argmin())]
    if not first.distinct_prefixes < MIN_FOR_INTERVAL <= first.texts:
        return []
    return [
        f"The rise of redundancy with length has no interval over texts: that needs {MIN_FOR_INTERVAL} "
        f"different openings, and these texts have {first.distinct_prefixes} at "
        f"{counted(first['length'], 'token')}."
    ]


def shared_opening_notes(rows: pd.DataFrame) -> list[str]:
    """Notes how many texts open alike, from the columns `length`, `texts` and `distinct_prefixes`."""
    shared = rows[rows.distinct_prefixes < rows.texts]
    if shared.empty:
        return []
    ends = shared.iloc[[int(shared["length"].argmin()), int(shared["length"].argmax())]]
    counts = [
        f"{row.distinct_prefixes:,} of {row.texts:,} differ at {counted(row['length'], 'token')}"
        for _, row in ends.drop_duplicates("length").iterrows()
    ]
    return [f"Texts with the same first n tokens count once at length n; {listed(counts)}."]


def tally(verdicts: pd.Series, arms: pd.Series) -> pd.Series:
    """Says, for each arm, how often each verdict came up."""
    return verdicts.groupby(arms, sort=False).agg(
        lambda arm: listed([f"{name} ({count})" for name, count in arm.value_counts().items()])
    )


def courses_by_arm(transitions: pd.DataFrame) -> pd.Series:
    names = list(map(course, transitions.itertuples()))
    return tally(pd.Series(names, transitions.index), transitions.arm)
