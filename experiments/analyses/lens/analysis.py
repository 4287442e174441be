"""`headwise lens` as a function: checks the input, and runs the measure in a job."""

from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd

from ....metrics.causal.patching.pairs import PromptPair
from ....metrics.engine.packing import Tokens
from ....metrics.reading.lens import NO_FOIL, Targeted
from ....models.devices.mesh import MeshSpec
from ....models.errors import HeadwiseError
from ....weights.files.supplied_code import Code
from ...inputs import Texts
from ...inputs.lists import Names
from ...inputs.prompt_pairs import PairColumns, PairSource, PromptPairs
from ...report.wording import counted
from ...runs.job import Out, RunOptions
from ...runs.result import Result
from ...runs.stages import start_analysis
from ...runs.subject import Model, Subject, TokenizerSource, open_subject
from ..corpus import TextSource, load_texts, open_texts, texts_input, texts_table
from ..prompts import (
    at_first_difference,
    encode_pairs,
    load_pairs,
    pairs_input,
    pairs_table,
    scored_note,
    usable_pairs,
)
from . import report
from .measure import measure_lens


class _Input(NamedTuple):
    texts: list[Targeted]
    identity: dict[str, tuple[str, object]]
    table: pd.DataFrame
    notes: list[str]


def lens(
    model: Model,
    texts: TextSource = None,
    *,
    pairs: PairSource = None,
    column: str | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
    max_length: int = 32,
    clean: str | None = None,
    corrupted: str | None = None,
    answer: str | None = None,
    foil: str | None = None,
    answer_ids: bool | None = None,
    types: Names | None = None,
    answer_space: bool = True,
    factors: str | Sequence[str] | None = None,
    contrast: str | None = None,
    region: str | int | None = None,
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
    """The logit lens and direct attribution: for each next token of `texts`, or the answers of `pairs`.

    The tables are `lens`, `layers`, `attribution`, `contributions`, and `texts` or `pairs`.
    """
    run = RunOptions(seed, precision, out, overwrite, progress)
    if max_length < 1:
        raise HeadwiseError(f"--max-length must be 1 or more, not {max_length}")
    columns = PairColumns(clean, corrupted, answer, foil, answer_ids)
    if pairs is None:
        if any(columns) or (types, factors, contrast, region, answer_space) != (None, None, None, None, True):
            raise HeadwiseError("the options on pairs and their columns, such as --types, need --pairs")
        given = load_texts(texts, column, model, sheet, encoding)
    elif texts is not None or column is not None:
        raise HeadwiseError("give --texts, with any --column, or --pairs; not both")
    else:
        given = load_pairs(
            pairs,
            columns,
            model,
            types,
            factors=factors,
            contrast=contrast,
            region=region,
            sheet=sheet,
            encoding=encoding,
        )
        if not given.pairs[0].answer:
            raise HeadwiseError(
                f"{given.source}: there is no column 'answer' with text in it; add one, or give --answer"
            )
    subject = open_subject(model, revision, tokenizer, mesh, code, bos_token, literal)
    if isinstance(given, Texts):
        unit, read = "text", _of_texts(given, subject, bos, max_length)
    else:
        unit, read = "pair", _of_pairs(given, subject, bos, answer_space)
    lengths, config = [len(text.tokens) for text in read.texts], subject.config
    subject.require_memory(
        max(lengths), rows=(2 * sum(lengths) + len(lengths) * config.heads) * config.layers
    )

    options = {"max_length": max_length if unit == "text" else None, "bos": bos}
    names = ["lens", "layers", "attribution", "contributions", f"{unit}s"]
    with start_analysis("lens", subject, run, options, read.identity, names, [texts, pairs]) as (job, staged):
        tables = measure_lens(staged, read.texts, subject.tokenizer, unit)
        read.table.insert(2, "attributed", tables.pop("totals").total)
        tables[f"{unit}s"] = read.table
        return job.finish(report, subject.name, tables, read.notes + report.notes(tables))


def _of_texts(given: Texts, subject: Subject, bos: bool, max_length: int) -> _Input:
    """The last token is only predicted, so it takes no place in the context."""
    opened = open_texts(given, subject.tokenizer, bos)
    whole, room = opened.tokens, min(max_length, subject.config.context + 1 - bos)
    rows = [_after(opening, ids[:room]) for opening, ids in zip(opened.openings, whole, strict=True)]
    for row, ids in zip(given.rows, rows, strict=True):
        if len(ids) < 2:
            raise HeadwiseError(f"{given.source}, row {row}: without BOS a text needs two tokens or more")
    texts = [Targeted(ids[:-1], ids[1:], [NO_FOIL] * (len(ids) - 1)) for ids in rows]
    cut = sum(len(ids) > room for ids in whole)
    notes = (
        [f"Only the first {room} tokens of {counted(cut, 'longer text')} are read (--max-length)."]
        if cut
        else []
    )
    return _Input(
        texts, texts_input(given, rows, None), texts_table(given, list(map(len, whole))), notes + given.notes
    )


def _of_pairs(given: PromptPairs, subject: Subject, bos: bool, answer_space: bool) -> _Input:
    def refusal(pair: PromptPair) -> str | None:
        if len(pair.answer) > 1 or len(pair.foil) > 1:
            return "the lens reads one token's logit, and the answer or the foil has several tokens"
        return "the answer and the foil are the same token" if pair.answer == pair.foil else None

    tokens, bos_id = encode_pairs(given, subject.tokenizer, answer_space, bos)
    tokens = [at_first_difference(pair._replace(corrupted=[])) for pair in tokens]
    given, tokens = usable_pairs(given, tokens, subject.config.context - (bos_id is not None), refusal)
    texts = []
    for clean, _, answer, foil in tokens:
        ids = _after(bos_id, clean)
        texts.append(Targeted(ids, [*answer] * len(ids), [*(foil or [NO_FOIL])] * len(ids)))
    table = pairs_table(given, tokens, subject.tokenizer)
    notes = [*given.notes, scored_note(tokens[0], subject.tokenizer), *given.reading]
    return _Input(texts, pairs_input(given, tokens, bos_id), table, notes)


def _after(opening: int | None, tokens: Tokens) -> list[int]:
    return list(tokens) if opening is None else [opening, *tokens]
