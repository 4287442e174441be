"""Expert routing: how many experts a text uses, how evenly and how steadily, by layer and length."""

from ....metrics.choices import chosen_experts, require_experts
from ....metrics.packing import canonical_order
from ....metrics.routing import routing_measures
from ....models.mesh import MeshSpec
from ....weights.tokenizer import Tokenizer
from ...inputs.lists import Numbers, format_numbers
from ...runs.job import Out, RunOptions, start_job
from ...runs.result import Result
from ...runs.subject import Model, Subject
from ..corpus import TextSource, load_texts, tokenise
from . import report
from .measure import choices_table, layer_tables, routing_table

TABLES = ("routing", "summary", "transitions", "load", "choices", "texts")


def routing(
    model: Model,
    texts: TextSource = None,
    *,
    lengths: Numbers | None = None,
    bos: bool = True,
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
    """Measures routing in every layer that has experts. The options mean what they do in `redundancy`.

    The tables are `routing`, `summary`, `transitions`, `load`, `choices` and `texts`.
    """
    run = RunOptions(seed, precision, out, overwrite, progress)
    given = load_texts(texts, column, model)
    subject = Subject(model, revision, tokenizer, mesh)
    config = subject.config
    experts, layers = require_experts(config, subject.name), config.sparse_layers
    corpus = tokenise(given, subject, lengths, bos)
    longest = corpus.lengths[-1]
    subject.require_memory(longest, rows=3 * len(corpus.tokens) * len(layers) * longest, distributions=False)

    options = {"lengths": format_numbers(corpus.lengths), "bos": bos}
    with start_job(
        "routing", subject, run, options=options, inputs=corpus.inputs(), tables=TABLES, reads=[texts]
    ) as job:
        job.describe_tokenizer(subject.tokenizer, bos=bos)
        decoder = subject.load()
        with job.stage("routing") as (cache, advance):
            choices = chosen_experts(decoder, corpus.tokens, bos=corpus.bos, cache=cache, progress=advance)
        del decoder
        order = canonical_order(corpus.tokens)
        tables = {
            "routing": routing_table(routing_measures(choices, experts.count), layers, corpus.lengths),
            **layer_tables(
                choices[order], [corpus.tokens[text] for text in order], config, corpus.lengths, seed
            ),
            "choices": choices_table(choices, layers, corpus.tokens, subject.tokenizer),
            "texts": corpus.table(),
        }
        return job.finish(
            finding=report.finding(subject.name, tables),
            tables=tables,
            overview=report.overview(tables),
            notes=corpus.notes + report.notes(tables),
            sections=report.sections,
        )
