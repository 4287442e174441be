"""Changes a trained model's number of KV heads (Ainslie et al. 2023)."""

import re
from collections.abc import Mapping
from dataclasses import replace

import jax.numpy as jnp
from jaxtyping import Array

from ...models.config import ModelConfig
from ...models.custom import require_stock
from ...models.decoder import Decoder, parameter_values, with_parameters
from ...models.errors import HeadwiseError


def regrouped(config: ModelConfig, kv_heads: int) -> ModelConfig:
    if config.latent and kv_heads != config.kv_heads:
        raise HeadwiseError("this model has latent attention, which has no KV heads to merge")
    if config.mixers and kv_heads != config.kv_heads:
        raise HeadwiseError("KV heads can be merged or repeated only if every layer's mixer is attention")
    allowed = [
        count
        for count in range(1, config.heads + 1)
        if config.heads % count == 0 and (config.kv_heads % count == 0 or count % config.kv_heads == 0)
    ]
    if kv_heads not in allowed:
        raise HeadwiseError(
            f"kv_heads cannot be {kv_heads}: a model with {config.heads} query and {config.kv_heads} KV "
            f"heads allows {', '.join(map(str, allowed))}"
        )
    return replace(config, kv_heads=kv_heads)


def fewer_kv_heads(config: ModelConfig, name: object, verb: str) -> list[int]:
    """The counts to which the model `name` can be merged, in rising order. Refuses one that has none."""
    if config.latent:
        raise HeadwiseError(f"{name} has latent attention, which has no KV heads to {verb}")
    if config.mixers:
        raise HeadwiseError(f"{name} has layers that are not attention, and have no KV heads to {verb}")
    if config.kv_heads == 1:
        raise HeadwiseError(f"{name} has one KV head, so there is nothing to {verb}")
    return [count for count in range(1, config.kv_heads) if config.kv_heads % count == 0]


def with_kv_heads(model: Decoder, kv_heads: int) -> Decoder:
    """More KV heads are copies, which does no damage. Fewer are means of neighbours, which does much.

    `fit_kv_heads` does far less.
    """
    require_stock(model, "the new model, which is built from the config,")
    config = regrouped(model.config, kv_heads)
    return with_parameters(config, pooled_values(parameter_values(model), model.config, kv_heads))


def pooled_values(values: Mapping[str, Array], old: ModelConfig, kv_heads: int) -> dict[str, Array]:
    """Returns parameters of a model of the config `old`, with their KV heads averaged or repeated."""
    by_head = r"\.attention\.(k|v|k_norm)\." if old.qk_norm == "projection" else r"\.attention\.[kv]\."
    pooled = dict(values)
    for name, value in values.items():
        if re.search(by_head, name) and kv_heads != old.kv_heads:
            if kv_heads < old.kv_heads:
                groups = value.reshape(kv_heads, old.kv_heads // kv_heads, -1)
                heads = groups.astype(jnp.promote_types(value.dtype, jnp.float32)).mean(1).astype(value.dtype)
            else:
                heads = jnp.repeat(value.reshape(old.kv_heads, -1), kv_heads // old.kv_heads, axis=0)
            pooled[name] = heads.reshape(-1, *value.shape[1:])
    return pooled
