"""What the lens reads: each next token of texts, or the answers of pairs."""

from typing import NamedTuple

import pandas as pd

from ....metrics.causal.patching.pairs import PromptPair
from ....metrics.reading.lens import NO_FOIL, Targeted
from ....models.errors import HeadwiseError
from ...inputs import Texts
from ...inputs.prompt_pairs import PromptPairs
from ...report.wording import counted
from ...runs.subject import Subject
from ..corpus import texts_input, texts_table
from ..openings import open_texts
from ..prompts import at_first_difference, encode_pairs, pairs_input, pairs_table, scored_note, usable_pairs


class Targets(NamedTuple):
    """Texts or pairs, as the lens takes them."""

    texts: list[Targeted]
    identity: dict[str, tuple[str, object]]
    table: pd.DataFrame
    notes: list[str]


def of_texts(given: Texts, subject: Subject, bos: bool, max_length: int) -> Targets:
    """The last token is only predicted, so it takes no place in the context."""
    opened = open_texts(given, subject.tokenizer, bos)
    whole, rooms = opened.tokens, opened.rooms(max_length, subject.config.context + 1)
    cuts = [max(len(ids) - room, 0) for ids, room in zip(whole, rooms, strict=True)]
    rows = [ids[: len(ids) - cut] for ids, cut in zip(opened.with_openings(), cuts, strict=True)]
    for row, ids in zip(given.rows, rows, strict=True):
        if len(ids) < 2:
            raise HeadwiseError(f"{given.source}, row {row}: without BOS a text needs two tokens or more")
    texts = [Targeted(ids[:-1], ids[1:], [NO_FOIL] * (len(ids) - 1)) for ids in rows]
    cut, room = (
        sum(map(bool, cuts)),
        min((room for room, cut in zip(rooms, cuts, strict=True) if cut), default=0),
    )
    notes = [f"Only the first {room} tokens of {counted(cut, 'longer text')} are read (--max-length)."]
    table = texts_table(given, list(map(len, whole)))
    return Targets(texts, texts_input(given, rows, None), table, (notes if cut else []) + given.notes)


def of_pairs(given: PromptPairs, subject: Subject, bos: bool, answer_space: bool) -> Targets:
    def refusal(pair: PromptPair) -> str | None:
        if pair.has_sets:
            return "the lens reads one token's logit, and this file has sets of answers"
        if len(pair.answer) > 1 or len(pair.foil) > 1:
            return "the lens reads one token's logit, and the answer or the foil has several tokens"
        return "the answer and the foil are the same token" if pair.answer == pair.foil else None

    tokens, bos_id = encode_pairs(given, subject.tokenizer, answer_space, bos)
    tokens = [at_first_difference(pair._replace(corrupted=[])) for pair in tokens]
    given, tokens = usable_pairs(given, tokens, subject.config.context - (bos_id is not None), refusal)
    texts = []
    for clean, _, answer, foil in tokens:
        ids = list(clean) if bos_id is None else [bos_id, *clean]
        texts.append(Targeted(ids, [*answer] * len(ids), [*(foil or [NO_FOIL])] * len(ids)))
    table = pairs_table(given, tokens, subject.tokenizer)
    notes = [*given.notes, scored_note(tokens[0], subject.tokenizer), *given.reading]
    return Targets(texts, pairs_input(given, tokens, bos_id), table, notes)
