"""The tables of a training config. docs/training.md explains each key."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from ...models.errors import HeadwiseError
from ..inputs.configs import Section

Count = Annotated[int, Field(ge=1, le=10**8)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Rate = Annotated[float, Field(gt=0)]
Weight = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]
Strings = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


class DataSettings(Section):
    task: Literal["induction", "recall", "grammar"] | None = None
    files: Strings = Field(default_factory=list)
    held_out: Strings = Field(default_factory=list)
    tokenizer: str | None = None
    vocab_size: Annotated[int, Field(ge=2, le=2**22)] | None = None
    length: Annotated[int, Field(ge=2, le=2**20)] = 64
    samples: Annotated[int, Field(ge=1, le=2**20)] = 256

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.task is None) == (not self.files and not self.held_out):
            raise HeadwiseError("give either a task (induction, recall or grammar) or files of text")
        if self.tokenizer and (self.task or self.vocab_size):
            raise HeadwiseError("a given tokenizer goes with neither task nor vocab_size")
        return self


class TrainingSettings(Section):
    steps: Annotated[int, Field(ge=0, le=10**8)] = 1000
    batch: Count = 16
    accumulate: Count = 1
    learning_rate: Rate = 3e-3
    warmup: Decay = 0.05
    final_rate: Fraction = 0.1
    beta1: Decay = 0.9
    beta2: Decay = 0.95
    weight_decay: Weight = 0.1
    clip: Rate = 1.0
    balance_loss: Weight = 0.01
    z_loss: Weight = 0.001
    mixed_precision: bool = False
    rematerialise: bool = False
    shard_state: bool = False
    evaluate_every: Count | None = None
    checkpoint_every: Count | None = None

    def __hash__(self) -> int:
        return hash(self.model_dump_json())

    @property
    def sequences(self) -> int:
        """The number of sequences in one step."""
        return self.batch * self.accumulate


class TrainConfig(Section):
    seed: Seed = 0
    model: dict[str, Any] = Field(default_factory=dict)
    data: DataSettings
    training: TrainingSettings = TrainingSettings()
