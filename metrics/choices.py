"""Runs texts through a mixture of experts and records which experts each token goes to."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

from ..models.config import Experts, ModelConfig
from ..models.decoder import Decoder
from ..models.errors import HeadwiseError
from .packing import Pack, Packing, Tokens
from .passes import Cache, Progress, captures, check_texts, map_packs


def require_experts(config: ModelConfig, name: str = "the model") -> Experts:
    if config.experts is None or not config.sparse_layers:
        raise HeadwiseError(f"{name} is a dense model: it has no experts, so there is no routing to measure")
    return config.experts


def chosen_experts(
    model: Decoder,
    texts: Sequence[Tokens],
    *,
    bos: int | None,
    cache: Cache | None = None,
    progress: Progress | None = None,
) -> Int[np.ndarray, "text layer position k"]:
    """Each token's experts, first choice first, in each of `config.sparse_layers`.

    BOS is left out, and positions past a text's end hold −1.
    """
    experts = require_experts(model.config)
    check_texts(model, texts, bos)

    def compute(packs: Sequence[Pack]) -> np.ndarray:
        layers = [each for each in captures(model, packs, ("experts", "expert_weights")) if each]
        if not all(np.isfinite(each["expert_weights"]).all() for each in layers):
            raise HeadwiseError("a router gave NaN or infinity; check the model's weights")
        return np.stack([each["experts"] for each in layers], axis=2)

    shape = (len(texts), len(model.config.sparse_layers), max(map(len, texts)), experts.top_k)
    choices = np.full(shape, -1, np.int32)
    for text, values in map_packs(compute, Packing(texts, bos), model.config, cache, progress):
        choices[text, :, : len(texts[text])] = values[bos is not None :].swapaxes(0, 1)
    return choices
