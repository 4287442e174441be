"""The words and figures of a run of retrieval."""

import pandas as pd
from matplotlib.figure import Figure

from ...report import plots
from ...report.section import Section
from ...report.wording import counted, intervals, listed, number, with_interval
from ...runs.result import Result, Tables
from .measure import summary
from .tasks import CUE, RUN, TITLES

_RETRIEVES_ABOVE = 0.1  # the threshold of Wu et al. (2024)
_REMOVED = {"none": "none", "retrieval": "the best retrieval heads", "random": "as many other heads"}
_LISTED, _MOST_LABELLED = 5, 80


def _by_length(tables: Tables) -> pd.DataFrame:
    return summary(tables["texts"], ["task", "length"], seed=0)


def _best(heads: pd.DataFrame) -> pd.DataFrame:
    return heads[heads.retrieval > _RETRIEVES_ABOVE].sort_values("retrieval", ascending=False, kind="stable")


def finding(model: str, tables: Tables) -> str:
    clauses = []
    for task, rows in _by_length(tables).groupby("task"):
        ends = rows.iloc[sorted({0, len(rows) - 1})]
        at = [
            f"{value} at {n:,} tokens"
            for value, n in zip(intervals(ends, "accuracy"), ends["length"], strict=True)
        ]
        clauses.append(f"in {TITLES[str(task)]}, {listed(at)}")
    sentences = [f"The accuracy of {model} is, {'; '.join(clauses)}."]
    if len(best := _best(heads := tables["heads"])):
        names = listed([f"{layer}.{head}" for layer, head in best[["layer", "head"]].to_numpy()[:_LISTED]])
        led = "led by " * (len(best) > _LISTED)
        sentences.append(
            f"It has {counted(len(best), 'retrieval head')} among {len(heads):,} ({led}{names})."
        )
    elif len(heads):
        sentences.append("It has no retrieval head.")
    if "ablation" in tables and len(best):
        sentences.append(_checked(tables["ablation"]))
    return " ".join(sentences)


def _checked(ablation: pd.DataFrame) -> str:
    clauses = []
    for task, rows in ablation.groupby("task"):
        intact, without, control = (rows.iloc[at] for at in range(3))
        shown = "" if without.against_random_high < 0 else ", which is not shown to be higher"
        clauses.append(
            f"in {TITLES[str(task)]} from {number(intact.accuracy)} to {number(without.accuracy)}, against "
            f"{number(control.accuracy)} for as many others{shown}"
        )
    count = ablation.heads.max()
    return f"Removing the best {'head' if count == 1 else count} takes the accuracy {'; and '.join(clauses)}."


def table(tables: Tables) -> pd.DataFrame:
    rows = _by_length(tables)
    columns = {
        f"accuracy in {TITLES[str(task)]}": intervals(of_task, "accuracy")
        for task, of_task in rows.groupby("task")
    }
    return pd.DataFrame({"length (tokens)": rows["length"].unique()} | columns)


def sections(result: Result) -> list[Section]:
    tables, tasks = result.tables, set(result["retrieval"].task)
    words = {
        "copy": f"To copy, the model gets a run of up to {RUN} random tokens, filler, and the run again; its "
        f"accuracy is the share of the second run, after the first {CUE} tokens, that it predicts. ",
        "passkey": "A passkey is a five-digit number in a sentence, whose opening words end the text; it is "
        "recalled if the model predicts every one of its tokens. ",
    }
    text = "".join(words[task] for task in sorted(tasks)) + (
        "At depth 0 the answer stands at the start of the text, and at 1 just before the question. Each cell "
        f"has {counted(tables['retrieval'].texts.iloc[0], 'text')}, and retrieval.csv has its interval. The "
        "table joins the depths."
    )
    parts = [Section("Accuracy by length and depth", text, _accuracy(tables), "retrieval", result.table)]
    if len(heads := tables["heads"]):
        text = (
            "A head's retrieval score is the share of the answers' tokens at which it attends most to the "
            f"token that is to be copied. Above {_RETRIEVES_ABOVE}, it counts as a retrieval head."
        )
        parts.append(Section("Retrieval heads", text, _scores(heads), "heads"))
    if "ablation" in tables:
        parts.append(_ablation(tables["ablation"]))
    return parts


def _ablation(rows: pd.DataFrame) -> Section:
    text = (
        f"The outputs of {counted(rows.heads.max(), 'head')} are set to zero, on new texts of "
        f"{rows['length'].iloc[0]:,} tokens. The other heads are drawn anew for each text. If the best "
        "retrieval heads matter more than those, the last column is below 0."
    )
    gaps = map(with_interval, rows.against_random, rows.against_random_low, rows.against_random_high)
    columns = {"task": rows.task.map(TITLES), "heads removed": rows.removed.map(_REMOVED)}
    columns |= {"accuracy": intervals(rows, "accuracy"), "minus that without other heads": list(gaps)}
    return Section("Without those heads", text, table=pd.DataFrame(columns))


def _accuracy(tables: Tables) -> Figure:
    by_task = list(tables["retrieval"].groupby("task"))
    figure, cells = plots.row(len(by_task), height=2.8)
    for axes, (task, rows) in zip(cells, by_task, strict=True):
        grid = rows.pivot(index="depth", columns="length", values="accuracy").rename(index="{:g}".format)
        plots.heat_map(axes, grid, "accuracy", log=False, limits=(0, 1))
        if grid.size <= _MOST_LABELLED and grid.shape[1] <= 8:
            for down, across in pd.MultiIndex.from_product(list(map(range, grid.shape))):
                value = grid.to_numpy()[down, across]
                shade = "white" if value < 0.5 else "black"
                axes.text(
                    across, down, f"{value:.2f}", ha="center", va="center", color=shade, fontsize="small"
                )
        axes.set(title=TITLES[str(task)], xlabel=plots.LENGTH, ylabel="depth (0 is the start)")
    return figure


def _scores(heads: pd.DataFrame) -> Figure:
    tasks = [task for task in TITLES if f"retrieval_{task}" in heads]
    figure, cells = plots.row(len(tasks), height=3)
    for axes, task in zip(cells, tasks, strict=True):
        grid = heads.pivot(index="layer", columns="head", values=f"retrieval_{task}")
        plots.heat_map(axes, grid, "retrieval score", log=False, limits=(0, 1))
        axes.set(title=TITLES[task], xlabel="head", ylabel="layer")
    return figure
