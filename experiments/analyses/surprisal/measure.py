"""The surprisal measure: scores every word, and turns the scores into tidy tables."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from ....metrics.engine.packing import canonical_order
from ....metrics.reading.surprisal import Surprisals
from ....metrics.statistics.intervals import mean_with_interval
from ....metrics.statistics.prefixes import count_distinct, shared_prefixes
from ...inputs.word_rows import WordRows
from ...runs.stages import Measured
from ..corpus import texts_table, with_user_columns
from ..words import Spelled, Spelling

_SUMMARISED_POSITIONS = 50


def measure_surprisal(
    model: Measured, spelled: Spelled, *, window: int | None, seed: int
) -> dict[str, pd.DataFrame]:
    """Returns the tables `words`, `texts`, `positions` and `tokens`."""
    scores, by_word = spelled.score(model, window)
    words = words_table(spelled.texts, by_word)
    first = 1 if spelled.openings is None else 0  # without BOS, nothing predicts the first token
    totals = {
        "words": [len(text.words) for text in spelled.texts],
        "surprisal": [each.tokens[first:].sum() if len(each.tokens) > first else np.nan for each in scores],
    }
    return {
        "words": with_user_columns(words, spelled.given.columns, words.text.tolist()),
        "texts": texts_table(spelled.given, list(map(len, spelled.tokens)), **totals),
        "positions": _positions_table(spelled, by_word, seed),
        "tokens": _tokens_table(spelled, scores),
    }


def rows_table(words: pd.DataFrame, by_row: WordRows) -> pd.DataFrame:
    """Returns `words` with a row for each row of the user's file, in its order and with its columns."""
    starts = np.cumsum([0, *map(len, by_row.spans)]).tolist()
    index = [-1 if place is None else starts[place[0]] + place[1] for place in by_row.places]
    table = words[["text", "position", "word", "surprisal", "surprisal_corrected", "tokens"]]
    if -1 in index:
        table = table.astype(dict.fromkeys(("text", "position", "tokens"), "Int64"))
    table = table.reindex(index).reset_index(drop=True).assign(word=by_row.words, row=by_row.rows)
    return with_user_columns(table, by_row.columns, range(len(table)))


def _tokens_table(spelled: Spelled, scores: Sequence[Surprisals]) -> pd.DataFrame:
    """A token that is only some bytes of a character has that whole character as its text."""
    texts, counts = spelled.texts, list(map(len, spelled.tokens))
    offsets = np.concatenate([text.offsets for text in texts])
    spans = zip(spelled.given.texts, texts, strict=True)
    return pd.DataFrame(
        {
            "text": np.repeat(np.arange(len(texts)), counts),
            "position": np.concatenate([np.arange(count) for count in counts]),
            "token": [whole[start:end] for whole, text in spans for start, end in text.offsets.tolist()],
            "surprisal": np.concatenate([each.tokens for each in scores]),
            "id": np.concatenate(spelled.tokens),
            "start": offsets[:, 0],
            "end": offsets[:, 1],
            "word_position": np.concatenate(
                [np.repeat(np.arange(len(text.words)), np.diff(text.edges)) for text in texts]
            ),
        }
    )


def words_table(texts: Sequence[Spelling], by_word: Sequence[np.ndarray]) -> pd.DataFrame:
    counts = [len(text.words) for text in texts]
    plain, corrected = np.concatenate(by_word, axis=1)
    return pd.DataFrame(
        {
            "text": np.repeat(np.arange(len(texts)), counts),
            "position": np.concatenate([np.arange(count) for count in counts]),
            "word": [word for text in texts for word in text.words],
            "surprisal": plain,
            "surprisal_corrected": corrected,
            "tokens": np.concatenate([np.diff(text.edges) for text in texts]),
        }
    )


def _positions_table(spelled: Spelled, by_word: Sequence[np.ndarray], seed: int) -> pd.DataFrame:
    """Texts that have the same words up to a position count once there."""
    order = canonical_order(spelled.tokens)
    positions = range(min(_SUMMARISED_POSITIONS, max(words.shape[1] for words in by_word)))
    plain = np.full((len(order), len(positions)), np.nan)
    for row, text in enumerate(order):
        plain[row, : by_word[text].shape[1]] = by_word[text][0, :_SUMMARISED_POSITIONS]
    prefixes = shared_prefixes([spelled.texts[text].words for text in order], [at + 1 for at in positions])
    texts, mean, low, high = mean_with_interval(plain, seed, prefixes)
    distinct = count_distinct(prefixes, among=~np.isnan(plain))
    columns = {"texts": texts, "surprisal": mean, "ci_low": low, "ci_high": high}
    return pd.DataFrame({"position": positions} | columns | {"distinct_prefixes": distinct})
