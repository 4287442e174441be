"""Measures: arrays in, arrays out. Everything is in bits."""

from .ablations import Ablation, each_unit_and_all
from .choices import chosen_experts
from .redundancy import redundancy_score, redundancy_transition
from .routing import routing_measures
from .surprisal import token_surprisals
from .sweep import ablation_sweep

__all__ = [
    "Ablation",
    "ablation_sweep",
    "chosen_experts",
    "each_unit_and_all",
    "redundancy_score",
    "redundancy_transition",
    "routing_measures",
    "token_surprisals",
]
