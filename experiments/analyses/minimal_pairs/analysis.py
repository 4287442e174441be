"""`headwise minimal-pairs` on an opened model: checks that the job suits it, and runs the measure."""

from ...inputs.minimal_pairs import MinimalPairs
from ...runs.options import RunOptions
from ...runs.result import Result
from ...runs.stages import start_analysis
from ...runs.subject import Subject
from . import report
from .measure import encode_minimal_pairs, measure_minimal_pairs

TABLES = ("items", "summary")


def analyse(subject: Subject, given: MinimalPairs, run: RunOptions, prefix_space: bool, bos: bool) -> Result:
    encoded = encode_minimal_pairs(
        given, subject.tokenizer, subject.config.context, prefix_space=prefix_space, bos=bos
    )
    subject.require_memory(max(map(len, encoded.tokens)), rows=2 * len(encoded.tokens), distributions=False)

    options = {"prefix_space": prefix_space, "bos": bos}
    inputs = {"pairs": (given.source, [given.content(), encoded.tokens, encoded.bos])}
    with start_analysis("minimal-pairs", subject, run, options, inputs, TABLES) as (job, staged):
        tables = measure_minimal_pairs(staged, given, encoded)
        return job.finish(report, subject.name, tables, encoded.notes + report.notes(tables) + given.notes)
