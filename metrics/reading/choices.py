"""Runs texts through a mixture of experts and records which experts each token goes to."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

from ...models.config import Experts, ModelConfig
from ...models.decoder import Decoder
from ...models.errors import HeadwiseError
from ..engine.batching import Progress
from ..engine.caching import Cache, for_job
from ..engine.packing import Tokens
from ..engine.reading import read_sites
from ..engine.stage import Captured
from .surprisal import Surprisals, score_and_read

_SITES = ("experts", "expert_weights")


def require_experts(config: ModelConfig, name: str = "the model") -> Experts:
    if config.experts is None or not config.sparse_layers:
        raise HeadwiseError(f"{name} is a dense model: it has no experts, so there is no routing to measure")
    return config.experts


@jax.jit
def _chosen(seen: Captured, *_: object) -> Int[Array, "pack slot k"]:
    return jnp.where(jnp.isfinite(seen["expert_weights"]), seen["experts"], -1)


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
    experts, cache = require_experts(model.config), for_job(cache, model, texts, "experts", bos)
    shape = (len(texts), len(model.config.sparse_layers), max(map(len, texts)), experts.top_k)
    choices = np.full(shape, -1, np.int32)
    for text, values in read_sites(model, texts, bos, _SITES, _chosen, cache, progress):
        choices[text, :, : len(texts[text])] = _by_layer(values)[:, bos is not None :]
    return choices


def surprisals_and_experts(
    model: Decoder,
    texts: Sequence[Tokens],
    *,
    bos: int | None,
    word_initial: Bool[np.ndarray, " vocab"] | None = None,
    cache: Cache | None = None,
    progress: Progress | None = None,
) -> list[tuple[Surprisals, Int[np.ndarray, "layer position k"]]]:
    """Each text's `token_surprisals` and `chosen_experts`, from one pass."""
    top_k = require_experts(model.config).top_k
    scored = score_and_read(model, texts, bos, word_initial, None, cache, progress, _SITES, _chosen)
    return [(surprisals, _by_layer(read.reshape(len(read), -1, top_k))) for surprisals, read in scored]


def _by_layer(chosen: Shaped[np.ndarray, "position layer k"]) -> Int[np.ndarray, "layer position k"]:
    if (chosen < 0).any():
        raise HeadwiseError("a router gave NaN or infinity; check the model's weights")
    return chosen.swapaxes(0, 1).astype(np.int32)


def strongest_neuron_blocks(
    model: Decoder, texts: Sequence[Tokens], blocks: int, *, bos: int | None
) -> Int[np.ndarray, "text layer position 1"]:
    """What a dense model has in place of first choices, in the form of `chosen_experts`.

    Each FFN's neurons are cut into `blocks` of one size, and a token goes to the block whose activations
    have the largest norm.
    """

    def strongest(seen: Captured, *_: object) -> Float[Array, "pack slot"]:
        hidden = seen["ffn_hidden"]
        whole = hidden[..., : hidden.shape[-1] // blocks * blocks]
        sizes = jnp.square(whole).reshape(*hidden.shape[:2], blocks, -1).sum(-1)
        return jnp.where(jnp.isfinite(sizes).all(-1), sizes.argmax(-1), jnp.nan)

    choices = np.full((len(texts), model.config.layers, max(map(len, texts)), 1), -1, np.int32)
    for text, values in read_sites(model, texts, bos, ("ffn_hidden",), strongest):
        choices[text, :, : len(texts[text]), 0] = values[bos is not None :].T
    return choices
