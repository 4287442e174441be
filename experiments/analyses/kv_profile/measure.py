"""The KV profile: the loss that each layer's merged keys, values or both add, and the recall that is left."""

from collections.abc import Callable, Sequence
from itertools import product

import numpy as np
import pandas as pd
from jaxtyping import Float

from ....metrics.engine.batching import Progress
from ....metrics.engine.caching import Cache
from ....metrics.reading.recall import Cued, recall_scores
from ....metrics.reading.surprisal import token_surprisals
from ....metrics.statistics.intervals import studentised_means
from ....models.decoder import Decoder
from ....weights.merging.single_layers import CHOICES, merged_alone
from ....weights.merging.windows import Windows
from ...runs.stages import Measured, run_metric
from ..retrieval.measure import accuracies, summary
from ..retrieval.tasks import Suite

RECALL_LENGTH, RECALL_DEPTHS = 256, (0.0, 1.0)


def text_losses(model: Decoder, texts: Sequence[list[int]], bos: int | None) -> list[float]:
    return [float(np.nanmean(each.tokens)) for each in token_surprisals(model, texts, bos=bos)]


def copy_losses(model: Decoder, copies: Sequence[Cued], bos: int | None) -> list[float]:
    """The mean surprisal of each text's answer, in bits. It rises well before the accuracy falls."""
    scored = token_surprisals(model, [text.tokens for text in copies], bos=bos) if copies else []
    return [float(each.tokens[-text.answer :].mean()) for text, each in zip(copies, scored, strict=True)]


def measure_kv_profile(
    model: Measured,
    texts: dict[int, list[int]],
    suite: Suite | None,
    calibration: Sequence[Windows] | None,
    *,
    bos: int | None,
    kv_heads: int,
    layers: list[int],
    seed: int,
) -> dict[str, pd.DataFrame]:
    """Returns the tables `effects` and `profile`, and for a `suite` also `retrieval`.

    Without `calibration`, heads are averaged.
    """

    copies = [suite.texts[at] for at in np.flatnonzero(suite.rows.task == "copy")] if suite else []

    def score(variant: Decoder) -> list[float]:
        losses = text_losses(variant, list(texts.values()), bos) + copy_losses(variant, copies, bos)
        return losses + (recall_scores(variant, suite.texts, bos=bos).right.tolist() if suite else [])

    scores = run_metric(model, "merging", _scores, score, calibration, kv_heads, layers)
    losses, copying, right = np.split(scores, [len(texts), len(texts) + len(copies)])
    intact, added = losses[:, :1], losses[:, 1:] - losses[:, :1]
    keys = pd.MultiIndex.from_product([texts, layers, CHOICES], names=["text", "layer", "merged"])
    effects = pd.DataFrame({"intact_loss": intact.repeat(added.shape[1]), "added_loss": added.ravel()}, keys)
    mean, low, high = studentised_means(added[..., None], np.arange(len(texts))[:, None], seed)[..., 0]
    profile = pd.DataFrame(
        {"kv_heads": kv_heads, "texts": len(texts), "added_loss": mean, "ci_low": low, "ci_high": high},
        pd.MultiIndex.from_product([layers, CHOICES], names=["layer", "merged"]),
    )
    if copies:
        profile["added_copy_loss"] = (copying[:, 1:] - copying[:, :1]).mean(0)
    tables = {"profile": profile.reset_index(), "effects": effects.reset_index()}
    return tables | ({"retrieval": _retrieval(suite, right, layers, seed)} if suite else {})


def _retrieval(
    suite: Suite, right: Float[np.ndarray, "text variant"], layers: list[int], seed: int
) -> pd.DataFrame:
    intact, *variants = (accuracies(suite, each) for each in right.T)
    named = zip(variants, product(layers, CHOICES), strict=True)
    texts = pd.concat([each.assign(layer=layer, merged=merged) for each, (layer, merged) in named])
    table = summary(texts, ["layer", "merged", "task"], seed)
    return table.assign(intact_accuracy=table.task.map(intact.groupby("task").accuracy.mean()))


def _scores(
    model: Decoder,
    score: Callable[[Decoder], list[float]],
    calibration: Sequence[Windows] | None,
    kv_heads: int,
    layers: list[int],
    *,
    cache: Cache | None = None,
    progress: Progress | None = None,
) -> Float[np.ndarray, "text variant"]:
    """Returns each text's `score`: in the intact model, and then in each layer's variants."""
    by_layer = {layer: None if cache is None else cache.get(str(layer)) for layer in layers}
    left = {layer: [kv_heads] for layer in layers if by_layer[layer] is None}
    for layer, variants in merged_alone(model, left, list(CHOICES), calibration):
        by_layer[layer] = losses = np.array([score(each) for each in variants])
        if cache is not None:
            cache[str(layer)] = losses
        if progress is not None:
            progress(sum(each is not None for each in by_layer.values()) / len(layers))
    return np.vstack([score(model), *(each for each in by_layer.values() if each is not None)]).T
