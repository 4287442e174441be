"""`headwise curvature` as a function: checks the input, and runs the measure in a job."""

from collections import Counter

from ....metrics.engine.packing import canonical_order
from ....metrics.reading.slices import SITES, STREAMS
from ....models.devices.mesh import MeshSpec
from ....models.errors import HeadwiseError
from ....weights.files.supplied_code import Code
from ...inputs.lists import Numbers, format_numbers
from ...report.wording import counted
from ...runs.job import Out, RunOptions
from ...runs.result import Result
from ...runs.stages import start_analysis
from ...runs.subject import Model, TokenizerSource, open_subject
from ..corpus import Corpus, TextSource, load_texts, open_texts, texts_input, texts_table
from . import report
from .measure import measure_curvature

TABLES = ("curvature", "summary", "texts")
_MOST_PLANES = 1024


def curvature(
    model: Model,
    texts: TextSource = None,
    *,
    layers: Numbers = "all",
    planes: int = 4,
    max_length: int = 256,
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
    """Measures on `planes` random planes through the embedding of each text's last token.

    Texts are cut to `max_length` tokens. The tables are `curvature`, `summary` and `texts`.
    """
    run = RunOptions(seed, precision, out, overwrite, progress)
    if not 1 <= planes <= _MOST_PLANES or max_length < 1:
        raise HeadwiseError(
            f"--planes must be 1 to {_MOST_PLANES:,} and --max-length 1 or more, not {planes} and "
            f"{max_length}"
        )
    given = load_texts(texts, column, model, sheet, encoding)
    subject = open_subject(model, revision, tokenizer, mesh, code, bos_token, literal)
    config, layers = subject.config, subject.layers(layers)
    whole = (opened := open_texts(given, subject.tokenizer, bos)).tokens
    room, counts = min(max_length, config.context - bos), list(map(len, whole))
    tokens, bos_id = [text[:room] for text in whole], opened.bos
    longest, notes = max(map(len, tokens)), []
    corpus = Corpus(subject.tokenizer, tokens, counts, bos_id, [longest], canonical_order(tokens))
    keys_and_values = 8 * STREAMS * planes * longest * config.heads * config.head_size  # of every stream
    subject.require_memory(
        longest,
        rows=len(tokens) * planes * len(layers) * len(SITES),
        distributions=False,
        more=keys_and_values,
        advice="use a smaller model, fewer planes or a lower --max-length",
    )
    if cut := sum(count > room for count in counts):
        notes.append(
            f"{counted(cut, 'text')} had more than {room} tokens; the last of those is the one that moves."
        )
    moved = [subject.tokenizer.decode(text[-1:]) for text in tokens]
    token, count = Counter(moved).most_common(1)[0]
    if count > max(len(moved) / 2, 1):
        notes.append(
            f"In {count} of {len(moved)} texts the token that moves is {token!r}; --max-length picks an "
            "earlier one."
        )

    if copies := len(tokens) - len(set(map(tuple, tokens))):
        notes.append(f"Copies of other texts, which count once in the means and intervals: {copies:,}.")

    options = {"layers": format_numbers(layers), "planes": planes, "max_length": room, "bos": bos}
    inputs = texts_input(given, tokens, bos_id)
    with start_analysis("curvature", subject, run, options, inputs, TABLES, [texts]) as (job, staged):
        tables = measure_curvature(staged, corpus, layers=layers, planes=planes, seed=seed)
        tables["texts"] = texts_table(given, counts, moved=moved)
        return job.finish(report, subject.name, tables, notes + report.notes(tables) + given.notes)
