"""The numbers that measures give, in words for a reader."""

import math
import re

# By column: a name and a unit. The user's own numbers keep their names.
_LABELS = {
    "loss": ("held-out loss", "bits per token"),
    "bits_per_byte": ("held-out loss per byte", "bits per byte"),
    "accuracy": ("accuracy", "share"),
    "tokens_to_target": ("tokens to the target loss", "tokens"),
    "contrast_kl": ("rise of head redundancy with length", "log ratio"),
    "cooperation_log_ratio": ("damage ratio of the heads", "log ratio"),
    "cooperation_contrast": ("rise of the damage ratio with length", "log ratio"),
    "nonadditive_share": ("damage that does not add", "share"),
    "spare_heads": ("spare heads", "count"),
    "best_induction": ("best induction score", "share of attention"),
    "best_text_induction": ("best induction score on held-out texts", "share of attention"),
    "best_duplicate_token": ("best duplicate-token score", "share of attention"),
    "best_previous_token": ("best previous-token score", "share of attention"),
    "sink_share": ("heads that are sinks", "share"),
    "attention_entropy": ("entropy of attention", "bits"),
    "first_token_attention": ("attention to the first token", "share"),
    "active_top1": ("first-choice experts in a text", "count"),
    "active_over_shuffled": ("experts in a text, over shuffled tokens'", "ratio"),
    "coactivation": ("strongest co-activation", "share"),
    "saturation_top1": ("router saturation, first choices", "share"),
    "saturation_topk": ("router saturation, all choices", "share"),
    "reanalysis_cost": ("reanalysis cost", "bits"),
    "fixation_entropy": ("routing entropy, garden path − control", "bits"),
    "fixation_persistence": ("routing persistence, garden path − control", "tokens"),
    "minimal_pair_accuracy": ("minimal pairs judged right", "share"),
    "minimal_pair_difference": ("surprisal of bad minus good sentences", "bits"),
    "ending_accuracy": ("right endings", "share"),
}


_LESS_IS_BETTER = ("loss", "bits_per_byte", "perplexity", "tokens_to_target")
_NEVER_NEGATIVE = (*_LESS_IS_BETTER, "attention_entropy", "lowest_load", "highest_load")
_OTHERS = re.compile(r"perplexity|(low|high)est_load|contrast_(loss|token_loss)|reanalysis_cost_.+")


def is_built_in(name: str) -> bool:
    return name in _LABELS or bool(_OTHERS.fullmatch(name))


def bounds(name: str) -> tuple[float, float]:
    """Returns the least and the most that the number can be, as far as its unit tells."""
    kind = _LABELS[name][1] if name in _LABELS else ""
    if kind.startswith("share") and name != "nonadditive_share":  # that damage can exceed the whole
        return 0, 1
    if name == "perplexity":
        return 1, math.inf
    return 0 if kind in ("count", "ratio") or name in _NEVER_NEGATIVE else -math.inf, math.inf


def better_sign(name: str) -> int:
    """Returns 1 if more is better, −1 if less is, and 0 if neither."""
    if name in _LESS_IS_BETTER:
        return -1
    return int(name in ("accuracy", "minimal_pair_accuracy", "ending_accuracy"))


def title(name: str) -> str:
    return _LABELS[name][0] if name in _LABELS else name


def unit(name: str) -> str:
    """Returns the unit in brackets after a space, or nothing if it is unknown."""
    return f" ({_LABELS[name][1]})" if name in _LABELS else ""


def label(name: str) -> str:
    return title(name) + unit(name)
