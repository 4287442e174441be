"""The control with the same loss and no sharing: the baseline, with noise in its key and value weights."""

import math
import re
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from ...models.config import ModelConfig
from ...models.decoder import Decoder, parameter_values, parameters, with_parameters
from ...models.errors import HeadwiseError

_NOISY = re.compile(r"\.attention\.[kv]\.weight$")
_FIRST_NOISE, _MOST_NOISE = 0.25, 64.0
_TOLERANCE, _LEAST_BITS = 0.02, 1e-3  # of the loss to be added; and an amount that needs no noise
_TRIES = 12


class Match(NamedTuple):
    noise: float  # its standard deviation, over each matrix's root mean square
    loss: float
    is_met: bool


def check_control(config: ModelConfig) -> None:
    if not any(map(_NOISY.search, parameters(Decoder(config, rngs=None)))):
        raise HeadwiseError("same_loss_as adds noise to the key and value weights, and the baseline has none")


def with_noise(model: Decoder, noise: float, seed: int) -> Decoder:
    """One seed gives noise in one direction, whatever its size."""
    values, key = parameter_values(model), jax.random.key(seed)
    for number, name in enumerate(sorted(filter(_NOISY.search, values))):
        weight = values[name]
        draws = jax.random.normal(jax.random.fold_in(key, number), weight.shape, weight.dtype)
        values[name] = weight + noise * (weight**2).mean() ** 0.5 * draws
    return with_parameters(model.config, values)


def matching_noise(loss_at: Callable[[float], float], intact: float, target: float) -> Match:
    """Finds the noise that raises the loss from `intact` to `target`, or else the nearest that was tried.

    The added loss grows about as a power of the noise, so the search interpolates between their logs.
    """
    wanted = target - intact
    if wanted < _LEAST_BITS:
        return Match(0, intact, wanted > -_LEAST_BITS)
    losses, noise = {0.0: intact}, _FIRST_NOISE
    while len(losses) <= _TRIES and noise not in losses:
        losses[noise] = np.nan_to_num(loss_at(noise), nan=math.inf).item()
        if abs(losses[noise] - target) <= _TOLERANCE * wanted:
            return Match(noise, losses[noise], True)
        noise = _next_noise({each: (loss - intact) / wanted for each, loss in losses.items()})
    nearest = min(losses, key=lambda each: abs(losses[each] - target))
    return Match(nearest, losses[nearest], False)


def _next_noise(shares: dict[float, float]) -> float:
    """`shares` is the added loss over that which is wanted, by noise."""
    high = min((noise for noise, share in shares.items() if share > 1), default=math.inf)
    low = max(noise for noise in shares if noise < high)
    if high == math.inf or low == 0:  # a little noise adds loss as its square
        known = low or high
        return min(known * np.clip(max(shares[known], 1e-3) ** -0.5, 0.25, 4).item(), _MOST_NOISE)
    below, above = math.log(max(shares[low], 1e-3)), math.log(shares[high])
    return low * (high / low) ** np.clip(below / (below - above), 0.1, 0.9).item()
