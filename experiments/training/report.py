"""The words and figures of a training run."""

from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..analyses.catalogue import label
from ..analyses.routing.report import load_figure
from ..report import plots
from ..report.section import Section
from ..report.wording import listed, number, with_interval
from ..runs.result import Result, Tables
from .curves import measured_columns
from .task_tests import RESULT_COLUMNS

TESTS = "Accuracy on held-out sequences of each of data.tests, which changes the task and trains nothing."
_MOST_NAMED = 4


def finding(data: str, tables: Tables) -> str:
    row, last = tables["summary"].iloc[0], tables["metrics"].iloc[-1]
    loss = with_interval(row.loss, row.ci_low, row.ci_high)
    side = "below" if row.loss < row.optimal_loss else "above"
    beside = (
        f"a perplexity of {number(row.perplexity)}"
        if not row.optimal_loss > 0
        else f"{abs(row.loss / row.optimal_loss - 1):.1%} {side} the best possible {number(row.optimal_loss)}"
    )
    # The loss on a task says little without an optimum to set it against.
    is_task = pd.isna(last.epochs) and pd.isna(row.optimal_loss)
    tested = f" Its accuracy is {number(row.accuracy)}." if is_task else ""
    if "tests" in tables:
        tests = tables["tests"]
        each = [
            f"{number(accuracy)} in {name}" for name, accuracy in zip(tests.test, tests.accuracy, strict=True)
        ]
        shown = listed(each) if len(each) <= _MOST_NAMED else f"{number(tests.accuracy.mean())} on average"
        tested = f" Its accuracy is {number(row.accuracy)} as it was trained, and in the tests {shown}."
    return (
        f"After {last.tokens:,.0f} tokens of {data}, a model of {row.parameters:,.0f} parameters has a "
        f"held-out loss of {loss} bits per token, {beside}.{tested}"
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
    if "tests" in result.tables:
        figure, (axes,) = plots.row(1)
        draw_tests(axes, tests := result["tests"], tests.test.notna(), plots.series_style(0))
        axes.set_ylabel("accuracy (share)")
        shown = tests.assign(loss=tests.loss.map(number), accuracy=tests.accuracy.map(number))
        headings = {"scored": "scored tokens", "loss": label("loss"), "accuracy": label("accuracy")}
        parts.append(
            Section(
                "Tests at other lengths and difficulties",
                TESTS,
                figure,
                "tests",
                shown.rename(columns=headings),
            )
        )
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


def draw_tests(axes: Axes, tests: pd.DataFrame, chosen: pd.Series, style: dict[str, Any]) -> None:
    """Draws the `chosen` rows' accuracy against the one setting that tells the tests apart, or by name."""
    settings = (
        tests.drop(columns=list(RESULT_COLUMNS), errors="ignore").groupby(tests.test, sort=False).mean()
    )
    keys = [key for key in map(str, settings) if settings[key].is_unique and settings[key].notna().all()]
    key = min(keys, key=lambda each: each in ("length", "score_from")) if keys and len(settings) > 1 else None
    names = settings.sort_values(key).index if key else settings.index
    seeds = tests[chosen].groupby("test").accuracy
    mean, low, high = (seeds.agg(each).reindex(names) for each in ("mean", "min", "max"))
    plots.band(axes, range(len(names)), mean, low, high, alpha=0.12, **style)
    axes.set_xticks(range(len(names)), settings[key][names].map("{:g}".format) if key else names)
    axes.set(xlabel=key or "test", ylim=(-0.03, 1.03))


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
