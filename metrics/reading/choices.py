"""Runs texts through a mixture of experts and records which experts each token goes to."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ...models.config import Experts, ModelConfig
from ...models.decoder import Decoder
from ...models.errors import HeadwiseError
from ..engine.batching import Progress, map_packs
from ..engine.caching import Cache, for_job
from ..engine.custom_models import checked_packing
from ..engine.packing import Pack, Tokens
from ..engine.passes import captures

_SITES = ("experts", "expert_weights")


def require_experts(config: ModelConfig, name: str = "the model") -> Experts:
    if config.experts is None or not config.sparse_layers:
        raise HeadwiseError(f"{name} is a dense model: it has no experts, so there is no routing to measure")
    return config.experts


@jax.jit
def _stacked(layers: list[dict[str, Array]]) -> Int[Array, "pack slot layer k"]:
    return jnp.stack(
        [jnp.where(jnp.isfinite(each["expert_weights"]), each["experts"], -1) for each in layers], axis=2
    )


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
    packing = checked_packing(model, texts, bos, _SITES)
    cache = for_job(cache, model, texts, "experts", bos)

    def compute(packs: Sequence[Pack]) -> Array:
        return _stacked([each for each in captures(model, packs, _SITES) if each])

    shape = (len(texts), len(model.config.sparse_layers), max(map(len, texts)), experts.top_k)
    choices = np.full(shape, -1, np.int32)
    for text, values in map_packs(compute, packing, model, cache, progress):
        if (values < 0).any():
            raise HeadwiseError("a router gave NaN or infinity; check the model's weights")
        choices[text, :, : len(texts[text])] = values[bos is not None :].swapaxes(0, 1)
    return choices


def strongest_neuron_blocks(
    model: Decoder, texts: Sequence[Tokens], blocks: int, *, bos: int | None
) -> Int[np.ndarray, "text layer position 1"]:
    """What a dense model has in place of first choices, in the form of `chosen_experts`.

    Each FFN's neurons are cut into `blocks` of one size, and a token goes to the block whose activations
    have the largest norm.
    """
    packing = checked_packing(model, texts, bos, ("ffn_hidden",))

    def strongest(hidden: Float[Array, "pack slot ffn"]) -> Float[Array, "pack slot"]:
        whole = hidden[..., : hidden.shape[-1] // blocks * blocks]
        sizes = jnp.square(whole).reshape(*hidden.shape[:2], blocks, -1).sum(-1)
        return jnp.where(jnp.isfinite(sizes).all(-1), sizes.argmax(-1), jnp.nan)

    def compute(packs: Sequence[Pack]) -> Array:
        return jnp.stack(
            [strongest(each["ffn_hidden"]) for each in captures(model, packs, ("ffn_hidden",))], 2
        )

    choices = np.full((len(texts), model.config.layers, max(map(len, texts)), 1), -1, np.int32)
    for text, values in map_packs(compute, packing, model, None, None):
        choices[text, :, : len(texts[text]), 0] = values[bos is not None :].T
    return choices
