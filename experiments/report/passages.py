"""Sentences whose words are shaded by a value, such as their surprisal."""

from typing import Any, NamedTuple

import pandas as pd

_DARKEST_BITS = 24
_MOST_WORDS = 4000

SHADING = (
    f"Darker words are more surprising, from white at 0 bits to full colour at {_DARKEST_BITS}; point at a "
    f"word for its value. At most {_MOST_WORDS:,} words are shown."
)


class Word(NamedTuple):
    text: str
    hint: str
    shade: float
    critical: bool


class Passage(NamedTuple):
    label: str
    words: list[Word]
    is_spaced: bool = True  # tokens bring their own spaces


def passages(words: pd.DataFrame, labels: pd.Series, critical: pd.Series | None = None) -> list[Passage]:
    """Returns the words as passages, starting a new one at each word whose position is 0."""
    sentences: list[Passage] = []
    shown: Any = words[["position", "word", "surprisal"]].assign(
        label=labels, critical=False if critical is None else critical
    )
    for row in shown.head(_MOST_WORDS).itertuples():
        if row.position == 0:
            sentences.append(Passage(str(row.label), []))
        empty = pd.isna(row.surprisal)
        hint = "no surprisal" if empty else f"{row.surprisal:.2f} bits"
        shade = 0 if empty else round(min(row.surprisal / _DARKEST_BITS, 1), 2)
        sentences[-1].words.append(Word(row.word, hint, shade, row.critical))
    return sentences
