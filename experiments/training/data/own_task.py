"""A synthetic task that a function of the user's draws."""

import hashlib
from collections.abc import Mapping
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from ....models.errors import HeadwiseError
from ....models.own_code import Own
from ..settings import DataSettings
from .base import NO_LABEL, Samples, numbered_words
from .tasks import Task

_FIRST_DRAW = 1024  # sequences, from which the length and the vocabulary are read
_MOST_TOKENS = 2**22


class _Drawn(NamedTuple):
    tokens: np.ndarray
    mask: np.ndarray | None = None
    labels: np.ndarray | None = None

    def digest(self) -> str:
        return hashlib.sha256(b"".join(each.tobytes() for each in self if each is not None)).hexdigest()


class OwnTask(Task):
    """`task(rng, count)` returns token ids [count, length]: alone, with a mask of the tokens to score, or in
    a dict with their labels. A test's `changes` are its keyword arguments.
    """

    def __init__(self, settings: DataSettings, changes: Mapping[str, Any] = MappingProxyType({})) -> None:
        assert isinstance(settings.task, Own)
        self._function, self.name = partial(settings.task, **changes), f"the {settings.task.name} task"
        tokens, mask, labels = first = self._draw(np.random.default_rng(0), _FIRST_DRAW)
        if first.digest() != self._draw(np.random.default_rng(0), _FIRST_DRAW).digest():
            raise self._refusal(
                "gives other tokens for the same generator; draw from its argument rng alone, so that arms "
                "share their data and a run can resume"
            )
        length, highest = tokens.shape[1], int(np.max(tokens if labels is None else [tokens, labels]))
        if "length" in settings.model_fields_set and settings.length != length:
            raise self._refusal(f"gives {length} tokens a sequence, and data.length is {settings.length}")
        if mask is None and settings.loss_on == "scored":
            raise self._refusal("gives no mask of the tokens to score; leave data.loss_on out")
        if labels is not None and settings.loss_on == "all":
            raise self._refusal("is trained on its labels alone; leave data.loss_on out")
        if highest >= _MOST_TOKENS:
            raise self._refusal(f"gives the id {highest}; a vocabulary has {_MOST_TOKENS:,} at most")
        name, words = self.name, numbered_words(settings.vocab_size or max(highest + 1, 2))
        super().__init__(settings, words[1:])
        self.name, self.length, self.has_answers = name, length, mask is not None
        self.loss_is_on_scored = mask is not None and settings.loss_on != "all"
        self.reads_last_token = labels is not None
        self._check(tokens, labels)
        # The code alone would miss a change in a file that it reads.
        self._drawn = first.digest()
        if not all(self.held_out(split).scored.any() for split in ("validation", "test")):
            raise self._refusal("scores no token of the held-out sequences")

    def _refusal(self, cause: str) -> HeadwiseError:
        return HeadwiseError(f"data: {self.name} {cause}")

    def _draw(self, rng: np.random.Generator, count: int) -> _Drawn:
        drawn = self._function(rng, count)
        if has_labels := isinstance(drawn, Mapping):
            if drawn.keys() != {"tokens", "labels"}:
                raise self._refusal(f"must return the keys tokens and labels, not {list(drawn)!r:.60}")
            drawn = drawn["tokens"], drawn["labels"]
        try:
            is_pair = has_labels or (
                isinstance(drawn, tuple | list) and len(drawn) == 2 and np.ndim(drawn[0]) != 1
            )
            tokens, second = map(np.asarray, drawn) if is_pair else (np.asarray(drawn), None)
        except ValueError:
            raise self._refusal("gives sequences that differ in length; pad them, and give a mask") from None
        if tokens.ndim != 2 or len(tokens) != count or tokens.shape[1] < 2 or tokens.dtype.kind not in "iu":
            raise self._refusal(
                f"must return integer ids of shape [{count}, length], with a length of 2 or more, not "
                f"{tokens.dtype} of shape {list(tokens.shape)}"
            )
        tokens = tokens.astype(np.int64)
        if second is None:
            return _Drawn(tokens)
        if has_labels:
            labels = self._checked_labels(second, tokens)
            return _Drawn(tokens, labels != NO_LABEL, labels)
        return _Drawn(tokens, self._checked_mask(second, tokens))

    def _checked_labels(self, labels: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        if labels.shape != tokens.shape or labels.dtype.kind not in "iu":
            raise self._refusal(
                f"must return integer labels of shape {list(tokens.shape)}, not {labels.dtype} of shape "
                f"{list(labels.shape)}"
            )
        if labels.min() < NO_LABEL:
            raise self._refusal(f"gives the label {labels.min()}; where there is none, give {NO_LABEL}")
        return labels.astype(np.int64)

    def _checked_mask(self, mask: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        if (
            mask.shape not in (tokens.shape, tokens.shape[1:], (1, tokens.shape[1]))
            or not np.isin(mask, (0, 1)).all()
        ):
            raise self._refusal(
                f"must return a mask of true and false of shape {list(tokens.shape)}, not {mask.dtype} of "
                f"shape {list(mask.shape)}"
            )
        return np.broadcast_to(mask, tokens.shape).astype(bool)

    def _check(self, tokens: np.ndarray, labels: np.ndarray | None) -> None:
        if (labels is not None) != self.reads_last_token:
            raise self._refusal("gives labels in some draws, and not in others")
        if tokens.shape[1] != self.length:
            raise self._refusal(f"gave {self.length} tokens a sequence, and then {tokens.shape[1]}")
        ids = tokens if labels is None else np.append(tokens, labels[labels != NO_LABEL])
        if (wrong := ids[(ids < 0) | (ids >= self.vocab_size)]).size:
            advice = "ids cannot be negative" if wrong[0] < 0 else "set a larger data.vocab_size"
            raise self._refusal(f"gives the id {wrong[0]}, outside 0-{self.vocab_size - 1}; {advice}")

    def sample(self, rng: np.random.Generator, count: int) -> Samples:
        tokens, mask, labels = self._draw(rng, count)
        self._check(tokens, labels)
        return Samples(tokens, np.ones(tokens.shape, bool) if mask is None else mask, labels=labels)

    def identity(self) -> object:
        return [self.vocab_size, self._drawn]
