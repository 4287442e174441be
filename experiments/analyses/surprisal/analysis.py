"""`headwise surprisal` on an opened model: checks that the job suits it, and runs the measure."""

import os

from ....metrics.reading.surprisal import check_window
from ....models.errors import HeadwiseError
from ...inputs import Texts
from ...inputs.word_rows import WordRows, read_word_rows
from ...report.wording import counted
from ...runs.options import RunOptions
from ...runs.result import Result
from ...runs.stages import start_analysis
from ...runs.subject import Subject
from ..corpus import texts_input
from ..options import TextOptions
from ..words import Spelled
from . import report
from .command import WordRowOptions
from .measure import measure_surprisal, rows_table

TABLES = ("words", "texts", "positions", "tokens")


def load_word_rows(texts: TextOptions, rows: WordRowOptions) -> WordRows | None:
    """Returns None unless `group` says that the file has a word in each row."""
    if rows.group is None:
        if rows.position is not None or rows.allow_gaps:
            raise HeadwiseError(
                "--position and --allow-gaps need --group, which names the column that labels a text"
            )
        return None
    if not isinstance(texts.texts, str | os.PathLike):
        raise HeadwiseError("--group needs a file with a word in each row (--texts)")
    return read_word_rows(
        texts.texts, **vars(rows), column=texts.column, sheet=texts.sheet, encoding=texts.encoding
    )


def analyse(
    subject: Subject,
    given: Texts,
    run: RunOptions,
    by_row: WordRows | None,
    window: int | None,
    prefix_space: bool,
    bos: bool,
) -> Result:
    window = check_window(window, subject.config.context, bos)
    spelled = Spelled(
        given, subject.tokenizer, prefix_space=prefix_space, bos=bos, spans=by_row.spans if by_row else None
    )
    counts = [len(tokens) for tokens in spelled.tokens]
    subject.require_memory(
        min(max(counts), window),
        rows=3 * sum(counts) + (len(by_row.rows) * (1 + len(by_row.columns) // 4) if by_row else 0),
        distributions=False,
        advice="use a smaller model or a shorter --window",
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
    with start_analysis("surprisal", subject, run, options, inputs, TABLES) as (job, staged):
        tables = measure_surprisal(staged, spelled, window=window, seed=run.seed)
        notes = spelled.all_notes(tables["words"]) + report.notes(tables) + given.notes
        if by_row:
            tables["words"] = rows_table(tables["words"], by_row)
        return job.finish(report, subject.name, tables, notes)
