"""The tables of a training config. docs/training.md explains each key."""

import os
from collections.abc import Collection
from dataclasses import fields
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field, StringConstraints, model_validator

from ...models.config import ModelConfig
from ...models.errors import HeadwiseError
from ...models.own_code import Own
from ..inputs.configs import Section
from ..report.wording import listed
from .optax_names import OPTAX_OPTIMISERS, arguments_of, defaults_of

Count = Annotated[int, Field(ge=1, le=10**8)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Rate = Annotated[float, Field(gt=0)]
Weight = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]
Strings = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
Name = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.+=-]{0,39}$")]  # of a folder too

LABELLED_TASKS = ("mqar", "selective-copying", "parity", "permutations")
TASKS = ("induction", "copying", "recall", "grammar", *LABELLED_TASKS)
# By key: the tasks whose difficulty it sets.
DIFFICULTIES = {"pairs": ("mqar", "recall"), "copied": ("selective-copying",), "degree": ("permutations",)}
BUILT_IN_OPTIMISERS = ("adamw", "muon")
OPTIMISERS = (*BUILT_IN_OPTIMISERS, *sorted(OPTAX_OPTIMISERS.keys() - BUILT_IN_OPTIMISERS))
# A run's record has the inputs by their content, and neither the target nor a test changes a model.
UNRECORDED_DATA = {"files", "tokens", "held_out", "tokenizer", "encoding", "target_accuracy", "tests"}


def _name_or_code(value: Any) -> Any:
    if not isinstance(value, str | Own):
        raise HeadwiseError(f"input should be a name or a function, not {value!r:.40}")
    return value


def _token_sources(value: Any) -> list[Any]:
    sources = value if isinstance(value, list) else [value]
    for each in sources:
        if not isinstance(each, str | os.PathLike | np.ndarray):
            raise HeadwiseError(f"input should be a file's name or a NumPy array, not {each!r:.40}")
    return sources


def _counts(value: Any) -> int | list[int]:
    counts = value if isinstance(value, list) else [value]
    if not counts or any(type(each) is not int or not 0 < each <= 2**20 for each in counts):
        raise HeadwiseError(f"input should be a whole number from 1, or a list of them, not {value!r:.40}")
    return value


NameOrCode = Annotated[Any, BeforeValidator(_name_or_code)]  # `with_own_code` has checked the names
TokenSources = Annotated[list[Any], BeforeValidator(_token_sources)]


Sequences = Annotated[int, Field(ge=1, le=2**20)]


class TestSettings(Section):
    """The keys of one of `data.tests` that are not the task's."""

    samples: Sequences | None = None
    score_from: Annotated[int, Field(ge=0)] = 0


class DataSettings(Section):
    task: NameOrCode | None = None
    files: Strings = Field(default_factory=list)
    encoding: str | None = None
    tokens: TokenSources = Field(default_factory=list)
    held_out: TokenSources = Field(default_factory=list)
    test_share: Annotated[float, Field(gt=0, lt=1)] | None = None
    strict_split: bool = True  # false in older stored runs, which go on with the data that they began with
    token_type: Literal["uint8", "uint16", "uint32", "int32", "int64"] = "uint16"
    tokenizer: str | None = None
    vocab_size: Annotated[int, Field(ge=2, le=2**22)] | None = None
    length: Annotated[int, Field(ge=2, le=2**20)] = 64
    pairs: Annotated[Any, AfterValidator(_counts)] | None = None
    copied: Count | None = None
    degree: Annotated[int, Field(ge=2, le=6)] | None = None
    tests: Annotated[dict[Name, dict[str, Any]], Field(max_length=100)] = Field(default_factory=dict)
    samples: Sequences = 256
    loss_on: Literal["all", "scored"] | None = None
    target_accuracy: Fraction = 0.9

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        is_text = bool(self.files or (self.held_out and not self.tokens))
        if (self.task is not None) + bool(self.tokens) + is_text != 1:
            raise HeadwiseError(
                f"give either a task ({', '.join(TASKS)} or your own), files of text, or tokens"
            )
        if self.tokenizer and (self.task or self.vocab_size):
            raise HeadwiseError("a given tokenizer goes with neither task nor vocab_size")
        if is_text and any(isinstance(each, np.ndarray) for each in self.held_out):
            raise HeadwiseError("held_out is an array of tokens; give the training data as tokens too")
        if self.encoding and not is_text:
            raise HeadwiseError("only files of text have an encoding; leave encoding out")
        if self.test_share and (self.task or self.held_out):
            raise HeadwiseError(
                "test_share holds out some training data; it goes with neither task nor held_out"
            )
        if self.loss_on == "scored" and self.task is None:
            raise HeadwiseError("only a task has scored tokens; leave loss_on out")
        return self

    @model_validator(mode="after")
    def _keys_fit_the_task(self) -> Self:
        for key, tasks in DIFFICULTIES.items():
            if getattr(self, key) is not None and self.task not in tasks:
                raise HeadwiseError(f"{key} is a key of {listed(tasks)} alone; leave it out")
        if self.loss_on == "all" and self.task in LABELLED_TASKS:
            raise HeadwiseError(f"{self.task} is trained on its labels alone; leave loss_on out")
        if self.tests and self.task is None:
            raise HeadwiseError("only a task has tests at other lengths and difficulties; leave tests out")
        return self

    def recorded(self) -> dict[str, Any]:
        """Returns what a run's options hold."""
        return self.model_dump(exclude=UNRECORDED_DATA)


class TrainingSettings(Section):
    steps: Annotated[int, Field(ge=0, le=10**8)] = 1000
    batch: Count = 16
    accumulate: Count = 1
    learning_rate: Rate = 3e-3
    warmup: Decay = 0.05
    final_rate: Fraction = 0.1
    schedule: Literal["cosine", "wsd"] = "cosine"
    decay_share: Annotated[float, Field(gt=0, le=1)] = 0.2
    beta1: Decay = 0.9
    beta2: Decay = 0.95
    momentum: Decay | None = None
    weight_decay: Weight = 0.1
    clip: Rate = 1.0
    balance_loss: Weight = 0.01
    z_loss: Weight = 0.001
    choice_bias_rate: Weight = 0.001
    distil: Fraction = 0.0
    optimiser: NameOrCode = "adamw"
    initialisation: Literal["scaled", "fixed"] = "scaled"
    parametrisation: Literal["standard", "completep"] = "standard"
    base_width: Count = 64
    base_layers: Count = 2
    mixed_precision: bool = False
    rematerialise: bool = False
    shard_state: bool = False
    evaluate_every: Count | None = None
    checkpoint_every: Count | None = None
    measure_every: Count | None = None
    keep_every: Count | None = None

    @model_validator(mode="after")
    def _rules_fit_the_optimiser(self) -> Self:
        if self.parametrisation == "completep" and not self.has_built_in_optimiser:
            raise HeadwiseError(
                "CompleteP has rules for AdamW and Muon; they cannot go with another optimiser"
            )
        if str(self.optimiser).startswith("schedule_free") and not isinstance(self.optimiser, Own):
            raise HeadwiseError(
                f"{self.optimiser} trains other weights than those that should be measured; choose another"
            )
        for key, reason in self.unused_by_optimiser().items():
            if key in self.model_fields_set:
                raise HeadwiseError(f"{key} would do nothing, since {reason}; leave {key} out")
        if self.schedule == "wsd" and self.warmup + self.decay_share > 1:
            raise HeadwiseError("warmup and decay_share add up to more than all steps; lower one")
        if self.optimiser in OPTAX_OPTIMISERS and not self.has_built_in_optimiser:
            defaults = defaults_of(str(self.optimiser))  # so that a run's record has the values in use
            for key in defaults.keys() - self.model_fields_set:
                object.__setattr__(self, key, defaults[key])
        return self

    def unused_by_optimiser(self) -> dict[str, str]:
        """Returns the keys that the optimiser does not read, each with the reason."""
        keys, name = ["beta1", "beta2", "weight_decay", "momentum"], self.optimiser
        if isinstance(name, Own):
            unused = dict.fromkeys(keys, "an optimiser of your own takes its settings from your code")
        else:
            taken = keys if name == "muon" else arguments_of(name)
            unused = {key: f"{name} has no such setting" for key in keys if key not in taken}
        for key in ("learning_rate", "warmup", "final_rate", "schedule") if self.has_own_rate else ():
            unused[key] = "a ready-made optimiser keeps its own rate, unlike a function such as optax.lion"
        return unused

    def __hash__(self) -> int:
        return hash(tuple(vars(self).values()))

    def recorded(self) -> dict[str, Any]:
        """Returns what a run's options hold. Like the mesh, `shard_state` changes no result."""
        return self.model_dump(exclude={"shard_state"})

    @property
    def has_built_in_optimiser(self) -> bool:
        return self.optimiser in BUILT_IN_OPTIMISERS

    @property
    def has_own_rate(self) -> bool:
        """Whether the optimiser came ready made, so that the rate and its schedule are not headwise's."""
        return isinstance(self.optimiser, Own) and not callable(self.optimiser.value)

    @property
    def sequences(self) -> int:
        """The number of sequences in one step."""
        return self.batch * self.accumulate


class SectionOfTables(Section):
    """A section with the tables `model`, `data` and `training`."""

    @classmethod
    def refuse_misplaced(cls, unknown: Collection[str]) -> None:
        tables = {
            "data": DataSettings.model_fields,
            "training": TrainingSettings.model_fields,
            "model": [each.name for each in fields(ModelConfig)],
        }
        for key in unknown:
            for table, keys in tables.items():
                if key in keys:
                    raise HeadwiseError(f"unknown key {key!r}; did you mean '{table}.{key}'?")


class TrainConfig(SectionOfTables):
    seed: Seed = 0
    model: dict[str, Any] = Field(default_factory=dict)
    data: DataSettings
    training: TrainingSettings = TrainingSettings()
    measures: list[NameOrCode] = Field(default_factory=list)
    ablate_layer: Annotated[int, Field(ge=0)] = 0
    minimal_pairs: str | None = None

    def given(self, table: str) -> dict[str, Any]:
        """Returns what the config has in `model`, `data` or `training`, without defaults."""
        if isinstance(section := getattr(self, table), dict):
            return section
        return {name: getattr(section, name) for name in section.model_fields_set}
