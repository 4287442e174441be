"""Text to token ids, as typed and with at most one BOS."""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import tokenizers

from ..models.config import ModelConfig
from ..models.errors import HeadwiseError
from .tokenizer_settings import added_bos, adds_space, configured_bos, set_added_bos, written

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

    `bos` overrules the choice of BOS token. `notes` are passed on in reports.
    """

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        config: ModelConfig,
        *,
        bos: int | None = None,
        notes: Sequence[str] = (),
    ) -> None:
        self.backend = backend
        self.config = config
        self._chosen_bos, self._added_bos, self._notes = bos, added_bos(backend), list(notes)
        # Some published files ask for truncation or padding, or have offsets trimmed of spaces.
        self._plain = tokenizers.Tokenizer.from_str(backend.to_str())
        self._plain.no_truncation()
        self._plain.no_padding()
        self._plain.post_processor = tokenizers.processors.ByteLevel(trim_offsets=False)
        # "<s>" in a user's text is three characters, not a second BOS.
        self._plain.encode_special_tokens = True

    def __repr__(self) -> str:
        return f"Tokenizer of {self.backend.get_vocab_size():,} tokens"

    @property
    def bos(self) -> int:
        """The token that the tokenizer itself puts in front; or the config's BOS; or its first EOS."""
        token = self._default_bos if self._chosen_bos is None else self._chosen_bos
        if token is None or not 0 <= token < self.config.vocab_size:
            raise HeadwiseError(
                "the model names no BOS or EOS token within its vocabulary; use --no-bos (bos=False)"
            )
        return token

    @property
    def _default_bos(self) -> int | None:
        return configured_bos(self.config) if self._added_bos is None else self._added_bos

    def describe(self, token: int) -> str:
        """A token as a report names it, such as `<s> (id 1)`."""
        spelling = self.backend.id_to_token(token) if 0 <= token < self.config.vocab_size else None
        return f"id {token}" if spelling is None else f"{spelling} (id {token})"

    def notes(self, *, bos: bool = True) -> list[str]:
        """Where the model's files disagree about the tokens, and which of them is followed."""
        stated, added = self.config.bos_token, self._added_bos
        if not bos or stated is None or added is None or stated == added:
            return list(self._notes)
        chosen = (
            "the tokenizer's is used" if self.bos == added else "the config's, on which it trained, is used"
        )
        disagreement = (
            f"The tokenizer puts {self.describe(added)} in front of a text, but the model's config names "
            f"{self.describe(stated)} as BOS; {chosen}."
        )
        return [disagreement, *self._notes]

    def to_json(self) -> str:
        """A `tokenizer.json` that reads back with the same BOS."""
        backend = tokenizers.Tokenizer.from_str(self.backend.to_str())
        if self._chosen_bos not in (None, self._default_bos):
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
        if not isinstance(text, str):
            raise HeadwiseError(
                f"encode takes one string, not a {type(text).__name__}; for several texts, use "
                "[tokenizer.encode(text) for text in texts]"
            )
        return ([self.bos] if bos else []) + self.encode_all([text])[0].ids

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
