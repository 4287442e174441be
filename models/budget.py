"""What a model costs, counted from the model itself, and a solver that matches one cost."""

import math
from dataclasses import replace
from typing import NamedTuple

from .config import ModelConfig
from .decoder import Decoder, parameters
from .errors import HeadwiseError, parse_choice
from .ffn.routing import CHOICE_BIAS
from .layers import is_matrix
from .mixers.mixer import DecodingState, mixer_named
from .sites import unit_shape

TOLERANCE = 0.01
ADJUSTABLE = ("ffn_width", "width", "layers", "experts.width")


class Budget(NamedTuple):
    parameters: int
    active_parameters: int  # without the experts that a token does not choose
    weights: int  # in the layers' matrices: no embeddings, norms or biases
    active_weights: int
    flops: int  # of the forward pass, for one token
    kv_cache: int  # numbers stored for one token


def count_budget(config: ModelConfig, length: int | None = None) -> Budget:
    """Allocates nothing. FLOPs are the mean over a text of `length` tokens, by default the context."""
    model = Decoder(config, rngs=None)
    total = idle = weights = ends = 0
    for name, parameter in parameters(model).items():
        total += 0 if name.endswith(CHOICE_BIAS) else parameter.size
        if ".experts." in name and (experts := config.layer(int(name.split(".")[1])).experts):
            idle += parameter.size // experts.count * (experts.count - experts.top_k)
        weights += parameter.size * (name.startswith("blocks.") and is_matrix(name, parameter.ndim))
        ends += parameter.size * (".project." in name or name == "embedding.tokens")  # as the unembedding
    mixing, cache = 0.0, 0
    for layer, own in enumerate(config.each_layer):
        mixer = mixer_named(own.mixer)
        mixing += mixer.mixing_flops(own, length or config.context)
        for site in (mixer.decoding_state(own) or DecodingState()).by_token:
            cache += math.prod(unit_shape(config, site, layer))
    flops = 2 * (weights - idle + ends) + round(mixing)
    return Budget(total, total - idle, weights, weights - idle, flops, cache)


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
    adjustable = ADJUSTABLE if config.experts else ADJUSTABLE[:-1]
    parse_choice(measure, "budget", Budget._fields)
    if adjust not in adjustable:
        raise HeadwiseError(f"cannot adjust {adjust!r} in this model; choose from {', '.join(adjustable)}")

    def resized(size: int) -> ModelConfig:
        if config.experts and adjust == "experts.width":
            return replace(config, experts=replace(config.experts, width=size))
        return replace(config, **{adjust: size})

    def miss(size: int) -> float:
        return getattr(count_budget(resized(size), length), measure) / target - 1

    lowest = 1 + max(config.named_layers, default=0) * (adjust == "layers")
    # From there on, every budget is linear in each of the sizes.
    start = miss(lowest)
    slope = miss(lowest + 1) - start
    solved = lowest - round(start / slope) if slope else lowest
    nearest = min(max(solved, lowest), 2**10 if adjust == "layers" else 2**24)
    for step in (1,) if adjust == "layers" else (16, 8, 4, 1):
        if abs(miss(size := max(round(nearest / step), 1) * step)) <= TOLERANCE:
            return resized(size)
    raise HeadwiseError(
        f"no {adjust} brings {measure} within 1% of {target:,}: the nearest, {nearest}, is off by "
        f"{miss(nearest):+.1%}"
    )
