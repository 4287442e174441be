"""Tells a model that its config describes from one with the user's own modules, and identifies either."""

import hashlib
import weakref
from collections import ChainMap
from collections.abc import Iterator
from dataclasses import fields, replace
from functools import lru_cache
from types import FunctionType
from typing import Any

import jax
import numpy as np
from flax import nnx

from .config import ModelConfig
from .config_parts import Settings
from .decoder import Decoder, outline, parameters
from .devices.placement import fetch
from .errors import HeadwiseError
from .own_parts import own_parts
from .standing import edited_sites, standing_edits

# A digest names these settings always, and any other only when it leaves its default. So a new setting
# changes no digest, and a stored run on a loaded model is recognised. Never edit this list.
_ALWAYS_NAMED = """rotary position_offset norm norm_eps norm_affine norm_placement final_norm qkv_bias
    parallel_residual output_bias qk_norm clip_qkv attention_scale scale_by_layer window full_attention_layers
    attention_gate gate_strength ffn_depth activation gated_ffn ffn_bias experts tied_embeddings
    embedding_width embedding_scale residual_scale logit_divisor bos_token eos_tokens theta fraction scaling
    factor original_context slow_turns fast_turns round_bands amplitude renormalise shared_width shared_gated
    dense_layers value_size query_rank interleaved"""


def overrides(module: nnx.Module, stock: type) -> list[str]:
    """The methods and properties of the class `stock` that `module` has replaced, apart from __init__."""
    ours = [each for each in stock.__mro__ if each not in nnx.Module.__mro__]
    return [
        name
        for name, member in ChainMap(*(dict(vars(each)) for each in ours)).items()
        if isinstance(member, FunctionType | property)
        and name != "__init__"
        and (getattr(type(module), name, None) is not member or name in vars(module))
    ]


def _arithmetic(config: ModelConfig) -> ModelConfig:
    """Without what no module reads, which may be changed on the whole model alone."""
    return replace(config, bos_token=None, eos_tokens=(), context=1)


def _departures(given: object, stock: object, path: str) -> Iterator[str]:
    name = path or "the model"
    if isinstance(stock, nnx.Param):
        if not isinstance(given, nnx.Param) or given.shape != stock.shape:
            yield f"{name} is not a parameter of shape {stock.shape}"
    elif isinstance(stock, nnx.List):
        if not isinstance(given, nnx.List) or len(given) != len(stock):
            yield f"{name} is not a list of {len(stock)}"
        else:
            for index, pair in enumerate(zip(given, stock, strict=True)):
                yield from _departures(*pair, f"{path}.{index}")
    elif isinstance(stock, nnx.Module):
        if not isinstance(given, type(stock)) or overrides(given, type(stock)):
            yield f"{name} is a custom module, {type(given).__name__}"
            return
        if not type(stock).__module__.startswith(f"{__package__}."):  # one that the config names
            return
        for key, value in vars(given).items():
            where = f"{path}.{key}".lstrip(".")
            if key.startswith("_pytree"):  # NNX's own
                continue
            if key in vars(stock):
                yield from _departures(value, getattr(stock, key), where)
            elif isinstance(value, nnx.Module | nnx.Variable):
                yield f"{where} is not part of the architecture"
    elif isinstance(stock, ModelConfig) and isinstance(given, ModelConfig):
        if _arithmetic(given) != _arithmetic(stock):
            yield f"{name} differs from the model's config"
    elif isinstance(given, jax.Array | np.ndarray) or given != stock:
        yield f"{name} is not {stock!r}, as the config says"


@lru_cache(maxsize=16)
def _parameter_names(config: ModelConfig) -> set[str]:
    return set(parameters(outline(config)))


def departure(model: Decoder) -> str | None:
    """The first way in which `model` is not one of headwise's own architectures."""
    for place, own in own_parts(model.config).items():
        return f"the model has code of its own, {own.name} as {place}"
    return departure_from_config(model)


def departure_from_config(model: Decoder) -> str | None:
    """The first way in which `model` differs from `Decoder(model.config)`, its weights' values aside."""
    if difference := next(_departures(model, outline(model.config), ""), None):
        return difference
    given, expected = parameters(model).keys(), _parameter_names(model.config)
    if given - expected:
        return f"{min(given - expected)} is not part of the architecture"
    return f"{min(expected - given)} is shared with another place" if expected - given else None


def require_stock(model: Decoder, what: str, *, keeps_parts: bool = False) -> None:
    """Refuses a custom model where `what` would silently become a stock one.

    With `keeps_parts`, the user's modules and edits that the config names are allowed.
    """
    if sites := edited_sites(model):
        raise HeadwiseError(
            f"the model has a standing edit of {sites}, and {what} would lose that; give the model as it "
            "was before with_edits"
        )
    if difference := departure_from_config(model) if keeps_parts else departure(model):
        raise HeadwiseError(
            f"{difference}, and {what} would lose that; use the model as it is in Python, and keep its "
            "weights with nnx.state(model)"
        )


def code_digest(model: Decoder) -> str:
    """Changes whenever the arithmetic does, be it through a method or a value that one closes over."""
    tokens = np.zeros((1, min(model.config.context, 4)), np.int32)
    program = jax.jit(lambda model, tokens: model(tokens).logits).lower(model, tokens).as_text()
    return hashlib.sha256(program.encode()).hexdigest()


def _spelled(value: Any) -> str:
    if not issubclass(type(value), Settings):
        return repr(value)
    named = (
        f"{each.name}={_spelled(getattr(value, each.name))}"
        for each in fields(value)
        if each.name in _ALWAYS_NAMED.split() or getattr(value, each.name) != each.default
    )
    return f"{type(value).__name__}({', '.join(named)})"


# The last reading of weights: weak references to the arrays, the config as it was spelled, and their hash.
_last_read: list[tuple[list[Any], str, Any]] = []


def _hash_of_weights(model: Decoder) -> Any:
    """A notebook measures one model again and again. JAX's arrays never change, so they are read once."""
    config, leaves = _spelled(model.config), jax.tree.leaves(model)
    for arrays, spelled, digest in _last_read:
        if (spelled, [id(each()) for each in arrays]) == (config, list(map(id, leaves))):
            return digest.copy()
    digest = hashlib.sha256(config.encode())
    for leaf in leaves:
        digest.update(fetch(leaf).tobytes())
    if all(isinstance(leaf, jax.Array) for leaf in leaves):
        _last_read[:] = [(list(map(weakref.ref, leaves)), config, digest.copy())]
    return digest


def model_digest(model: Decoder) -> str:
    """Changes whenever the config, the weights, a standing edit or a custom module's arithmetic do."""
    digest = _hash_of_weights(model)
    for layer, site, edit in standing_edits(model):
        digest.update(f"{layer} {site} {jax.tree.structure(edit)}".encode())
    if departure(model):
        digest.update(code_digest(model).encode())
    return digest.hexdigest()
