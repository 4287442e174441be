"""The words and figures of a routing run."""

import numpy as np
import pandas as pd
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure

from ....metrics.routing import STEP_FACTOR
from ...report import plots
from ...report.page import Section
from ...report.verdicts import shared_opening_notes, verdict_columns, verdict_notes, verdict_phrase
from ...report.wording import counted, intervals, number
from ...runs.result import Result, Tables

MEASURES = {
    "active_top1": "active experts, first choices",
    "active_topk": "active experts, all choices",
    "entropy": "entropy of first choices (bits)",
    "entropy_topk": "entropy of all choices (bits)",
    "persistence": "persistence (tokens)",
}
_MAPPED_TOKENS = 40


def _at_longest(tables: Tables) -> pd.DataFrame:
    active = tables["summary"].query("measure == 'active_top1'")
    return active[active["length"] == active["length"].max()]


def finding(model: str, tables: Tables) -> str:
    rows = _at_longest(tables)
    mean, shuffled, uniform = (number(rows[column].mean()) for column in ("mean", "shuffled", "uniform"))
    sentence = (
        f"In {model}, a text of {counted(rows['length'].iloc[0], 'token')} uses {mean} of "
        f"{tables['load'].expert.nunique()} experts as first choices in the average layer, against "
        f"{shuffled} with tokens shuffled across texts and {uniform} under uniform routing."
    )
    verdict = verdict_phrase(tables["transitions"])
    return f"{sentence} Relative to the shuffled null, the count {verdict}." if verdict else sentence


def overview(tables: Tables) -> pd.DataFrame:
    rows = _at_longest(tables)
    columns = {
        "layer": rows.layer.tolist(),
        f"active at {rows['length'].iloc[0]}": intervals(rows, "mean"),
        "shuffled": list(map(number, rows.shuffled)),
        "uniform": list(map(number, rows.uniform)),
    }
    return pd.DataFrame(columns | verdict_columns(tables["transitions"]))


def notes(tables: Tables) -> list[str]:
    notes = shared_opening_notes(tables["summary"])
    if tables["summary"].ci_low.isna().any():
        notes.append("Some lengths have too few different texts for an interval.")
    return notes + verdict_notes(tables["transitions"])


def sections(result: Result) -> list[Section]:
    return [
        Section(
            "Routing against length",
            "Counts and entropy grow with length by themselves, so each measure stands beside two nulls: "
            "uniform routing, and the layer's own routing with tokens shuffled across texts. On the right, "
            "each is divided by its shuffled null. Bands are 95% intervals over texts.",
            _curves(result["summary"]),
            "routing",
        ),
        Section(
            "Transitions",
            "The verdict is on first-choice experts divided by the shuffled null, from 2 tokens. A step is a "
            f"fitted jump whose interval lies wholly beyond a factor of {STEP_FACTOR}; a gradual change is "
            "an end-to-end ratio that does.",
            table=result.overview,
        ),
        Section(
            "Expert load",
            "Each expert's share of the choices, as a multiple of an even share. Grey: never chosen.",
            load_figure(result["load"]),
            "load",
        ),
        Section(
            "Routing map",
            "Each token's first-choice expert in the first text. A dark cell keeps the expert of the token "
            "before. choices.csv has every text and all choices.",
            _map(result["choices"].query("text == 0 and position < @_MAPPED_TOKENS")),
            "routing-map",
        ),
    ]


def _curves(summary: pd.DataFrame) -> Figure:
    figure, grid = plots.panels(len(MEASURES), 2, height=2.1)
    for (left, right), (measure, label) in zip(grid, MEASURES.items(), strict=True):
        rows = summary[summary.measure == measure]
        null = rows.shuffled.where(rows.shuffled > 0)
        ratios = rows.assign(**{name: rows[name] / null for name in ("mean", "ci_low", "ci_high")})
        for colour, line in plots.by_layer(rows):
            left.plot(line["length"], line.shuffled, "--", color=colour, linewidth=0.9)
        plots.layer_bands(left, rows, "mean")
        plots.layer_bands(right, ratios, "mean")
        uniform = rows.drop_duplicates("length")
        left.plot(uniform["length"], uniform.uniform, ":", color="black")
        right.axhline(1, color=plots.GREY, linestyle="--", linewidth=0.9)
        left.set_ylabel(label, size=8)
        right.set_ylabel("ratio to shuffled null", size=8)
        for axes in (left, right):
            plots.length_axis(axes, rows["length"])
    for axes in grid[-1]:
        axes.set_xlabel(plots.LENGTH)
    styles = {"shuffled null": {"linestyle": "--"}, "uniform null": {"linestyle": ":", "color": "black"}}
    plots.legend(figure, styles, summary.layer.unique().tolist())
    return figure


def load_figure(load: pd.DataFrame) -> Figure:
    titles = {"share_top1": "first choices", "share_topk": "all choices"}
    titles = {column: title for column, title in titles.items() if column in load}
    figure, grid = plots.panels(1, len(titles), height=min(1.8 + 0.1 * load.layer.nunique(), 4))
    for axes, (column, title) in zip(grid[0], titles.items(), strict=True):
        shares = load.pivot(index="layer", columns="expert", values=column)
        plots.heat_map(axes, shares * shares.shape[1], "load (× even share)")
        axes.set(title=title, xlabel="expert", ylabel="layer")
    return figure


def _map(choices: pd.DataFrame) -> Figure:
    experts = choices.pivot(index="layer", columns="position", values="expert_1")
    kept = (experts.diff(axis=1) == 0).to_numpy()
    figure = Figure(figsize=(min(2 + 0.3 * kept.shape[1], 9.6), 1.5 + 0.2 * len(kept)), layout="constrained")
    axes = figure.subplots()
    colours = ListedColormap(["#eef2f5", plots.COLOURS[0]])
    axes.imshow(kept, cmap=colours, vmin=0, vmax=1, aspect="auto", interpolation="nearest")
    for (row, column), expert in np.ndenumerate(experts.to_numpy()):
        colour = "white" if kept[row, column] else "black"
        axes.text(column, row, str(expert), ha="center", va="center", size=7, color=colour, in_layout=False)
    tokens = choices.drop_duplicates("position").token
    axes.set_xticks(range(len(tokens)), [token.strip()[:14] or repr(token) for token in tokens], rotation=90)
    axes.set_yticks(range(len(experts)), [str(layer) for layer in experts.index])
    axes.set(xlabel="token", ylabel="layer")
    return figure
