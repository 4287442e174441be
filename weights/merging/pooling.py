"""Changes a trained model's number of KV heads (Ainslie et al. 2023)."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral

import jax.numpy as jnp
from jaxtyping import Array

from ...models.config import ModelConfig
from ...models.custom import require_stock
from ...models.decoder import Decoder, parameter_values, with_parameters
from ...models.errors import HeadwiseError

KvHeads = int | Sequence[int]  # for all layers of attention, or for each of the model's layers


def kv_heads_by_layer(config: ModelConfig) -> dict[int, int]:
    """Of the layers of attention."""
    return {layer: config.layer(layer).kv_heads for layer in config.attention_layers}


def merged_layers(old: ModelConfig, new: ModelConfig) -> dict[int, int]:
    """The layers that have fewer KV heads in `new`, with that number."""
    return {
        layer: count for layer, count in kv_heads_by_layer(new).items() if count < old.layer(layer).kv_heads
    }


def regrouped(config: ModelConfig, kv_heads: KvHeads) -> ModelConfig:
    """In a list, the entries for layers that are not attention count for nothing."""
    counts = [kv_heads] * config.layers if isinstance(kv_heads, Integral) else list(kv_heads)  # pyright: ignore[reportArgumentType]
    if len(counts) != config.layers:
        raise HeadwiseError(
            f"kv_heads needs one number, or one for each of {config.layers} layers; not {len(counts)}"
        )
    if kv_heads == config.kv_heads:
        return config
    _require_kv_heads(config, "this model", "merge")
    before = kv_heads_by_layer(config)
    for layer, old in before.items():
        divisors = [count for count in range(1, config.heads + 1) if config.heads % count == 0]
        allowed = [count for count in divisors if old % count == 0 or count % old == 0]
        if counts[layer] not in allowed:
            holder = (
                "a model"
                if isinstance(kv_heads, Integral) and len({*before.values()}) == 1
                else f"layer {layer}"
            )
            raise HeadwiseError(
                f"kv_heads cannot be {counts[layer]!r}: {holder} with {config.heads} query and {old} KV "
                f"heads allows {', '.join(map(str, allowed))}"
            )
    by_layer = (counts[layer if layer in before else min(before)] for layer in range(config.layers))
    return replace(config, kv_heads=tuple(map(int, by_layer)))  # pyright: ignore[reportArgumentType]


def _require_kv_heads(config: ModelConfig, name: object, verb: str) -> None:
    if config.latent:
        raise HeadwiseError(f"{name} has latent attention, which has no KV heads to {verb}")
    if not config.attention_layers:
        raise HeadwiseError(f"{name} has no layer of attention, and so no KV heads to {verb}")


def fewer_kv_heads(config: ModelConfig, name: object, verb: str) -> list[int]:
    """The counts to which some layer of the model `name` can be merged, in rising order. Refuses if none."""
    _require_kv_heads(config, name, verb)
    counts = {
        count for old in kv_heads_by_layer(config).values() for count in range(1, old) if old % count == 0
    }
    if not counts:
        raise HeadwiseError(f"{name} has one KV head, so there is nothing to {verb}")
    return sorted(counts)


def can_merge(config: ModelConfig, layer: int, kv_heads: int) -> bool:
    old = kv_heads_by_layer(config).get(layer, 0)
    return kv_heads < old and old % kv_heads == 0


def with_kv_heads(model: Decoder, kv_heads: KvHeads) -> Decoder:
    """More KV heads are copies, which does no damage. Fewer are means of neighbours, which does much.

    `fit_kv_heads` does far less.
    """
    require_stock(model, "the new model, which is built from the config,")
    config = regrouped(model.config, kv_heads)
    return with_parameters(config, pooled_values(parameter_values(model), model.config, config))


def pooled_values(values: Mapping[str, Array], old: ModelConfig, new: ModelConfig) -> dict[str, Array]:
    """Returns parameters of a model of the config `old`, with their KV heads averaged or repeated."""
    by_head = rf"blocks\.(\d+)\.attention\.(k|v{'|k_norm' * (old.qk_norm == 'projection')})\."
    pooled = dict(values)
    for name, value in values.items():
        if not (match := re.match(by_head, name)):
            continue
        before, after = (each.layer(int(match[1])).kv_heads for each in (old, new))
        if after < before:
            groups = value.reshape(after, before // after, -1)
            heads = groups.astype(jnp.promote_types(value.dtype, jnp.float32)).mean(1).astype(value.dtype)
            pooled[name] = heads.reshape(-1, *value.shape[1:])
        elif after > before:
            heads = jnp.repeat(value.reshape(before, -1), after // before, axis=0)
            pooled[name] = heads.reshape(-1, *value.shape[1:])
    return pooled
