"""The figures of a cooperation run."""

from functools import partial

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from ....metrics.statistics.cooperation import RATIO_BOUND, SHARE_BOUND, SPARE_DAMAGE
from ...report import plots
from .terms import KEYS, NAMES, REPLACEMENTS, UNITS

RATIO_LABEL = "damage ratio\n(measured / sum of singles)"
MOST_PAIR_MAPS = 12
_MOST_MARKED = (32, 32)  # layers and lengths: beyond that, a cell is too small for its mark
# For each verdict a colour, and a mark so that colour alone never tells two apart.
_LOOKS = {
    "independent": ("#56B4E9", "="),
    "interdependent": ("#E69F00", "&"),
    "compensating": ("#009E73", "+"),
    "mixed": ("#CC79A7", "~"),
    "no effect": ("#999999", "0"),
    "undecided": ("#EEEEEE", "?"),
}


def _title(site: object, replace: object) -> str:
    return f"{UNITS[str(site)]}s replaced by {REPLACEMENTS[str(replace)]}"


site_panels = partial(plots.facets, down="site", across="replace", title=_title)


def _map_height(table: pd.DataFrame) -> float:
    return min(1.0 + 0.25 * table.layer.nunique(), 5)


def verdict_maps(scores: pd.DataFrame) -> Figure:
    figure, cells = site_panels(scores, height=_map_height(scores))
    names, colours = list(_LOOKS), ListedColormap([colour for colour, _ in _LOOKS.values()])
    for axes, _, _, rows in cells:
        table = rows.pivot(index="layer", columns="length", values="verdict")
        places = table.map(names.index).to_numpy(float)
        axes.imshow(
            places, cmap=colours, vmin=-0.5, vmax=len(names) - 0.5, aspect="auto", interpolation="nearest"
        )
        if np.less_equal(table.shape, _MOST_MARKED).all():
            for (y, x), verdict in np.ndenumerate(table.to_numpy()):
                axes.text(x, y, _LOOKS[verdict][1], ha="center", va="center", size="small", color="black")
        plots.label_cells(axes, table)
        axes.set(xlabel=plots.LENGTH, ylabel="layer")
    shown = [name for name in names if (scores.verdict == name).any()]
    handles = [Patch(color=_LOOKS[name][0], label=f"{_LOOKS[name][1]} {NAMES[name]}") for name in shown]
    figure.legend(handles=handles, loc="outside upper center", ncols=3)
    return figure


def additive_band(axes: Axes) -> None:
    """Shades the ratios that count as additive."""
    axes.axhspan(1 / RATIO_BOUND, RATIO_BOUND, color=plots.GREY, alpha=0.15, linewidth=0, zorder=0)


def ratios(scores: pd.DataFrame) -> Figure:
    figure, grid = plots.panels(
        2 * scores.site.nunique(), scores["replace"].nunique(), height=2.2, sharey="row"
    )
    for place, (site, of_site) in enumerate(scores.groupby("site", sort=False)):
        upper, lower = grid[2 * place], grid[2 * place + 1]
        for ratio, share, (replace, rows) in zip(
            upper, lower, of_site.groupby("replace", sort=False), strict=True
        ):
            additive_band(ratio)
            plots.layer_bands(ratio, rows, "ratio")
            ratio.set_title(_title(site, replace))
            share.axhline(SHARE_BOUND, color=plots.GREY, linewidth=0.7)
            plots.layer_bands(
                share, rows.assign(ci_low=rows.share_low, ci_high=rows.share_high), "nonadditive_share"
            )
        plots.log_y(upper)
        # An interval that few texts carry can be far wider than any share.
        lower[0].set_ylim(0, 1.2 * np.nanmax([2 * SHARE_BOUND, of_site.nonadditive_share.max()]))
        upper[0].set_ylabel(RATIO_LABEL)
        lower[0].set_ylabel("share of damage\nthat does not add")
    for axes in grid.flat:
        plots.length_axis(axes, scores["length"])
    plots.legend(figure, {}, scores.layer.unique().tolist())
    return figure


def damage(curves: pd.DataFrame, length: int) -> Figure:
    figure, cells = site_panels(curves[curves["length"] == length])
    for axes, site, _, rows in cells:
        axes.axhline(SPARE_DAMAGE, color=plots.GREY, linewidth=0.7)
        for colour, line in plots.by_layer(rows):
            axes.plot(line.removed, line.share, "o-", color=colour, markersize=2.5)
        plots.whole_ticks(axes.xaxis)
        axes.set(xlabel=f"{UNITS[site]}s removed", ylabel="share of the damage of all")
    plots.legend(figure, {}, curves.layer.unique().tolist())
    return figure


def shapley(values: pd.DataFrame) -> Figure:
    figure, cells = site_panels(values, height=_map_height(values) + 0.4)
    for axes, site, _, rows in cells:
        table = rows.groupby(["layer", "unit"]).shapley.mean().unstack()
        totals = table.sum(axis=1)
        plots.signed_map(axes, table.div(totals.where(totals > 0), axis=0), "share of the layer's damage")
        axes.set(xlabel=UNITS[site], ylabel="layer")
    return figure


def pairs(terms: pd.DataFrame, length: int) -> Figure:
    groups = list(terms[terms["length"] == length].groupby(KEYS, sort=False))[:MOST_PAIR_MAPS]
    figure, cells = plots.wrapped(len(groups), 3, "", "")
    for axes, ((replace, site, layer), rows) in zip(cells, groups, strict=True):
        plots.signed_map(
            axes, rows.pivot(index="other", columns="unit", values="interaction"), "extra damage (bits)"
        )
        axes.set(title=f"layer {layer}, {replace}", xlabel=UNITS[str(site)], ylabel=UNITS[str(site)])
    return figure
