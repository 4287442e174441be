"""The table `[classifiers]`, which adds the gating paper's classifiers to a study, and their arms."""

from collections.abc import Iterator, Mapping
from typing import Annotated, NamedTuple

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


TASKS = ("curved", "linear")
# Without a gate: wider by as many parameters as one has; and with SiLU where it would be.
WIDER, NONLINEAR = CONTROLS = ("ungated-wider", "ungated-nonlinear")


class ClassifierArm(NamedTuple):
    part: str  # a task, or "depth" for the residual stacks
    kind: str  # "alpha" for a gate of some strength, a control's name, or for a stack "gated" or "ungated"
    strength: float = 0.0
    layers: int = 0  # of a stack. Other arms have one layer, and no residual stream

    @property
    def name(self) -> str:
        """Such as `curved/alpha-0.5`, `linear/ungated-wider` or `depth/gated-4`."""
        level = self.strength if self.kind == "alpha" else self.layers or None
        return f"{self.part}/{self.kind}" + ("" if level is None else f"-{level:g}")


def classifier_arms(plan: ClassifierSettings) -> dict[str, ClassifierArm]:
    strengths = sorted({0.0, 1.0, *plan.strengths})
    arms = [ClassifierArm(task, "alpha", strength) for strength in strengths for task in TASKS]
    arms += [ClassifierArm(task, control) for control in CONTROLS for task in TASKS]
    for depth in sorted(set(plan.depths)):
        arms += [ClassifierArm("depth", "ungated", 0.0, depth), ClassifierArm("depth", "gated", 1.0, depth)]
    return {arm.name: arm for arm in arms}


def arm_rows(table: pd.DataFrame, arms: Mapping[str, ClassifierArm], part: str, kind: str) -> pd.DataFrame:
    """Returns the rows of the arms of one part and kind, with their `strength` and `layers`."""
    described = pd.DataFrame(arms.values(), list(arms)).query("part == @part and kind == @kind")
    return table.join(described[["strength", "layers"]], on="arm", how="inner")


def compared(arms: Mapping[str, ClassifierArm]) -> Iterator[tuple[str, str]]:
    """Yields each gate against none, the full gate against each control, and each stack against its twin."""
    for task in TASKS:
        weakest, *gates = (name for name, arm in arms.items() if (arm.part, arm.kind) == (task, "alpha"))
        yield from ((gate, weakest) for gate in gates)
        yield from ((gates[-1], f"{task}/{control}") for control in CONTROLS)
    yield from (
        (name, arm._replace(kind="ungated").name) for name, arm in arms.items() if arm.kind == "gated"
    )
