"""Garden-path stimuli in each of their layouts, and human effects to compare a model with."""

from .human import HumanEffects, read_human_effects
from .judging import judge
from .reading import read_stimuli
from .records import Sentence, Stimuli

__all__ = ["HumanEffects", "Sentence", "Stimuli", "judge", "read_human_effects", "read_stimuli"]
