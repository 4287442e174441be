"""What a study's report says of a ladder."""

from collections.abc import Iterator
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from ...metrics.statistics.settling import UNDECIDED
from ..analyses.catalogue import described, unit
from ..report import plots
from ..report.section import Section
from ..report.wording import intervals, listed, with_interval
from ..runs.result import Tables
from .figures import MOST_ROWS
from .frontier_section import COSTS, cost_axis
from .verdicts import MOST_NAMED, short_verdict


def _by_comparison(tables: Tables) -> Iterator[tuple[Any, pd.DataFrame]]:
    """Yields each comparison's slope, and its gaps with their `ending` in a word, in the primary measure."""
    gaps = tables["ladder"].query("primary")
    gaps = gaps.assign(ending=list(map(short_verdict, gaps.itertuples())))
    for slope in tables["slopes"].query("primary").itertuples():
        yield slope, gaps[(gaps.arm == slope.arm) & (gaps.against == slope.against)]


def _across_sizes(gaps: pd.DataFrame) -> str:
    if gaps.ending.nunique() == 1:
        return f"{gaps.ending.iloc[0]} at every size"
    sizes = gaps.groupby("ending", sort=False)["size"].agg(list)
    return " but ".join(f"{ending} at {listed(names)}" for ending, names in sizes.items())


def _slope(row: Any) -> str:
    """Empty where the arms cannot be compared, or failed in some seeds."""
    return "" if row.reason else with_interval(row.slope, row.ci_low, row.ci_high)


def ladder_sentence(tables: Tables) -> str:
    """Says whether the verdicts on the primary measure hold at every size."""
    found = list(_by_comparison(tables))
    if len(found) > MOST_NAMED:
        held = sum(slope.holds for slope, _ in found)
        return f"One verdict holds at every size in {held} of {len(found)} comparisons."
    parts = []
    for slope, gaps in found:
        change = _slope(slope)
        doubling = (
            f", and the difference changes by {change} for each doubling of {COSTS[slope.per_doubling_of][0]}"
        )
        is_contradicted = gaps.ending[gaps.verdict != UNDECIDED].nunique() > 1
        verdict = "holds" if slope.holds else "does not hold" if is_contradicted else "is not shown to hold"
        parts.append(
            f"For {slope.arm} against {slope.against} the verdict {verdict} across sizes "
            f"({_across_sizes(gaps)}){doubling if change else ''}."
        )
    return " ".join(parts)


def endings_against_baseline(tables: Tables) -> list[str]:
    """Returns each arm's verdict on the primary measure, against the first arm of its size."""
    arms = tables["arms"]
    found = [gaps for slope, gaps in _by_comparison(tables) if slope.against == arms.kind.iloc[0]]
    endings = {
        (kind, size): ending
        for gaps in found
        for kind, size, ending in gaps[["arm", "size", "ending"]].values
    }
    return [endings.get(each, "") for each in zip(arms.kind, arms["size"], strict=True)]


def ladder_section(tables: Tables) -> Section:
    found, first = list(_by_comparison(tables)), tables["slopes"].query("primary").iloc[0]
    rows = [
        {"arm": slope.arm, "against": slope.against}
        | {
            f"difference at {size}": gap
            for size, gap in zip(gaps["size"], intervals(gaps, "difference"), strict=True)
        }
        | {"slope": _slope(slope), "verdict": _across_sizes(gaps)}
        for slope, gaps in found
    ]
    text = (
        f"A difference is the arm's {described(first.measure).title} minus the other's, at the same size. "
        f"The slope is its change for each doubling of {COSTS[first.per_doubling_of][0]} in the baseline, "
        "fitted within each seed. The tests are corrected over all sizes and comparisons. A verdict that is "
        "undecided at one size is no sign that the difference shrinks there; the slope tests that."
    )
    return Section(
        "The difference at each size", text, _figure(found[:MOST_ROWS]), "ladder", pd.DataFrame(rows)
    )


def _figure(found: list[tuple[Any, pd.DataFrame]]) -> Figure:
    figure, (axes,) = plots.row(1, height=2.8)
    (first, first_gaps), styles = found[0], {}
    cost = first.per_doubling_of
    for place, (slope, gaps) in enumerate(found):
        style = styles[f"{slope.arm} − {slope.against}"[:45]] = plots.series_style(place)
        plots.interval_band(
            axes, gaps.sort_values(cost), cost, "difference", alpha=0.12, markersize=4, **style
        )
    plots.zero_line(axes)
    cost_axis(axes, first_gaps[cost], cost)
    axes.set_ylabel(f"difference{unit(first.measure)}")
    plots.legend(figure, styles, columns=3)
    return figure
