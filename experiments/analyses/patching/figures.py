"""The figures of a patching report. Each draws the column `restored` or `effect`."""

import pandas as pd
from matplotlib.figure import Figure

from ....metrics.engine.units import patch_site
from ...report import plots

_MOST_UNITS = 128  # in a map of layers and units
_MOST_ROWS = 24  # in a map of units and positions


def of_site(rows: pd.DataFrame, column: str, label: str) -> Figure:
    noun = patch_site(rows.site.iloc[0]).unit
    if rows.position.notna().any():
        return _by_position(rows, column, label, noun)
    if not noun:
        return by_layer(rows, column, label)
    if rows.unit.nunique() > _MOST_UNITS:
        return _many_units(rows, column, label, noun)
    figure, (axes,) = plots.row(1, height=3.4)
    plots.signed_map(axes, rows.pivot(index="layer", columns="unit", values=column), label)
    axes.set(xlabel=noun, ylabel="layer")
    return figure


def by_layer(rows: pd.DataFrame, column: str, label: str) -> Figure:
    figure, (axes,) = plots.row(1, height=2.8)
    prefix = "" if column == "restored" else "effect_"
    low, high = rows[f"{prefix}ci_low"], rows[f"{prefix}ci_high"]
    plots.band(axes, rows.layer, rows[column], low, high, color=plots.colour(0))
    plots.layer_axis(axes, label)
    return figure


def _by_position(rows: pd.DataFrame, column: str, label: str, noun: str) -> Figure:
    """A row for each layer; or, where there are units, for each of those with the largest effects."""
    table = rows.pivot(index=["layer", "unit"] if noun else "layer", columns="position", values=column)
    ylabel = "layer"
    if noun:
        ylabel = f"layer.{noun}" + (f", the {_MOST_ROWS} largest" if len(table) > _MOST_ROWS else "")
        table = table.loc[table.abs().max(axis=1).nlargest(_MOST_ROWS).index.sort_values()]
        table.index = pd.Index([f"{layer}.{unit}" for layer, unit in table.index])
    return plots.token_map(table, rows.groupby("position").token.first(), label, ylabel)


def _many_units(rows: pd.DataFrame, column: str, label: str, noun: str) -> Figure:
    figure, (axes,) = plots.row(1, height=3.2)
    spread = 0.7 * (rows.unit.astype(float) / rows.unit.max() - 0.5)
    axes.scatter(rows.layer + spread, rows[column], s=5, color=plots.colour(0), linewidths=0, rasterized=True)
    for at in rows[column].abs().nlargest(5).index:
        place = (rows.layer[at] + spread[at], rows[column][at])
        axes.annotate(f"{noun} {rows.unit[at]}", place, (3, 0), textcoords="offset points", fontsize="small")
    plots.whole_ticks(axes.xaxis)
    axes.set(xlabel=f"layer, with a point for each {noun}", ylabel=label)
    return figure


def checks(patching: pd.DataFrame) -> Figure:
    by_site = patching.dropna(subset="checked").groupby("site", sort=False)
    figure, cells = plots.wrapped(len(by_site), 3, "exact share", "estimated share")
    styles = {}
    for axes, (site, rows) in zip(cells, by_site, strict=True):
        styles = plots.against_exact(axes, rows.checked, rows.exact_restored, rows.restored)
        axes.set_title(str(site))
    plots.legend(figure, styles)
    return figure
