"""`headwise kv-profile`, and the function of that name."""

from dataclasses import dataclass
from typing import Annotated

from ...runs.commands import TEST, Option, Result, command
from ...runs.options import ModelOptions, RunOptions
from ..options import FITTED_TOKENS, KvHeads, KvMethod, Layers, MaxLength, MaxTokens, TextOptions


@dataclass(frozen=True, kw_only=True)
class ProfileOptions:
    kv_heads: KvHeads = None
    kv_method: KvMethod = "fitted"
    layers: Layers = "all"
    scored: Annotated[
        int, Option("Measure the loss on up to this many of the texts, and fit the merge on the others.", "N")
    ] = 32
    max_length: MaxLength = 64
    max_tokens: MaxTokens = FITTED_TOKENS


@command(TEST)
def kv_profile(model: ModelOptions, texts: TextOptions, *, asked: ProfileOptions, run: RunOptions) -> Result:
    """Find the layers that lose most when their heads share keys and values.

    Merges the key-value (KV) heads of one layer at a time, and measures the rise in loss.
    \f
    `kv_heads` is by default the mildest merge there is. At most half of the texts are scored, on their first
    `max_length` tokens. The tables are `profile`, `effects` and `texts`.
    """
    from .analysis import analyse

    return analyse(model, texts, run, asked)
