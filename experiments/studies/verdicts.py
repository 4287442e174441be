"""A study's verdicts, in sentences and as a table."""

from typing import Any

import pandas as pd

from ...metrics.statistics.paired import LEVEL
from ...metrics.statistics.settling import DIFFERENT, EQUIVALENT, MOST_SEEDS, UNDECIDED
from ..analyses.catalogue import described, unit
from ..report.wording import counted, holm_tests, listed, number, with_interval
from .solving import SOLVED

PAIRED = (
    "Two arms are compared within each seed, and the interval is a 95% t interval. The verdict is "
    "“equivalent” if the study has a margin and the 90% interval lies within it; otherwise “different” if p, "
    "after Holm's correction, is below 0.05; and otherwise “undecided”, with the seeds that would probably "
    "settle it. The detectable difference is the smallest that this study would find 80% of the time, "
    "before correction. Once seeds are added to a study that has given verdicts, both tests are stricter. An "
    "arm that failed in any seed is never equivalent or better."
)
MOST_NAMED = 4  # comparisons in a sentence; more are counted


def _direction(row: Any) -> str:
    if sign := row.better:
        if row.failed or row.failed_against:
            return "worse" if row.failed else "better"
        return "better" if sign * row.difference > 0 else "worse"
    return "higher" if row.difference > 0 else "lower"


def _pair(row: Any) -> str:
    """Says how one comparison ended, with the arm's value minus the other's."""
    difference = with_interval(row.difference, row.ci_low, row.ci_high)
    if row.reason and row.verdict == UNDECIDED:
        return f"there is no verdict on {row.arm} against {row.against}, since {row.reason}"
    if row.reason:
        rest = f"; difference {difference} in the other seeds" if difference else ""
        return f"{row.arm} is {_direction(row)} than {row.against} ({row.reason}{rest})"
    other = f"{row.against} ({f'difference {difference}' if difference else 'no seed gives both a value'})"
    if row.verdict != EQUIVALENT:
        relation = f"is {_direction(row)} than" if row.verdict == DIFFERENT else "could not be told from"
        return f"{row.arm} {relation} {other}"
    margin = f"within the margin of ± {number(row.margin)}"
    if row.p_holm < row.level:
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
    if len(measured := different.dropna(subset="difference")):
        parts.append(f"most of all, {_pair(measured.iloc[measured.difference.abs().argmax()])}")
    return parts + _reasons(rows)


def _reasons(rows: pd.DataFrame) -> list[str]:
    reasons = [each for each in rows.reason.unique() if each]
    return reasons if len(reasons) <= MOST_NAMED else [*reasons[:MOST_NAMED], "differences.csv has more"]


def _basis(rows: pd.DataFrame) -> str:
    """Says what the comparisons rest on, and how many seeds would settle all that more seeds can."""
    if rows.unit.iloc[0] != "seed":
        return "over held-out texts"
    basis = counted(int((rows.n + rows[["failed", "failed_against"]].max(axis=1)).max()), "seed")
    if (level := rows.level.iloc[0]) < LEVEL:
        basis += f", tested at {level:.2g} since the study was judged before on other seeds"
    needed = rows[(rows.verdict == UNDECIDED) & (rows.reason == "") & (rows.spread > 0)].seeds_needed
    if needed.isna().any():
        return f"{basis}; over {MOST_SEEDS:,} would be needed"
    return f"{basis}; about {needed.max():,.0f} would be needed" if len(needed) else basis


def shown_differences(differences: pd.DataFrame, measure: str) -> str:
    """Returns a sentence on how one measure's comparisons ended."""
    rows = differences[differences.measure == measure]
    what = measure if described(measure).title == measure else f"the {described(measure).title}"
    if measure == SOLVED and rows.better.any():  # and not a measure of the user's
        what = "the share of seeds that solve the task"
    if (rows.verdict == UNDECIDED).all():
        if (rows.reason != "").all():
            return f"There is no verdict on {what}, since {'; '.join(_reasons(rows))}."
        if (rows.reason == "").all() and rows[["ci_low", "spread"]].isna().all(axis=None):
            return f"Differences in {what} cannot be tested."
        if (rows.reason == "").all():
            return f"The arms could not be told apart in {what}, so that is undecided ({_basis(rows)})."
    parts = _tally(rows) if len(rows) > MOST_NAMED else map(_pair, rows.itertuples())
    about = "; ".join(filter(None, [unit(measure).strip(" ()"), _basis(rows)]))
    return f"In {what} ({about}), {'; '.join(parts)}."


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


def short_verdict(row: Any) -> str:
    if row.verdict == DIFFERENT:
        return _direction(row)
    return "no verdict" if row.reason else row.verdict


def _verdict_cell(row: Any) -> str:
    if row.reason:
        return f"{short_verdict(row)}: {row.reason}"
    if row.verdict == EQUIVALENT and row.p_holm < row.level:
        return f"{EQUIVALENT}, but not equal"
    if pd.isna(row.seeds_needed):
        return row.verdict
    return f"{row.verdict}; needs about {row.seeds_needed:,.0f} seeds"


def against_baseline(differences: pd.DataFrame, arms: pd.Series) -> list[str]:
    """Returns each arm's verdict on the primary measure, against the first arm or else a named one."""
    rows: Any = list(differences[differences.primary].itertuples())
    verdicts = {row.arm: f"against {row.against}: {short_verdict(row)}" for row in reversed(rows)}
    verdicts |= {row.arm: short_verdict(row) for row in rows if row.against == arms.iloc[0]}
    return [verdicts.get(arm, "") for arm in arms]


def differences_table(differences: pd.DataFrame, measure: str) -> pd.DataFrame:
    rows = differences[differences.measure == measure]
    verdicts = [_verdict_cell(row) for row in rows.itertuples()]
    return rows[["arm", "against"]].assign(
        verdict=verdicts,
        **holm_tests(rows, f"difference{unit(measure)}"),
        **({"p must be below": rows.level.map("{:.2g}".format)} if (rows.level < LEVEL).any() else {}),
        **{"detectable difference": rows.detectable.map(number)},
    )
