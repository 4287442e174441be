"""The prompt pairs of a run: their tokens, which of them can be used, and their table."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from ...metrics.patching.pairs import PromptPair
from ...models.errors import HeadwiseError
from ...weights.tokenizer import Tokenizer
from ..inputs.lists import Names
from ..inputs.prompt_pairs import PairSource, PromptPairs, TextPair, left_out_note, read_pairs
from .corpus import STIMULI_FILE, own_samples, with_user_columns


def load_pairs(source: PairSource, model: object, types: Names | None, **design: Any) -> PromptPairs:
    """Reads `source`. Without one it reads the model's own held-out stimuli, or else the packaged pairs."""
    if isinstance(source, Tokenizer):
        raise HeadwiseError("the second argument is the pairs; give the tokenizer by name, as tokenizer=...")
    return read_pairs(own_samples(model, STIMULI_FILE) if source is None else source, types=types, **design)


def encode_pairs(given: PromptPairs, tokenizer: Tokenizer, answer_space: bool) -> list[PromptPair]:
    """An answer has the tokens that it gets after the clean prompt. It gets no space beside white space."""
    pairs = []
    for pair in given.pairs:
        where, endings = f"{given.source}, row {pair.row}", []
        for word in (pair.answer, pair.foil):
            is_spaced = word[:1].isspace() or pair.clean[-1].isspace()
            needs_space = answer_space and word and not (is_spaced or pair.is_attached)
            endings.append(f"{pair.clean} {word}" if needs_space else pair.clean + word)
        try:
            clean, corrupted, *continued = (each.ids for each in tokenizer.encode_all([*pair[:2], *endings]))
        except HeadwiseError as error:
            raise HeadwiseError(f"{where}: {error}") from None
        if not clean or (pair.corrupted and not corrupted):
            raise HeadwiseError(f"{where}: the model's tokenizer gives no tokens for a prompt")
        for word, ids in zip((pair.answer, pair.foil), continued, strict=True):
            if word and (ids[: len(clean)] != clean or ids == clean):
                raise HeadwiseError(f"{where}: the tokenizer joins {word!r:.40} to the prompt's last token")
        pairs.append(PromptPair(clean, corrupted, *(ids[len(clean) :] for ids in continued)))
    return pairs


def usable_pairs(
    given: PromptPairs, tokens: Sequence[PromptPair], room: int, refusal: Callable[[PromptPair], str | None]
) -> tuple[PromptPairs, list[PromptPair]]:
    """Refuses a pair that needs more than `room` tokens or has a `refusal`, or leaves it out with a note."""
    kept: list[tuple[TextPair, PromptPair]] = []
    left_out: dict[str, list[int]] = {}
    for pair, ids in zip(given.pairs, tokens, strict=True):
        is_long = max(len(ids.clean), len(ids.corrupted)) + max(len(ids.answer) - 1, 0) > room
        cause = f"the model's context holds only {room} text tokens" if is_long else refusal(ids)
        if cause is None:
            kept.append((pair, ids))
        else:
            left_out.setdefault(cause, []).append(pair.row)
    if left_out and not (given.may_leave_out and kept):
        cause, rows = next(iter(left_out.items()))
        more = (
            f" ({len(rows) - 1} more {'rows have' if rows[2:] else 'row has'} this fault)" if rows[1:] else ""
        )
        raise HeadwiseError(f"{given.source}, row {rows[0]}: {cause}{more}")
    notes = (*given.notes, *(left_out_note(rows, cause) for cause, rows in left_out.items()))
    return replace(given, pairs=tuple(pair for pair, _ in kept), notes=notes), [ids for _, ids in kept]


def pairs_input(
    given: PromptPairs, tokens: Sequence[PromptPair], bos: int | None
) -> dict[str, tuple[str, object]]:
    """Returns what identifies the pairs in a run's record."""
    return {"pairs": (given.source, [[[*pair[:4], dict(pair.columns)] for pair in given.pairs], tokens, bos])}


def pairs_table(given: PromptPairs, **measures: Any) -> pd.DataFrame:
    """Returns a row for each pair, which says what the numbers in a `pair` column stand for."""
    pairs, numbers = given.pairs, range(len(given.pairs))
    texts = {name: [getattr(pair, name) for pair in pairs] for name in TextPair._fields[:4]}
    table = pd.DataFrame({"pair": numbers, "row": [pair.row for pair in pairs], **measures, **texts})
    columns = {name: [pair.columns[name] for pair in pairs] for name in pairs[0].columns}
    return with_user_columns(table, columns, numbers)
