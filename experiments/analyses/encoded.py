"""Prompts whose tokens are settled, and get nothing in front: a chat, or ids that the user gave."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Self

from ...models.decoder import check_tokens
from ...models.errors import naming
from ...weights.tokenizers.tokenizer import Encoding, Tokenizer
from ..inputs import Texts
from ..inputs.listed_prompts import ListedPrompt
from ..inputs.prompt_pairs import PromptPairs
from ..inputs.remarks import excerpt


class Encoded(str):
    """The text of a model's whole input."""

    encoding: Encoding
    is_chat: bool

    @classmethod
    def of(cls, text: str, encoding: Encoding, *, is_chat: bool) -> Self:
        prompt = cls(text)
        prompt.encoding, prompt.is_chat = encoding, is_chat
        return prompt


def as_prompt(text: str, tokenizer: Tokenizer, chat: bool) -> str:
    """Returns an `Encoded`, unless it is a plain text and `chat` is off. A last reply is continued."""
    listed = text if isinstance(text, ListedPrompt) else ListedPrompt()
    if listed.ids is not None:
        return _of_ids(listed.ids, tokenizer)
    if isinstance(text, Encoded) or not (text and (chat or listed.messages)):
        return text
    messages = listed.messages or [{"role": "user", "content": text}]
    whole = tokenizer.chat_text(messages, continue_final_message=messages[-1].get("role") == "assistant")
    return Encoded.of(whole, tokenizer.encode_chat(whole), is_chat=True)


def _of_ids(ids: list[int], tokenizer: Tokenizer) -> Encoded:
    check_tokens(ids, tokenizer.config)
    pieces = [tokenizer.decode([each]) for each in ids]
    text, encoding = "".join(pieces), Encoding(ids, list(pairwise(accumulate(map(len, pieces), initial=0))))
    if text != (whole := tokenizer.decode(ids)):  # as where a character takes several tokens
        [usual] = tokenizer.afresh().encode_all([whole])
        text, encoding = (whole, usual) if usual.ids == ids else (text, encoding)
    return Encoded.of(text, encoding, is_chat=False)


def chat_notes(prompts: Sequence[str], tokenizer: Tokenizer) -> tuple[str, ...]:
    chats = [each for each in prompts if isinstance(each, Encoded) and each.is_chat]
    if not chats:
        return ()
    dated = (
        " It may hold today's date, so another day can give other results." * tokenizer.template.reads_date
    )
    return (
        "Prompts are in the model's chat template, and get nothing in front of it. The first starts "
        f"{excerpt(chats[0])}, and has {len(chats[0].encoding.ids):,} tokens.{dated}",
    )


def prompted_texts(given: Texts, tokenizer: Tokenizer, chat: bool, most: int | None = None) -> Texts:
    """With `chat`, a text is cut to its first `most` tokens before it goes into the template."""
    prompts, cut = [], 0
    for row, text in zip(given.rows, given.texts, strict=True):
        with naming(f"{given.source}, row {row}"):
            if (
                chat
                and most
                and type(text) is str
                and (spans := tokenizer.encode_all([text])[0].offsets)[most:]
            ):
                text, cut = text[: spans[most - 1][1]], cut + 1
            prompts.append(as_prompt(text, tokenizer, chat))
    notes = [f"Texts that were cut to {most} tokens (--max-length), before the template: {cut:,}."] * bool(
        cut
    )
    if most and any(isinstance(each, ListedPrompt) for each in given.texts):
        notes.append("Token ids and messages are read whole, as far as the context allows.")
    return replace(
        given, texts=tuple(prompts), remarks=(*given.remarks, *chat_notes(prompts, tokenizer), *notes)
    )


def prompted_pairs(given: PromptPairs, tokenizer: Tokenizer, chat: bool) -> PromptPairs:
    pairs = []
    for pair in given.pairs:
        with naming(f"{given.source}, row {pair.row}"):
            clean, corrupted = (as_prompt(each, tokenizer, chat) for each in pair[:2])
        # A reply starts with no space after a marker, as it does after a line break.
        is_marked = isinstance(clean, Encoded) and tokenizer.is_added(clean.encoding.ids[-1])
        pairs.append(
            pair._replace(clean=clean, corrupted=corrupted, is_attached=pair.is_attached or is_marked)
        )
    notes = chat_notes([pair.clean for pair in pairs], tokenizer)
    return replace(given, pairs=tuple(pairs), reading=(*given.reading, *notes))
