"""What training needs from its data, be that a synthetic task or text."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import tokenizers
from jaxtyping import Bool, Float, Int

from ...models.config import ModelConfig
from ...weights.tokenizer import Tokenizer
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
        """Whatever decides the tokens beside the config."""

    @abstractmethod
    def prepare(self, job: Job) -> None: ...

    @abstractmethod
    def backend(self) -> tokenizers.Tokenizer: ...

    @abstractmethod
    def batch(self, seed: int, step: int, size: int) -> Int[np.ndarray, "sequence position"]:
        """Depends on nothing else, so that a run resumes exactly and arms share their data order."""

    @abstractmethod
    def held_out(self, split: Split) -> Samples: ...

    def tokenizer(self, config: ModelConfig) -> Tokenizer:
        """The tokenizer of a model that is trained on this data."""
        return Tokenizer(self.backend(), config, bos=self.bos)

    def describe(self, job: Job, config: ModelConfig) -> None:
        """Names the BOS token in the job's record, with any notes on the tokenizer."""
        job.describe_tokenizer(self.tokenizer(config))

    def files(self) -> list[Path]:
        """The user's files that it reads."""
        return []

    def openings(self, count: int, length: int) -> Int[np.ndarray, "text position"]:
        """The beginnings of held-out texts, for measures by length."""
        return self.held_out("test").tokens[:count, :length]

    def classes(self) -> Int[np.ndarray, " vocab"]:
        """A prediction is right if it is in the class of the true token."""
        return np.arange(self.vocab_size)

    def epochs(self, sequences: int) -> float:
        """Empty for an endless source."""
        return np.nan

    def samples(self) -> dict[str, str]:
        """Files for the model's folder, on which commands then analyse it."""
        return {}
