"""`headwise curvature` on an opened model: checks that the job suits it, and runs the measure."""

from collections import Counter

from ....metrics.reading.slices import SITES, STREAMS
from ...inputs import Texts
from ...inputs.lists import format_numbers
from ...report.wording import counted
from ...runs.options import RunOptions
from ...runs.result import Result
from ...runs.stages import start_analysis
from ...runs.subject import Subject
from ..corpus import copy_notes, cut_texts, texts_input, texts_table
from ..openings import open_texts
from . import report
from .measure import measure_curvature

TABLES = ("curvature", "summary", "texts")


def analyse(
    subject: Subject,
    given: Texts,
    run: RunOptions,
    layers: list[int],
    planes: int,
    max_length: int,
    bos: bool,
) -> Result:
    config, room = subject.config, min(max_length, subject.config.context - bos)
    corpus = cut_texts(open_texts(given, subject.tokenizer, bos), room)
    tokens, longest, notes = corpus.tokens, corpus.lengths[-1], []
    keys_and_values = 8 * STREAMS * planes * longest * config.heads * config.head_size  # of every stream
    subject.require_memory(
        longest,
        rows=len(tokens) * planes * len(layers) * len(SITES),
        distributions=False,
        more=keys_and_values,
        advice="use a smaller model, fewer planes or a lower --max-length",
    )
    if cut := sum(count > room for count in corpus.counts):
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
    notes += copy_notes(corpus)

    options = {"layers": format_numbers(layers), "planes": planes, "max_length": room, "bos": bos}
    inputs = texts_input(given, tokens, corpus.bos)
    with start_analysis("curvature", subject, run, options, inputs, TABLES) as (job, staged):
        tables = measure_curvature(staged, corpus, layers=layers, planes=planes, seed=run.seed)
        tables["texts"] = texts_table(given, corpus.counts, moved=moved)
        return job.finish(report, subject.name, tables, notes + report.notes(tables) + given.notes)
