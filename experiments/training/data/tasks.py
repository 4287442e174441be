"""Synthetic tasks. Each gives the true surprisal of every token, and so the lowest possible loss."""

import json
from abc import abstractmethod

import numpy as np
import pandas as pd
import tokenizers
from scipy.special import softmax

from ....metrics.causal.patching.pairs import PromptPair
from ....models.errors import HeadwiseError
from ...analyses.corpus import PAIRS_FILE, SCORED_FILE
from ...inputs.minimal_pairs import MinimalPairs
from ...inputs.prompt_pairs import PAIR_COLUMNS
from ...inputs.stimuli import Stimuli
from ..settings import DataSettings
from .base import (
    NO_LABEL,
    PROBED_TEXTS,
    Batch,
    Data,
    Samples,
    Split,
    as_texts,
    inputs_and_labels,
    word_tokenizer,
)

_STREAMS = ("training", "validation", "test")
_MOST_PAIRS = 128


class Task(Data):
    """Token 0 is BOS, and each other token is one of `words`."""

    def __init__(self, settings: DataSettings, words: list[str]) -> None:
        self.name, self.length, self._count = f"the {settings.task} task", settings.length, settings.samples
        self.words, self.vocab_size = ["<s>", *words], len(words) + 1
        self.has_answers, self.loss_is_on_scored = True, settings.loss_on == "scored"

    @abstractmethod
    def sample(self, rng: np.random.Generator, count: int) -> Samples: ...

    def training_samples(self, rng: np.random.Generator, count: int) -> Samples:
        return self.sample(rng, count)

    def identity(self) -> object:
        return self.words

    def backend(self) -> tokenizers.Tokenizer:
        return word_tokenizer(self.words)

    def batch(self, seed: int, step: int, size: int) -> np.ndarray:
        return self.training_samples(np.random.default_rng([0, seed, step]), size).tokens

    def training_batch(self, seed: int, step: int, size: int) -> Batch:
        if not self.loss_is_on_scored:
            return super().training_batch(seed, step, size)
        samples = self.training_samples(np.random.default_rng([0, seed, step]), size)
        return inputs_and_labels(samples, self.bos, self.positions)

    def held_out(self, split: Split) -> Samples:
        return self.sample(np.random.default_rng([_STREAMS.index(split)]), self._count)

    def samples(self) -> dict[str, str]:
        test = self.held_out("test")
        files = as_texts(self.words, test.tokens)
        if self.loss_is_on_scored:
            arrays = {"tokens": test.tokens, "scored": test.scored.astype(int), "labels": test.labels}
            scored = {name: each[:PROBED_TEXTS].tolist() for name, each in arrays.items() if each is not None}
            files[SCORED_FILE] = json.dumps(scored, separators=(",", ":"))
        pairs = self._pairs_of_prompts() if self.has_answers else []
        # Id 0 cannot be spelled.
        spelled = [
            [" ".join(self.words[token] for token in ids) for ids in pair]
            for pair in pairs
            if all(map(all, pair))
        ]
        if spelled:
            files[PAIRS_FILE] = pd.DataFrame(spelled, columns=PAIR_COLUMNS).to_csv(
                index=False, lineterminator="\n"
            )
        return files

    def _pairs_of_prompts(self) -> list[PromptPair]:
        """Returns held-out sequences two by two, up to one position, at which their answers differ.

        That position is the one that most sequences score; of several such, the last.
        """
        inputs, labels = inputs_and_labels(self.held_out("test"), self.bos, self.positions)
        end = labels.shape[1] - 1 - (labels[:, :0:-1] != NO_LABEL).sum(0).argmax()
        classes, waiting, pairs = self.classes()[labels[:, end]], [], []
        for row in np.flatnonzero(labels[:, end] != NO_LABEL):
            if not waiting or classes[row] == classes[waiting[-1]]:
                waiting.append(row)
            else:
                rows = [waiting.pop(), row]
                pairs.append(
                    PromptPair(*inputs[rows, 1 : end + 1].tolist(), *labels[rows, end, None].tolist())
                )
        return [pair for pair in pairs if pair.clean != pair.corrupted][:_MOST_PAIRS]

    def prompt_pairs(self) -> list[PromptPair]:
        if not self.has_answers:
            raise HeadwiseError(
                f"{self.name} has no answers to make pairs of; give it labels, or a mask of scored tokens"
            )
        if not (pairs := self._pairs_of_prompts()):
            raise HeadwiseError(
                f"{self.name} has no two held-out sequences with different answers at one position"
            )
        return pairs

    def stimuli(self) -> Stimuli:
        raise HeadwiseError(f"{self.name} has no garden paths; train on the grammar task or on text")

    def minimal_pairs(self) -> MinimalPairs:
        raise HeadwiseError(f"{self.name} has no minimal pairs; train on the grammar task or on text")


def _symbols(settings: DataSettings, needed: int) -> int:
    size = settings.vocab_size or max(65, needed + 1)
    if settings.length < 8 or size <= needed:
        raise HeadwiseError(
            f"data: the {settings.task} task needs a length of 8 or more, and at this length a vocab_size "
            f"above {needed}"
        )
    return size - 1


def _distinct(rng: np.random.Generator, count: int, size: int, among: int) -> np.ndarray:
    return rng.random((count, among)).argsort(1)[:, :size]


class Induction(Task):
    """A run of distinct symbols that then repeats. Its period varies, so position alone does not help."""

    def __init__(self, settings: DataSettings) -> None:
        self.shortest, self.longest = max(settings.length // 8, 2), settings.length // 2
        super().__init__(settings, [f"s{each}" for each in range(_symbols(settings, self.longest))])

    def sample(self, rng: np.random.Generator, count: int) -> Samples:
        symbols, at = self.vocab_size - 1, np.arange(self.length)[None]
        period = rng.integers(self.shortest, self.longest + 1, (count, 1))
        tokens = 1 + np.take_along_axis(_distinct(rng, count, self.longest, symbols), at % period, axis=1)
        repeats = np.where(at >= self.shortest, 1 / np.maximum(self.longest - at + 1, 1), 0)
        chance = np.select(
            [at < period, at == period], [(1 - repeats) / np.maximum(symbols - at, 1), repeats], 1
        )
        return Samples(tokens, at > period, -np.log2(chance))


class Copying(Task):
    """A fixed source in which a symbol depends on the two before it, mixed with copying.

    A symbol that has come before is mostly followed by what last followed it, which takes an induction head.
    No token is certain, so the effects of ablations do not vanish once the task is learned.
    """

    COPIED = 0.9  # the chance of a copy, where there is something to copy

    def __init__(self, settings: DataSettings) -> None:
        super().__init__(settings, [f"s{each}" for each in range(_symbols(settings, 4))])
        # Logits of the next symbol, by the last token and by the one before it.
        self._logits = np.random.default_rng(0).normal(size=(2, self.vocab_size, self.vocab_size - 1))

    def sample(self, rng: np.random.Generator, count: int) -> Samples:
        rows, tokens = np.arange(count), np.zeros((count, 2 + self.length), int)  # after two BOS
        followers = np.zeros((count, self.vocab_size), int)  # what last followed each symbol, or 0
        copied, bits = np.zeros((count, self.length), bool), np.zeros((count, self.length))
        for at, draws in enumerate(rng.random((self.length, count, 1))):
            last = tokens[:, at + 1]
            follower = followers[rows, last]
            chances = softmax(self._logits[0, last] + self._logits[1, tokens[:, at]], axis=1)
            copies = np.flatnonzero(follower)
            chances[copies] *= 1 - self.COPIED
            chances[copies, follower[copies] - 1] += self.COPIED
            symbols = (chances[:, :-1].cumsum(1) <= draws).sum(1)
            tokens[:, at + 2] = followers[rows, last] = symbols + 1
            copied[:, at], bits[:, at] = symbols + 1 == follower, -np.log2(chances[rows, symbols])
        return Samples(tokens[:, 2:], copied, bits)


class Recall(Task):
    """Multi-query associative recall: pairs of a key and a value, then random keys, each with its value."""

    def __init__(self, settings: DataSettings) -> None:
        self.pairs = settings.pairs or settings.length // 8 + 1
        self.difficulty = {"pairs": self.pairs}
        if settings.pairs and (isinstance(self.pairs, list) or 2 * self.pairs + 2 > settings.length):
            raise HeadwiseError("data: the recall task needs one number of pairs, below half its length")
        symbols = _symbols(settings, 2 * self.pairs)
        self.keys, self.values = symbols // 2, symbols - symbols // 2
        super().__init__(
            settings, [f"k{each}" for each in range(self.keys)] + [f"v{each}" for each in range(self.values)]
        )

    def sample(self, rng: np.random.Generator, count: int) -> Samples:
        queries = -(-self.length // 2) - self.pairs
        keys = 1 + _distinct(rng, count, self.pairs, self.keys)
        values = 1 + self.keys + rng.integers(self.values, size=keys.shape)
        order = np.hstack(
            [np.tile(np.arange(self.pairs), (count, 1)), rng.integers(self.pairs, size=(count, queries))]
        )
        tokens = np.stack([np.take_along_axis(each, order, axis=1) for each in (keys, values)], axis=-1)
        choices = [[self.keys - pair, self.values] for pair in range(self.pairs)]
        choices += [[self.pairs, 1]] * queries
        bits = np.tile(np.log2(choices).ravel()[: self.length], (count, 1))
        return Samples(tokens.reshape(count, -1)[:, : self.length], bits == 0, bits)
