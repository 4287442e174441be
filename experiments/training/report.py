"""The words and figures of a training run."""

from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from ..analyses.catalogue import label
from ..analyses.routing.report import load_figure
from ..report import plots
from ..report.section import Section
from ..report.wording import number, with_interval
from ..runs.result import Result, Tables
from .curves import measured_columns


def finding(data: str, tables: Tables) -> str:
    row, last = tables["summary"].iloc[0], tables["metrics"].iloc[-1]
    loss = with_interval(row.loss, row.ci_low, row.ci_high)
    side = "below" if row.loss < row.optimal_loss else "above"
    beside = (
        f"a perplexity of {number(row.perplexity)}"
        if not row.optimal_loss > 0
        else f"{abs(row.loss / row.optimal_loss - 1):.1%} {side} the best possible {number(row.optimal_loss)}"
    )
    return (
        f"After {last.tokens:,.0f} tokens of {data}, a model of {row.parameters:,.0f} parameters has a "
        f"held-out loss of {loss} bits per token, {beside}."
    )


def table(tables: Tables) -> pd.DataFrame:
    rows = tables["metrics"]
    rows = rows.iloc[:: -max(len(rows) // 10, 1)].iloc[::-1]
    headings = {"train_loss": "training loss (bits per token)"}
    headings |= {name: label(name) for name in ["loss", "accuracy", *measured_columns(rows)[:3]]}
    counts = rows[["step", "tokens"]].rename(columns={"tokens": "training tokens"})
    return counts.assign(**{heading: rows[name].map(number) for name, heading in headings.items()})


def notes(tables: Tables) -> list[str]:
    remarks = []
    if (epochs := tables["metrics"].epochs.iloc[-1]) > 1:
        remarks.append(f"Training went through the text {number(epochs)} times.")
    if "load" in tables:
        load = tables["load"]
        relative = load.share_topk * load.expert.nunique()
        remarks.append(
            f"On held-out data, experts get {number(relative.min())} to {number(relative.max())} times an "
            f"even share, and {(relative == 0).sum()} of {len(load)} are never chosen."
        )
    return remarks


def sections(result: Result) -> list[Section]:
    text = (
        "The training loss is the mean since the row before, without the extra losses that train a router. "
        "Accuracy is the share of right predictions; in a task, only where there is one right answer."
    )
    parts = [Section("Learning curve", text, _curves(result), "learning-curve", result.table)]
    if names := measured_columns(result["metrics"]):
        text = "The held-out loss, and each number that the config's measures gave as training went on."
        parts.append(
            Section(
                "Measures during training",
                text,
                plots.by_step(result["metrics"], {name: label(name) for name in ["loss", *names]}),
                "measures",
            )
        )
    if "load" in result.tables:
        text = "Each expert's held-out choices, as a multiple of an even share. Grey: never chosen."
        parts.append(Section("Expert load", text, load_figure(result["load"]), "load"))
    return parts


def _curves(result: Result) -> Figure:
    figure, (left, right) = plots.row(2)
    rows = result["metrics"]
    styles: dict[str, dict[str, Any]] = {
        "held out": {"color": plots.colour(0)},
        "training": {"color": plots.colour(1), "linestyle": "--"},
    }
    left.plot(rows.tokens / 1e6, rows.loss, marker=".", **styles["held out"])
    left.plot(rows.tokens / 1e6, rows.train_loss, **styles["training"])
    if pd.notna(optimal := result["summary"].optimal_loss.iloc[0]):
        styles["best possible"] = {"color": plots.GREY, "linestyle": ":"}
        left.axhline(optimal, **styles["best possible"])
    right.plot(rows.tokens / 1e6, 100 * rows.accuracy, marker=".", **styles["held out"])
    left.set(xlabel=plots.TOKENS, ylabel="loss (bits per token)")
    right.set(xlabel=plots.TOKENS, ylabel="accuracy (%)")
    plots.legend(figure, styles)
    return figure
