"""Measures: arrays in, arrays out. Everything is in bits."""

from .ablations import Ablation, ablation_sweep, each_unit_and_all, sweep_metric
from .attribution import attributed_parts, direct_attribution
from .choices import chosen_experts
from .coalitions import coalition_sweep
from .cooperation import cooperation_ratio, cooperation_transition
from .curvature import curvature_proxy, fisher_rao_metric, gaussian_curvature, sectional_curvature
from .effects import intervention_sweep
from .engine.interventions import Intervention, OtherRun
from .generation import generate_tokens
from .head_scores import repeat_scores, text_scores
from .lens import Targeted, logit_lens
from .patching.estimates import estimated_patches
from .patching.exact import Patch, exact_patches
from .patching.pairs import PromptPair
from .patching.paths import Receiver
from .prefixes import shared_prefixes
from .redundancy import redundancy_score, redundancy_transition
from .routing import routing_measures
from .sentences import sentence_surprisals
from .slices import slice_curvature
from .surprisal import token_surprisals

__all__ = [
    "Ablation",
    "Intervention",
    "OtherRun",
    "Patch",
    "PromptPair",
    "Receiver",
    "Targeted",
    "ablation_sweep",
    "attributed_parts",
    "chosen_experts",
    "coalition_sweep",
    "cooperation_ratio",
    "cooperation_transition",
    "curvature_proxy",
    "direct_attribution",
    "each_unit_and_all",
    "estimated_patches",
    "exact_patches",
    "fisher_rao_metric",
    "gaussian_curvature",
    "generate_tokens",
    "intervention_sweep",
    "logit_lens",
    "redundancy_score",
    "redundancy_transition",
    "repeat_scores",
    "routing_measures",
    "sectional_curvature",
    "sentence_surprisals",
    "shared_prefixes",
    "slice_curvature",
    "sweep_metric",
    "text_scores",
    "token_surprisals",
]
