"""The texts that test recall. Each has something planted in filler, and ends by asking for it."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Int

from ....metrics.reading.head_scores import ordinary_tokens
from ....metrics.reading.recall import Cued
from ....models.errors import HeadwiseError
from ....weights.tokenizers.tokenizer import Tokenizer

TITLES = {"copy": "copying random tokens", "passkey": "recalling a passkey"}
TASKS = tuple(TITLES)
RUN = 50  # random tokens, where a text has room for them
CUE = 3  # the first tokens of a second run, which only show where to copy from
DOORS = ("red", "blue", "green", "white", "black", "brown", "yellow", "grey")


class Suite(NamedTuple):
    """Texts, and for each a row with its `task`, `length` and `depth`."""

    texts: list[Cued]
    rows: pd.DataFrame


class _Planted(NamedTuple):
    tokens: Sequence[int] | np.ndarray
    answer: range  # within `tokens`. A text ends with all that comes up to the answer's end
    distractors: Sequence[Sequence[int]] = ()


class Tasks:
    """Draws texts for one model. `filler` is repeated if it is short, and `keys` counts distractors too."""

    def __init__(self, tokenizer: Tokenizer, filler: Int[np.ndarray, " token"], keys: int = 1) -> None:
        self._tokenizer, self._keys = tokenizer, keys
        # A run's tokens stand nowhere else, so that each has one right successor.
        ids = np.setdiff1d(ordinary_tokens(tokenizer.config), [tokenizer.known_bos or 0])
        self._ids = np.setdiff1d(ids, filler)
        if len(self._ids) < 2 * RUN or not len(filler):  # the vocabulary is shared out
            self._ids, filler = ids[::2], filler[~np.isin(filler, ids[::2])]
        self._filler = filler if len(filler) else np.setdiff1d(ids, self._ids)

    def possible(self, length: int) -> list[str]:
        """Those of `TASKS` that the tokenizer can spell, and for which `length` has room."""
        tasks = []
        for task in TASKS:
            with suppress(HeadwiseError):
                self.draw([task], [length], [0], 8, 0)
                tasks.append(task)
        return tasks

    def draw(
        self,
        tasks: Sequence[str],
        lengths: Sequence[int],
        depths: Sequence[float],
        samples: int,
        seed: int | Sequence[int],
    ) -> Suite:
        """A depth is the share of the filler before the answer. No text depends on which others are drawn."""
        cells, texts = list(product(tasks, lengths, depths, range(samples))), []
        for task, length, depth, sample in cells:
            rng = np.random.default_rng(
                [*np.ravel(seed).tolist(), TASKS.index(task), length, round(1e6 * depth), sample]
            )
            planted = self._run(length, rng) if task == "copy" else self._passkey(rng)
            texts.append(self._text(task, planted, length, depth, rng))
        return Suite(texts, pd.DataFrame(cells, columns=["task", "length", "depth", "sample"]))

    def _run(self, length: int, rng: np.random.Generator) -> _Planted:
        if len(self._ids) <= CUE:
            raise HeadwiseError(f"copy needs a vocabulary of at least {2 * CUE + 1} ordinary tokens")
        size = max(min(RUN, length // 2 if length >= 2 * RUN else length * 2 // 5, len(self._ids)), CUE + 1)
        return _Planted(rng.choice(self._ids, size, replace=False), range(CUE, size))

    def _passkey(self, rng: np.random.Generator) -> _Planted:
        doors, keys = rng.permutation(DOORS), 10_000 + rng.choice(90_000, self._keys, replace=False)
        sentences = [
            f"\nThe pass key of the {door} door is {key}.\n" for door, key in zip(doors, keys, strict=False)
        ]
        with suppress(HeadwiseError):
            (ids, spans), *others = self._tokenizer.encode_all(sentences)
            start = sentences[0].index(key := str(keys[0]))
            at = [place for place, (a, b) in enumerate(spans) if a < start + len(key) and b > start]
            if key in self._tokenizer.decode([ids[place] for place in at]):
                return _Planted(ids, range(at[0], at[-1] + 1), [each.ids for each in others])
        raise HeadwiseError("this model's tokenizer cannot spell a passkey; use --tasks copy")

    def _text(
        self, task: str, planted: _Planted, length: int, depth: float, rng: np.random.Generator
    ) -> Cued:
        ending, pieces = planted.tokens[: planted.answer.stop], [planted.tokens, *planted.distractors]
        if (room := length - (needed := len(ending) + sum(map(len, pieces)))) < 0:
            raise HeadwiseError(f"{task} needs about {needed} tokens, and a length of {length} has no room")
        filler = self._filler.take(rng.integers(len(self._filler)) + np.arange(room), mode="wrap")
        places = np.array([round(depth * room), *rng.integers(room + 1, size=len(pieces) - 1)])
        tokens = np.insert(filler, places.repeat([*map(len, pieces)]), np.concatenate(pieces))
        before = sum(len(piece) for piece, place in zip(pieces, places, strict=True) if place < places[0])
        source = int(places[0]) + before + planted.answer.start
        return Cued(np.concatenate([tokens, ending]).tolist(), len(planted.answer), source)
