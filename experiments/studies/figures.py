"""The figures of a study."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..analyses.catalogue import label, unit
from ..report import plots
from ..report.style import ink
from ..runs.result import Tables
from .frontier import without_controls
from .speed import frontier_loss

SPEEDS = {
    "train_tokens_per_second": "training (tokens per second)",
    "prefill_tokens_per_second": "reading a prompt (tokens per second)",
    "decode_ms_per_token": "generating (ms per token)",
}
MOST_ROWS = 40  # the tables hold all


def arm_styles(tables: Tables) -> dict[str, dict[str, Any]]:
    """A control looks like the arm whose loss it has, but is dashed. A ladder's sizes look alike."""
    arms = tables["arms"]
    trained = without_controls(arms)
    places = pd.factorize(trained.get("kind", trained.arm))[0].tolist()
    styles = {
        arm: plots.series_style(place - 1) if place else {"color": ink(), "marker": "h"}
        for arm, place in zip(trained.arm, places, strict=True)
    }
    controls = arms[~arms.arm.isin(list(styles))].to_dict("records")
    return styles | {each["arm"]: styles[each["same_loss_as"]] | {"linestyle": "--"} for each in controls}


def measure(tables: Tables, name: str) -> Figure:
    """Draws each arm's seeds and mean, beside the paired differences."""
    means, differences = (
        tables[each][tables[each].measure == name].head(MOST_ROWS) for each in ("summary", "differences")
    )
    figure, (left, right) = plots.row(2, height=0.9 + 0.25 * max(len(means), len(differences)))
    runs, style = tables["runs"], plots.series_style(0)
    for place, arm in enumerate(means.arm):
        plots.single_values(left, place, runs[runs.arm == arm][name])
    for axes, rows, column, labels in (
        (left, means, "mean", means.arm),
        (right, differences, "difference", differences.arm + " − " + differences.against),
    ):
        plots.interval_points(axes, range(len(rows)), rows, column, across=True, **style)
        axes.set_yticks(range(len(rows)), labels.str[:45])
        axes.set_ylim(len(rows) - 0.4, -0.6)
        axes.locator_params("x", nbins=5)
    plots.zero_line(right, across=True)
    marks = {"mean, with its 95% interval": style, "one seed": plots.SINGLE_VALUE}
    if pd.notna(margin := differences.margin.iloc[0]):
        right.axvspan(-margin, margin, color=plots.GREY, alpha=0.2, linewidth=0)
        marks["too small to matter (the margin)"] = {"linewidth": 8, "alpha": 0.2}
    left.set_xlabel(plots.folded(label(name), 40))
    right.set_xlabel(f"difference{unit(name)}")
    plots.legend(figure, marks)
    return figure


def by_group(
    tables: Tables,
    arms: pd.DataFrame,
    xlabel: str,
    ylabel: str,
    draw: Callable[[Axes, str, dict[str, Any]], None],
) -> tuple[Figure, list[Axes]]:
    """Draws a panel for each thing that is varied. Arms without a group are in every panel."""
    arms, styles = arms.head(MOST_ROWS), arm_styles(tables)
    groups = [group for group in arms.group.unique() if group] or [""]
    figure, cells = plots.wrapped(len(groups), 2, xlabel, ylabel, sharey=True)
    for axes, group in zip(cells, groups, strict=True):
        for arm in arms[arms.group.isin(["", group])].arm:
            draw(axes, arm, styles[arm] | {"label": arm, "markersize": 3})
        axes.set_title(group[:50])
        axes.legend(fontsize="small", loc="upper left", bbox_to_anchor=(1, 1))
    return figure, cells


def curves(tables: Tables) -> Figure:
    rows = tables["curves"].query("step > 0")

    def draw(axes: Axes, arm: str, style: dict[str, Any]) -> None:
        losses = rows[rows.arm == arm].groupby("tokens").loss
        plots.band(axes, losses.mean().index / 1e6, losses.mean(), losses.min(), losses.max(), **style)

    figure, cells = by_group(
        tables, without_controls(tables["arms"]), plots.TOKENS, "held-out loss (bits per token)", draw
    )
    if "optimal_loss" in tables["arms"] and tables["arms"].optimal_loss.nunique(dropna=False) == 1:
        for axes in cells:
            axes.axhline(
                tables["arms"].optimal_loss.iloc[0], color=plots.GREY, linestyle=":", label="best possible"
            )
            axes.legend(fontsize="small", loc="upper left", bbox_to_anchor=(1, 1))
    return figure


def measured_curves(tables: Tables, names: list[str]) -> Figure:
    rows, every = tables["curves"], arm_styles(tables)
    styles = {arm: every[arm] for arm in without_controls(tables["arms"]).arm.head(MOST_ROWS)}
    figure, cells = plots.step_panels([label(name) for name in names], rows.step)
    for axes, name in zip(cells, names, strict=False):
        for arm, style in styles.items():
            seeds = rows[rows.arm == arm].dropna(subset=name).groupby("step")[name]
            plots.band(axes, seeds.mean().index, seeds.mean(), seeds.min(), seeds.max(), **style)
    plots.legend(figure, styles)
    return figure


def ratio_by_length(tables: Tables, rows: pd.DataFrame, column: str, ylabel: str) -> Figure:
    """Draws geometric means over seeds. A band spans them, or is a single seed's interval over texts."""
    rows = rows.assign(log=np.log(rows[column].where(rows[column] > 0)))
    low, high = (column, column) if rows.seed.nunique() > 1 else ("ci_low", "ci_high")

    def draw(axes: Axes, arm: str, style: dict[str, Any]) -> None:
        seeds = rows[rows.arm == arm].groupby("length")
        mean = np.exp(seeds.log.mean())
        plots.band(
            axes, seeds.log.mean().index, mean, seeds[low].min(), seeds[high].max(), alpha=0.12, **style
        )

    figure, cells = by_group(tables, tables["arms"], plots.LENGTH, ylabel, draw)
    plots.log_y(cells)
    if len(logs := rows.log[np.isfinite(rows.log)]):  # one vast interval must not flatten the lines
        bottom, top = cells[0].get_ylim()
        cells[0].set_ylim(max(bottom, np.exp(logs.min()) / 5), min(top, np.exp(logs.max()) * 5))
        plots.log_ticks(cells[0].yaxis, *cells[0].get_ylim())
    for axes in cells:
        plots.length_axis(axes, rows["length"])
    return figure


def loss_by_speed(tables: Tables) -> Figure:
    arms, styles = tables["arms"], arm_styles(tables)
    loss = frontier_loss(arms)
    losses = tables["summary"][tables["summary"].measure == loss].set_index("arm").reindex(arms.arm)
    figure, cells = plots.row(3, height=3.2, sharey=True)
    for axes, (speed, text) in zip(cells, SPEEDS.items(), strict=True):
        best = arms[arms[f"frontier_{speed.split('_')[0]}"]].sort_values(speed)
        axes.plot(best[speed], best[loss], color=plots.GREY, linewidth=1)
        for place, (arm, at) in enumerate(zip(arms.arm, arms[speed], strict=True)):
            plots.interval_points(axes, [at], losses.iloc[[place]], "mean", **styles[arm])
        axes.set_xlabel(text)
        axes.locator_params("x", nbins=4)
    cells[0].set_ylabel(f"held-out loss (bits per {'token' if loss == 'loss' else 'byte'})")
    plots.legend(figure, {arm: style | {"linestyle": ""} for arm, style in list(styles.items())[:MOST_ROWS]})
    return figure
