"""What `headwise routing` does with an opened model, as `compare` does with each of its own."""

from ....metrics.reading.choices import require_experts
from ...inputs import Texts
from ...inputs.lists import Numbers, format_numbers
from ...runs.options import RunOptions
from ...runs.result import Result
from ...runs.stages import start_analysis
from ...runs.subject import Subject
from ..corpus import texts_input, texts_table, tokenise
from . import report
from .measure import measure_routing

TABLES = ("routing", "summary", "transitions", "load", "choices", "texts")


def analyse(subject: Subject, given: Texts, run: RunOptions, lengths: Numbers | None, bos: bool) -> Result:
    require_experts(subject.config, subject.name)
    corpus, notes = tokenise(given, subject, lengths, bos)
    longest, layers = corpus.lengths[-1], subject.config.sparse_layers
    subject.require_memory(longest, rows=3 * len(corpus.tokens) * len(layers) * longest, distributions=False)

    options = {"lengths": format_numbers(corpus.lengths), "bos": bos}
    inputs = texts_input(given, corpus.tokens, corpus.bos)
    with start_analysis("routing", subject, run, options, inputs, TABLES) as staged:
        tables = measure_routing(staged, corpus, seed=run.seed)
        tables["texts"] = texts_table(given, corpus.counts)
        return staged.finish(report, tables, notes + report.notes(tables) + given.notes)
