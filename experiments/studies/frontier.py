"""The frontier: one measure of each arm against one of its costs."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from ...models.budget import TOLERANCE
from ..runs.result import Tables
from .definition import StudyConfig
from .speed import on_frontier
from .summary import require_measure

SAME_COST = (1 + TOLERANCE) / (1 - TOLERANCE)  # two arms that were matched to a third may differ so much


def without_controls(arms: pd.DataFrame) -> pd.DataFrame:
    """Leaves out the arms that are the baseline with noise."""
    return arms[arms.same_loss_as.isna()] if "same_loss_as" in arms else arms


def by_state(arms: pd.DataFrame) -> bool:
    """Whether the arms differ in their state in a way that the KV cache for a token does not show."""
    by_token, whole = arms.kv_cache.astype(float), arms.state.astype(float)
    if (by_token == 0).any():
        return True
    return (by_token / whole).round(12).nunique(dropna=False) > 1


def _cost(plan: StudyConfig, arms: pd.DataFrame) -> str | None:
    """By default, that in which the study's arms differ. None if nothing calls for a frontier."""
    if plan.frontier and plan.frontier.against:
        return plan.frontier.against
    if plan.ladder:
        return plan.ladder.against
    if by_state(arms):
        return "state"
    if arms.kv_ratio.nunique() > 1 or "kv_rank" in arms:
        return "kv_cache"
    return "parameters" if plan.frontier else None


def frontier_tables(
    plan: StudyConfig, tables: Tables, incomparable: Callable[[str, Sequence[str]], str]
) -> dict[str, pd.DataFrame]:
    """Returns the table `frontier`, if the study has one. `incomparable` says why arms cannot be ranked."""
    arms, summary = without_controls(tables["arms"]), tables["summary"]
    if (cost := _cost(plan, arms)) is None:
        return {}
    first = tables["differences"].query("primary").iloc[0]
    measure = (plan.frontier and plan.frontier.measure) or (first.measure if first.better else "loss")
    require_measure(measure, summary.measure.unique().tolist(), "frontier.measure")
    means = summary[summary.measure == measure]
    table = arms[["arm"]].assign(against=cost, cost=arms[cost])
    table = table.merge(means[["arm", "measure", "n", "mean", "ci_low", "ci_high", "best"]])
    better = means.better.iloc[0]
    reason = (
        incomparable(measure, table.arm.tolist()) if better else "neither direction is known to be better"
    )
    # A mean over the seeds that gave a value would flatter an arm that failed in the others.
    losses = -better * table["mean"].where(table.n == tables["runs"].seed.nunique()).to_numpy()
    costs = table.cost.astype(float).to_numpy()
    is_unbeaten = np.isfinite(costs + losses) & on_frontier(losses, -costs, SAME_COST)
    table["on_frontier"] = pd.array([None] * len(table) if reason else is_unbeaten, "boolean")
    return {"frontier": table.assign(reason=reason)}
