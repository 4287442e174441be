"""A study's verdicts, in sentences and as a table."""

from typing import Any

import pandas as pd

from ...metrics.paired import LEVEL
from ...metrics.settling import DIFFERENT, EQUIVALENT, UNDECIDED
from ..report.wording import counted, holm_tests, listed, number, with_interval

PAIRED = (
    "Differences are within seed, with 95% t intervals. A comparison is “different” if its p, after Holm's "
    "correction, is below 0.05; “equivalent” if its 90% interval lies within the study's margin; and "
    "otherwise “undecided”, with the seeds that would probably settle it. “Detectable” is the smallest true "
    "difference that this study would find 80% of the time, before correction."
)


def _pair(row: Any) -> str:
    difference = with_interval(row.difference, row.ci_low, row.ci_high) or "no seed gives both a value"
    return f"{row.arm} against {row.against} ({difference})"


def shown_differences(differences: pd.DataFrame, measure: str, what: str) -> str:
    """Returns a sentence on how one measure's comparisons ended."""
    rows = differences[differences.measure == measure]
    if rows.ci_low.isna().all():
        return f"Differences in {what} cannot be tested."
    different, equivalent, undecided = (
        rows[rows.verdict == each] for each in (DIFFERENT, EQUIVALENT, UNDECIDED)
    )
    basis = counted(int(rows.n.max()), "seed") if rows.unit.iloc[0] == "seed" else "over held-out texts"
    if len(undecided) == len(rows):
        if undecided.seeds_needed.notna().any():
            basis += f"; about {undecided.seeds_needed.min():,.0f} would be needed"
        return f"The arms could not be told apart in {what}, so that is undecided ({basis})."

    def share(some: pd.DataFrame, verb: str) -> str:
        if len(some) == 1:
            return f"{_pair(some.iloc[0])} is {verb}"
        return f"{len(some)} of {len(rows)} comparisons are {verb}"

    parts = []
    if len(different):
        largest = f", most of all {_pair(different.iloc[different.difference.abs().argmax()])}"
        parts.append(share(different, DIFFERENT) + (largest if len(different) > 1 else ""))
    if len(equivalent):
        parts.append(share(equivalent, f"{EQUIVALENT} within ± {number(rows.margin.iloc[0])}"))
        if small := int((equivalent.p_holm < LEVEL).sum()):
            parts[-1] += (
                f", though a smaller difference is shown{f' in {small}' if len(equivalent) > 1 else ''}"
            )
    if len(undecided):
        parts.append(share(undecided, UNDECIDED))
    return f"In {what} ({basis}), {'; '.join(parts)}."


def controlled_sentences(
    between_arms: pd.DataFrame, against_controls: pd.DataFrame, measure: str, baseline: str
) -> list[str]:
    """Returns sentences on the comparisons that are not with the baseline: of two arms, and with controls."""
    planned = between_arms[(between_arms.measure == measure) & (between_arms.against != baseline)]
    parts = [f"{_pair(row)} is {row.verdict}" for row in planned.head(3).itertuples()]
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


def differences_table(differences: pd.DataFrame, measure: str) -> pd.DataFrame:
    rows = differences[differences.measure == measure]
    verdicts = [_verdict_cell(row) for row in rows.itertuples()]
    return rows[["arm", "against"]].assign(
        verdict=verdicts, **holm_tests(rows), detectable=rows.detectable.map(number)
    )
