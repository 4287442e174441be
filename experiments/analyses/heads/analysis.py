"""`headwise heads` as a function: checks the input, and runs the measure in a job."""

from numbers import Integral

from ....metrics.engine.packing import canonical_order
from ....metrics.reading.head_scores import random_runs
from ....models.devices.mesh import MeshSpec
from ....models.errors import HeadwiseError
from ....weights.files.supplied_code import Code
from ...inputs.lists import Numbers
from ...report.wording import counted
from ...runs.job import Out, RunOptions
from ...runs.result import Result
from ...runs.stages import start_analysis
from ...runs.subject import Model, TokenizerSource, open_subject
from ..corpus import (
    TEXTS_FILE,
    Corpus,
    TextSource,
    load_texts,
    open_texts,
    own_samples,
    texts_input,
    texts_table,
)
from .measure import measure_heads
from .report import HeadsReport
from .viewer import choose_shown, viewer_data

TABLES = ("heads", "texts")


def heads(
    model: Model,
    texts: TextSource = None,
    *,
    max_length: int = 64,
    show: Numbers | None = None,
    bos: bool = True,
    bos_token: int | str | None = None,
    literal: bool = False,
    column: str | None = None,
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
    """Scores every head on random repeated tokens, and on `texts`, which are cut to `max_length` tokens.

    A model that was trained on a task is also scored for induction on that task's whole sequences. With
    `out`, the report has a viewer of the attention on the texts that `show` lists. The tables are `heads`
    and `texts`.
    """
    run = RunOptions(seed, precision, out, overwrite, progress)
    if not isinstance(max_length, Integral) or max_length < 1:
        raise HeadwiseError(f"--max-length must be 1 or more, and a whole number; not {max_length!r:.40}")
    given = load_texts(texts, column, model, sheet, encoding)
    subject = open_subject(model, revision, tokenizer, mesh, code, bos_token, literal)
    config, opened = subject.config, open_texts(given, subject.tokenizer, bos)
    repeated = random_runs(config, seed).shape[1]
    room, counts = min(int(max_length), config.context - bos), list(map(len, opened.tokens))
    tokens, bos_id = [text[:room] for text in opened.tokens], opened.bos
    longest = max(map(len, tokens))
    if longest + bos < 2:
        raise HeadwiseError(
            f"{given.source}: without BOS, a text needs two tokens to have any choice of attention"
        )
    corpus = Corpus(subject.tokenizer, tokens, counts, bos_id, [longest], canonical_order(tokens))
    shown, notes = choose_shown(show, corpus, config)
    sequences, of_task = tokens, own_samples(model, TEXTS_FILE)
    if of_task:  # a task's repeats may come after `max_length`
        whole = open_texts(load_texts(of_task, None, model), subject.tokenizer, bos).tokens
        sequences = [text[: config.context - bos] for text in whole]
    subject.require_memory(
        max(longest, 2 * repeated, *map(len, sequences)),
        rows=len(tokens) * config.layers * config.heads // 2,  # seven numbers each, and their copies
        distributions=False,
        advice="use a smaller model, fewer texts or a lower --max-length",
    )
    if cut := sum(count > room for count in counts):
        notes.append(f"{counted(cut, 'text')} had more than {room} tokens, and only the first {room} count.")
    if copies := len(tokens) - len(set(map(tuple, tokens))):
        notes.append(f"Copies of other texts, which count once in the means and intervals: {copies:,}.")
    if single := sum(len(text) + bos < 2 for text in tokens):
        notes.append(f"Texts of one token, which can attend only to itself, and are left out: {single:,}.")

    options = {"max_length": room, "bos": bos}  # without `show`, so that one folder can show other texts
    inputs = texts_input(given, tokens, bos_id)
    with start_analysis("heads", subject, run, options, inputs, TABLES, [texts]) as (job, staged):
        tables = measure_heads(staged, corpus, sequences, seed=seed)
        tables["texts"] = texts_table(given, counts)
        viewer = viewer_data(staged, corpus, shown, given.texts, opened.encodings) if job.folder else None
        report = HeadsReport(repeated, "its task's sequences" if of_task else "the texts", viewer)
        return job.finish(report, subject.name, tables, notes + given.notes)
