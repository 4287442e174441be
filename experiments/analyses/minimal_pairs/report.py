"""The words and the figure of a minimal-pairs run."""

import pandas as pd
from matplotlib.figure import Figure

from ...report import plots
from ...report.section import Section
from ...report.wording import counted, number
from ...runs.result import Result, Tables
from .measure import distinct_pairs

_LISTED, _MOST_DRAWN = 10, 80


def finding(model: str, tables: Tables) -> str:
    paradigms, pooled = tables["summary"].iloc[:-1], tables["summary"].iloc[-1]
    sentence = (
        f"{model} prefers the good sentence in {pooled.correct:,} of {counted(pooled.n, 'pair')}, or "
        f"{pooled.accuracy:.1%} (95% interval {pooled.ci_low:.1%} to {pooled.ci_high:.1%}). Chance is 50%."
    )
    if paradigms.accuracy.nunique() > 1:
        worst = paradigms.iloc[int(paradigms.accuracy.argmin())]
        sentence += f" Its lowest accuracy is on {worst.paradigm[:60]}, {worst.accuracy:.1%}."
    return sentence


def table(tables: Tables) -> pd.DataFrame:
    rows = tables["summary"]
    columns = {
        "accuracy (%)": (100 * rows.accuracy).map("{:.1f}".format),
        "95% interval": [
            f"{100 * low:.1f} to {100 * high:.1f}"
            for low, high in zip(rows.ci_low, rows.ci_high, strict=True)
        ],
        "pairs": rows.n,
        "surprisal, bad minus good (bits)": rows.difference.map(number),
    }
    return rows[["paradigm"]].assign(**columns)


def notes(tables: Tables) -> list[str]:
    items, remarks = distinct_pairs(tables["items"]), []
    if ties := int((items.difference == 0).sum()):
        remarks.append(f"The two sentences score the same in {counted(ties, 'pair')}; a tie counts as wrong.")
    if copies := len(tables["items"]) - len(items):
        remarks.append(f"Copies of other pairs, which are in items.csv but count once: {copies:,}.")
    shorter = (items.good_tokens < items.bad_tokens).sum()
    longer = (items.good_tokens > items.bad_tokens).sum()
    if shorter or longer:
        remarks.append(
            f"The good sentence has fewer tokens in {counted(shorter, 'pair')}, and more in {longer:,}. "
            "Surprisal is summed over tokens, which favours the shorter sentence."
        )
    return remarks


def sections(result: Result) -> list[Section]:
    items = distinct_pairs(result["items"])
    parts = [
        Section(
            "Accuracy",
            "A sentence's surprisal is how unexpected the model finds it: the sum, over its tokens, of −log₂ "
            "of their probability. A pair is right if the bad sentence is the more surprising one. A "
            "paradigm is a group of pairs that test one thing. Bars are 95% Wilson intervals over pairs, and "
            "the line is chance.",
            _figure(result["summary"]),
            "accuracy",
            result.table,
        )
    ]
    if len(worst := items[~items.correct].nsmallest(_LISTED, "difference")):
        columns = {
            "surprisal, bad minus good (bits)": worst.difference.map(number),
            "good": worst.good,
            "bad": worst.bad,
        }
        text = "The pairs in which the model most prefers the bad sentence. items.csv has every pair."
        parts.append(Section("The largest errors", text, table=pd.DataFrame(columns)))
    return parts


def _figure(summary: pd.DataFrame) -> Figure:
    """The pooled row is at the top, and the paradigms follow from the worst."""
    rows = pd.concat(
        [summary.tail(1), summary.iloc[:-1].sort_values("accuracy", kind="stable").head(_MOST_DRAWN)]
    )
    figure, (axes,) = plots.row(1, height=0.5 + 0.2 * len(rows), width=7.5)
    at = range(len(rows))
    percent = (100 * rows[name] for name in ("accuracy", "ci_low", "ci_high"))
    plots.points(axes, at, *percent, across=True, **plots.series_style(0))
    axes.axvline(50, color=plots.GREY, linewidth=0.7, zorder=0)
    axes.set_yticks(at, ["all pairs", *(name[:50] for name in rows.paradigm[1:])])
    axes.set(
        xlabel="pairs in which the good sentence is preferred (%)",
        xlim=(-2, 102),
        ylim=(len(rows) - 0.5, -0.5),
    )
    return figure
