"""The words and figures of a routing run."""

import numpy as np
import pandas as pd
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure

from ....metrics.statistics.routing import STEP_FACTOR
from ...report import plots
from ...report.section import Section
from ...report.style import ink, new_figure
from ...report.verdicts import (
    course_columns,
    course_rule,
    courses_by_arm,
    shared_opening_notes,
    verdict_notes,
    verdict_phrase,
)
from ...report.wording import counted, intervals, number
from ...runs.result import Result, Tables
from ..measure import Arms

MEASURES = {
    "active_top1": "experts used, first choices",
    "active_topk": "experts used, all choices",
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
        f"{shuffled} if tokens are shuffled across texts and {uniform} if experts are picked at random."
    )
    verdict = verdict_phrase(tables["transitions"])
    return (
        f"{sentence} As texts grow longer, the ratio to the shuffled count {verdict}."
        if verdict
        else sentence
    )


def table(tables: Tables) -> pd.DataFrame:
    rows = _at_longest(tables)
    columns = {
        "layer": rows.layer.tolist(),
        f"first-choice experts used in {counted(rows['length'].iloc[0], 'token')}": intervals(rows, "mean"),
    }
    for heading, null in zip(plots.NULLS, (rows.shuffled, rows.uniform), strict=True):
        columns[heading] = list(map(number, null))
    return pd.DataFrame(columns | course_columns(tables["transitions"]))


def notes(tables: Tables) -> list[str]:
    notes = shared_opening_notes(tables["summary"])
    if tables["summary"].ci_low.isna().any():
        notes.append("Some lengths have too few different texts for an interval.")
    return notes + verdict_notes(tables["transitions"])


def sections(result: Result) -> list[Section]:
    return [
        Section(
            "Routing against length",
            "A token's first choice is the expert that its router rates highest. Counts and entropy grow "
            "with length by themselves, so each measure stands beside two kinds of chance: experts picked at "
            "random, and the layer's own routing with tokens shuffled across texts. On the right, each is "
            "divided by its shuffled value. Bands are 95% intervals over texts.",
            _curves(result["summary"]),
            "routing",
        ),
        Section(
            "Does routing change with length?",
            "This is about the first-choice experts that a text uses, divided by their shuffled count, from "
            f"2 tokens on. {course_rule(STEP_FACTOR)}",
            table=result.table,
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
        left.plot(uniform["length"], uniform.uniform, ":", color=ink())
        right.axhline(1, color=plots.GREY, linestyle="--", linewidth=0.9)
        left.set_ylabel(plots.folded(label, 24))
        right.set_ylabel("ratio to shuffled")
        for axes in (left, right):
            plots.length_axis(axes, rows["length"])
    plots.legend(figure, plots.NULLS, summary.layer.unique().tolist())
    return figure


def load_figure(load: pd.DataFrame) -> Figure:
    titles = {"share_top1": "first choices", "share_topk": "all choices"}
    titles = {column: title for column, title in titles.items() if column in load}
    figure, cells = plots.row(len(titles), height=min(1.8 + 0.1 * load.layer.nunique(), 4))
    for axes, (column, title) in zip(cells, titles.items(), strict=True):
        shares = load.pivot(index="layer", columns="expert", values=column)
        plots.heat_map(axes, shares * shares.shape[1], "load (× even share)")
        axes.set(title=title, xlabel="expert", ylabel="layer")
    return figure


def _map(choices: pd.DataFrame) -> Figure:
    experts = choices.pivot(index="layer", columns="position", values="expert_1")
    kept = (experts.diff(axis=1) == 0).to_numpy()
    figure = new_figure(min(2 + 0.3 * kept.shape[1], 9.6), 1.5 + 0.2 * len(kept))
    axes = figure.subplots()
    colours = ListedColormap(["#eef2f5", plots.colour(0)])
    axes.imshow(kept, cmap=colours, vmin=0, vmax=1, aspect="auto", interpolation="nearest")
    for (row, column), expert in np.ndenumerate(experts.to_numpy()):
        colour = "white" if kept[row, column] else "black"
        axes.text(
            column, row, str(expert), ha="center", va="center", size="small", color=colour, in_layout=False
        )
    tokens = choices.drop_duplicates("position").token
    axes.set_xticks(range(len(tokens)), [token.strip()[:14] or repr(token) for token in tokens], rotation=90)
    axes.set_yticks(range(len(experts)), [str(layer) for layer in experts.index])
    axes.set(xlabel="token", ylabel="layer")
    return figure


def study_sections(arms: Arms) -> list[Section]:
    names = {
        "active_top1": "experts used in the longest texts",
        "active_over_shuffled": "ratio to shuffled",
        "lowest_load": "lowest load (× even share)",
        "highest_load": "highest load (× even share)",
    }
    verdicts = courses_by_arm(arms.tables["routing_transitions"]).rename("as inputs grow, by layer and seed")
    text = (
        "How many experts a text uses as first choices, averaged over layers and seeds, beside two kinds of "
        "chance. Loads are those of the least and the most used expert, as multiples of an even share."
    )
    table = arms.means(names).join(verdicts, on="arm", how="inner")
    return [Section("Routing against length", text, _by_arm(arms), "routing", table)]


def _by_arm(arms: Arms) -> Figure:
    rows, styles = arms.tables["routing"].query("measure == 'active_top1'"), arms.styles()
    figure, (left, right) = plots.row(2)
    for arm, of_arm in rows.groupby("arm", sort=False):
        style = styles[str(arm)] | {"markersize": 3}
        by_seed = of_arm.groupby(["length", "seed"])[["mean", "shuffled", "uniform"]].mean()
        mean, ratio = by_seed.groupby("length").mean(), (by_seed["mean"] / by_seed.shuffled).groupby("length")
        plots.against_nulls(left, mean, **style)
        plots.band(right, mean.index, ratio.mean(), ratio.min(), ratio.max(), **style)
    right.axhline(1, color=plots.GREY, linestyle="--", linewidth=0.9)
    for axes, text in ((left, "experts used"), (right, "ratio to shuffled")):
        plots.length_axis(axes, rows["length"])
        axes.set_ylabel(text)
    plots.legend(figure, {arm: styles[arm] for arm in rows.arm.unique()} | plots.NULLS)
    return figure
