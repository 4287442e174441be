"""Tiny random models, one for each way to spend a cache."""

from functools import cache

from tiny import random_model, variant

from headwise.models import Recurrent

_SIZES = Recurrent(heads=4, key_heads=2, key_size=6, value_size=4)
SPENDING = {
    "by layer": {"layers": 3, "kv_heads": (6, 1, 2), "head_size": (4, 8, 6)},
    "across layers": {"layers": 4, "kv_from": (0, 1, 0, 1), "window": 3, "full_attention_layers": (3,)},
    "keys as values": {
        "layers": 3,
        "keys_as_values": True,
        "kv_from": (0, 1, 1),
        "window": 4,
        "qk_norm": "head",
    },
    "delta": {"mixers": ("delta", "attention"), "recurrent": _SIZES, "negative_eigenvalues": True},
    "mamba2": {"mixers": ("attention", "mamba2"), "recurrent": _SIZES},
    "convolution": {"mixers": ("convolution", "attention")},
    "canon": {"canon": True},
    "gemma4-shared": None,
    "gemma4-moe": None,
}


@cache
def spending(kind):
    return random_model(kind) if SPENDING[kind] is None else variant("llama", **SPENDING[kind])
