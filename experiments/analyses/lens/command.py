"""`headwise lens`, and the function of that name."""

from dataclasses import replace

from ....models.errors import HeadwiseError
from ...runs.commands import LOOK, Result, command
from ...runs.options import ModelOptions, RunOptions
from ..options import Bos, Chat, MaxLength, PairOptions, TextOptions


@command(LOOK)
def lens(
    model: ModelOptions,
    texts: TextOptions,
    *,
    pairs: PairOptions,
    max_length: MaxLength = 32,
    chat: Chat = False,
    bos: Bos = True,
    run: RunOptions,
) -> Result:
    """See what each layer would predict, and which parts write the prediction.

    This is the logit lens, with each head's, feed-forward network's and expert's direct contribution. With
    --texts the target is each next token, and with --pairs the answer after each clean prompt.
    \f
    The tables are `lens`, `layers`, `attribution`, `contributions`, and `texts` or `pairs`.
    """
    from ...runs.stages import start_analysis
    from ..corpus import load_texts
    from ..encoded import prompted_pairs, prompted_texts
    from ..prompts import load_pairs
    from . import report
    from .measure import measure_lens
    from .targets import of_pairs, of_texts

    if max_length < 1:
        raise HeadwiseError(f"--max-length must be 1 or more, not {max_length}")
    if pairs.pairs is None:
        if replace(pairs, sheet=None, encoding=None, answer_ids=pairs.answer_ids or None) != PairOptions():
            raise HeadwiseError("the options on pairs and their columns, such as --types, need --pairs")
        given, subject = load_texts(texts, model.model), model.open()
        given = prompted_texts(given, subject.tokenizer, chat, max_length)
        unit, read = "text", of_texts(given, subject, bos, max_length)
    elif texts.texts is not None or texts.column is not None:
        raise HeadwiseError("give --texts, with any --column, or --pairs; not both")
    else:
        if not (given := load_pairs(pairs, model.model)).pairs[0].answer:
            raise HeadwiseError(
                f"{given.source}: there is no column 'answer' with text in it; add one, or give --answer"
            )
        given = prompted_pairs(given, (subject := model.open()).tokenizer, chat)
        unit, read = "pair", of_pairs(given, subject, bos, pairs.answer_space)
    lengths, config = [len(text.tokens) for text in read.texts], subject.config
    subject.require_memory(
        max(lengths), rows=(2 * sum(lengths) + len(lengths) * config.heads) * config.layers
    )

    options = {"max_length": max_length if unit == "text" else None, "bos": bos}
    names = ["lens", "layers", "attribution", "contributions", f"{unit}s"]
    with start_analysis("lens", subject, run, options, read.identity, names) as staged:
        tables = measure_lens(staged, read.texts, subject.tokenizer, unit)
        read.table.insert(2, "attributed", tables.pop("totals").total)
        tables[f"{unit}s"] = read.table
        return staged.finish(report, tables, read.notes + report.notes(tables))
