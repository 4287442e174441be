"""The words and figures of a lens report."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from ....metrics.statistics.intervals import MIN_FOR_INTERVAL
from ...report import plots
from ...report.section import Section
from ...report.wording import intervals, number, unit_name, with_interval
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
    "layer-embedding": "layers' own embeddings",
    "bias": "biases",
}
_SHOWN = 10  # rows of the short table
_UNEXPLAINED = 0.01  # of the parts' summed sizes


def _unit(tables: Tables) -> str:
    return "pair" if "pairs" in tables else "text"


def _target(tables: Tables) -> str:
    return "answer" if "pairs" in tables else "next token"


def _difference(tables: Tables) -> str:
    if "logit_diff" in tables["lens"]:
        return "the answer's logit minus the foil's"
    return f"the {_target(tables)}'s logit minus the mean logit"


def _name(row: Any) -> str:
    if row.part in ("head", "expert"):
        return unit_name(row.part, row.layer, row.unit)
    return f"the {'FFN' if row.part == 'ffn' else 'shared expert'} of layer {row.layer}"


def finding(model: str, tables: Tables) -> str:
    parts = tables["attribution"]
    units = parts[~parts.part.isin(["embedding", "bias"])]
    top, log_probs = units.iloc[units.attribution.argmax()], tables["layers"].query("measure == 'log_prob'")
    behind = log_probs["mean"].iloc[-1] - log_probs["mean"].to_numpy()
    settled = log_probs.layer.iloc[np.flatnonzero(behind > 1).max(initial=-1) + 1]
    half = "half of its final probability"
    if settled == log_probs.layer.max():
        formed = f"forms only in the last layer: the one before would give the {_target(tables)} under {half}"
    else:
        since = "the embedding" if settled < 0 else f"layer {settled}"
        formed = (
            f"is largely formed at {since}: from there on, each layer would give the {_target(tables)} at "
            f"least {half}"
        )
    return (
        f"In {model}, the prediction {formed}. On average, {_difference(tables)} is "
        f"{number(parts.attribution.sum())}, and {_name(top)} adds most to that directly: "
        f"{with_interval(top.attribution, top.ci_low, top.ci_high)}."
    )


def table(tables: Tables) -> pd.DataFrame:
    parts = tables["attribution"]
    rows = parts.loc[parts.attribution.abs().nlargest(_SHOWN).index]
    names = rows[["layer", "part", "unit"]].astype(object).fillna("")
    return names.rename(columns={"unit": "number"}).assign(
        **{"direct contribution (logits)": intervals(rows, "attribution")}
    )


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
            "What each layer would predict",
            "The logit lens passes each layer's residual stream through the final norm and the unembedding; "
            f"layer −1 is the embedding. The target is the {_target(tables)}. Values are means {where}, with "
            f"95% t intervals over the {unit}s. An early layer may hold what the unembedding cannot read.",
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
            "What each part adds to the prediction",
            f"What each part writes towards {_difference(tables)}, with the norms held at the run's own "
            "scale. The parts sum to that difference. What a part does through later layers is not counted: "
            "headwise patch measures that.",
            _attribution(tables["attribution"]),
            "attribution",
            result.table,
        ),
    ]


def _by_layer(layers: pd.DataFrame) -> Figure:
    by_measure = layers.groupby("measure", sort=False)
    figure, cells = plots.wrapped(len(by_measure), 2, "layer", "")
    for axes, (name, rows) in zip(cells, by_measure, strict=True):
        plots.interval_band(axes, rows, "layer", "mean", color=plots.colour(0))
        plots.whole_ticks(axes.xaxis)
        axes.set_title(_MEASURES[str(name)], fontsize="medium")
    return figure


def _by_position(rows: pd.DataFrame) -> Figure:
    table = rows.pivot(index="layer", columns="position", values="log_prob")
    tokens = rows.groupby("position").token.first()
    has_room = table.shape[1] <= 20 and len(table) <= 36
    figure = plots.token_map(
        table, tokens, "log-probability (bits)", "layer", signed=False, cell=0.5 if has_room else 0.3
    )
    if has_room:
        middle = (rows.log_prob.min() + rows.log_prob.max()) / 2
        for position, layer, token, value in rows[["position", "layer", "top_token", "log_prob"]].to_numpy():
            style: dict[str, Any] = {
                "color": "black" if value > middle else "white",
                "ha": "center",
                "va": "center",
            }
            text = " ".join(token.split())
            figure.axes[0].text(
                position, layer + 1, f"{text[:5]}…" if len(text) > 6 else text, fontsize="x-small", **style
            )
    return figure


def _attribution(parts: pd.DataFrame) -> Figure:
    mapped = [name for name in ("head", "expert") if (parts.part == name).any()]
    figure, cells = plots.row(len(mapped) + 1, height=3.2)
    for axes, name in zip(cells, mapped, strict=False):
        table = parts[parts.part == name].pivot(index="layer", columns="unit", values="attribution")
        plots.signed_map(axes, table, "logits")
        axes.set(xlabel=name, ylabel="layer")
    axes, styles = cells[-1], {}
    for at, (name, label) in enumerate(_PARTS.items()):
        if (sums := parts[parts.part == name].groupby("layer").attribution.sum()).any():
            styles[label] = plots.series_style(at)
            axes.plot(sums.index, sums, markersize=3, **styles[label])
    plots.layer_axis(axes, "sum in the layer (logits)")
    plots.legend(figure, styles)
    return figure
