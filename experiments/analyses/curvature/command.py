"""`headwise curvature`, and the function of that name."""

from collections import Counter
from typing import Annotated

from ....models.errors import HeadwiseError
from ...runs.commands import LOOK, Option, Result, command
from ...runs.options import ModelOptions, RunOptions
from ..options import Bos, Layers, MaxLength, TextOptions

_MOST_PLANES = 1024


@command(LOOK)
def curvature(
    model: ModelOptions,
    texts: TextOptions,
    *,
    layers: Layers = "all",
    planes: Annotated[int, Option("How many random planes to move the input in, for each text.", "N")] = 4,
    max_length: MaxLength = 256,
    bos: Bos = True,
    run: RunOptions,
) -> Result:
    """Measure how much each layer's representation bends as the input changes.
    \f
    The planes go through the embedding of each text's last token. The tables are `curvature`, `summary`
    and `texts`.
    """
    from ....metrics.reading.slices import SITES, STREAMS, check_curvature
    from ...inputs.lists import format_numbers
    from ...report.wording import counted
    from ...runs.stages import start_analysis
    from ..corpus import copy_notes, cut_texts, load_texts, texts_input, texts_table
    from ..openings import open_texts
    from . import report
    from .measure import measure_curvature

    if not 1 <= planes <= _MOST_PLANES or max_length < 1:
        raise HeadwiseError(
            f"--planes must be 1 to {_MOST_PLANES:,} and --max-length 1 or more, not {planes} and "
            f"{max_length}"
        )
    given, subject = load_texts(texts, model.model), model.open()
    layers = subject.layers(layers)
    config, room = subject.config, min(max_length, subject.config.context - bos)
    corpus = cut_texts(open_texts(given, subject.tokenizer, bos), room)
    tokens, longest, notes = corpus.tokens, corpus.lengths[-1], []
    check_curvature(config, max(layers))
    widest = max(own.heads * own.head_size for own in config.each_layer)
    keys_and_values = 8 * STREAMS * planes * longest * widest  # of every stream
    subject.require_memory(
        longest,
        rows=len(tokens) * planes * len(layers) * len(SITES),
        distributions=False,
        more=keys_and_values,
        shorter="use a lower --max-length, or fewer planes",
        fewer="use fewer texts, planes or layers",
    )
    if cut := sum(count > len(text) for count, text in zip(corpus.counts, tokens, strict=True)):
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
    inputs, names = texts_input(given, tokens, corpus.bos), ["curvature", "summary", "texts"]
    with start_analysis("curvature", subject, run, options, inputs, names) as staged:
        tables = measure_curvature(staged, corpus, layers=layers, planes=planes, seed=run.seed)
        tables["texts"] = texts_table(given, corpus.counts, moved=moved)
        return staged.finish(report, tables, notes + report.notes(tables) + given.notes)
