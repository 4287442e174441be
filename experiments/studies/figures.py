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
from .speed import frontier_loss

SPEEDS = {
    "train_tokens_per_second": "training (tokens per second)",
    "prefill_tokens_per_second": "reading a prompt (tokens per second)",
    "decode_ms_per_token": "generating (ms per token)",
}
_MOST_ROWS = 40  # the tables hold all


def without_controls(arms: pd.DataFrame) -> pd.DataFrame:
    """Leaves out the arms that are the baseline with noise."""
    return arms[arms.same_loss_as.isna()] if "same_loss_as" in arms else arms


def arm_styles(tables: Tables) -> dict[str, dict[str, Any]]:
    """A control looks like the arm whose loss it has, but is dashed."""
    arms = tables["arms"]
    first, *others = without_controls(arms).arm
    styles = {first: {"color": ink(), "marker": "h"}} | {
        arm: plots.series_style(place) for place, arm in enumerate(others)
    }
    controls = arms[~arms.arm.isin(list(styles))].to_dict("records")
    return styles | {each["arm"]: styles[each["same_loss_as"]] | {"linestyle": "--"} for each in controls}


def measure(tables: Tables, name: str) -> Figure:
    """Draws each arm's seeds and mean, beside the paired differences."""
    means, differences = (
        tables[each][tables[each].measure == name].head(_MOST_ROWS) for each in ("summary", "differences")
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


def _by_group(
    tables: Tables,
    arms: pd.DataFrame,
    xlabel: str,
    ylabel: str,
    draw: Callable[[Axes, str, dict[str, Any]], None],
) -> tuple[Figure, list[Axes]]:
    """Draws a panel for each thing that is varied. Arms without a group are in every panel."""
    arms, styles = arms.head(_MOST_ROWS), arm_styles(tables)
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

    figure, cells = _by_group(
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
    styles = {arm: every[arm] for arm in without_controls(tables["arms"]).arm.head(_MOST_ROWS)}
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

    figure, cells = _by_group(tables, tables["arms"], plots.LENGTH, ylabel, draw)
    plots.log_y(cells)
    if len(logs := rows.log[np.isfinite(rows.log)]):  # one vast interval must not flatten the lines
        bottom, top = cells[0].get_ylim()
        cells[0].set_ylim(max(bottom, np.exp(logs.min()) / 5), min(top, np.exp(logs.max()) * 5))
        plots.log_ticks(cells[0].yaxis, *cells[0].get_ylim())
    for axes in cells:
        plots.length_axis(axes, rows["length"])
    return figure


def by_state(arms: pd.DataFrame) -> bool:
    """Whether the arms differ in their state in a way that the KV cache for a token does not show."""
    by_token, whole = arms.kv_cache.astype(float), arms.state.astype(float)
    if (by_token == 0).any():
        return True
    return (by_token / whole).round(12).nunique(dropna=False) > 1


def cache(tables: Tables) -> Figure:
    """Draws loss against the state; or against the KV cache, with a line through each group of arms."""
    losses = tables["summary"].query("measure == 'loss'")
    name = "state" if by_state(tables["arms"]) else "kv_cache"
    arms = without_controls(tables["arms"]).dropna(subset=name).query(f"{name} > 0").head(_MOST_ROWS)
    arms = arms[["arm", "group"]].assign(held=arms[name].astype(int)).merge(losses)
    figure, (axes,) = plots.row(1, height=2.8)
    styles = arm_styles(tables)
    is_latent = tables["arms"].set_index("arm").reindex(columns=["kv_rank"]).kv_rank.notna()
    sharing = arms[~arms.arm.map(is_latent)]
    for group in [group for group in sharing.group.unique() if group] or [""]:
        line = sharing[sharing.group.isin(["", group])].sort_values("held")
        if line.held.is_unique and name == "kv_cache":
            axes.plot(line.held, line["mean"], color=plots.GREY, linewidth=0.8)
    for place, (arm, size) in enumerate(zip(arms.arm, arms.held, strict=True)):
        plots.interval_points(axes, [size], arms.iloc[[place]], "mean", **styles[arm])
    xlabel = "state (numbers held for a text)" if name == "state" else "KV cache (numbers per token)"
    axes.set(xscale="log", xlabel=xlabel, ylabel=label("loss"))
    sizes = np.sort(arms.held.unique())
    axes.set_xlim(sizes[0] / 1.3, sizes[-1] * 1.3)  # so that matched arms stand together
    places = np.log(sizes / sizes[0]) / np.log(2 * sizes[-1] / sizes[0])
    sizes = sizes[np.unique(np.round(8 * places), return_index=True)[1]]  # one of any that lie close together
    axes.set_xticks(sizes, [f"{size:,}" for size in sizes])
    axes.minorticks_off()
    plots.legend(figure, {arm: styles[arm] | {"linestyle": ""} for arm in arms.arm})
    return figure


def frontier(tables: Tables) -> Figure:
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
    plots.legend(figure, {arm: style | {"linestyle": ""} for arm, style in list(styles.items())[:_MOST_ROWS]})
    return figure
