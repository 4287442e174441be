"""The layer loop, which runs a model as one compiled call a stage: the embedding, each block, the readout.

Layers of the same kind share a compilation, a pass can start at any layer, and only one layer's
weights are cast to float32 at a time.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, TypeVar

import jax
from jaxtyping import Array, Float, Int

from ...models.decoder import Decoder, check_length, check_tokens
from ...models.devices.backend import Kernels
from ...models.ends import ReadoutStage
from ...models.errors import HeadwiseError
from ...models.flat import FlatModel
from ...models.layout import Layout
from ...models.sites import EMBEDDING
from ...models.stream import Stream
from .packing import Pack, Tokens, stacked
from .stage import Captured, Stage, run_block

T = TypeVar("T")


def check_texts(model: Decoder, texts: Sequence[Tokens], bos: int | None) -> None:
    if len(texts) == 0:
        raise HeadwiseError("there are no texts")
    for text in texts:
        if check_tokens(text, model.config).ndim != 1:
            raise HeadwiseError("texts must be a list of lists of token ids")
        check_length(len(text) + (bos is not None), model.config)
    if bos is not None:
        check_tokens([bos], model.config)


def model_input(packs: Sequence[Pack]) -> tuple[Int[Array, "pack slot"], Layout]:
    """The packs' tokens and layout, on the device."""
    tokens, *layout = jax.device_put([stacked(packs, field) for field in ("tokens", "positions", "segments")])
    return tokens, Layout(*layout)


def stages(model: Decoder | FlatModel) -> list[Stage]:
    return [model.embedding, *model.blocks, ReadoutStage(model.readout)]


def run_layers(
    model: Decoder | FlatModel,
    x: Stream,
    step: Callable[[int, Stage, Any], tuple[Any, T]],
    start: int = EMBEDDING,
    stop: int | None = None,
) -> Iterator[tuple[int, Any, T]]:
    """Passes `x`, the input of layer `start`, through `step(layer, stage, x)` for each stage up to `stop`.

    Yields each layer's number with what `step` returned: its output, and whatever else was wanted of it.
    Layers that the caller does not reach are not computed.
    """
    for layer, stage in enumerate(stages(model)[start + 1 : None if stop is None else stop + 1], start):
        x, wanted = step(layer, stage, x)
        yield layer, x, wanted


def last_output(layers: Iterator[tuple[int, Array, object]], default: Any = None) -> Array:
    """Runs the layer loop to its end, and returns the last output; or `default`, if it has no stage."""
    return next((x for _, x, _ in deque(layers, maxlen=1)), default)


def run_packs(
    model: Decoder, packs: Sequence[Pack], capture: tuple[str, ...] = (), kernels: Kernels | None = None
) -> Iterator[tuple[int, Array, Captured]]:
    """The layer loop of the intact model."""
    tokens, layout = model_input(packs)
    return run_layers(model, tokens, lambda _, stage, x: run_block(stage, x, layout, capture, kernels))


def layer_inputs(model: Decoder, packs: Sequence[Pack]) -> list[Any]:
    """The stream that enters each layer, and then the one that leaves the last."""
    return [x for _, x, _ in islice(run_packs(model, packs), model.config.layers + 1)]


def final_states(model: Decoder, packs: Sequence[Pack]) -> Float[Array, "pack slot embedding"]:
    return last_output(run_packs(model, packs))
