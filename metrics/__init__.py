"""Measures: arrays in, arrays out. Everything is in bits."""

from .ablations import Ablation, each_unit_and_all
from .redundancy import redundancy_score, redundancy_transition
from .sweep import ablation_sweep

__all__ = ["Ablation", "ablation_sweep", "each_unit_and_all", "redundancy_score", "redundancy_transition"]
