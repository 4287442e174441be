"""The KV profile: the loss that each layer's merged keys, values or both add to each text."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from jaxtyping import Float

from ....metrics.engine.batching import Progress
from ....metrics.engine.caching import Cache
from ....metrics.reading.surprisal import token_surprisals
from ....metrics.statistics.intervals import studentised_means
from ....models.decoder import Decoder
from ....weights.merging.single_layers import CHOICES, averaged_alone, fitted_alone
from ....weights.merging.windows import Windows
from ...runs.stages import Measured, run_metric


def measure_kv_profile(
    model: Measured,
    texts: dict[int, list[int]],
    calibration: Sequence[Windows] | None,
    *,
    bos: int | None,
    kv_heads: int,
    layers: list[int],
    seed: int,
) -> dict[str, pd.DataFrame]:
    """Returns the tables `effects` and `profile`. Without `calibration`, heads are averaged."""
    losses = run_metric(model, "merging", _losses, list(texts.values()), calibration, bos, kv_heads, layers)
    intact, added = losses[:, :1], losses[:, 1:] - losses[:, :1]
    keys = pd.MultiIndex.from_product([texts, layers, CHOICES], names=["text", "layer", "merged"])
    effects = pd.DataFrame({"intact_loss": intact.repeat(added.shape[1]), "added_loss": added.ravel()}, keys)
    mean, low, high = studentised_means(added[..., None], np.arange(len(texts))[:, None], seed)[..., 0]
    profile = pd.DataFrame(
        {"kv_heads": kv_heads, "texts": len(texts), "added_loss": mean, "ci_low": low, "ci_high": high},
        pd.MultiIndex.from_product([layers, CHOICES], names=["layer", "merged"]),
    )
    return {"profile": profile.reset_index(), "effects": effects.reset_index()}


def _losses(
    model: Decoder,
    texts: list[list[int]],
    calibration: Sequence[Windows] | None,
    bos: int | None,
    kv_heads: int,
    layers: list[int],
    *,
    cache: Cache | None = None,
    progress: Progress | None = None,
) -> Float[np.ndarray, "text variant"]:
    """Returns each text's bits per token: in the intact model, and then in each layer's variants."""

    def score(variant: Decoder) -> list[float]:
        return [each.tokens.mean() for each in token_surprisals(variant, texts, bos=bos)]

    by_layer = {layer: None if cache is None else cache.get(str(layer)) for layer in layers}
    left = [layer for layer in layers if by_layer[layer] is None]
    merges = averaged_alone(model, kv_heads, left)
    if calibration is not None:
        merges = fitted_alone(model, kv_heads, left, calibration)
    for layer, variants in merges:
        by_layer[layer] = losses = np.array([score(each) for each in variants])
        if cache is not None:
            cache[str(layer)] = losses
        if progress is not None:
            progress(sum(each is not None for each in by_layer.values()) / len(layers))
    return np.vstack([score(model), *(each for each in by_layer.values() if each is not None)]).T
