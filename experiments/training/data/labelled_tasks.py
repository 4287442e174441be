"""The field's standard tasks, in which the answer at a token is a label and not the next token."""

import itertools

import numpy as np

from ....models.errors import HeadwiseError
from ..settings import DataSettings
from .base import NO_LABEL, Samples, with_labels
from .tasks import Task


class LabelledTask(Task):
    """Only the labels are trained on, and the tokens so far decide each."""

    def __init__(self, settings: DataSettings, words: list[str]) -> None:
        super().__init__(settings, words)
        self.loss_is_on_scored = self.reads_last_token = True

    def refusal(self, need: str) -> HeadwiseError:
        return HeadwiseError(f"data: {self.name} needs {need}")


class MQAR(LabelledTask):
    """Multi-query associative recall (Arora et al. 2023): keys with values, then each key once in noise."""

    _NEARNESS = -0.99  # the power of a slot's number that is its weight

    def __init__(self, settings: DataSettings) -> None:
        size = settings.vocab_size or 256
        super().__init__(settings, [f"{'k' if each < size // 2 else 'v'}{each}" for each in range(1, size)])
        self.reads_last_token = False  # no slot is there
        self.difficulty = {"pairs": settings.pairs or 4}
        self._pairs = np.atleast_1d(self.difficulty["pairs"])
        most = self._pairs.max()
        if self.length % 2 or self.length < 4 * most:
            raise self.refusal(f"an even length of at least {4 * most} for {most} pairs, not {self.length}")
        if size // 2 <= most:
            raise self.refusal(f"a vocab_size of at least {2 * most + 2} for {most} pairs, not {size}")

    def sample(self, rng: np.random.Generator, count: int) -> Samples:
        tokens = rng.integers(1, self.vocab_size, (count, self.length))  # 0 is BOS
        labels, half = np.full(tokens.shape, NO_LABEL), self.vocab_size // 2
        drawn = rng.choice(self._pairs, count)
        for pairs in np.unique(drawn):
            rows = np.flatnonzero(drawn == pairs)[:, None]
            keys, values = (
                low + np.array([rng.choice(high - low, pairs, replace=False) for _ in rows])
                for low, high in ((1, half), (half, self.vocab_size))
            )
            tokens[rows, 2 * np.arange(pairs)], tokens[rows, 2 * np.arange(pairs) + 1] = keys, values
            weights = np.arange(1, self.length // 2 - pairs + 1) ** self._NEARNESS
            # The order in which exponential waits end is that of weighted draws without replacement.
            slots = (rng.exponential(size=(len(rows), len(weights))) / weights).argsort(1)[:, :pairs]
            tokens[rows, 2 * (pairs + slots)], labels[rows, 2 * (pairs + slots)] = keys, values
        return with_labels(tokens, labels)


class SelectiveCopying(LabelledTask):
    """Symbols among blanks, a mark, and a blank for each symbol, which is its label (Poli et al. 2024)."""

    _BLANK, _MARK, _FIRST_SYMBOL = 1, 2, 3

    def __init__(self, settings: DataSettings) -> None:
        symbols = settings.vocab_size - self._FIRST_SYMBOL if settings.vocab_size else 16
        super().__init__(settings, ["_", "|", *(f"s{each}" for each in range(symbols))])
        self._copied = settings.copied or max(self.length // 8, 1)
        self.difficulty = {"copied": self._copied}
        if symbols < 2:
            raise self.refusal("a vocab_size of at least 5, for BOS, the blank, the mark and two symbols")
        if self.length <= 2 * self._copied:
            raise self.refusal(f"a length above {2 * self._copied} to copy {self._copied} symbols")

    def sample(self, rng: np.random.Generator, count: int) -> Samples:
        mark = self.length - self._copied - 1
        symbols = rng.integers(self._FIRST_SYMBOL, self.vocab_size, (count, self._copied))
        places = np.sort(rng.random((count, mark)).argsort(1)[:, : self._copied])
        tokens, labels = (np.full((count, self.length), each) for each in (self._BLANK, NO_LABEL))
        np.put_along_axis(tokens, places, symbols, axis=1)
        tokens[:, mark], labels[:, mark + 1 :] = self._MARK, symbols
        return with_labels(tokens, labels)


class Permutations(LabelledTask):
    """Random permutations, each labelled with the product so far: the order that all of them leave.

    The word `201` puts the items that stand at places 2, 0 and 1 in that order.
    """

    def __init__(self, settings: DataSettings) -> None:
        self.difficulty = {"degree": settings.degree or 3}
        group = list(itertools.permutations(range(self.difficulty["degree"])))
        super().__init__(settings, ["".join(map(str, each)) for each in group])
        numbers = {each: number for number, each in enumerate(group)}
        self._products = np.array(
            [[numbers[tuple(order[place] for place in move)] for move in group] for order in group]
        )

    def sample(self, rng: np.random.Generator, count: int) -> Samples:
        moves = rng.integers(len(self._products), size=(self.length, count))
        orders = list(itertools.accumulate(moves, lambda order, move: self._products[order, move]))
        return with_labels(1 + moves.T, 1 + np.transpose(orders))


class Parity(LabelledTask):
    """Random bits, each labelled with the parity so far."""

    def __init__(self, settings: DataSettings) -> None:
        super().__init__(settings, ["0", "1"])

    def sample(self, rng: np.random.Generator, count: int) -> Samples:
        bits = rng.integers(2, size=(count, self.length))
        return with_labels(1 + bits, 1 + bits.cumsum(1) % 2)
