"""The words and figures of a curvature run."""

import pandas as pd
from matplotlib.figure import Figure

from ...report import plots
from ...report.section import Section
from ...report.wording import counted, intervals, number
from ...runs.result import Result, Tables

_SITES = {"attention_output": "attention output", "residual_post": "residual stream"}
_PANELS = {
    "scale_free_size": "size of scale-free curvature (no unit)",
    "curvature_size": "size of curvature (1/activation²)",
    "proxy": "size of second derivative (activation / embedding²)",
    "positive": "planes with positive curvature (share)",
}


def _rows(tables: Tables, measure: str) -> pd.DataFrame:
    return tables["summary"][tables["summary"].measure == measure]


def finding(model: str, tables: Tables) -> str:
    scaled = tables["curvature"].scale_free.notna().any()
    rows = _rows(tables, "scale_free_size" if scaled else "curvature_size")
    rows = rows.query("site == 'residual_post'").dropna(subset="mean")
    if rows.empty:
        return (
            f"In {model}, the residual stream is singular at every point: it spans no surface to be curved."
        )
    ends = [
        f"{number(row['mean'])} in layer {row.layer}" for _, row in rows.iloc[[0, -1][: len(rows)]].iterrows()
    ]
    signs = tables["curvature"].query("site == 'residual_post'").curvature.dropna() > 0
    return (
        f"In {model}, the residual stream's {'scale-free ' if scaled else ''}curvature has a mean size of "
        f"{' and '.join(ends)}, where 0 would be flat. It is positive in {signs.mean():.0%} of the planes "
        "that were tried."
    )


def table(tables: Tables) -> pd.DataFrame:
    headings = {
        "curvature": "curvature (1/activation²)",
        "scale_free": "scale-free curvature",
        "scale_free_size": "size of scale-free curvature",
        "proxy": "size of second derivative",
    }
    rows = _rows(tables, "curvature")
    means = {heading: intervals(_rows(tables, name), "mean") for name, heading in headings.items()}
    return rows[["layer"]].assign(
        **{"measured at": rows.site.map(_SITES), **means, "singular points": rows.singular}
    )


def notes(tables: Tables) -> list[str]:
    table, remarks = tables["curvature"], []
    if singular := int(table.curvature.isna().sum()):
        remarks.append(
            f"{singular:,} of {counted(len(table), 'point')} are singular: the representation does not span "
            "a surface there. They are empty, and left out of the means."
        )
    if (table.scale_free.isna() & table.curvature.notna()).any():
        remarks.append(
            "The scale-free figure is empty where a site does not vary over the texts; it needs two that "
            "differ."
        )
    if tables["summary"].query("measure == 'proxy'").ci_low.isna().any():
        remarks.append("There are too few texts for an interval.")
    return remarks


def sections(result: Result) -> list[Section]:
    return [
        Section(
            "Curvature against depth",
            "As the last token's embedding moves in a random plane, a representation traces a surface, and "
            "this is its Gaussian curvature. The scale-free form is multiplied by the representation's "
            "variance over all tokens. The size of the second derivative is a common proxy, but a poor one: "
            "a cylinder has no curvature, and a positive proxy. Bands are 95% intervals of the mean over "
            "texts; where it is far above the median, a few planes decide it.",
            _profile(result.tables),
            "depth-profile",
        ),
        Section(
            "By layer",
            "Means, with 95% intervals over texts. A singular point spans no surface, and is left out.",
            table=result.table,
        ),
    ]


def _profile(tables: Tables) -> Figure:
    figure, cells = plots.wrapped(len(_PANELS), 2, "layer", "")
    styles = {site: plots.series_style(place) for place, site in enumerate(_SITES)}
    for axes, (measure, label) in zip(cells, _PANELS.items(), strict=True):
        for site, rows in _rows(tables, measure).groupby("site"):
            plots.interval_band(axes, rows, "layer", "mean", **styles[str(site)])
            if measure != "positive":
                axes.plot(rows.layer, rows["median"], ":", color=styles[str(site)]["color"])
        if measure == "positive":
            axes.set_ylim(-0.03, 1.03)
        else:
            plots.log_y([axes])
        axes.set_ylabel(plots.folded(label))
        plots.whole_ticks(axes.xaxis)
    plots.legend(
        figure, {_SITES[site]: style for site, style in styles.items()} | {"median": {"linestyle": ":"}}
    )
    return figure
