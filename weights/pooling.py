"""Changes a trained model's number of KV heads (Ainslie et al. 2023)."""

import re
from dataclasses import replace

import jax.numpy as jnp

from ..models.config import ModelConfig
from ..models.custom import require_stock
from ..models.decoder import Decoder, parameter_values, with_parameters
from ..models.errors import HeadwiseError


def regrouped(config: ModelConfig, kv_heads: int) -> ModelConfig:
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


def with_kv_heads(model: Decoder, kv_heads: int) -> Decoder:
    """Fewer KV heads are means of neighbours, which does damage. More are copies, which does none."""
    require_stock(model, "the new model, which is built from the config,")
    old, config = model.config, regrouped(model.config, kv_heads)
    values = parameter_values(model)
    by_head = r"\.attention\.(k|v|k_norm)\." if config.qk_norm == "projection" else r"\.attention\.[kv]\."
    for name, value in values.items():
        if re.search(by_head, name) and kv_heads != old.kv_heads:
            if kv_heads < old.kv_heads:
                groups = value.reshape(kv_heads, old.kv_heads // kv_heads, -1)
                heads = groups.astype(jnp.promote_types(value.dtype, jnp.float32)).mean(1).astype(value.dtype)
            else:
                heads = jnp.repeat(value.reshape(old.kv_heads, -1), kv_heads // old.kv_heads, axis=0)
            values[name] = heads.reshape(-1, *value.shape[1:])
    return with_parameters(config, values)
