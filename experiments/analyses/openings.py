"""Turns texts into tokens, and sets apart the token at each one's position 0: its opening."""

from collections.abc import Sequence
from functools import cached_property

from ...models.errors import HeadwiseError, naming
from ...weights.tokenizers.tokenizer import Encoding, Tokenizer
from ..inputs import Texts
from ..inputs.listed_prompts import ListedPrompt
from .encoded import Encoded, prompted_texts


def has_opening(text: str, tokenizer: Tokenizer) -> bool:
    """Whether a text's own first token stands at position 0."""
    return isinstance(text, Encoded) or tokenizer.starts_itself(text)


class Opened:
    """Texts as tokens. Each one's opening is the BOS, the special token that it starts with, or None."""

    def __init__(
        self, texts: Sequence[str], places: Sequence[str], tokenizer: Tokenizer, bos: bool, prefix: str = ""
    ) -> None:
        """`places` name the texts. `prefix` goes before each that does not start itself, outside offsets."""
        self.places, self.tokenizer = places, tokenizer
        self._are_whole = [isinstance(text, Encoded) for text in texts]
        prefixes = ["" if has_opening(text, tokenizer) else prefix for text in texts]
        whole = [before + text if before else text for before, text in zip(prefixes, texts, strict=True)]
        self.as_written = self._encoded(whole)  # with any opening that a text brings itself
        self.openings: list[int | None] = []
        self.encodings: list[Encoding] = []
        for before, text, encoding in zip(prefixes, whole, self.as_written, strict=True):
            opening, (ids, offsets) = self._split(text, encoding) if bos else (None, encoding)
            if before:
                offsets = [(start - len(before), stop - len(before)) for start, stop in offsets]
            self.encodings.append(Encoding(ids, offsets))
            self.openings.append(opening)
        self.tokens = [each.ids for each in self.encodings]

    def _split(self, text: str, encoding: Encoding) -> tuple[int | None, Encoding]:
        if not isinstance(text, Encoded):
            return self.tokenizer.split_opening(text, encoding)
        first, tokenizer = encoding.ids[0], self.tokenizer
        opening = first if first == tokenizer.known_bos or tokenizer.is_added(first) else None
        tokenizer.given_openings.add(opening)
        return opening, encoding if opening is None else Encoding(encoding.ids[1:], encoding.offsets[1:])

    def _encoded(self, texts: Sequence[str]) -> list[Encoding]:
        try:
            plain = iter(self.tokenizer.encode_all([text for text in texts if not isinstance(text, Encoded)]))
            return [text.encoding if isinstance(text, Encoded) else next(plain) for text in texts]
        except HeadwiseError:
            for place, text in zip(self.places, texts, strict=True):  # to name the one at fault
                with naming(place):
                    self.tokenizer.encode_all([text])
            raise

    @cached_property
    def bos(self) -> int | None:
        """The opening of all texts, for a measure that runs it once."""
        first = self.openings[0]

        def describe(opening: int | None) -> str:
            return "an ordinary token" if opening is None else self.tokenizer.describe(opening)

        for place, opening in zip(self.places, self.openings, strict=True):
            if opening != first:
                raise HeadwiseError(
                    f"{place}: this text starts with {describe(opening)} and the first with "
                    f"{describe(first)}, but the analysis needs one opening for all; run each kind of text "
                    "on its own, or use --no-bos"
                )
        return first

    def rooms(self, most: int, context: int) -> list[int]:
        """How many tokens may follow each text's opening. A chat or a list of ids is not cut to `most`."""
        left = (context - (opening is not None) for opening in self.openings)
        return [
            room if is_whole else min(most, room)
            for room, is_whole in zip(left, self._are_whole, strict=True)
        ]

    def with_openings(self) -> list[list[int]]:
        both = zip(self.openings, self.tokens, strict=True)
        return [ids if opening is None else [opening, *ids] for opening, ids in both]


def open_texts(texts: Texts, tokenizer: Tokenizer, bos: bool, prefix: str = "") -> Opened:
    """Refuses a text that has no tokens after its opening."""
    if any(isinstance(text, ListedPrompt) for text in texts.texts):
        texts = prompted_texts(texts, tokenizer, chat=False)
    opened = Opened(texts.texts, [f"{texts.source}, row {row}" for row in texts.rows], tokenizer, bos, prefix)
    for place, ids, written in zip(opened.places, opened.tokens, opened.as_written, strict=True):
        if not ids:
            but = ", but for its BOS" if written.ids else ""
            raise HeadwiseError(f"{place}: the model's tokenizer gives no tokens for this text{but}")
    return opened
