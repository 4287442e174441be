"""Garden-path stimuli in each of their layouts, and human effects to compare a model with."""

from .formulas import Prediction
from .human import HumanEffect, HumanEffects, read_human_effects
from .judging import Judgement, judge
from .reading import read_stimuli
from .records import Contrast, Pair, Sentence, Stimuli

__all__ = [
    "Contrast",
    "HumanEffect",
    "HumanEffects",
    "Judgement",
    "Pair",
    "Prediction",
    "Sentence",
    "Stimuli",
    "judge",
    "read_human_effects",
    "read_stimuli",
]
