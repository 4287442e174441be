"""`headwise surprisal` as a function: checks the input, and runs the measure in a job."""

import os

from ....metrics.reading.surprisal import check_window
from ....models.devices.mesh import MeshSpec
from ....models.errors import HeadwiseError
from ....weights.files.supplied_code import Code
from ...inputs.lists import Names
from ...inputs.word_rows import read_word_rows
from ...report.wording import counted
from ...runs.job import Out, RunOptions
from ...runs.result import Result
from ...runs.stages import start_analysis
from ...runs.subject import Model, TokenizerSource, open_subject
from ..corpus import TextSource, load_texts, texts_input
from ..words import Spelled
from . import report
from .measure import measure_surprisal, rows_table

TABLES = ("words", "texts", "positions", "tokens")


def surprisal(
    model: Model,
    texts: TextSource = None,
    *,
    prefix_space: bool = False,
    bos: bool = True,
    bos_token: int | str | None = None,
    literal: bool = False,
    window: int | None = None,
    column: str | None = None,
    group: Names | None = None,
    position: str | None = None,
    allow_gaps: bool = False,
    sheet: str | None = None,
    encoding: str | None = None,
    revision: str | None = None,
    tokenizer: TokenizerSource = None,
    code: Code = None,
    seed: int = 0,
    precision: str = "highest",
    mesh: MeshSpec = None,
    out: Out = None,
    overwrite: bool = False,
    progress: bool = False,
) -> Result:
    """Scores every word of every text. `window` is the most text tokens that the model reads at once.

    With `group`, the file has a word in each row, and rows that agree in those columns form a text, in the
    order of the column `position`. A missing position is refused without `allow_gaps`.
    The tables are `words`, `texts`, `positions` and `tokens`.
    """
    run = RunOptions(seed, precision, out, overwrite, progress)
    by_row = None
    if group is not None:
        if not isinstance(texts, str | os.PathLike):
            raise HeadwiseError("--group needs a file with a word in each row (--texts)")
        by_row = read_word_rows(
            texts,
            group,
            column=column,
            position=position,
            allow_gaps=allow_gaps,
            sheet=sheet,
            encoding=encoding,
        )
    elif position is not None or allow_gaps:
        raise HeadwiseError(
            "--position and --allow-gaps need --group, which names the column that labels a text"
        )
    given = by_row.texts if by_row else load_texts(texts, column, model, sheet, encoding)
    subject = open_subject(model, revision, tokenizer, mesh, code, bos_token, literal)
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
    with start_analysis("surprisal", subject, run, options, inputs, TABLES, [texts]) as (job, staged):
        tables = measure_surprisal(staged, spelled, window=window, seed=seed)
        notes = spelled.all_notes(tables["words"]) + report.notes(tables) + given.notes
        if by_row:
            tables["words"] = rows_table(tables["words"], by_row)
        return job.finish(report, subject.name, tables, notes)
