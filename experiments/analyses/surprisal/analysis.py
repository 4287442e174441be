"""Word surprisal, plain and corrected for word boundaries."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from ....metrics.packing import canonical_order
from ....metrics.prefixes import count_distinct, shared_prefixes
from ....metrics.statistics import mean_with_interval
from ....metrics.surprisal import check_window
from ....models.mesh import MeshSpec
from ....weights.tokenizer import Tokenizer
from ...report.wording import counted
from ...runs.job import Out, RunOptions, start_job
from ...runs.result import Result
from ...runs.subject import Model, Subject
from ..corpus import TextSource, load_texts, texts_input, texts_table, with_user_columns
from ..words import Spelled, Spelling
from . import report

TABLES = ("words", "texts", "positions")
_SUMMARISED_POSITIONS = 50


def surprisal(
    model: Model,
    texts: TextSource = None,
    *,
    prefix_space: bool = False,
    bos: bool = True,
    window: int | None = None,
    column: str | None = None,
    revision: str | None = None,
    tokenizer: Tokenizer | None = None,
    seed: int = 0,
    precision: str = "highest",
    mesh: MeshSpec = None,
    out: Out = None,
    overwrite: bool = False,
    progress: bool = False,
) -> Result:
    """Scores every word of every text. `window` is the most text tokens that the model reads at once.

    The tables are `words`, `texts` and `positions`.
    """
    run = RunOptions(seed, precision, out, overwrite, progress)
    given = load_texts(texts, column, model)
    subject = Subject(model, revision, tokenizer, mesh)
    window = check_window(window, subject.config.context, bos)
    spelled = Spelled(given, subject.tokenizer, prefix_space=prefix_space, bos=bos)
    counts = [len(tokens) for tokens in spelled.tokens]
    subject.require_memory(
        min(max(counts), window),
        rows=2 * sum(counts),
        distributions=False,
        advice="use a smaller model or a shorter --window",
    )
    if long := sum(count > window for count in counts):
        spelled.notes.append(
            f"The window holds {window:,} tokens, and slides by half of that over "
            f"{counted(long, 'longer text')}."
        )

    options = {"prefix_space": prefix_space, "bos": bos, "window": window}
    inputs = texts_input(given, spelled.tokens, spelled.bos)
    with start_job(
        "surprisal", subject, run, options=options, inputs=inputs, tables=TABLES, reads=[texts]
    ) as job:
        job.describe_tokenizer(subject.tokenizer, bos=bos)
        found, by_word = spelled.measure(subject.load(), job, window)
        words = words_table(spelled.texts, by_word)
        totals = {
            "words": [len(text.words) for text in spelled.texts],
            "surprisal": [
                each.tokens[not bos :].sum() if len(each.tokens) > (not bos) else np.nan for each in found
            ],
        }
        tables = {
            "words": with_user_columns(words, given.columns, words.text.tolist()),
            "texts": texts_table(given, counts, **totals),
            "positions": _positions_table(spelled, by_word, seed),
        }
        return job.finish(
            finding=report.finding(subject.name, tables),
            tables=tables,
            overview=report.overview(tables),
            notes=spelled.notes + _shared_opening_notes(tables["positions"]),
            sections=report.sections,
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


def _shared_opening_notes(positions: pd.DataFrame) -> list[str]:
    if (positions.distinct_prefixes == positions.texts).all():
        return []
    return ["In the means by position, texts that have the same words up to that position count once."]
