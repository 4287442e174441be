"""Loss and accuracy on held-out sequences."""

from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from ...metrics.engine.batching import even_split
from ...models.config import ModelConfig
from ...models.decoder import Decoder, parameter_values, with_parameters
from ...models.devices.placement import fetch
from .data.base import Data, Samples, inputs_and_labels
from .loss import Labelled, at_labels, next_token_pass
from .step import Values


class Evaluation(NamedTuple):
    losses: Float[np.ndarray, " sequence"]  # bits per token
    accuracy: float
    right: Int[np.ndarray, " sequence"]  # how many of the scored tokens are predicted
    load: Float[np.ndarray, "sparse_layer expert"]
    scored_bits: float  # the sum over the scored tokens

    @property
    def loss(self) -> float:
        return self.losses.mean().item()


@partial(jax.jit, static_argnames=("config", "bos"))
def _evaluate(
    values: Values, batch: Array | Labelled, counted: Array, config: ModelConfig, bos: int
) -> tuple[Array, Array, Array]:
    predicted = next_token_pass(with_parameters(config, values), batch, bos, counted=counted)
    return predicted.nats, predicted.guesses, predicted.load


def evaluate_model(model: Decoder, data: Data, samples: Samples, batch: int) -> Evaluation:
    return evaluate(model.config, parameter_values(model), data, samples, batch)


def evaluate(config: ModelConfig, values: Values, data: Data, samples: Samples, batch: int) -> Evaluation:
    count, whole = len(samples.tokens), samples.tokens.astype(np.int32)
    if data.loss_is_on_scored:
        whole = at_labels(*inputs_and_labels(samples, data.bos, data.positions))
    size = even_split(count, batch)
    counted = {start: min(size, count - start) for start in range(0, count, size)}
    parts = [
        _evaluate(
            values,
            jax.tree.map(partial(np.take, indices=range(start, start + size), axis=0, mode="wrap"), whole),
            np.int32(rows),
            config,
            data.bos,
        )
        for start, rows in counted.items()
    ]
    nats, guesses, loads = zip(*fetch(parts), strict=True)
    load = np.average(loads, axis=0, weights=np.array([*counted.values()], np.float32))
    answers, scored = (whole.labels, whole.labels >= 0) if isinstance(whole, Labelled) else samples[:2]
    classes = data.classes()
    right = (classes[np.concatenate(guesses)[:count]] == classes[answers]) & scored
    accuracy = right[scored].mean().item() if scored.any() else np.nan
    bits = np.concatenate(nats)[:count].astype(float).clip(0) / np.log(2)  # rounding can go below 0
    losses = (bits * data.loss_weights(Samples(answers, scored))).mean(1)
    return Evaluation(losses, accuracy, right.sum(1), load, bits[scored].sum().item())
