"""From a study's definition to each arm's architecture, data and settings. It does no long work."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np

from ...models.budget import Budget, count_budget, match_budget
from ...models.config import ModelConfig
from ...models.errors import HeadwiseError
from ..inputs.configs import naming, validated
from ..inputs.lists import parse_choice
from ..runs.identity import digest
from ..runs.subject import Subject
from ..training.architecture import read_architecture, ready_to_train
from ..training.data.base import Data
from ..training.data.sources import open_data
from ..training.data.text import Text
from ..training.fitted_start import FittedStart, fitted_start
from ..training.settings import DataSettings, TrainConfig, TrainingSettings
from ..training.unused import refuse_unused, unused_keys
from .arms import Arm
from .controls import check_control
from .definition import StudyConfig, overlaid


@dataclass(frozen=True)
class Design:
    """What all of one arm's runs share."""

    arm: Arm
    config: ModelConfig
    settings: TrainingSettings
    data: Data
    target_accuracy: float
    rates: Sequence[float]
    fitted: FittedStart | None
    held_out_source: tuple[str, ...]  # the files whose text, or the end of it, is scored
    given: Mapping[str, Any]  # its tables `model`, `data` and `training`, without defaults
    unused: Mapping[str, str]  # the keys that would do nothing in it, with the reasons

    @property
    def is_trained(self) -> bool:
        """Whether its runs take steps, and leave a model and a curve."""
        return self.settings.steps > 0 and self.arm.same_loss_as is None

    def seed(self, seed: int) -> int:
        """Returns the seed of the first weights and the data's order, for one of the study's seeds."""
        if not self.arm.draws:
            return seed
        return int(np.random.SeedSequence([seed, *self.arm.draws]).generate_state(1)[0])


class DataShelf:
    """Opens each of a study's data once. `shared` is that of its `[data]` table."""

    def __init__(self, plan: StudyConfig, base: Path, start: Subject | None) -> None:
        self._base, self._start = base, start
        self.shared = open_data(plan.data, base, start, plan.training.steps)
        self.shared_identity = self.shared.identity()
        self._opened: dict[str, Data] = {}
        self._vocab_size = self.shared.vocab_size

    def of_arm(self, arm: Arm, settings: DataSettings, steps: int) -> Data:
        changes = [each["data"] for each in arm.changes if each["data"]]
        if not changes:
            return self.shared
        data = open_data(settings, self._base, self._start, steps)
        tokens = [data.identity(), data.vocab_size]
        if isinstance(data, Text) and isinstance(self.shared, Text):  # no tokenizer may see a test split
            tokens += [data.tokenizer_end] * (data.tokenizer_end != self.shared.tokenizer_end)
        if isinstance(data, Text) and tokens != [self.shared_identity, self._vocab_size]:
            data.stored_in = f"data/{digest(tokens)[:12]}"
        return self._opened.setdefault(digest([tokens, repr(settings.recorded())]), data)


def read_designs(
    plan: StudyConfig, arms: Sequence[Arm], shelf: DataShelf, start: Subject | None
) -> dict[str, Design]:
    parse_choice(plan.budget, "budget", Budget._fields)
    designs: dict[str, Design] = {}
    for arm in arms:
        baseline = designs.get(arms[0].name)
        with naming(f"arm {arm.name}"):
            if baseline and arm.same_loss_as:
                check_control(baseline.config)
                design = replace(baseline, arm=arm)
            else:
                design = _design(plan, arm, shelf, start, baseline)
        designs[arm.name] = design
        if arm.kv_ratio not in (None, design.config.kv_ratio):
            raise HeadwiseError(
                f"arm {arm.name} would have a KV ratio of {design.config.kv_ratio}; give [arms] of your own"
            )
    for arm in arms:
        if arm.same_loss_as and designs[arm.same_loss_as].data is not designs[arm.name].data:
            raise HeadwiseError(f"arm {arm.name}: {arm.same_loss_as} has other data than the baseline")
    return designs


def refuse_unused_keys(designs: Collection[Design], tables: Collection[str]) -> None:
    """Refuses a key in one of the `tables` that does nothing in any of the arms that have it."""
    for key in dict.fromkeys(key for design in designs for key in design.unused):
        table, _, name = key.partition(".")
        having = [design for design in designs if name in design.given[table]]
        if table in tables and having and all(key in design.unused for design in having):
            with naming(f"arm {having[0].arm.name}"):
                refuse_unused(having[0].given, {key: having[0].unused[key]})


def _given(section: DataSettings | TrainingSettings) -> dict[str, Any]:
    return {name: getattr(section, name) for name in section.model_fields_set}


def _design(
    plan: StudyConfig, arm: Arm, shelf: DataShelf, start: Subject | None, baseline: Design | None
) -> Design:
    if any(arm.model.get(key) != plan.model.get(key) for key in ("from", "revision")):
        raise HeadwiseError("all arms must start from the same MODEL; name it under [model]")
    shared = {
        "data": _given(plan.data),
        "training": _given(plan.training),
        "learning_rates": plan.learning_rates,
    }
    changed = reduce(overlaid, arm.changes, shared)
    searched = arm.learning_rates or changed.pop("learning_rates", [])
    own = validated(TrainConfig, {key: changed[key] for key in ("data", "training")}, "")
    settings, data = own.training, shelf.of_arm(arm, own.data, own.training.steps)
    config = read_architecture(arm.model, data, start)
    if arm.adjust and start:
        raise HeadwiseError("a trained model's sizes cannot be adjusted")
    if arm.adjust and baseline:
        target = getattr(count_budget(baseline.config, baseline.data.length), plan.budget)
        config = match_budget(config, target, measure=plan.budget, adjust=arm.adjust, length=data.length)
    if settings.has_own_rate and len(set(searched)) > 1:
        raise HeadwiseError(
            "this optimiser has its learning rate built in, so there is none to search; give a function of "
            "the rate, such as optax.lion"
        )
    rates = searched if searched and settings.steps else [settings.learning_rate]
    config = ready_to_train(config, settings, data.length, start)
    fitted = fitted_start(arm.model, config, data, start)
    source = tuple(map(str, own.data.held_out or own.data.files))
    given, unused = (
        changed | {"model": arm.model},
        unused_keys(own.model_copy(update={"model": arm.model}), config, start),
    )
    return Design(arm, config, settings, data, own.data.target_accuracy, rates, fitted, source, given, unused)
