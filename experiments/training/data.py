"""What training needs from its data, be that a synthetic task or text."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import tokenizers
from jaxtyping import Bool, Float, Int

from ...models.config import ModelConfig
from ...weights.tokenizer import Tokenizer
from ..analyses.corpus import Corpus
from ..runs.job import Job

# The learning rate is chosen on one split, and results come from the other.
Split = Literal["validation", "test"]


class Samples(NamedTuple):
    """Sequences without their BOS."""

    tokens: Int[np.ndarray, "sequence position"]
    scored: Bool[np.ndarray, "sequence position"]  # the tokens that count towards accuracy
    optimal: Float[np.ndarray, "sequence position"] | None = None  # the true source's surprisal, in bits


class Data(ABC):
    """The attributes are known at once. The methods may be called after `prepare`."""

    name: str
    length: int
    vocab_size: int
    bos: int = 0
    eos: int = 0

    @abstractmethod
    def identity(self) -> object:
        """Returns whatever decides the tokens, apart from the config."""

    @abstractmethod
    def backend(self) -> tokenizers.Tokenizer: ...

    @abstractmethod
    def batch(self, seed: int, step: int, size: int) -> Int[np.ndarray, "sequence position"]:
        """Depends only on its arguments, so that a run resumes exactly and arms share their data order."""

    @abstractmethod
    def held_out(self, split: Split) -> Samples: ...

    def tokenizer(self, config: ModelConfig) -> Tokenizer:
        """Returns the tokenizer of a model that is trained on this data."""
        return Tokenizer(self.backend(), config, bos=self.bos)

    def prepare(self, job: Job, config: ModelConfig) -> None:
        """Makes the data ready, and describes its tokenizer in the job's record."""
        job.describe_tokenizer(self.tokenizer(config))

    def files(self) -> list[Path]:
        """Returns the user's files that it reads."""
        return []

    def openings(self, count: int, length: int) -> Int[np.ndarray, "text position"]:
        """Returns the beginnings of held-out texts, for measures by length."""
        return self.held_out("test").tokens[:count, :length]

    def corpus(self, config: ModelConfig, count: int, length: int) -> Corpus:
        """Returns the `openings` as a measure takes them, for every length up to `length`."""
        tokens = self.openings(count, length).tolist()
        lengths, order = list(range(1, length + 1)), list(range(len(tokens)))
        return Corpus(self.tokenizer(config), tokens, list(map(len, tokens)), self.bos, lengths, order)

    def classes(self) -> Int[np.ndarray, " vocab"]:
        """Returns each token's class. A prediction is right if it is in the class of the true token."""
        return np.arange(self.vocab_size)

    def epochs(self, sequences: int) -> float:
        """Returns how many times `sequences` go through the data: NaN for an endless source."""
        return np.nan

    def samples(self) -> dict[str, str]:
        """Returns files of held-out samples for the model's folder, which commands read by default."""
        return {}
