"""`headwise routing`, and the function of that name."""

from ...runs.commands import LOOK, Result, command
from ...runs.options import ModelOptions, RunOptions
from ..options import Bos, Lengths, TextOptions

_TABLES = ("routing", "summary", "transitions", "load", "choices", "texts")


@command(LOOK)
def routing(
    model: ModelOptions, texts: TextOptions, *, lengths: Lengths = None, bos: Bos = True, run: RunOptions
) -> Result:
    """See which experts a mixture of experts chooses, beside chance.
    \f
    It measures every layer that has experts. The options mean what they do in `redundancy`. The tables are
    `routing`, `summary`, `transitions`, `load`, `choices` and `texts`.
    """
    from ....metrics.reading.choices import require_experts
    from ...inputs.lists import format_numbers
    from ...runs.stages import start_analysis
    from ..corpus import load_texts, texts_input, texts_table, tokenise
    from . import report
    from .measure import measure_routing

    given, subject = load_texts(texts, model.model), model.open()
    require_experts(subject.config, subject.name)
    corpus, notes = tokenise(given, subject, lengths, bos)
    longest, layers = corpus.lengths[-1], subject.config.sparse_layers
    subject.require_memory(longest, rows=3 * len(corpus.tokens) * len(layers) * longest, distributions=False)

    options = {"lengths": format_numbers(corpus.lengths), "bos": bos}
    inputs = texts_input(given, corpus.tokens, corpus.bos)
    with start_analysis("routing", subject, run, options, inputs, _TABLES) as staged:
        tables = measure_routing(staged, corpus, seed=run.seed)
        tables["texts"] = texts_table(given, corpus.counts)
        return staged.finish(report, tables, notes + report.notes(tables) + given.notes)
