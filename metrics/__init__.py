"""Measures: arrays in, arrays out. Everything is in bits."""

from .ablations import Ablation, each_unit_and_all
from .choices import chosen_experts
from .curvature import curvature_proxy, fisher_rao_metric, gaussian_curvature, sectional_curvature
from .prefixes import shared_prefixes
from .redundancy import redundancy_score, redundancy_transition
from .routing import routing_measures
from .slices import slice_curvature
from .surprisal import token_surprisals
from .sweep import ablation_sweep, sweep_metric

__all__ = [
    "Ablation",
    "ablation_sweep",
    "chosen_experts",
    "curvature_proxy",
    "each_unit_and_all",
    "fisher_rao_metric",
    "gaussian_curvature",
    "redundancy_score",
    "redundancy_transition",
    "routing_measures",
    "sectional_curvature",
    "shared_prefixes",
    "slice_curvature",
    "sweep_metric",
    "token_surprisals",
]
