"""The table `[classifiers]`, which adds the gating paper's classifiers to a study, and their arms."""

from collections.abc import Iterator, Mapping
from itertools import product
from typing import Annotated, NamedTuple

import numpy as np
import pandas as pd
from pydantic import Field

from ....metrics.statistics.settling import MOST_SEEDS
from ...inputs.configs import Section
from ...studies.definition import StudyConfig
from ...training.settings import Count, Fraction, Rate


class ClassifierSettings(Section):
    seeds: Annotated[int, Field(ge=2, le=MOST_SEEDS)] = 10
    steps: Count = 800
    batch: Annotated[int, Field(ge=1, le=2**16)] = 64
    width: Annotated[int, Field(ge=4, le=4096, multiple_of=4)] = 64
    strengths: list[Fraction] = Field(default=[0.25, 0.5, 0.75])  # beside 0 and 1
    depths: Annotated[list[Annotated[int, Field(ge=1, le=64)]], Field(min_length=1)] = Field(
        default=[1, 2, 4]
    )
    learning_rates: Annotated[list[Rate], Field(min_length=1)] = Field(default=[0.003, 0.01, 0.03])


class WithClassifiers(StudyConfig):
    classifiers: ClassifierSettings | None = None


class ClassifierDesign(NamedTuple):
    strength: float | None  # None: there is no gate
    wider: bool = False  # by as many parameters as a gate has
    nonlinear: bool = False  # SiLU where the gate would be
    residual_layers: int = 0  # 0: one layer, and no residual stream

    @property
    def switches(self) -> np.ndarray:
        """What arms of one shape differ in, as data, so that they share a compilation."""
        return np.array([self.strength or 0, self.nonlinear, self.residual_layers > 0], "f")


TASKS = ("curved", "linear")
CONTROLS = {
    "ungated-wider": ClassifierDesign(None, wider=True),
    "ungated-nonlinear": ClassifierDesign(None, nonlinear=True),
}


class ClassifierArm(NamedTuple):
    part: str  # a task, or "depth" for the residual stacks
    kind: str  # "alpha" for a gate of some strength, a control's name, or for a stack "gated" or "ungated"
    design: ClassifierDesign

    @property
    def name(self) -> str:
        """Such as `curved/alpha-0.5`, `linear/ungated-wider` or `depth/gated-4`."""
        level = self.design.strength if self.kind == "alpha" else self.design.residual_layers or None
        return f"{self.part}/{self.kind}" + ("" if level is None else f"-{level:g}")


def classifier_arms(plan: ClassifierSettings) -> dict[str, ClassifierArm]:
    designs = [
        *(("alpha", ClassifierDesign(each)) for each in sorted({0.0, 1.0, *plan.strengths})),
        *CONTROLS.items(),
    ]
    arms = [ClassifierArm(task, kind, design) for kind, design in designs for task in TASKS]
    for depth, (kind, strength) in product(sorted(set(plan.depths)), (("ungated", None), ("gated", 1.0))):
        arms.append(ClassifierArm("depth", kind, ClassifierDesign(strength, residual_layers=depth)))
    return {arm.name: arm for arm in arms}


def arm_rows(table: pd.DataFrame, arms: Mapping[str, ClassifierArm], part: str, kind: str) -> pd.DataFrame:
    """Returns the rows of the arms of one part and kind, with their `strength` and `layers`."""
    rows = table[table.arm.isin([name for name, arm in arms.items() if (arm.part, arm.kind) == (part, kind)])]
    designs = [arms[name].design for name in rows.arm]
    return rows.assign(
        strength=[each.strength or 0 for each in designs], layers=[each.residual_layers for each in designs]
    )


def compared(arms: Mapping[str, ClassifierArm]) -> Iterator[tuple[str, str]]:
    """Yields each gate against none, the full gate against each control, and each stack against its twin."""
    for task in TASKS:
        weakest, *gates = (name for name, arm in arms.items() if (arm.part, arm.kind) == (task, "alpha"))
        yield from ((gate, weakest) for gate in gates)
        yield from ((gates[-1], f"{task}/{control}") for control in CONTROLS)
    yield from (
        (name, arm._replace(kind="ungated").name) for name, arm in arms.items() if arm.kind == "gated"
    )
