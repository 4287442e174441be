"""Stored tokens, cut into sequences and split for training, validation and testing."""

import os
from abc import abstractmethod
from collections.abc import Iterable
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from ....metrics.statistics.transition import MIN_TEXTS
from ....models.errors import HeadwiseError
from ....weights.checkpoint import model_files
from ....weights.tokenizers.special_tokens import document_separator
from ....weights.tokenizers.tokenizer import Tokenizer
from ..settings import DataSettings
from .base import Data, Samples, Split

SPLIT_PARTS = 20  # a held-out split is at most one part in so many, unless `test_share` says otherwise


@lru_cache(maxsize=2)
def _order(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)


class _Rows:
    """Some of the rows of several arrays laid end to end, which may be larger than memory."""

    def __init__(self, arrays: list[np.ndarray], rows: range | None = None) -> None:
        self._arrays, self._starts = arrays, np.cumsum([0, *map(len, arrays)])
        self._rows = range(self._starts[-1]) if rows is None else rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, part: slice) -> "_Rows":
        return _Rows(self._arrays, self._rows[part])

    def take(self, places: Iterable[Any]) -> np.ndarray:
        rows = self._rows.start + np.fromiter(places, int)
        holders = np.searchsorted(self._starts, rows, side="right") - 1
        taken = np.empty((len(rows), self._arrays[0].shape[1]), np.int32)
        for holder in np.unique(holders):
            taken[holders == holder] = self._arrays[holder][rows[holders == holder] - self._starts[holder]]
        return taken


class Sequences(Data):
    """Each epoch shuffles the sequences."""

    def __init__(self, settings: DataSettings, base: Path, tokenizer: Tokenizer | None) -> None:
        self._count, self._test_share, self._tokenizer = settings.samples, settings.test_share, tokenizer
        self._tokenizer_path = base / os.path.expanduser(settings.tokenizer) if settings.tokenizer else None
        if tokenizer is not None:
            config = tokenizer.config
            self.vocab_size, self.bos = config.vocab_size, tokenizer.bos
            separator = document_separator(tokenizer.backend, config) if config.eos_tokens else None
            self.eos = self.bos if separator is None else separator

    @abstractmethod
    def read_tokens(self, name: str) -> list[np.ndarray]:
        """Returns the `training` or the `held-out` tokens, as streams or as rows of `length`."""

    def files(self) -> list[Path]:
        return [path, *model_files(path)] if (path := self._tokenizer_path) else []

    def __getstate__(self) -> dict[str, Any]:
        """Another process opens the files for itself."""
        return {name: value for name, value in vars(self).items() if name != "_splits"}

    @cached_property
    def _splits(self) -> dict[str, _Rows]:
        def cut(tokens: np.ndarray) -> np.ndarray:
            whole = tokens if tokens.ndim == 2 else tokens[: len(tokens) // self.length * self.length]
            return whole.reshape(-1, self.length)

        arrays = [list(map(cut, self.read_tokens(name))) for name in ("training", "held-out")]
        training, test = map(_Rows, arrays)
        if not arrays[0]:  # nothing will be trained or chosen
            return {"test": test, "validation": test}
        size = max(min(len(training) // SPLIT_PARTS, 8 * self._count), 1)
        if not arrays[1]:
            tested = max(round(self._test_share * len(training)), 1) if self._test_share else size
            training, test = training[:-tested], training[-tested:]
        return {"training": training[:-size], "validation": training[-size:], "test": test}

    @property
    def test_rows(self) -> _Rows:
        """The whole test split, of which `held_out` is a sample."""
        return self._splits["test"]

    def check_splits(self) -> None:
        for name, sequences in self._splits.items():
            if not len(sequences):
                raise HeadwiseError(
                    f"{self.name}: too little text for one {name} sequence of {self.length} tokens; add "
                    "text or lower data.length"
                )

    def batch(self, seed: int, step: int, size: int) -> np.ndarray:
        sequences = self._splits["training"]
        places = (divmod(place, len(sequences)) for place in range(step * size, (step + 1) * size))
        return sequences.take([_order(len(sequences), seed, epoch)[at] for epoch, at in places])

    def calibration(self, max_tokens: int, window: int) -> np.ndarray:
        sequences = self._splits["training"]
        joined = min(-(-window // self.length), len(sequences))
        places = len(sequences) // joined
        count = min(max_tokens // window, places)
        rows = (np.arange(count) * places // count * joined)[:, None] + np.arange(joined)
        return sequences.take(rows.ravel()).reshape(count, -1)[:, : window - 1]

    def held_out(self, split: Split) -> Samples:
        sequences = self._splits[split]
        count = min(self._count, len(sequences))
        tokens = sequences.take(np.arange(count) * len(sequences) // count)
        return Samples(tokens, np.ones(tokens.shape, bool))

    def openings(self, count: int, length: int) -> np.ndarray:
        test = self._splits["test"]
        tokens = test.take(range(min(len(test), max(2**22 // self.length, 1)))).ravel()
        ends = np.flatnonzero(np.append(tokens, self.eos) == self.eos)
        starts = np.append(0, ends[:-1] + 1)
        starts = starts[ends - starts >= length]
        if len(starts) < min(count, MIN_TEXTS):  # too few lines are that long
            return super().openings(count, length)
        count = min(count, len(starts))
        return np.asarray(
            tokens[starts[np.arange(count) * len(starts) // count, None] + np.arange(length)], np.int32
        )

    def epochs(self, sequences: int) -> float:
        return sequences / len(self._splits["training"]) if sequences else 0
