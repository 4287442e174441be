"""`headwise routing` as a function: checks the input, and runs the measure in a job."""

from ....metrics.reading.choices import require_experts
from ....models.devices.mesh import MeshSpec
from ....weights.files.supplied_code import Code
from ...inputs.lists import Numbers, format_numbers
from ...runs.job import Out, RunOptions
from ...runs.result import Result
from ...runs.stages import start_analysis
from ...runs.subject import Model, TokenizerSource, open_subject
from ..corpus import TextSource, load_texts, texts_input, texts_table, tokenise
from . import report
from .measure import measure_routing

TABLES = ("routing", "summary", "transitions", "load", "choices", "texts")


def routing(
    model: Model,
    texts: TextSource = None,
    *,
    lengths: Numbers | None = None,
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
    """Measures routing in every layer that has experts. The options mean what they do in `redundancy`.

    The tables are `routing`, `summary`, `transitions`, `load`, `choices` and `texts`.
    """
    run = RunOptions(seed, precision, out, overwrite, progress)
    given = load_texts(texts, column, model, sheet, encoding)
    subject = open_subject(model, revision, tokenizer, mesh, code, bos_token, literal)
    require_experts(subject.config, subject.name)
    corpus, notes = tokenise(given, subject, lengths, bos)
    longest, layers = corpus.lengths[-1], subject.config.sparse_layers
    subject.require_memory(longest, rows=3 * len(corpus.tokens) * len(layers) * longest, distributions=False)

    options = {"lengths": format_numbers(corpus.lengths), "bos": bos}
    inputs = texts_input(given, corpus.tokens, corpus.bos)
    with start_analysis("routing", subject, run, options, inputs, TABLES, [texts]) as (job, staged):
        tables = measure_routing(staged, corpus, seed=seed)
        tables["texts"] = texts_table(given, corpus.counts)
        return job.finish(report, subject.name, tables, notes + report.notes(tables) + given.notes)
