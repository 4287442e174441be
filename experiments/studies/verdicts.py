"""A study's verdicts, in sentences and as a table."""

from typing import Any

import pandas as pd

from ...metrics.paired import LEVEL
from ...metrics.settling import DIFFERENT, EQUIVALENT, UNDECIDED
from ..measures.labels import better_sign, title, unit
from ..report.wording import counted, holm_tests, listed, number, with_interval

PAIRED = (
    "Two arms are compared within each seed, and the interval is a 95% t interval. The verdict is "
    "“equivalent” if the study has a margin and the 90% interval lies within it; otherwise “different” if p, "
    "after Holm's correction, is below 0.05; and otherwise “undecided”, with the seeds that would probably "
    "settle it. The detectable difference is the smallest that this study would find 80% of the time, "
    "before correction."
)
_MOST_NAMED = 4  # comparisons in a sentence; more are counted


def _direction(row: Any) -> str:
    if sign := better_sign(row.measure):
        return "better" if sign * row.difference > 0 else "worse"
    return "higher" if row.difference > 0 else "lower"


def _pair(row: Any) -> str:
    """Says how one comparison ended, with the arm's value minus the other's."""
    difference = with_interval(row.difference, row.ci_low, row.ci_high)
    other = f"{row.against} ({f'difference {difference}' if difference else 'no seed gives both a value'})"
    if row.verdict != EQUIVALENT:
        relation = f"is {_direction(row)} than" if row.verdict == DIFFERENT else "could not be told from"
        return f"{row.arm} {relation} {other}"
    margin = f"within the margin of ± {number(row.margin)}"
    if row.p_holm < LEVEL:
        return (
            f"{row.arm} is slightly {_direction(row)} than {other}, but {margin}, so it counts as equivalent"
        )
    return f"{row.arm} is equivalent to {other}, {margin}"


def _tally(rows: pd.DataFrame) -> list[str]:
    """Returns clauses that count the comparisons by verdict, and name the largest difference."""
    different, equivalent, undecided = (
        rows[rows.verdict == each] for each in (DIFFERENT, EQUIVALENT, UNDECIDED)
    )
    groups = {"a difference": different, f"equivalence within ± {number(rows.margin.iloc[0])}": equivalent}
    parts = [
        f"{len(some)} of {len(rows)} comparisons show {name}" for name, some in groups.items() if len(some)
    ]
    if len(undecided):
        parts.append(f"the verdict on {len(undecided)} is undecided")
    if len(different):
        parts.append(f"most of all, {_pair(different.iloc[different.difference.abs().argmax()])}")
    return parts


def shown_differences(differences: pd.DataFrame, measure: str) -> str:
    """Returns a sentence on how one measure's comparisons ended."""
    rows = differences[differences.measure == measure]
    what = measure if title(measure) == measure else f"the {title(measure)}"
    if rows.ci_low.isna().all():
        return f"Differences in {what} cannot be tested."
    basis = counted(int(rows.n.max()), "seed") if rows.unit.iloc[0] == "seed" else "over held-out texts"
    if (rows.verdict == UNDECIDED).all():
        if rows.seeds_needed.notna().any():
            basis += f"; about {rows.seeds_needed.min():,.0f} would be needed"
        return f"The arms could not be told apart in {what}, so that is undecided ({basis})."
    parts = _tally(rows) if len(rows) > _MOST_NAMED else map(_pair, rows.itertuples())
    return f"In {what} ({'; '.join(filter(None, [unit(measure).strip(' ()'), basis]))}), {'; '.join(parts)}."


def controlled_sentences(
    between_arms: pd.DataFrame, against_controls: pd.DataFrame, measure: str, baseline: str
) -> list[str]:
    """Returns sentences on the comparisons that are not with the baseline: of two arms, and with controls."""
    planned = between_arms[(between_arms.measure == measure) & (between_arms.against != baseline)]
    parts = [_pair(row) for row in planned.head(3).itertuples()]
    sentences = [f"Between other arms, {listed(parts)}."] if parts else []
    is_different = against_controls[against_controls.measure == measure].verdict == DIFFERENT
    share = f"{is_different.sum()} of {counted(len(is_different), 'arm')}"
    return [*sentences, f"Against controls with the same loss, a difference is shown for {share}."]


def unlearned(runs: pd.DataFrame) -> str:
    """Returns a sentence on the arms that did not learn their task, if there are any."""
    if "learned" not in runs or runs.learned.all():
        return ""
    by_arm = runs.groupby("arm", sort=False).learned.agg(["sum", "size"])
    names = [
        str(arm) if not learned else f"{arm} (in {seeds - learned} of {seeds} seeds)"
        for arm, (learned, seeds) in zip(by_arm.index, by_arm.to_numpy(int), strict=True)
        if learned < seeds
    ]
    if not runs.learned.any():
        return "No arm learned its task, so this says little about their architectures."
    return f"Not every arm learned its task: {listed(names)} did not."


def _verdict_cell(row: Any) -> str:
    if row.verdict == EQUIVALENT and row.p_holm < LEVEL:
        return f"{EQUIVALENT}, but not equal"
    if pd.isna(row.seeds_needed):
        return row.verdict
    return f"{row.verdict}; needs about {row.seeds_needed:,.0f} seeds"


def against_baseline(differences: pd.DataFrame, arms: pd.Series) -> list[str]:
    """Returns each arm's verdict on the primary measure, against the first arm."""
    rows: Any = differences[differences.primary & (differences.against == arms.iloc[0])].itertuples()
    verdicts = {row.arm: _direction(row) if row.verdict == DIFFERENT else row.verdict for row in rows}
    return [verdicts.get(arm, "") for arm in arms]


def differences_table(differences: pd.DataFrame, measure: str) -> pd.DataFrame:
    rows = differences[differences.measure == measure]
    verdicts = [_verdict_cell(row) for row in rows.itertuples()]
    return rows[["arm", "against"]].assign(
        verdict=verdicts,
        **holm_tests(rows, f"difference{unit(measure)}"),
        **{"detectable difference": rows.detectable.map(number)},
    )
