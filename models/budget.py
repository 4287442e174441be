"""What a model costs, counted from the model itself, and a solver that matches one cost."""

import math
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from .cache import declared_state, state_shapes
from .cache_checks import cache_fault
from .config import RECURRENT_MIXERS, ModelConfig
from .decoder import UNCOUNTED, Decoder, parameters
from .errors import HeadwiseError, parse_choice
from .layers import is_matrix
from .mixers.mixer import mixer_of
from .own_parts import own_parts
from .sites import unit_shape

TOLERANCE = 0.01
_CACHE_BUDGETS = ("kv_cache", "state")


class Budget(NamedTuple):
    """The last two are None if the user's own code does not decode rightly from the cache that it gets."""

    parameters: int
    active_parameters: int  # without the experts that a token does not choose
    weights: int  # in the layers' matrices: no embeddings, norms or biases
    active_weights: int
    flops: int  # of the forward pass, for one token
    kv_cache: int | None  # numbers stored for one token
    state: int | None  # numbers held to decode a text: keys and values up to any window, and recurrent states


def count_budget(config: ModelConfig, length: int | None = None) -> Budget:
    """For a text of `length` tokens, by default the context. FLOPs are the mean over its tokens.

    It allocates nothing, unless the model has code of the user's, which it then runs on one text.
    """
    budget = declared_budget(config, length)
    return budget._replace(kv_cache=None, state=None) if why_no_state(config, length) else budget


def declared_budget(config: ModelConfig, length: int | None = None) -> Budget:
    """As `count_budget`, but it takes the user's modules at their word."""
    model, length = Decoder(config, rngs=None), length or config.context
    total = idle = weights = ends = 0
    for name, parameter in parameters(model).items():
        total += 0 if name.endswith(UNCOUNTED) else parameter.size
        if ".experts." in name and (experts := config.layer(int(name.split(".")[1])).experts):
            idle += parameter.size // experts.count * (experts.count - experts.top_k)
        weights += parameter.size * (name.startswith("blocks.") and is_matrix(name, parameter.ndim))
        ends += parameter.size * (".project." in name or name == "embedding.tokens")  # as the unembedding
    mixing = sum(mixer_of(config, own).mixing_flops(own, length) for own in config.each_layer)
    flops = 2 * (weights - idle + ends) + round(mixing)
    return Budget(total, total - idle, weights, weights - idle, flops, *_cache_sizes(config, length))


def _cache_sizes(config: ModelConfig, length: int) -> tuple[int, int] | tuple[None, None]:
    if any(mixer_of(config, own).decoding_state(own) is None for own in config.each_layer):
        return None, None
    layers = range(config.layers)
    by_token = (unit_shape(config, site, at) for at in layers for site in declared_state(config, at).by_token)
    held = (shape for at in layers for shape in state_shapes(config, at, 1, length).values())
    return sum(map(math.prod, by_token)), sum(map(math.prod, held))


def why_no_state(config: ModelConfig, length: int | None = None) -> str | None:
    """Why `kv_cache` and `state` are not known, if they are not."""
    return cache_fault(config, length or config.context) if own_parts(config) else None


def budget_of(config: ModelConfig, measure: str, length: int | None = None) -> int:
    """One field of the budget. Refuses one that is not known."""
    size = getattr(declared_budget(config, length), parse_choice(measure, "budget", Budget._fields))
    if measure in _CACHE_BUDGETS and ((cause := why_no_state(config, length)) or size is None):
        raise HeadwiseError(
            f"the {measure} of this model is not known, since {cause or 'a mixer declares none'}"
        )
    return size


def _adjustable(config: ModelConfig) -> list[str]:
    is_recurrent = set(config.mixers) & set(RECURRENT_MIXERS)
    sizes = {
        **{name: isinstance(getattr(config, name), int) for name in ("ffn_width", "width", "layers")},
        "experts.width": config.experts,
        "head_size": isinstance(config.head_size, int),
        "window": config.window,
        "latent.kv_rank": config.latent,
        "recurrent.key_size": is_recurrent,
        "recurrent.value_size": is_recurrent,
    }
    return [name for name, is_there in sizes.items() if is_there]


def match_budget(
    config: ModelConfig,
    target: int,
    *,
    measure: str = "weights",
    adjust: str = "ffn_width",
    length: int | None = None,
) -> ModelConfig:
    """Changes the size named by `adjust` until that field of the budget is within 1% of `target`.

    Of the sizes that are, it takes a multiple of 16, 8 or 4 if it can, since those run faster.
    """
    budget_of(config, measure, length)
    if adjust not in (adjustable := _adjustable(config)):
        raise HeadwiseError(f"cannot adjust {adjust!r} in this model; choose from {', '.join(adjustable)}")
    if target < 1:
        raise HeadwiseError(
            f"the {measure} to be matched is {target}, which no model has; match another budget"
        )

    def resized(size: int) -> ModelConfig:
        part, _, name = adjust.rpartition(".")
        return replace(
            config, **{part: replace(getattr(config, part), **{name: size})} if part else {name: size}
        )

    def miss(size: int) -> float:
        return getattr(declared_budget(resized(size), length), measure) / target - 1

    def possible(size: int) -> int:
        """The next size that can be, as an odd head size cannot under rotary positions."""
        for each in range(size, size + 256):
            with suppress(HeadwiseError):
                resized(each)
                return each
        return size

    lowest = nearest = possible(1 + max(config.named_layers, default=0) * (adjust == "layers"))
    tried: dict[int, float] = {}
    while nearest not in tried:  # Newton's method. Most budgets are linear in each size, and take one step.
        tried[nearest], above = miss(nearest), possible(nearest + 1)
        if slope := (miss(above) - tried[nearest]) / (above - nearest):
            solved = nearest - round(tried[nearest] / slope)
            nearest = possible(min(max(solved, lowest), 2**10 if adjust == "layers" else 2**24))
    nearest = min(tried, key=lambda size: abs(tried[size]))
    for step in (1,) if adjust == "layers" else (16, 8, 4, 1):
        if abs(miss(size := possible(max(round(nearest / step), 1) * step))) <= TOLERANCE:
            return resized(size)
    raise HeadwiseError(
        f"no {adjust} brings {measure} within 1% of {target:,}: the nearest, {nearest}, is off by "
        f"{tried[nearest]:+.1%}"
    )
