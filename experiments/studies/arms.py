"""A definition's arms, crossed with its factors, and the comparisons between them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import combinations, product
from typing import NamedTuple

import numpy as np

from ...models.errors import HeadwiseError, naming
from ..inputs.configs import merged, validated
from ..training.settings import TrainConfig
from .definition import ArmSettings, Level, StudyConfig, overlaid

_MOST_ARMS = 1000


@dataclass(frozen=True)
class Arm:
    name: str
    kind: str  # its name without a ladder's size
    size: str  # its level in a ladder, if there is one
    group: str  # the thing that it varies
    levels: Mapping[str, str]  # by factor
    plan: TrainConfig  # the study's `model`, `data` and `training`, with its changes
    changes_data: bool
    rates: Sequence[float]  # among which its search starts
    draws: Sequence[int]
    adjust: str | None
    against: Sequence[str]  # kinds of arm
    kv_ratio: int | None
    same_loss_as: str | None

    def seed(self, seed: int) -> int:
        """Returns the seed of the first weights and the data's order, for one of the study's seeds."""
        return int(np.random.SeedSequence([seed, *self.draws]).generate_state(1)[0]) if self.draws else seed


class Comparison(NamedTuple):
    arm: str
    against: str
    weights: Mapping[str, float]  # by arm
    has_same_loss: bool = False  # by design, so that loss is not tested


def expand_arms(plan: StudyConfig) -> list[Arm]:
    """Returns the arms, crossed with the factors. The first is the baseline."""
    given = plan.arms or {"": ArmSettings()}
    count = len(given) * math.prod(map(len, plan.factors.values()))
    if not 2 <= count <= _MOST_ARMS:
        raise HeadwiseError(
            f"a study needs 2 to {_MOST_ARMS:,} arms, from [arms] or [factors], not {count:,}"
        )
    arms: list[Arm] = []
    cells = product(*(levels.items() for levels in plan.factors.values()))
    for (label, arm), cell in product(given.items(), cells):
        if unknown := [each for each in arm.against or () if each not in given or each == label]:
            raise HeadwiseError(f"arms.{label}.against: {unknown[0]!r:.60} is not one of the other arms")
        if arm.same_loss_as is not None:
            _check_control(label, arm, plan)
        names, parts = [name for name, _ in cell], [arm, *(level for _, level in cell)]
        levels = dict(zip(plan.factors, names, strict=True))
        size = levels[plan.ladder.factor] if plan.ladder else ""
        within = [
            level for factor, level in levels.items() if not plan.ladder or factor != plan.ladder.factor
        ]
        name, kind = ("/".join(filter(None, [label, *each])) for each in (names, within))
        if arm.against is not None:
            against = ["/".join([each, *within]) for each in arm.against]
        elif len(given) > 1 and (plan.ladder or not arm.adjust):  # the first arm at the same levels
            against = [
                "/".join([each, *within])
                for each in list(given)[:1]
                if each != label and not arm.same_loss_as
            ]
        else:  # the baseline, to which any `adjust` matches it
            against = [each.kind for each in arms[:1] if each.kind != kind]
        with naming(f"arm {name}"):
            own, rates = _changed(plan, parts)
        arms.append(
            Arm(
                name=name,
                kind=kind,
                size=size,
                group=size or arm.group,
                levels=levels,
                plan=own,
                changes_data=any(part.data.keys() - {"tests"} for part in parts),
                rates=rates,
                draws=[part.draws for part in parts if part.draws],
                adjust=next((part.adjust for part in reversed(parts) if part.adjust), None),
                against=against,
                kv_ratio=arm.kv_ratio,
                same_loss_as=arm.same_loss_as,
            )
        )
    arms.sort(key=lambda arm: arm.same_loss_as is not None)  # controls are made from the others' runs
    if len({arm.name.casefold() for arm in arms}) < len(arms):
        raise HeadwiseError("two arms have names that differ only in case; rename one")
    return arms


def _changed(plan: StudyConfig, parts: Sequence[Level]) -> tuple[TrainConfig, list[float]]:
    """Returns the study's tables after the changes of each part in turn, and the learning rates to try."""
    shared = {table: plan.given(table) for table in ("data", "training")}
    changes = ({"data": part.data, "training": part.training} for part in parts)
    tables = reduce(overlaid, changes, shared | {"learning_rates": plan.learning_rates})
    rates = tables.pop("learning_rates", [])
    rates = next((part.learning_rates for part in reversed(parts) if part.learning_rates), rates)
    own = validated(
        TrainConfig, tables | {"model": reduce(merged, (part.model for part in parts), plan.model)}, ""
    )
    return own, rates if rates and own.training.steps else [own.training.learning_rate]


def _check_control(label: str, arm: ArmSettings, plan: StudyConfig) -> None:
    baseline, *others = plan.arms
    matched = [name for name in others if plan.arms[name].same_loss_as is None]
    if label == baseline:
        raise HeadwiseError(f"arms.{label}: the first arm is the baseline, and cannot have same_loss_as")
    if arm.same_loss_as not in matched:
        raise HeadwiseError(
            f"arms.{label}.same_loss_as: {arm.same_loss_as!r:.60} must name an arm other than the baseline "
            "and such controls"
        )
    if plan.factors:
        raise HeadwiseError(f"arms.{label}: same_loss_as cannot go with [factors]; write the arms out")
    if changed := [key for key in Level.model_fields if getattr(arm, key)]:
        raise HeadwiseError(
            f"arms.{label}: with same_loss_as it is the baseline with noise, so it cannot set {changed[0]}"
        )


def comparisons(arms: Sequence[Arm], ladder: str | None = None) -> list[Comparison]:
    """Returns each arm against its controls, and any main effects and two-way interactions.

    If a factor is the `ladder`, they are those of any one size, between kinds of arm.
    """
    arms = [
        replace(
            arm, name=arm.kind, levels={name: level for name, level in arm.levels.items() if name != ladder}
        )
        for arm in arms
        if arm.size == arms[0].size
    ]
    pairs = [Comparison(arm.name, other, {arm.name: 1, other: -1}) for arm in arms for other in arm.against]
    pairs += [
        Comparison(arm.same_loss_as, arm.name, {arm.same_loss_as: 1, arm.name: -1}, has_same_loss=True)
        for arm in arms
        if arm.same_loss_as and not any(each.weights.keys() == {arm.name, arm.same_loss_as} for each in pairs)
    ]
    first = arms[0].levels
    if len(first) == 1 and len({arm.levels[name] for arm in arms for name in first}) == len(arms):
        return pairs
    return [*pairs, *_effects(arms, 1), *_effects(arms, 2)]


def _effects(arms: Sequence[Arm], order: int) -> Iterator[Comparison]:
    first = arms[0].levels
    for factors in combinations(first, order):
        others = (
            dict.fromkeys(arm.levels[name] for arm in arms if arm.levels[name] != first[name])
            for name in factors
        )
        for levels in product(*others):
            chosen = dict(zip(factors, levels, strict=True))
            signs = {
                arm.name: math.prod(
                    (arm.levels[name] == level) - (arm.levels[name] == first[name])
                    for name, level in chosen.items()
                )
                for arm in arms
            }
            cell = sum(map(abs, signs.values())) / 2**order
            name = " × ".join(f"{factor}: {level}" for factor, level in chosen.items())
            against = f"{factors[0]}: {first[factors[0]]}" if order == 1 else "no interaction"
            yield Comparison(name, against, {arm: sign / cell for arm, sign in signs.items() if sign})
