"""The words and figures of measures over training."""

import os
from collections.abc import Sequence

import pandas as pd
from matplotlib.figure import Figure

from ...analyses.catalogue import described, label
from ...report import plots
from ...report.section import Section
from ...report.wording import number
from ...runs.result import Result, Tables
from .steps import Step

_SHOWN_NUMBERS = 4  # in the printed table


def common_name(steps: Sequence[Step]) -> str:
    """Returns the model whose revisions these are, or the folder that holds them."""
    if steps[0].revision:
        return steps[0].model
    return (
        os.path.commonpath([os.path.abspath(step.model) for step in steps]).rpartition(os.sep)[2]
        or "the models"
    )


def _numbers(track: pd.DataFrame) -> list[str]:
    return [name for name in track.columns[2:] if track[name].notna().any()]


def _course(track: pd.DataFrame, name: str, unit: str = "") -> str:
    first, last = track[name].iloc[0], track[name].iloc[-1]
    if track[name].nunique() == 1:
        return f"stays at {number(first)}{unit}"
    at = (track[name].diff() * (1 if last > first else -1)).argmax()
    between = f"between steps {track.step.iloc[at - 1]:,} and {track.step.iloc[at]:,}"
    return f"goes from {number(first)} to {number(last)}{unit}, most {between}"


def finding(subject: str, tables: Tables) -> str:
    track = tables["track"]
    loss = _course(track, "loss", " bits per token")
    sentences = [f"Over {len(track)} checkpoints of {subject}, the loss {loss}."]
    if track.loss.nunique() == 1:
        sentences.append("It is the same to the last digit, so the weights that it reads never changed.")
    for name in [each for each in _numbers(track)[1:] if track[each].notna().all()][:1]:
        sentences.append(f"The measure “{described(name).title}” {_course(track, name)}.")
    return " ".join(sentences)


def table(tables: Tables) -> pd.DataFrame:
    track = tables["track"]
    shown = {label(name): track[name].map(number) for name in _numbers(track)[:_SHOWN_NUMBERS]}
    return pd.concat([track[["step"]], pd.DataFrame(shown)], axis=1)


def sections(result: Result) -> list[Section]:
    track = result["track"]
    text = "Each point is a checkpoint, measured on the same texts. track.csv has every number."
    parts = [
        Section(
            "Measures by step",
            text,
            plots.by_step(track, {name: label(name) for name in _numbers(track)}),
            "track",
            result.table,
        )
    ]
    if "heads" in result.tables:
        text = (
            "A head's induction score is its attention to the token that followed an earlier copy of the "
            "present one, on random tokens that come twice. Rows are layer.head, for the highest scorers."
        )
        parts.append(Section("When induction heads form", text, _induction(result["heads"]), "induction"))
    if "saturation" in result.tables:
        text = (
            "Router saturation is the share of a checkpoint's choices of experts that the last checkpoint "
            "also makes for the same tokens. The dotted line is chance."
        )
        parts.append(Section("When routing settles", text, _saturation(result["saturation"]), "saturation"))
    if "coactivation" in result.tables:
        text = (
            "Of the tokens that go to an expert, the share that also go to another, at the last step, in the "
            "first and the last layer with experts. Grey: the expert itself, or one that no token chose."
        )
        parts.append(
            Section("Experts that work together", text, _coactivation(result["coactivation"]), "coactivation")
        )
    return parts


def _induction(heads: pd.DataFrame) -> Figure:
    named = heads.assign(name=heads.layer.astype(str) + "." + heads["head"].astype(str))
    table = named.pivot(index="name", columns="step", values="induction")
    highest = table.loc[table.max(axis=1).nlargest(12).index]
    figure, (axes,) = plots.row(1)
    plots.heat_map(axes, highest, "induction score", log=False, limits=(0, table.to_numpy().max()))
    axes.set(xlabel="training step", ylabel="head")
    axes.tick_params("x", labelrotation=45)
    return figure


def _saturation(rows: pd.DataFrame) -> Figure:
    figure, cells = plots.row(2, sharey=True)
    for axes, kind, name in zip(cells, ("top1", "topk"), ("first choices", "all choices"), strict=True):
        for colour, line in plots.by_layer(rows):
            axes.plot(line.step, line[f"saturation_{kind}"], marker=".", color=colour)
        axes.axhline(rows[f"chance_{kind}"].iloc[0], color=plots.GREY, linestyle=":")
        axes.set(title=name, ylim=(0, 1.03))
        plots.step_axis(axes, rows.step)
    cells[0].set_ylabel("choices as in the end (share)")
    plots.legend(figure, {}, rows.layer.unique().tolist())
    return figure


def _coactivation(rows: pd.DataFrame) -> Figure:
    rows = rows[rows.step == rows.step.max()]
    layers = sorted({rows.layer.min(), rows.layer.max()})
    figure, cells = plots.row(len(layers), height=3.2)
    for axes, layer in zip(cells, layers, strict=True):
        table = rows[rows.layer == layer].pivot(index="expert", columns="other", values="share")
        plots.heat_map(axes, table, "co-activation (share)", log=False, limits=(0, 1))
        axes.set(title=f"layer {layer}", xlabel="other expert", ylabel="expert")
    return figure
