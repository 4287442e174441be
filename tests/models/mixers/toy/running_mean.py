"""A toy recurrent mixer, written as a file of `models/mixers/` is: each head's gated running mean."""

from typing import ClassVar

import jax
import jax.numpy as jnp

from ..layers import Linear
from .mixer import DecodingState, Mixer, Site


class RunningMean(Mixer):
    SITES: ClassVar = {"forgetting": Site("position head")}

    def __init__(self, config, layer, init):
        own = config.layer(layer)
        self.values = Linear(config.width, own.heads * own.value_size, init)
        self.gate = Linear(config.width, own.heads, init)
        self.output = Linear(own.heads * own.value_size, config.width, init)

    @staticmethod
    def decoding_state(layer):
        return DecodingState(carried={"mean": (layer.heads, layer.value_size)})

    @staticmethod
    def mixing_flops(layer, length):
        return 3.0 * layer.heads * layer.value_size

    def mix_tokens(self, x, layout, tap):
        rates = tap("forgetting", jax.nn.sigmoid(self.gate(x)))[..., None]
        values = self.values(x).reshape(*rates.shape[:3], -1)
        rates = jnp.where(layout.positions[..., None, None] == 0, 1, rates)  # a text starts anew
        rates = jnp.where(layout.segments[..., None, None] < 0, 0, rates)  # padding changes nothing

        def step(mean, token):
            mean = mean + token[0] * (token[1] - mean)
            return mean, mean

        start = tap("before.mean", jnp.zeros_like(values[:, 0]))
        last, means = jax.lax.scan(step, start, (rates.swapaxes(0, 1), values.swapaxes(0, 1)))
        tap("after.mean", last)
        return means.swapaxes(0, 1)


MIXER = RunningMean
