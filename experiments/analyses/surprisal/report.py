"""The words and figures of a surprisal run."""

import pandas as pd
from matplotlib.figure import Figure

from ...inputs.scripts import is_unspaced
from ...report import plots
from ...report.passages import SHADING, passages
from ...report.section import Section
from ...report.wording import counted, number
from ...runs.result import Result, Tables

_LISTED = 10
# Characters, on average, in a text of an unspaced script that the user has split into words.
_LONGEST_WORD = 5


def _words(tables: Tables) -> pd.DataFrame:
    """Each word once and in order, although a file may have a row for each participant who read it."""
    words = tables["words"]
    placed = words[words.position.notna() & (words.word != "")]
    return placed.drop_duplicates(["text", "position"]).sort_values(["text", "position"])


def _unspaced(tables: Tables) -> list[int]:
    """The texts whose "words" are whole phrases, since their script has no spaces."""
    texts = tables["texts"]
    is_phrases = texts.content.map(is_unspaced) & (texts.content.str.len() > _LONGEST_WORD * texts.words)
    return texts.text[is_phrases].tolist()


def _characters(tables: Tables) -> pd.DataFrame:
    """Tokens in the form of words. Those that each have some bytes of one character are joined."""
    tokens, contents = tables["tokens"], tables["texts"].content
    is_new = (tokens.position == 0) | (tokens.start >= tokens.end.shift())
    groups = tokens.groupby(is_new.cumsum())
    joined = groups.agg(text=("text", "first"), start=("start", "min"), end=("end", "max"))
    return joined.assign(
        position=joined.groupby("text").cumcount(),
        word=[contents[text][start:end] for text, start, end in joined.to_numpy().tolist()],
        surprisal=groups.surprisal.sum().where(groups.surprisal.count() == groups.size()),
    )


def _is_unspaced(tables: Tables) -> bool:
    return 2 * len(_unspaced(tables)) > len(tables["texts"])


def finding(model: str, tables: Tables) -> str:
    words = _words(tables).dropna(subset="surprisal")
    texts = counted(len(tables["texts"]), "text")
    if _is_unspaced(tables) and len(pieces := _characters(tables).dropna(subset="surprisal")):
        count = int((pieces.end - pieces.start).sum())
        return (
            f"In {model}, a character carries {number(pieces.surprisal.sum() / count)} bits of surprisal on "
            f"average, over {counted(count, 'character')} in {texts}."
        )
    if words.empty:
        return f"In {model}, no word of the {texts} has a surprisal."
    top = words.iloc[int(words.surprisal.argmax())]
    corrected = number(words.surprisal_corrected.mean())
    aside = f" ({corrected} when corrected for word boundaries)" if corrected else ""
    return (
        f"In {model}, a word carries {number(words.surprisal.mean())} bits of surprisal on average{aside}, "
        f"over {counted(len(words), 'word')} in {texts}. The most surprising is “{top.word[:40]}” in text "
        f"{top.text}, with {number(top.surprisal)} bits."
    )


def table(tables: Tables) -> pd.DataFrame:
    by_character = _is_unspaced(tables)
    top = (
        (_characters if by_character else _words)(tables)
        .dropna(subset="surprisal")
        .nlargest(_LISTED, "surprisal")
    )
    columns = {"most surprising": top.word.str[:40], "surprisal (bits)": top.surprisal.map(number)}
    if by_character:
        return top[["text"]].assign(character=top.start, **columns)
    columns["corrected for word boundaries (bits)"] = top.surprisal_corrected.map(number)
    return top[["text", "position"]].assign(**columns)


def notes(tables: Tables) -> list[str]:
    remarks = []
    if unspaced := _unspaced(tables):
        remarks.append(
            f"Written without spaces between words: {counted(len(unspaced), 'text')}. There a row of "
            "words.csv is a whole phrase, so use tokens.csv, which has each token and its characters. To "
            "score your own words, put one in each row and use --group."
        )
    if (tables["positions"].distinct_prefixes != tables["positions"].texts).any():
        remarks.append(
            "In the means by position, texts that have the same words up to that position count once."
        )
    return remarks


def sections(result: Result) -> list[Section]:
    if _is_unspaced(result.tables):
        pieces = _characters(result.tables)
        text = (
            f"Here a word is one token, or the tokens that spell one character. {SHADING} tokens.csv has all."
        )
        return [
            Section("The texts", text, passages=passages(pieces, pieces.text)),
            Section("The most surprising tokens", "Texts and positions count from 0.", table=result.table),
        ]
    words = _words(result.tables)
    return [
        Section("The texts", f"{SHADING} words.csv has every word.", passages=passages(words, words.text)),
        Section(
            "Surprisal by position",
            "Where five texts or more reach a position, a band shows the 95% interval. The correction moves "
            "the probability of the boundary after a word into that word; plain surprisal charges it to the "
            "next one.",
            _figure(result),
            "surprisal",
        ),
        Section("The most surprising words", "Texts and positions count from 0.", table=result.table),
    ]


def _figure(result: Result) -> Figure:
    figure, (left, right) = plots.row(2)
    rows, words = result["positions"], _words(result.tables)
    plots.interval_band(left, rows, "position", "surprisal", color=plots.colour(0))
    left.set(xlabel="position (words)", ylabel="mean surprisal (bits)")
    plots.whole_ticks(left.xaxis)
    right.hist((words.surprisal_corrected - words.surprisal).dropna(), bins=60, color=plots.colour(0))
    right.set(xlabel="corrected minus plain surprisal (bits)", ylabel="words")
    plots.whole_ticks(right.yaxis)
    return figure
