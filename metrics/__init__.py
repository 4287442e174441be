"""Measures: arrays in, arrays out. Everything is in bits."""

from .causal.ablations import Ablation, ablation_sweep, each_unit_and_all
from .causal.coalitions import coalition_sweep
from .causal.effects import intervention_sweep
from .causal.patching.estimates import estimated_patches
from .causal.patching.exact import Patch, exact_patches
from .causal.patching.pairs import PromptPair
from .causal.patching.paths import Receiver
from .engine.interventions import Intervention, OtherRun
from .reading.attribution import attributed_parts, direct_attribution
from .reading.choices import chosen_experts
from .reading.curvature import curvature_proxy, fisher_rao_metric, gaussian_curvature, sectional_curvature
from .reading.generation import generate_tokens
from .reading.head_scores import repeat_scores, text_scores
from .reading.lens import Targeted, logit_lens
from .reading.sentences import sentence_surprisals
from .reading.slices import slice_curvature
from .reading.surprisal import token_surprisals
from .statistics.cooperation import cooperation_ratio, cooperation_transition
from .statistics.prefixes import shared_prefixes
from .statistics.redundancy import redundancy_score, redundancy_transition
from .statistics.routing import routing_measures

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
    "text_scores",
    "token_surprisals",
]
