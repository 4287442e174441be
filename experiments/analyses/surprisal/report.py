"""The words and figures of a surprisal run."""

import pandas as pd
from matplotlib.figure import Figure

from ...report import plots
from ...report.page import Section
from ...report.passages import SHADING, passages
from ...report.wording import counted, number
from ...runs.result import Result, Tables

_LISTED = 10


def finding(model: str, tables: Tables) -> str:
    words = tables["words"].dropna(subset="surprisal")
    texts = counted(len(tables["texts"]), "text")
    if words.empty:
        return f"In {model}, no word of the {texts} has a surprisal."
    corrected = number(words.surprisal_corrected.mean())
    aside = f" ({corrected} when corrected for word boundaries)" if corrected else ""
    return (
        f"In {model}, a word carries {number(words.surprisal.mean())} bits of surprisal on average{aside}, "
        f"over {counted(len(words), 'word')} in {texts}."
    )


def overview(tables: Tables) -> pd.DataFrame:
    top = tables["words"].dropna(subset="surprisal").nlargest(_LISTED, "surprisal")
    columns = {
        "most surprising": top.word.str[:40],
        "bits": top.surprisal.map(number),
        "corrected": top.surprisal_corrected.map(number),
    }
    return top[["text", "position"]].assign(**columns)


def notes(tables: Tables) -> list[str]:
    if (tables["positions"].distinct_prefixes == tables["positions"].texts).all():
        return []
    return ["In the means by position, texts that have the same words up to that position count once."]


def sections(result: Result) -> list[Section]:
    words = result["words"]
    return [
        Section("The texts", f"{SHADING} words.csv has every word.", passages=passages(words, words.text)),
        Section(
            "Surprisal by position",
            "The band is a 95% interval over texts. The correction moves the probability of the boundary "
            "after a word into that word; plain surprisal charges it to the next one.",
            _figure(result),
            "surprisal",
        ),
        Section("The most surprising words", "Surprisal is in bits.", table=result.overview),
    ]


def _figure(result: Result) -> Figure:
    figure, grid = plots.panels(1, 2)
    left, right = grid[0]
    rows, words = result["positions"], result["words"]
    plots.interval_band(left, rows, "position", "surprisal", color=plots.COLOURS[0])
    left.set(xlabel="position (words)", ylabel="mean surprisal (bits)")
    plots.whole_ticks(left.xaxis)
    right.hist((words.surprisal_corrected - words.surprisal).dropna(), bins=60, color=plots.COLOURS[0])
    right.set(xlabel="corrected minus plain surprisal (bits)", ylabel="words")
    return figure
