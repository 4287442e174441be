"""The section of a study's report that sets a measure against a cost."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..analyses.catalogue import described, label
from ..report import plots
from ..report.section import Section
from ..report.wording import intervals
from ..runs.result import Tables
from .figures import MOST_ROWS, arm_styles
from .frontier import SAME_COST

# By field of the budget: its name in a sentence, and on an axis.
COSTS = {
    "parameters": ("parameters", "parameters"),
    "active_parameters": ("active parameters", "parameters that a token uses"),
    "weights": ("weights", "weights in the layers"),
    "active_weights": ("active weights", "weights that a token uses"),
    "flops": ("FLOPs", "FLOPs per token"),
    "kv_cache": ("the KV cache", "KV cache (numbers per token)"),
    "state": ("the state", "state (numbers held for a text)"),
}


def _spelled(sizes: pd.Series, form: str = "{:,.0f}") -> pd.Series:
    return sizes.astype(float).map(form.format, na_action="ignore").astype(object).fillna("not known")


def frontier_section(tables: Tables) -> Section:
    rows = tables["frontier"].merge(tables["arms"].drop(columns="loss"), on="arm")
    measure, cost, costs = rows.measure[0], rows.against[0], rows.cost.astype(float)
    columns = {}
    text = (
        "Arms of the same cost are drawn side by side. Each interval is the arm's own; the paired "
        "differences are more precise."
    )
    if cost in ("kv_cache", "state"):
        ranks = rows.reindex(columns=["kv_rank"]).kv_rank
        heads = rows.kv_heads.astype(str).where(ranks.isna(), ranks.map("a latent vector of {:.0f}".format))
        columns["KV heads"] = heads.where(rows.kv_ratio > 0, "none")
        columns[COSTS["kv_cache"][1]] = _spelled(rows.kv_cache)
    columns[COSTS[cost][1]] = _spelled(costs)
    columns["share of the baseline's"] = _spelled(costs / costs[0], "{:.0%}")
    columns[label(measure)] = intervals(rows, "mean")
    if (rows.n < tables["runs"].seed.nunique()).any():
        columns["seeds with a value"] = rows.n
    if reason := rows.reason[0]:
        text += f" The arms are not ranked, since {reason}."
    else:
        columns["on the frontier"] = rows.on_frontier.map({True: "yes", False: ""})
        text += " An arm is on the frontier if it has a value in every seed, and no such arm has a better "
        text += "mean at the same cost or less."
    if cost == "state":
        text += (
            " The state is all that decoding holds for one text of the training length: keys and values up "
            "to any window, recurrent states, and the last inputs of convolutions."
        )
    if costs.isna().any():
        text += (
            " The cost is not known for an arm whose own code does not decode from a cache that it declares."
        )
    title = "Loss" if measure == "loss" else described(measure).title
    title = title if title == measure else title[0].upper() + title[1:]
    drawn = rows.assign(cost=costs).query("cost > 0").head(MOST_ROWS)
    figure = _figure(tables, drawn) if len(drawn) else None
    return Section(
        f"{title} against {COSTS[cost][0]}", text, figure, "frontier", rows[["arm"]].assign(**columns)
    )


def _figure(tables: Tables, rows: pd.DataFrame) -> Figure:
    """In a ladder, a line joins the sizes of each kind of arm."""
    figure, (axes,) = plots.row(1, height=3.4)
    styles, legend = arm_styles(tables), {}
    cost_axis(axes, rows.cost, rows.against.iloc[0])
    rows = rows.assign(cost=_side_by_side(rows.cost))
    if len(best := rows[rows.on_frontier.fillna(False)].sort_values("cost")) > 1:
        legend["frontier"] = {"color": plots.GREY, "linewidth": 6, "alpha": 0.2}
        axes.plot(best.cost, best["mean"], zorder=0, **legend["frontier"])
    for kind, line in rows.sort_values("cost").groupby("kind" if "kind" in rows else "arm", sort=False):
        style = styles[line.arm.iloc[0]]
        axes.plot(line.cost, line["mean"], color=style["color"], linewidth=0.8)
        plots.interval_points(axes, line.cost, line, "mean", **style)
        legend[str(kind)] = style | {"linestyle": ""}
    axes.set_ylabel(plots.folded(label(rows.measure.iloc[0]), 40))
    order = [*rows.get("kind", rows.arm), "frontier"]
    plots.legend(figure, {name: legend[name] for name in order if name in legend})
    return figure


def _side_by_side(costs: pd.Series) -> pd.Series:
    """Moves arms of the same cost a little apart, so that their intervals do not hide each other."""
    logs = pd.Series(np.log(costs), costs.index)
    same = logs.groupby((logs.sort_values().diff() > np.log(SAME_COST)).cumsum())
    count = same.transform("size")
    offsets = (same.cumcount() - (count - 1) / 2) * min(0.015 * (np.ptp(logs) + 0.5), 0.4 / count.max())
    return costs.where(count == 1, np.exp(same.transform("mean") + offsets))


def cost_axis(axes: Axes, costs: pd.Series, cost: str) -> None:
    """A log axis with a tick at each of the costs, or at one of any that lie close together."""
    sizes = np.sort(costs.unique())
    axes.set(xscale="log", xlabel=COSTS[cost][1], xlim=(sizes[0] / 1.3, sizes[-1] * 1.3))
    gaps = np.log(2 * sizes[-1] / sizes[0]) / 8
    ticks = [sizes[0]]
    for size in sizes:
        ticks += [size] if np.log(size / ticks[-1]) > gaps else []
    ticks = [costs.iloc[np.argmax(np.abs(np.log(costs / each)) < gaps / 4)] for each in ticks]
    axes.set_xticks(ticks, [f"{size:,.0f}" for size in ticks])
    axes.minorticks_off()
