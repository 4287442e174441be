"""The numbers that measures give, in words for a reader."""

import re

# By column: a name and a unit. The user's own numbers keep their names.
_LABELS = {
    "loss": ("held-out loss", "bits a token"),
    "accuracy": ("accuracy", "share of scored tokens"),
    "tokens_to_target": ("tokens to the target loss", "tokens"),
    "contrast_kl": ("length contrast of R by KL", "log ratio"),
    "cooperation_log_ratio": ("cooperation, over all lengths", "log ratio"),
    "cooperation_contrast": ("length contrast of cooperation", "log ratio"),
    "nonadditive_share": ("damage that does not add", "share"),
    "spare_heads": ("spare heads", "count"),
    "best_induction": ("best induction score", "share of attention"),
    "best_duplicate_token": ("best duplicate-token score", "share of attention"),
    "best_previous_token": ("best previous-token score", "share of attention"),
    "sink_share": ("heads that are sinks", "share"),
    "attention_entropy": ("entropy of attention", "bits"),
    "first_token_attention": ("attention on BOS", "share"),
    "active_top1": ("first-choice experts in a text", "count"),
    "active_over_shuffled": ("experts in a text, over shuffled tokens'", "ratio"),
    "coactivation": ("strongest co-activation", "share"),
    "saturation_top1": ("router saturation, first choices", "share"),
    "saturation_topk": ("router saturation, all choices", "share"),
    "reanalysis_cost": ("reanalysis cost", "bits"),
    "fixation_entropy": ("routing entropy, garden path − control", "bits"),
    "fixation_persistence": ("routing persistence, garden path − control", "share"),
    "minimal_pair_accuracy": ("minimal pairs judged right", "share"),
    "minimal_pair_difference": ("surprisal of bad minus good sentences", "bits"),
    "ending_accuracy": ("right endings", "share"),
}


_OTHERS = re.compile(r"perplexity|(low|high)est_load|contrast_(loss|token_loss)|reanalysis_cost_.+")


def is_built_in(name: str) -> bool:
    return name in _LABELS or bool(_OTHERS.fullmatch(name))


def title(name: str) -> str:
    return _LABELS[name][0] if name in _LABELS else name


def unit(name: str) -> str:
    """Returns the unit in brackets after a space, or nothing if it is unknown."""
    return f" ({_LABELS[name][1]})" if name in _LABELS else ""


def label(name: str) -> str:
    return title(name) + unit(name)
