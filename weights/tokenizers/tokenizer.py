"""Text to token ids, as transformers gives them, with one opening token in front."""

import copy
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import tokenizers

from ...models.config import ModelConfig
from ...models.errors import HeadwiseError
from .chat import ChatTemplate, Messages
from .settings import added_bos, adds_space, set_added_bos, written
from .special_tokens import default_bos, is_turn_marker, special_ids

_MOST_NAMED = 8  # special tokens in a note
_VISIBLE = str.maketrans({" ": "␣", "\n": "↵", "\r": "↵", "\t": "⇥"})
# How a byte-level vocabulary spells bytes: the printable ones as themselves, and the rest from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + place): byte for place, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Encoding(NamedTuple):
    ids: list[int]
    offsets: list[tuple[int, int]]  # each token's span of characters


class Tokenizer:
    """Wraps a `tokenizers.Tokenizer`, which is `backend`, for the model that `config` describes.

    `bos`, an id or a token's spelling, overrules the choice of BOS; `named_bos` is that of the tokenizer's
    settings. With `literal`, a special token in a text is spelled out. `notes` are passed on in reports.
    `is_own` says that it comes from a folder in headwise's format, and not from published files.
    """

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        config: ModelConfig,
        *,
        bos: int | str | None = None,
        literal: bool = False,
        named_bos: int | None = None,
        notes: Sequence[str] = (),
        is_own: bool = False,
        read_template: Callable[[], ChatTemplate | None] | None = None,
    ) -> None:
        self.backend, self.config, self.literal, self.is_own = backend, config, literal, is_own
        self._read_template = read_template  # only when a chat needs it, since it may be a download
        self._chosen_bos = None if bos is None else self._id_of(bos)
        self._added_bos, self._named_bos, self._notes = added_bos(backend), named_bos, list(notes)
        self._special = {each: backend.id_to_token(each) or "" for each in special_ids(backend)}
        self._added = set(backend.get_added_tokens_decoder())
        self._special_spellings = tuple(self._special.values())
        self.special_tokens_met: set[int] = set()  # in the texts so far
        self.openings_met: set[int] = set()  # likewise: see `split_opening`
        self.given_openings: set[int | None] = (
            set()
        )  # those of chats and of lists of ids, which may have none
        # Some published files ask for truncation or padding, or have offsets trimmed of spaces.
        self._plain = tokenizers.Tokenizer.from_str(backend.to_str())
        self._plain.no_truncation()
        self._plain.no_padding()
        self._plain.post_processor = tokenizers.processors.ByteLevel(trim_offsets=False)
        self._plain.encode_special_tokens = literal

    def __repr__(self) -> str:
        return f"Tokenizer of {self.backend.get_vocab_size():,} tokens"

    def afresh(self, *, bos: int | str | None = None, literal: bool = False) -> Self:
        """A copy that has met no text yet; with another `bos`, or `literal`, if they are given."""
        fresh = copy.copy(self)
        fresh.special_tokens_met, fresh.openings_met, fresh.given_openings = set(), set(), set()
        fresh._chosen_bos = self._chosen_bos if bos is None else self._id_of(bos)
        if literal:
            fresh.literal, fresh._plain = True, copy.deepcopy(self._plain)
            fresh._plain.encode_special_tokens = True
        return fresh

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._plain.encode_special_tokens = self.literal  # the backend does not pickle it

    def _id_of(self, token: int | str) -> int:
        """Digits are an id, since no BOS is spelled so."""
        is_spelled = isinstance(token, str) and not token.isdecimal()
        number = self.backend.token_to_id(str(token)) if is_spelled else int(token)
        if number is None or not 0 <= number < self.config.vocab_size:
            raise HeadwiseError(
                f"the BOS cannot be {token!r:.40}, which is no token of this model; give a special token's "
                f"spelling, or an id from 0 to {self.config.vocab_size - 1}"
            )
        return number

    @cached_property
    def _default_bos(self) -> int | None:
        added = self._added_bos
        return default_bos(self.backend, self.config, self._named_bos) if added is None else added

    @property
    def known_bos(self) -> int | None:
        """As `bos`, but None for a model that has none."""
        token = self._default_bos if self._chosen_bos is None else self._chosen_bos
        return token if token is not None and 0 <= token < self.config.vocab_size else None

    @property
    def bos(self) -> int:
        """The token that the tokenizer itself puts in front; or the config's BOS; or a document's end."""
        if (token := self.known_bos) is None:
            raise HeadwiseError(
                "the model names no token within its vocabulary that starts or ends a document; choose one "
                "with --bos-token, or use --no-bos (bos=False)"
            )
        return token

    @property
    def overruling_bos(self) -> int | None:
        """The BOS, unless the tokenizer adds it or the config alone implies it."""
        implied = (
            (*self.config.eos_tokens, None)[0] if self.config.bos_token is None else self.config.bos_token
        )
        return None if self.adds_bos or self.known_bos == implied else self.known_bos

    @property
    def adds_bos(self) -> bool:
        """Whether its files put a BOS before every text, or one was chosen."""
        return (self._chosen_bos, self._added_bos) != (None, None)

    def describe(self, token: int) -> str:
        """A token as a report names it, such as `<s> (id 1)`."""
        spelling = self.backend.id_to_token(token) if 0 <= token < self.config.vocab_size else None
        return f"id {token}" if spelling is None else f"{spelling} (id {token})"

    def notes(self, *, bos: bool = True) -> list[str]:
        """How the BOS was chosen, if the model's files disagree; and the special tokens in the texts."""
        notes = [*(self._bos_notes() if bos else ()), *self._notes]
        if met := [self._special[each] for each in sorted(self.special_tokens_met)]:
            named = ", ".join(met[:_MOST_NAMED]) + (", ..." if met[_MOST_NAMED:] else "")
            notes.append(f"Read as special tokens, one each: {named}. --literal spells them out.")
        if own := sorted(self.openings_met - {self.known_bos}):
            named = " or ".join(self._special[each] for each in own[:_MOST_NAMED])
            notes.append(f"A text that starts with {named} gets nothing in front: that token is its BOS.")
        return notes

    def _bos_notes(self) -> list[str]:
        stated, used, met = self.config.bos_token, self.known_bos, self.openings_met | self.given_openings
        if used is None or self._chosen_bos is not None or (met and used not in met):
            return []
        if stated not in (None, used):
            start = f"The model's config names {self.describe(stated)} as BOS"
            if self._added_bos is not None:
                return [f"{start}, but the tokenizer puts {self.describe(used)} in front, and that is used."]
            cause = "marks a chat's turns" if is_turn_marker(self.backend, stated) else "is no special token"
            return [f"{start}, which {cause}; {self.describe(used)} is used. --bos-token chooses another."]
        if (named := self._named_bos) not in (None, used) and not is_turn_marker(self.backend, named):
            return [
                f"tokenizer_config.json names {self.describe(named)} as BOS; {self.describe(used)} is used."
            ]
        return []

    def to_json(self) -> str:
        """A `tokenizer.json`. It adds a BOS that was chosen, as a trained model's is, in transformers too."""
        backend = tokenizers.Tokenizer.from_str(self.backend.to_str())
        if self._chosen_bos not in (None, self._added_bos):
            set_added_bos(backend, self.bos)
        return backend.to_str()

    @cached_property
    def word_initial(self) -> np.ndarray:
        """For each id, whether its token begins with a space, be that written Ġ, ▁ or plainly."""
        marks = (" ", *(mark for mark in "Ġ▁" if mark in written(self._plain, "a a")))
        initial = [number for token, number in self._plain.get_vocab().items() if token.startswith(marks)]
        return np.isin(np.arange(self.config.vocab_size), initial)

    @property
    def adds_space(self) -> bool:
        """Whether it puts a space before a text's first word."""
        return adds_space(self._plain)

    def encode(self, text: str, *, bos: bool = True) -> list[int]:
        """With `bos`, the first id is the text's opening: see `split_opening`."""
        if not isinstance(text, str):
            raise HeadwiseError(
                f"encode takes one string, not a {type(text).__name__}; for several texts, use "
                "[tokenizer.encode(text) for text in texts]"
            )
        [encoding] = self.encode_all([text])
        if not bos:
            return encoding.ids
        opening, rest = self.split_opening(text, encoding)
        return [opening, *rest.ids]

    @cached_property
    def known_template(self) -> ChatTemplate | None:
        return self._read_template() if self._read_template else None

    @property
    def template(self) -> ChatTemplate:
        if self.known_template is None:
            raise HeadwiseError(
                "the model's tokenizer has no chat template (chat_template.jinja, or chat_template in "
                "tokenizer_config.json); use an instruct model, or give a plain text without --chat"
            )
        return self.known_template

    def chat(self, messages: Messages | str, **options: Any) -> list[int]:
        """The ids of a conversation in the model's own template, as in transformers. No BOS is added.

        `messages` are dicts with a `role` and a `content`; a string is one message of the user's. The
        `options` are those of `chat_text`.
        """
        return self.encode_chat(self.chat_text(messages, **options)).ids

    def chat_text(
        self,
        messages: Messages | str,
        *,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        **variables: Any,
    ) -> str:
        """A conversation as text. By default it opens a reply, unless the last message is the assistant's.

        `continue_final_message` leaves that one open. `variables` go to the template, as `tools` does.
        """
        messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        is_list = isinstance(messages, Sequence) and len(messages) > 0
        if not (is_list and all(isinstance(each, Mapping) and "role" in each for each in messages)):
            raise HeadwiseError(
                "a chat is a list of messages, such as [{'role': 'user', 'content': 'Hello'}]"
            )
        if add_generation_prompt is None:
            add_generation_prompt = not continue_final_message and messages[-1]["role"] != "assistant"
        if add_generation_prompt and continue_final_message:
            raise HeadwiseError("a chat can open a reply or continue its last message, but not both")
        options = {"opens_reply": add_generation_prompt, "continues": continue_final_message}
        return self.template.render(messages, **options, variables=variables)

    def encode_chat(self, text: str) -> Encoding:
        """Of what `chat_text` gave. A template's markers are expected, so no note names them."""
        if self.literal:
            raise HeadwiseError("--literal would spell out the chat template's own markers; leave it out")
        [encoding] = self.afresh().encode_all([text])
        if not encoding.ids:
            raise HeadwiseError("the model's chat template gives no text for these messages")
        return encoding

    def is_added(self, token: int) -> bool:
        """Whether it is a marker that was added to the vocabulary, be it special or not."""
        return token in self._added

    def starts_itself(self, text: str) -> bool:
        """Whether a text starts with the BOS; or with any special token, where the tokenizer adds none."""
        if self.literal or not text.startswith(self._special_spellings):
            return False
        if (bos := self.known_bos) in self._special and text.startswith(self._special[bos]):
            return True
        unknown = getattr(self.backend.model, "unk_token", None)  # it stands for a word
        return not (self.adds_bos or text.startswith(unknown or ()))

    def split_opening(self, text: str, encoding: Encoding) -> tuple[int, Encoding]:
        """Returns the token at position 0, and the rest: a text's own if it `starts_itself`, or the BOS."""
        if encoding.ids[:1] and encoding.ids[0] in self._special and self.starts_itself(text):
            opening, encoding = encoding.ids[0], Encoding(encoding.ids[1:], encoding.offsets[1:])
        else:
            opening = self.bos
        self.openings_met.add(opening)
        return opening, encoding

    def encode_all(self, texts: Sequence[str]) -> list[Encoding]:
        """Without BOS."""
        # The backend would read a string as a text a character, and an inner list as a pair to be joined.
        if isinstance(texts, str) or not all(isinstance(text, str) for text in texts):
            raise HeadwiseError("encode_all takes a list of strings; for one text, use encode")
        encodings = []
        for start in range(0, len(texts), 1024):  # the backend's own records are large
            try:
                batch = self._plain.encode_batch(list(texts[start : start + 1024]), add_special_tokens=False)
            except Exception as error:  # tokenizers raises no narrower type
                raise HeadwiseError(f"the model's tokenizer cannot encode the texts ({error})") from None
            encodings += [Encoding(each.ids, each.offsets) for each in batch]
        for text, encoding in zip(texts, encodings, strict=True):
            special = self._special.keys() & encoding.ids  # an unknown character may give one too
            self.special_tokens_met.update(each for each in special if self._special[each] in text)
        largest = max((max(each.ids, default=0) for each in encodings), default=0)
        if largest >= self.config.vocab_size:
            raise HeadwiseError(
                f"the tokenizer gives id {largest}, but the model has only {self.config.vocab_size} tokens"
            )
        return encodings

    def labels(self, ids: Iterable[int]) -> list[str]:
        """A label for each token, for the axes of a figure or the rows of a table.

        A space shows as ␣, a line break as ↵ and a tab as ⇥. A byte that is only part of a character shows
        as its number, such as <E6>.
        """
        return [self._label(token).translate(_VISIBLE) for token in _listed_ids(ids)]

    def _label(self, token: int) -> str:
        text, spelling = self.decode([token]), self.backend.id_to_token(token)
        if spelling is None:
            return f"id {token}"
        if "\ufffd" in text and set(spelling) <= _BYTES.keys():
            raw = bytes(_BYTES[each] for each in spelling).decode(errors="surrogateescape")
            return re.sub("[\udc80-\udcff]", lambda byte: f"<{ord(byte[0]) - 0xDC00:X}>", raw)
        # Some decoders drop the space before a text's first word.
        is_initial = token < len(self.word_initial) and self.word_initial[token]
        return f" {text}" if is_initial and not text.startswith(" ") else text

    def decode(self, ids: Iterable[int] | int) -> str:
        return self._plain.decode(_listed_ids(ids), skip_special_tokens=False)


def _listed_ids(ids: Any) -> list[int]:
    if isinstance(ids, str):
        raise HeadwiseError("this takes token ids, not text; get them with tokenizer.encode(text)")
    ids = [ids] if isinstance(ids, int) or getattr(ids, "ndim", None) == 0 else list(ids)
    if any(np.size(each) != 1 or isinstance(each, list | tuple) for each in ids):
        raise HeadwiseError("decode takes the ids of one text; for several, decode each on its own")
    return [int(each) for each in ids]
