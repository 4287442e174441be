"""The figures of a garden-path run."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from ...report import plots
from ...runs.result import Tables

_REGIONS = ("critical region", "spill-over word 1", "spill-over word 2")
_COSTS = ("cost", "spillover_1", "spillover_2")
CUTS = {"head": "heads", "channels": "attention output", "bias": "bias alone"}
WINDOWS = {"critical": "identical tokens", "same_length": "same length", "sentence": "whole sentence"}
_MOST_TYPES = 23  # the tables hold all


def _shown_types(table: pd.DataFrame) -> list[str]:
    """Returns the types to draw, with the pooled row last, unless it only repeats the one type."""
    *types, pooled = table["type"].unique().tolist()
    return types if len(types) == 1 else [*types[:_MOST_TYPES], pooled]


def costs(tables: Tables) -> Figure:
    types, items, tests = _shown_types(tables["summary"]), tables["items"], tables["costs"]
    figure, cells = plots.row(3, height=0.9 + 0.35 * len(types), sharex=True, sharey=True)
    styles = {"surprisal": plots.series_style(0), "surprisal_corrected": plots.series_style(1)}
    for region, (axes, column) in enumerate(zip(cells, _COSTS, strict=True)):
        for place, name in enumerate(types):
            plots.single_values(axes, place, items[items["type"] == name][column])
        for shift, (measure, style) in enumerate(styles.items()):
            rows = tests[(tests.region == region) & (tests.measure == measure)].set_index("type").loc[types]
            at = np.arange(len(types)) + 0.3 * shift
            plots.interval_points(axes, at, rows, "cost", across=True, **style)
        plots.zero_line(axes, across=True)
        axes.set(title=_REGIONS[region], xlabel="cost (bits)")
    cells[0].set_yticks(range(len(types)), [name[:30] for name in types])
    cells[0].set_ylim(len(types) - 0.4, -0.6)
    plots.legend(
        figure,
        dict(zip(("mean", "corrected for word boundaries"), styles.values(), strict=True))
        | {"one pair": plots.SINGLE_VALUE},
    )
    return figure


def curves(table: pd.DataFrame, role_names: dict[str, str]) -> Figure:
    types = _shown_types(table)
    figure, cells = plots.wrapped(
        len(types), 4, "words from critical region", "surprisal (bits)", sharey=True
    )
    styles: dict[str, dict[str, Any]] = {
        "garden_path": {"color": plots.colour(1)},
        "control": {"color": plots.colour(0), "linestyle": "--"},
    }
    for axes, name in zip(cells, types, strict=True):
        for role, style in styles.items():
            rows = table[(table["type"] == name) & (table.role == role)]
            plots.interval_band(axes, rows, "offset", "surprisal", **style)
        plots.zero_line(axes, across=True)
        axes.set(title=name[:30], xticks=table.offset.unique())
    plots.legend(figure, {role_names[role][:40]: style for role, style in styles.items()})
    return figure


def ablation(table: pd.DataFrame) -> Figure:
    figure, (left, right) = plots.row(2, height=3)
    layers, styles = table.layer.unique().tolist(), {}
    colours = {site: plots.colour(place) for place, site in enumerate(CUTS)}
    cuts = table.sort_values("site", key=lambda site: site.map(list(colours).index), kind="stable").groupby(
        ["site", "replace"], sort=False
    )
    for place, ((site, replace), rows) in enumerate(cuts):
        style: dict[str, Any] = {"color": colours[str(site)], "marker": "o" if replace == "zero" else "x"}
        styles[f"{CUTS[str(site)]}, replaced by {replace}"] = style | {"linestyle": ""}
        x = np.arange(len(layers)) + 0.14 * (place - (len(cuts) - 1) / 2)
        plots.points(left, x, 100 * rows.removed, 100 * rows.removed_low, 100 * rows.removed_high, **style)
        right.plot(x, rows.loss_change, linestyle="", markersize=4, **style)
    step = -(-len(layers) // 16)
    for axes, label in ((left, "cost removed (%)"), (right, "rise in loss (bits per token)")):
        plots.zero_line(axes)
        axes.set(xlabel="ablated layer", ylabel=label, xlim=(-0.5, len(layers) - 0.5))
        axes.set_xticks(range(0, len(layers), step), layers[::step])
    plots.legend(figure, styles, columns=3)
    return figure


def fixation(table: pd.DataFrame) -> Figure:
    figure, grid = plots.panels(2, 1, height=2.3, width=min(5.5 + table.layer.nunique() / 6, 9.6))
    styles = {window: plots.series_style(place) for place, window in enumerate(WINDOWS)}
    chance: dict[str, Any] = {"color": styles["sentence"]["color"], "linestyle": ":", "linewidth": 1.2}
    for axes, measure, unit in zip(grid[:, 0], ("entropy", "persistence"), ("bits", "tokens"), strict=True):
        for shift, (window, style) in zip((-0.22, 0, 0.22), styles.items(), strict=True):
            rows = table[(table.measure == measure) & (table.window == window)]
            plots.interval_points(axes, rows.layer + shift, rows, "difference", **style)
        rows = table[(table.measure == measure) & (table.window == "sentence")]
        axes.plot(np.add.outer(rows.layer.to_numpy(), [-0.5, 0.5]).ravel(), rows.chance.repeat(2), **chance)
        plots.layer_axis(axes, unit)
        axes.set_title(f"{measure}, garden path − control")
    named = {WINDOWS[window]: style for window, style in styles.items()}
    plots.legend(figure, named | {"whole sentence, by chance": chance}, columns=2)
    return figure


def human(items: pd.DataFrame) -> Figure:
    regions = sorted(items.region.unique())
    figure, cells = plots.wrapped(len(regions), 3, "model's cost (bits)", "human effect (the file's unit)")
    types = sorted(items["type"].unique())[:_MOST_TYPES]
    styles = {name: plots.series_style(place) for place, name in enumerate(types)}
    for axes, region in zip(cells, regions, strict=True):
        for name, style in styles.items():
            rows = items[(items.region == region) & (items["type"] == name)]
            axes.plot(rows.cost, rows.human, linestyle="", markersize=4, alpha=0.8, **style)
        axes.set_title(_REGIONS[region])
    plots.legend(figure, {name[:30]: style | {"linestyle": ""} for name, style in styles.items()})
    return figure
