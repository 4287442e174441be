"""The prompt pairs of a run: their tokens, which of them can be used, and their table."""

import os
from collections.abc import Callable, Sequence, Set
from dataclasses import replace
from functools import cache, partial
from typing import Any

import pandas as pd

from ...metrics.causal.patching.pairs import PromptPair
from ...metrics.engine.packing import common_length
from ...models.errors import HeadwiseError, naming
from ...weights.tokenizers.tokenizer import Tokenizer
from ..inputs.prompt_pairs import (
    Answer,
    PairColumns,
    PromptPairs,
    TextPair,
    left_out_note,
    members,
    read_pairs,
)
from .corpus import PAIRS_FILE, STIMULI_FILE, own_samples, with_user_columns
from .encoded import Encoded
from .openings import Opened, has_opening
from .options import PairOptions

_SHOWN_MEMBERS = 4  # of a set, in a note


def load_pairs(
    options: PairOptions, model: object, own_files: Sequence[str] = (STIMULI_FILE, PAIRS_FILE)
) -> PromptPairs:
    """Without pairs in `options`, it reads the first of `own_files` that the model's folder has."""
    source, columns = options.pairs, PairColumns(*(getattr(options, name) for name in PairColumns._fields))
    if isinstance(source, Tokenizer):
        raise HeadwiseError("the second argument is the pairs; give the tokenizer by name, as tokenizer=...")
    if source is None and any(columns):
        raise HeadwiseError("--clean, --corrupted, --answer, --foil and --answer-ids need a file (--pairs)")
    if source is None:
        source = next(filter(None, (own_samples(model, name) for name in own_files)), None)
    given = read_pairs(source, columns, types=options.types, **options.design())
    if isinstance(source, str | os.PathLike) and all(map(_is_padded, given.pairs)):
        raise HeadwiseError(
            f"{given.source}: every corrupted prompt starts with a space and no clean one does, as when a "
            "space follows each comma; remove those spaces, or put them in the header too"
        )
    return given


def _is_padded(pair: TextPair) -> bool:
    later = [pair.corrupted, *filter(None, members(pair.answer) + members(pair.foil))]
    return not pair.clean.startswith(" ") and all(text.startswith(" ") for text in later)


def encode_pairs(
    given: PromptPairs, tokenizer: Tokenizer, answer_space: bool, bos: bool
) -> tuple[list[PromptPair], int | None]:
    """Returns the pairs, and the BOS to put in front. If a prompt starts itself, each holds its opening."""
    has_own = bos and any(has_opening(prompt, tokenizer) for pair in given.pairs for prompt in pair[:2])
    places = [f"{given.source}, row {pair.row}" for pair in given.pairs]
    clean = Opened([pair.clean for pair in given.pairs], places, tokenizer, has_own)
    cleans, corrupteds = clean.with_openings(), [[] for _ in places]
    if given.pairs[0].corrupted:
        corrupteds = Opened(
            [pair.corrupted for pair in given.pairs], places, tokenizer, has_own
        ).with_openings()
    pairs, follows = [], cache(partial(_one_token, tokenizer))
    for at, pair in enumerate(given.pairs):
        with naming(places[at]):
            if not cleans[at] or (pair.corrupted and not corrupteds[at]):
                raise HeadwiseError("the model's tokenizer gives no tokens for a prompt")
            read = partial(_after, pair, clean.as_written[at].ids, answer_space, tokenizer, follows)
            read, prompts = (
                partial(_id, tokenizer) if given.answer_ids else read,
                (cleans[at], corrupteds[at]),
            )
            if isinstance(pair.answer, tuple) or isinstance(pair.foil, tuple):
                pairs.append(_with_sets(prompts, pair, read))
            else:
                pairs.append(
                    PromptPair(*prompts, *(read(word) if word else [] for word in (pair.answer, pair.foil)))
                )
    return pairs, tokenizer.bos if bos and not has_own else None


def _id(tokenizer: Tokenizer, number: str) -> list[int]:
    if len(number) > 12 or int(number) >= tokenizer.config.vocab_size:
        raise HeadwiseError(f"the model has no token {number:.20}; ids must be those of its own tokenizer")
    return [int(number)]


def _one_token(tokenizer: Tokenizer, last: int, text: str) -> list[int] | None:
    """Returns the one token that spells `text` after the token `last`, if there is one."""
    ids = tokenizer.encode(text, bos=False)
    is_one = len(ids) == 1 and tokenizer.decode([last, *ids]) == tokenizer.decode([last]) + text
    return ids if is_one else None


def _after(
    pair: TextPair,
    prompt: list[int],
    answer_space: bool,
    tokenizer: Tokenizer,
    one_token: Callable[[int, str], list[int] | None],
    word: str,
) -> list[int]:
    """Returns the tokens that `word` gets after the clean `prompt`. It gets no space beside white space.

    A set names tokens, so "00" may follow " 16" although the tokenizer would join the two.
    """
    is_spaced = word[0].isspace() or pair.clean[-1].isspace()
    space = " " if answer_space and not (is_spaced or pair.is_attached) else ""
    if isinstance(pair.answer, tuple) and prompt and (ids := one_token(prompt[-1], space + word)):
        return ids
    if isinstance(pair.clean, Encoded):  # whose ids need not be those that its text would get
        tokenizer = tokenizer.afresh()
        prompt = tokenizer.encode(pair.clean, bos=False)
    whole = tokenizer.encode(pair.clean + space + word, bos=False)
    if whole[: len(prompt)] != prompt or whole == prompt:
        fix = "; remove the space at the prompt's end" if pair.clean.endswith(" ") else ""
        raise HeadwiseError(f"the tokenizer joins {word!r:.40} to the prompt's last token{fix}")
    return whole[len(prompt) :]


def _extended(prompts: Sequence[Any], answers: Sequence[Any]) -> tuple[list[list[int]], int]:
    """Adds to the prompts the tokens with which all the answers start, and returns their number too."""
    shared = answers[0][: min(common_length(answers[0][:-1], each[:-1]) for each in answers)]
    return [[*prompt, *shared] if prompt else prompt for prompt in prompts], len(shared)


def _with_sets(prompts: Sequence[list[int]], pair: TextPair, read: Callable[[str], list[int]]) -> PromptPair:
    sets = [{word: read(word) for word in members(each) if word} for each in pair[2:4]]
    (clean, corrupted), shared = _extended(prompts, [ids for each in sets for ids in each.values()])
    for word, ids in (sets[0] | sets[1]).items():
        if len(ids) > shared + 1:
            raise HeadwiseError(
                f"each member of a set must be one token, and {word!r:.40} has {len(ids) - shared}; leave it "
                "out, or give its first token"
            )
    answer, foil = ({ids[-1] for ids in each.values()} for each in sets)
    return PromptPair(clean, corrupted, answer, foil)


def at_first_difference(pair: PromptPair) -> PromptPair:
    """Moves the tokens with which the answer and the foil both start to the end of the prompts."""
    if pair.has_sets:
        return pair
    answer, foil = pair.ids[2:]
    (clean, corrupted), shared = _extended(pair[:2], [answer, foil])
    return PromptPair(clean, corrupted, answer[shared:], foil[shared:])


def usable_pairs(
    given: PromptPairs, tokens: Sequence[PromptPair], room: int, refusal: Callable[[PromptPair], str | None]
) -> tuple[PromptPairs, list[PromptPair]]:
    """Refuses a pair that needs more than `room` tokens or has a `refusal`, or leaves it out with a note."""
    kept: list[tuple[TextPair, PromptPair]] = []
    left_out: dict[str, list[int]] = {}
    for pair, ids in zip(given.pairs, tokens, strict=True):
        is_long = max(len(ids.clean), len(ids.corrupted)) + len(ids.further) > room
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
    return {
        "pairs": (
            given.source,
            [[[*pair[:4], dict(pair.columns)] for pair in given.pairs], [pair.ids for pair in tokens], bos],
        )
    }


def scored_note(tokens: PromptPair, tokenizer: Tokenizer) -> str:
    """Shows what was scored in the first pair, token by token."""
    end = " ".join(tokenizer.labels(tokens.clean[-3:]))
    answer, foil = (_labels(ids, tokenizer, _SHOWN_MEMBERS) for ids in tokens[2:])
    scored = f"“{answer}” against “{foil}”" if foil else f"“{answer}”"
    return (
        f"As tokens, with ␣ for a space, the first pair scores {scored}, after a prompt that ends in “{end}”."
    )


def _labels(ids: Any, tokenizer: Tokenizer, most: int | None = None) -> str:
    if not isinstance(ids, Set):
        return " ".join(tokenizer.labels(ids))
    return _joined(tuple(sorted(tokenizer.labels([each])[0] for each in ids)), most)


def _joined(answer: Answer, most: int | None = None) -> str:
    shown, rest = members(answer)[:most], len(members(answer)[most:]) if most else 0
    return " | ".join(shown) + (f" | {rest} more" if rest else "")


def pairs_table(
    given: PromptPairs, tokens: Sequence[PromptPair], tokenizer: Tokenizer, **measures: Any
) -> pd.DataFrame:
    """Returns a row for each pair, which says what the numbers in a `pair` column stand for."""
    pairs, numbers = given.pairs, range(len(given.pairs))
    texts = {name: [_joined(getattr(pair, name)) for pair in pairs] for name in TextPair._fields[:4]}
    for name in ("answer", "foil"):
        texts[f"{name}_tokens"] = [_labels(getattr(pair, name), tokenizer) for pair in tokens]
    table = pd.DataFrame({"pair": numbers, "row": [pair.row for pair in pairs], **measures, **texts})
    columns = {name: [pair.columns[name] for pair in pairs] for name in pairs[0].columns}
    return with_user_columns(table, columns, numbers)
