"""Text to token ids, as typed and with at most one BOS."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import tokenizers

from ..models.config import ModelConfig
from ..models.errors import HeadwiseError


class Encoding(NamedTuple):
    ids: list[int]
    offsets: list[tuple[int, int]]  # each token's span of characters


class Tokenizer:
    """Wraps a `tokenizers.Tokenizer`, which is `backend`, for the model that `config` describes."""

    def __init__(self, backend: tokenizers.Tokenizer, config: ModelConfig) -> None:
        self.backend = backend
        self.config = config
        # Some published files ask for truncation or padding, or have offsets trimmed of spaces.
        self._plain = tokenizers.Tokenizer.from_str(backend.to_str())
        self._plain.no_truncation()
        self._plain.no_padding()
        self._plain.post_processor = tokenizers.processors.ByteLevel(trim_offsets=False)
        # "<s>" in a user's text is three characters, not a second BOS.
        self._plain.encode_special_tokens = True

    @property
    def bos(self) -> int:
        """The config's BOS, or else its first EOS."""
        candidates = (self.config.bos_token, *self.config.eos_tokens)
        token = next((each for each in candidates if each is not None), None)
        if token is None or not 0 <= token < self.config.vocab_size:
            raise HeadwiseError(
                "the model's config names no BOS or EOS token within its vocabulary; use --no-bos (bos=False)"
            )
        return token

    @cached_property
    def word_initial(self) -> np.ndarray:
        """For each id, whether its token begins with a space, be that written Ġ, ▁ or plainly."""
        marks = (" ", *(mark for mark in "Ġ▁" if mark in self._written("a a")))
        initial = [number for token, number in self._plain.get_vocab().items() if token.startswith(marks)]
        return np.isin(np.arange(self.config.vocab_size), initial)

    @property
    def adds_space(self) -> bool:
        """Whether it puts a space before a text's first word."""
        return self._written("a").startswith((" ", "Ġ", "▁"))

    def _written(self, text: str) -> str:
        """As the vocabulary spells it."""
        normalizer, splitter = self._plain.normalizer, self._plain.pre_tokenizer
        text = text if normalizer is None else normalizer.normalize_str(text)
        return text if splitter is None else "".join(piece for piece, _ in splitter.pre_tokenize_str(text))

    def encode(self, text: str, *, bos: bool = True) -> list[int]:
        return ([self.bos] if bos else []) + self.encode_all([text])[0].ids

    def encode_all(self, texts: Sequence[str]) -> list[Encoding]:
        """Without BOS."""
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

    def decode(self, ids: Sequence[int]) -> str:
        return self._plain.decode([int(each) for each in ids], skip_special_tokens=False)
