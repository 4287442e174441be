"""`headwise surprisal`, and the function of that name."""

import os
from typing import Annotated

from ....models.errors import HeadwiseError
from ...runs.commands import SCORE, Option, Result, command
from ...runs.options import ModelOptions, RunOptions
from ..options import Bos, Names, PrefixSpace, TextOptions, Window

_TABLES = ("words", "texts", "positions", "tokens")


@command(SCORE)
def surprisal(
    model: ModelOptions,
    texts: TextOptions,
    *,
    group: Annotated[
        Names | None,
        Option("For a file with a word in each row: the columns that label a text, such as item.", "LIST"),
    ] = None,
    position: Annotated[
        str | None,
        Option(
            "With --group: the column that numbers a text's words. Rows that share a number are one word.",
            "NAME",
            "a column such as zone or word_number, or else the order of the rows",
        ),
    ] = None,
    allow_gaps: Annotated[
        bool, Option("With --group: score a text although some of its positions have no row.")
    ] = False,
    prefix_space: PrefixSpace = False,
    bos: Bos = True,
    window: Window = None,
    run: RunOptions,
) -> Result:
    """Score how unexpected each word is, in bits (its surprisal).

    Gives each word's plain surprisal, and the one corrected for word boundaries.
    \f
    With `group`, the file has a word in each row, and rows that agree in those columns form a text, in the
    order of the column `position`. The tables are `words`, `texts`, `positions` and `tokens`.
    """
    from ....metrics.reading.surprisal import check_window
    from ...inputs.listed_prompts import ListedPrompt
    from ...inputs.word_rows import read_word_rows
    from ...report.wording import counted
    from ...runs.stages import start_analysis
    from ..corpus import load_texts, texts_input
    from ..words import Spelled
    from . import report
    from .measure import measure_surprisal, rows_table

    by_row = None
    if group is not None:
        if not isinstance(texts.texts, str | os.PathLike):
            raise HeadwiseError("--group needs a file with a word in each row (--texts)")
        by_row = read_word_rows(
            texts.texts, group, position=position, allow_gaps=allow_gaps, **texts.reading()
        )
    elif position is not None or allow_gaps:
        raise HeadwiseError(
            "--position and --allow-gaps need --group, which names the column that labels a text"
        )
    given, subject = by_row.texts if by_row else load_texts(texts, model.model), model.open()
    if any(isinstance(text, ListedPrompt) for text in given.texts):
        raise HeadwiseError(
            "surprisal scores the words of texts; for token ids, use metrics.token_surprisals"
        )
    window = check_window(window, subject.config.context, bos)
    spelled = Spelled(
        given, subject.tokenizer, prefix_space=prefix_space, bos=bos, spans=by_row.spans if by_row else None
    )
    counts = [len(tokens) for tokens in spelled.tokens]
    subject.require_memory(
        min(max(counts), window),
        rows=3 * sum(counts) + (len(by_row.rows) * (1 + len(by_row.columns) // 4) if by_row else 0),
        distributions=False,
        shorter="use a shorter --window",
    )
    if long := sum(count > window for count in counts):
        spelled.notes.append(
            f"The window holds {window:,} tokens, and slides by half of that over "
            f"{counted(long, 'longer text')}."
        )

    options = {"prefix_space": prefix_space, "bos": bos, "window": window}
    inputs = texts_input(given, spelled.tokens, spelled.openings)
    if by_row:
        inputs["rows"] = (given.source, [by_row.places, dict(by_row.columns)])
    with start_analysis("surprisal", subject, run, options, inputs, _TABLES) as staged:
        tables = measure_surprisal(staged, spelled, window=window, seed=run.seed)
        notes = spelled.all_notes(tables["words"]) + report.notes(tables) + given.notes
        if by_row:
            tables["words"] = rows_table(tables["words"], by_row)
        return staged.finish(report, tables, notes)
