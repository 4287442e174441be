"""The words and the figure of a KV profile."""

from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from ....weights.merging.single_layers import CHOICES
from ...report import plots
from ...report.section import Section
from ...report.wording import counted, intervals, number, with_interval
from ...runs.result import Result, Tables
from ..retrieval.tasks import TITLES


def _rows(tables: Tables, merged: str) -> pd.DataFrame:
    return tables["profile"][tables["profile"].merged == merged]


def finding(model: str, tables: Tables) -> str:
    if (
        "retrieval" not in tables
        or (rows := tables["retrieval"].query("merged == 'both' and task == 'copy'")).empty
    ):
        return _of_the_loss(model, tables)
    worst = rows.iloc[rows.accuracy.argmin()]
    left = "lowest, at " * (len(rows) > 1) + with_interval(worst.accuracy, worst.ci_low, worst.ci_high)
    return (
        f"{_of_the_loss(model, tables)} Its accuracy in copying is {number(worst.intact_accuracy)}, and with "
        f"layer {worst.layer} merged it is {left}."
    )


def _of_the_loss(model: str, tables: Tables) -> str:
    both = _rows(tables, "both")
    worst, heads = both.iloc[both.added_loss.argmax()], counted(both.kv_heads.iloc[0], "KV head")
    cost = f"{with_interval(worst.added_loss, worst.ci_low, worst.ci_high)} bits per token to the loss"
    keys, values = (number(_rows(tables, name).added_loss.mean()) for name in ("keys", "values"))
    if len(both) == 1:
        return (
            f"In {model}, merging layer {worst.layer} alone to {heads} adds {cost}. Its keys alone add "
            f"{keys}, and its values {values}."
        )
    return (
        f"Of the {len(both)} layers measured in {model}, layer {worst.layer} costs most to merge to {heads}: "
        f"it adds {cost}. In the mean over those layers, keys alone add {keys} and values {values}."
    )


def table(tables: Tables) -> pd.DataFrame:
    columns = {
        f"loss added by merging {name} (bits per token)": intervals(_rows(tables, name), "added_loss")
        for name in CHOICES
    }
    return _rows(tables, "both")[["layer"]].assign(**columns)


def notes(tables: Tables) -> list[str]:
    return ["There are too few texts for an interval."] if tables["profile"].ci_low.isna().all() else []


def sections(result: Result) -> list[Section]:
    tables = result.tables
    text = (
        "To merge is to make more heads share each KV head, which shrinks the KV cache. This is the loss "
        "that is added when one layer's keys, values or both are merged, and all other layers are intact. "
        f"The intact model has {number(tables['effects'].intact_loss.mean())} bits per token on the "
        f"{counted(tables['profile'].texts.iloc[0], 'scored text')}. Bands are 95% intervals of the mean "
        "over those. Merging all layers need not cost the sum."
    )
    return [
        Section("The cost of merging each layer", text, _by_layer(tables), "profile"),
        Section("By layer", "Means over the scored texts, with 95% intervals.", table=result.table),
        *([_recall(tables["retrieval"])] if "retrieval" in tables else []),
    ]


def _recall(table: pd.DataFrame) -> Section:
    by_task = list(table.groupby("task"))
    figure, cells = plots.row(len(by_task), height=3, sharey=True)
    styles = {name: plots.series_style(place) for place, name in enumerate(CHOICES)}
    intact: dict[str, Any] = {"color": plots.GREY, "linestyle": "--"}
    for axes, (task, rows) in zip(cells, by_task, strict=True):
        for name, style in styles.items():
            plots.interval_band(axes, rows[rows.merged == name], "layer", "accuracy", **style)
        axes.axhline(rows.intact_accuracy.iloc[0], **intact)
        plots.layer_axis(axes, "accuracy")
        axes.set_title(TITLES[str(task)])
    plots.legend(figure, styles | {"intact": intact})
    text = (
        "The loss on prose hardly shows whether a model can still fetch something from earlier in a text. "
        f"This is its accuracy at that, on {counted(table.texts.iloc[0], 'text')} for each task, with 95% "
        "intervals. headwise retrieval tests it at more lengths and depths."
    )
    return Section("What the model still recalls", text, figure, "retrieval")


def _by_layer(tables: Tables) -> Figure:
    figure, (axes,) = plots.row(1, height=3)
    styles = {name: plots.series_style(place) for place, name in enumerate(CHOICES)}
    for name, style in styles.items():
        plots.interval_band(axes, _rows(tables, name), "layer", "added_loss", **style)
    plots.layer_axis(axes, "added loss (bits per token)")
    plots.legend(figure, styles)
    return figure
