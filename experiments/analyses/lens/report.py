"""The words and figures of a lens report."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from ....metrics.statistics import MIN_FOR_INTERVAL
from ...report import plots
from ...report.page import Section
from ...report.wording import intervals, number, with_interval
from ...runs.result import Result, Tables

_MEASURES = {
    "log_prob": "log-probability of the target (bits)",
    "top_1": "share of targets that rank first",
    "kl": "KL from the model's output (bits)",
    "logit_diff": "answer's logit minus the foil's",
}
_PARTS = {
    "head": "heads",
    "ffn": "FFNs",
    "expert": "experts",
    "shared-expert": "shared experts",
    "bias": "biases",
}
_SHOWN = 10  # rows of the overview
_UNEXPLAINED = 0.01  # of the parts' summed sizes


def _unit(tables: Tables) -> str:
    return "pair" if "pairs" in tables else "text"


def _difference(tables: Tables) -> str:
    if "logit_diff" in tables["lens"]:
        return "the answer's logit minus the foil's"
    return f"the {'answer' if 'pairs' in tables else 'next token'}'s logit minus the mean logit"


def _name(row: Any) -> str:
    if row.part in ("head", "expert"):
        return f"{row.part} {row.layer}.{row.unit}"
    return f"the {'FFN' if row.part == 'ffn' else 'shared expert'} of layer {row.layer}"


def finding(model: str, tables: Tables) -> str:
    parts = tables["attribution"]
    units = parts[~parts.part.isin(["embedding", "bias"])]
    top, log_probs = units.iloc[units.attribution.argmax()], tables["layers"].query("measure == 'log_prob'")
    behind = log_probs["mean"].iloc[-1] - log_probs["mean"].to_numpy()
    settled = log_probs.layer.iloc[np.flatnonzero(behind > 1).max(initial=-1) + 1]
    since = "the embedding" if settled < 0 else f"layer {settled}"
    return (
        f"In {model}, {_difference(tables)} is {number(parts.attribution.sum())} on average, and "
        f"{_name(top)} adds most to it directly: {with_interval(top.attribution, top.ci_low, top.ci_high)}. "
        f"From {since} on, the target's log-probability in the lens is no more than 1 bit below its last."
    )


def overview(tables: Tables) -> pd.DataFrame:
    parts = tables["attribution"]
    rows = parts.loc[parts.attribution.abs().nlargest(_SHOWN).index]
    names = rows[["layer", "part", "unit"]].astype(object).fillna("")
    return names.assign(**{"attribution (logits)": intervals(rows, "attribution")})


def notes(tables: Tables) -> list[str]:
    unit, notes = _unit(tables), []
    if tables["attribution"].ci_low.isna().all():
        notes.append(f"An interval needs {MIN_FOR_INTERVAL} different {unit}s.")
    parts = tables["contributions"].groupby(unit).attribution
    missing = (tables[f"{unit}s"].attributed - parts.sum()).abs()
    if (missing > _UNEXPLAINED * parts.agg(lambda each: each.abs().sum())).any():
        notes.append(
            f"The parts miss the attributed difference by up to {number(missing.max())}: something else "
            "writes to this model's residual stream."
        )
    return notes


def sections(result: Result) -> list[Section]:
    tables, unit = result.tables, _unit(result.tables)
    where = "after each clean prompt's last token" if unit == "pair" else "over each text's positions"
    return [
        Section(
            "The lens by layer",
            "Each layer's residual stream is passed through the final norm and the unembedding; layer −1 is "
            f"the embedding. Values are means {where}, with 95% t intervals over the {unit}s. An early layer "
            "may hold what the unembedding cannot read.",
            _by_layer(tables["layers"]),
            "lens",
        ),
        Section(
            f"The first {unit}, by position",
            "The colour is the target's log-probability after each token. Where there is room, a cell names "
            "the likeliest token.",
            _by_position(tables["lens"][tables["lens"][unit] == 0]),
            "positions",
        ),
        Section(
            "Direct attribution",
            f"What each part writes towards {_difference(tables)}, with the norms held at the run's own "
            "scale. The parts sum to that difference. What a part does through later layers is not counted: "
            "headwise patch measures that.",
            _attribution(tables["attribution"]),
            "attribution",
            result.overview,
        ),
    ]


def _by_layer(layers: pd.DataFrame) -> Figure:
    by_measure = layers.groupby("measure", sort=False)
    figure, cells = plots.wrapped(len(by_measure), 2, "layer", "")
    for axes, (name, rows) in zip(cells, by_measure, strict=True):
        plots.interval_band(axes, rows, "layer", "mean", color=plots.COLOURS[0])
        plots.whole_ticks(axes.xaxis)
        axes.set_title(_MEASURES[str(name)], fontsize=9)
    return figure


def _by_position(rows: pd.DataFrame) -> Figure:
    table = rows.pivot(index="layer", columns="position", values="log_prob")
    tokens = rows.groupby("position").token.first()
    figure = plots.token_map(table, tokens, "log-probability (bits)", "layer", signed=False)
    if table.shape[1] <= 20 and len(table) <= 36:
        figure.set_figwidth(min(2.5 + 0.5 * table.shape[1], 9.6))
        middle = (rows.log_prob.min() + rows.log_prob.max()) / 2
        for position, layer, token, value in rows[["position", "layer", "top_token", "log_prob"]].to_numpy():
            style = {"color": "black" if value > middle else "white", "ha": "center", "va": "center"}
            figure.axes[0].text(position, layer + 1, " ".join(token.split())[:7], fontsize=6, **style)  # pyright: ignore[reportArgumentType]
    return figure


def _attribution(parts: pd.DataFrame) -> Figure:
    mapped = [name for name in ("head", "expert") if (parts.part == name).any()]
    figure, grid = plots.panels(1, len(mapped) + 1, height=3.2)
    for axes, name in zip(grid[0], mapped, strict=False):
        table = parts[parts.part == name].pivot(index="layer", columns="unit", values="attribution")
        plots.signed_map(axes, table, "logits")
        axes.set(xlabel=name, ylabel="layer")
    axes, styles = grid[0, -1], {}
    for at, (name, label) in enumerate(_PARTS.items()):
        if (sums := parts[parts.part == name].groupby("layer").attribution.sum()).any():
            styles[label] = plots.series_style(at)
            axes.plot(sums.index, sums, markersize=3, **styles[label])
    plots.zero_line(axes)
    plots.whole_ticks(axes.xaxis)
    axes.set(xlabel="layer", ylabel="sum in the layer (logits)")
    plots.legend(figure, styles)
    return figure
