"""Whether a model has learned its task. One that has not says nothing about its architecture."""

import math
from typing import NamedTuple

from ..report.wording import number
from .data.base import Data

_BELOW_FREQUENCIES = 0.95


class Competence(NamedTuple):
    """What a model must reach: an accuracy where the task has right answers, and otherwise a loss."""

    accuracy: float = -math.inf
    loss: float = math.inf

    @staticmethod
    def of(data: Data, target_accuracy: float) -> "Competence":
        if data.has_answers:
            return Competence(accuracy=target_accuracy)
        return Competence(loss=_BELOW_FREQUENCIES * data.frequency_loss())

    def is_met(self, loss: float, accuracy: float) -> bool:
        """A run that diverged has a loss of NaN, and has not learned."""
        return loss < self.loss and not accuracy < self.accuracy

    def __str__(self) -> str:
        if math.isfinite(self.accuracy):
            return f"an accuracy of {self.accuracy:.0%} on the scored tokens (data.target_accuracy)"
        return (
            f"a loss below {number(self.loss)} bits, which is 5% better than knowing how common each token is"
        )
