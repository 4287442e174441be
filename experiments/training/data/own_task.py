"""A synthetic task that a function of the user's draws."""

import hashlib

import numpy as np

from ....models.errors import HeadwiseError
from ....models.own_code import Own
from ..settings import DataSettings
from .base import Samples, numbered_words
from .tasks import Task

_FIRST_DRAW = 1024  # sequences, from which the length and the vocabulary are read
_MOST_TOKENS = 2**22


class OwnTask(Task):
    """`task(rng, count)` returns token ids [count, length], or those and a mask of the tokens to score."""

    def __init__(self, settings: DataSettings) -> None:
        assert isinstance(settings.task, Own)
        self._function, self.name = settings.task, f"the {settings.task.name} task"
        tokens, mask = self._draw(np.random.default_rng(0), _FIRST_DRAW)
        if not np.array_equal(tokens, self._draw(np.random.default_rng(0), _FIRST_DRAW)[0]):
            raise self._refusal(
                "gives other tokens for the same generator; draw from its argument rng alone, so that arms "
                "share their data and a run can resume"
            )
        length = tokens.shape[1]
        if "length" in settings.model_fields_set and settings.length != length:
            raise self._refusal(f"gives {length} tokens a sequence, and data.length is {settings.length}")
        if mask is None and settings.loss_on == "scored":
            raise self._refusal("gives no mask of the tokens to score; leave data.loss_on out")
        if tokens.max() >= _MOST_TOKENS:
            raise self._refusal(f"gives the id {tokens.max()}; a vocabulary has {_MOST_TOKENS:,} at most")
        name, words = self.name, numbered_words(settings.vocab_size or max(int(tokens.max()) + 1, 2))
        super().__init__(settings, words[1:])
        self.name, self.length, self.has_answers = name, length, mask is not None
        self.loss_is_on_scored = mask is not None and settings.loss_on != "all"
        self._check(tokens)
        # The code alone would miss a change in a file that it reads.
        self._drawn = hashlib.sha256(tokens.tobytes() + (b"" if mask is None else mask.tobytes())).hexdigest()
        if not all(self.held_out(split).scored.any() for split in ("validation", "test")):
            raise self._refusal("scores no token of the held-out sequences")

    def _refusal(self, cause: str) -> HeadwiseError:
        return HeadwiseError(f"data: {self.name} {cause}")

    def _draw(self, rng: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray | None]:
        drawn = self._function(rng, count)
        try:
            has_mask = isinstance(drawn, tuple | list) and len(drawn) == 2 and np.ndim(drawn[0]) != 1
            tokens, mask = map(np.asarray, drawn) if has_mask else (np.asarray(drawn), None)
        except ValueError:
            raise self._refusal("gives sequences that differ in length; pad them, and give a mask") from None
        if tokens.ndim != 2 or len(tokens) != count or tokens.shape[1] < 2 or tokens.dtype.kind not in "iu":
            raise self._refusal(
                f"must return integer ids of shape [{count}, length], with a length of 2 or more, not "
                f"{tokens.dtype} of shape {list(tokens.shape)}"
            )
        if mask is None:
            return tokens.astype(np.int64), None
        if (
            mask.shape not in (tokens.shape, tokens.shape[1:], (1, tokens.shape[1]))
            or not np.isin(mask, (0, 1)).all()
        ):
            raise self._refusal(
                f"must return a mask of true and false of shape {list(tokens.shape)}, not {mask.dtype} of "
                f"shape {list(mask.shape)}"
            )
        return tokens.astype(np.int64), np.broadcast_to(mask, tokens.shape).astype(bool)

    def _check(self, tokens: np.ndarray) -> None:
        if tokens.shape[1] != self.length:
            raise self._refusal(f"gave {self.length} tokens a sequence, and then {tokens.shape[1]}")
        if (wrong := tokens[(tokens < 0) | (tokens >= self.vocab_size)]).size:
            advice = "ids cannot be negative" if wrong[0] < 0 else "set a larger data.vocab_size"
            raise self._refusal(f"gives the id {wrong[0]}, outside 0-{self.vocab_size - 1}; {advice}")

    def sample(self, rng: np.random.Generator, count: int) -> Samples:
        tokens, mask = self._draw(rng, count)
        self._check(tokens)
        return Samples(tokens, np.ones(tokens.shape, bool) if mask is None else mask)

    def identity(self) -> object:
        return [self.vocab_size, self._drawn]
