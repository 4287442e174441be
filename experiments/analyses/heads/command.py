"""`headwise heads`, and the function of that name."""

from numbers import Integral
from typing import Annotated

from ....models.errors import HeadwiseError
from ...runs.commands import LOOK, Option, Result, command
from ...runs.options import ModelOptions, RunOptions
from ..options import Bos, Chat, MaxLength, Numbers, TextOptions


@command(LOOK)
def heads(
    model: ModelOptions,
    texts: TextOptions,
    *,
    max_length: MaxLength = 64,
    show: Annotated[
        Numbers | None,
        Option(
            "The texts whose attention the report's viewer shows, counted from 0.",
            "LIST",
            "the first 8, as far as they fit",
        ),
    ] = None,
    chat: Chat = False,
    bos: Bos = True,
    run: RunOptions,
) -> Result:
    """See what each attention head attends to.

    Finds induction heads, which copy from earlier in a text, and sinks, which attend to the first token. The
    report has a viewer for every head's attention.
    \f
    Every head is scored on random repeated tokens, and on `texts`. A model that was trained on a task is
    also scored for induction on that task's whole sequences. The viewer needs `out`. The tables are `heads`
    and `texts`.
    """
    from ....metrics.reading.head_scores import random_runs, reading_bytes, scored_heads
    from ...inputs import read_texts
    from ...report.wording import counted
    from ...runs.stages import start_analysis
    from ..corpus import TEXTS_FILE, copy_notes, cut_texts, load_texts, own_samples, texts_input, texts_table
    from ..encoded import prompted_texts
    from ..layers import recurrent_note
    from ..openings import open_texts
    from .measure import measure_heads
    from .report import HeadsReport
    from .viewer import choose_shown, viewer_data

    if not isinstance(max_length, Integral) or max_length < 1:
        raise HeadwiseError(f"--max-length must be 1 or more, and a whole number; not {max_length!r:.40}")
    given, subject = load_texts(texts, model.model), model.open()
    given = prompted_texts(given, subject.tokenizer, chat, int(max_length))
    config, opened = subject.config, open_texts(given, subject.tokenizer, bos)
    repeated, room = random_runs(config, run.seed).shape[1], min(int(max_length), config.context - bos)
    corpus = cut_texts(opened, room)
    tokens, longest = corpus.tokens, corpus.lengths[-1]
    if longest + bos < 2:
        raise HeadwiseError(
            f"{given.source}: without BOS, a text needs two tokens to have any choice of attention"
        )
    shown, notes = choose_shown(show, corpus, config)
    sequences, of_task = tokens, own_samples(model.model, TEXTS_FILE)
    if of_task:  # a task's repeats may come after `max_length`
        whole = open_texts(read_texts(of_task), subject.tokenizer, bos).tokens
        sequences = [text[: config.context - bos] for text in whole]
    length = max(longest, 2 * repeated, *map(len, sequences))
    subject.require_memory(
        length,
        rows=len(tokens) * scored_heads(config).size // 2,  # seven numbers each, and their copies
        distributions=False,
        more=reading_bytes(config, length),
        shorter="use a lower --max-length",
    )
    if cut := sum(count > len(text) for count, text in zip(corpus.counts, tokens, strict=True)):
        notes.append(f"{counted(cut, 'text')} had more than {room} tokens, and only the first {room} count.")
    notes += copy_notes(corpus) + recurrent_note(
        config, " Entropy and sinks have no meaning there, and are empty."
    )
    if single := sum(len(text) + bos < 2 for text in tokens):
        notes.append(f"Texts of one token, which can attend only to itself, and are left out: {single:,}.")

    options = {"max_length": room, "bos": bos}  # without `show`, so that one folder can show other texts
    inputs = texts_input(given, tokens, corpus.bos)
    with start_analysis("heads", subject, run, options, inputs, ["heads", "texts"]) as staged:
        tables = measure_heads(staged, corpus, sequences, seed=run.seed)
        tables["texts"] = texts_table(given, corpus.counts)
        viewer = viewer_data(staged, corpus, shown, given.texts, opened.encodings) if run.out else None
        report = HeadsReport(repeated, "its task's sequences" if of_task else "the texts", viewer)
        return staged.finish(report, tables, notes + given.notes)
