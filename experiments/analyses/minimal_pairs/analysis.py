"""`headwise minimal-pairs` as a function: checks the input, and runs the measure in a job."""

from ....models.devices.mesh import MeshSpec
from ....weights.files.supplied_code import Code
from ...inputs.minimal_pairs import MinimalPairSource, read_minimal_pairs
from ...runs.job import Out, RunOptions
from ...runs.result import Result
from ...runs.stages import start_analysis
from ...runs.subject import Model, TokenizerSource, open_subject
from ..corpus import MINIMAL_PAIRS_FILE, own_samples
from . import report
from .measure import encode_minimal_pairs, measure_minimal_pairs

TABLES = ("items", "summary")


def minimal_pairs(
    model: Model,
    pairs: MinimalPairSource = None,
    *,
    good: str | None = None,
    bad: str | None = None,
    paradigm: str | None = None,
    good_line: int | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
    prefix_space: bool = False,
    bos: bool = True,
    bos_token: int | str | None = None,
    literal: bool = False,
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
    """Counts how often the model finds a pair's bad sentence more surprising than its good one.

    `pairs` is a table, a folder of tables, a DataFrame, or a list of (good, bad) or (good, bad, paradigm).
    `good`, `bad` and `paradigm` name columns. In a text file with each pair on two lines, `good_line` says
    which is the good one, 1 or 2. Copies of a pair count once. The tables are `items` and `summary`.
    """
    run = RunOptions(seed, precision, out, overwrite, progress)
    source = own_samples(model, MINIMAL_PAIRS_FILE) if pairs is None else pairs
    given = read_minimal_pairs(
        source, good=good, bad=bad, paradigm=paradigm, good_line=good_line, sheet=sheet, encoding=encoding
    )
    subject = open_subject(model, revision, tokenizer, mesh, code, bos_token, literal)
    encoded = encode_minimal_pairs(
        given, subject.tokenizer, subject.config.context, prefix_space=prefix_space, bos=bos
    )
    subject.require_memory(max(map(len, encoded.tokens)), rows=2 * len(encoded.tokens), distributions=False)

    options = {"prefix_space": prefix_space, "bos": bos}
    inputs = {"pairs": (given.source, [given.content(), encoded.tokens, encoded.bos])}
    with start_analysis("minimal-pairs", subject, run, options, inputs, TABLES, [source]) as (job, staged):
        tables = measure_minimal_pairs(staged, given, encoded)
        return job.finish(report, subject.name, tables, encoded.notes + report.notes(tables) + given.notes)
