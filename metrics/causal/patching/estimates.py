"""Estimates of every unit's patch at once: its change times the metric's gradient."""

import zlib
from collections.abc import Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ....models.decoder import Decoder
from ....models.errors import HeadwiseError
from ...engine.batching import Progress, collect
from ...engine.caching import Cache
from ...engine.flat import FlatModel
from ...engine.passes import Stage, run_layers
from .intact import IntactRun, run_intact
from .pairs import Aligned, PromptPair, Shape, bands
from .scores import Score
from .setting import Setting
from .tails import later_block, pull_back


class Estimated(NamedTuple):
    """As `Patched`. The positions of all prompts end together, and without `by_position` there is one."""

    effects: Float[np.ndarray, "pair layer unit position"]
    clean: Float[np.ndarray, " pair"]
    corrupted: Float[np.ndarray, " pair"]
    # The estimate for all embeddings together. With enough steps, it is the gap to the other prompt.
    embeddings: Float[np.ndarray, " pair"]


def check_estimate(direction: str, metric: str, steps: int | None) -> None:
    if steps is not None and not 1 <= steps <= 1000:
        raise HeadwiseError(f"integrated gradients take 1 to 1000 steps, not {steps}")
    if (direction, metric, steps) == ("corrupt", "kl", None):
        raise HeadwiseError(
            "in the clean run the KL is at its minimum, where every gradient is 0; use --direction restore, "
            "or the method integrated or exact"
        )


def estimated_patches(
    model: Decoder,
    pairs: Sequence[PromptPair],
    site: str,
    layers: Sequence[int],
    *,
    bos: int | None,
    direction: str = "restore",
    metric: str = "logit-diff",
    by_position: bool = False,
    steps: int | None = None,
    cache: Cache | None = None,
    progress: Progress | None = None,
) -> Estimated:
    """Attribution patching, with the gradient of the run that is patched.

    With `steps`, integrated gradients: the gradient is averaged over so many Gauss-Legendre points on the
    line between the two prompts' embeddings.
    """
    check_estimate(direction, metric, steps)
    if not (layers := list(layers)):
        raise HeadwiseError("there are no layers to estimate")
    setting = Setting.checked(
        model, pairs, site, layers, bos=bos, direction=direction, metric=metric, is_integrated=bool(steps)
    )
    longest = max(len(pair.patched) for pair in setting.pairs) if by_position else 1
    effects = np.zeros((len(pairs), len(layers), setting.unit_count, longest), np.float32)
    totals = np.zeros((len(pairs), 3), np.float32)
    calls = (
        (
            numbers,
            f"{zlib.crc32(repr((numbers, shape)).encode()):08x}-{numbers[0]}",
            partial(_estimates, setting, batch, shape, layers, by_position, steps),
        )
        for shape, band in bands(setting.pairs, not setting.is_custom, 3 * (steps or 1))
        for numbers, batch in setting.batches(shape, band, 2)
    )
    done = 0
    for numbers, values in collect(calls, setting.cache(cache, layers, by_position, repr(steps))):
        values = values[: len(numbers)]
        of_tail = values[:, 3:].reshape(len(numbers), *effects.shape[1:3], -1)[..., -longest:]
        totals[numbers], effects[numbers, ..., -of_tail.shape[-1] :] = values[:, :3], of_tail
        if progress is not None:
            progress((done := done + len(numbers)) / len(pairs))
    if by_position:
        for row, pair in zip(effects, setting.pairs, strict=True):
            row[..., ~pair.has_position(np.arange(-longest, 0))] = np.nan
    return Estimated(*setting.result(effects, totals[:, :2]), totals[:, 2])


def _estimates(
    setting: Setting,
    pairs: list[Aligned],
    shape: Shape,
    layers: list[int],
    by_position: bool,
    steps: int | None,
) -> Float[Array, "pair value"]:
    """A row has the two intact scores, the estimate for the embeddings, and then those for the units."""
    model = setting.flat_model
    run = run_intact(setting.model, pairs, shape, setting.site, layers)
    score = Score.of(setting.model, run, setting.metric, setting.direction)
    nodes, weights = np.polynomial.legendre.leggauss(steps) if steps else ([-1.0], [2.0])
    total = None
    for node, weight in zip(nodes, weights, strict=True):
        inputs = _inputs_between(model, run, float(node + 1) / 2) if steps else _intact_inputs(run)
        gradient, by_layer = score.gradient(inputs.pop()), {}
        for layer in reversed(range(model.config.layers)):
            gradient, by_layer[layer] = pull_back(
                model.blocks[layer],
                run.batch,
                run.layers[layer]._replace(input=inputs.pop()),
                gradient,
                site=setting.site.tap,
                unit_count=setting.unit_count,
            )
        products = [by_layer[layer] for layer in layers]
        total = _added(total, float(weight) / 2, gradient, run.embedding_change, products, shape, by_position)
    assert total is not None
    return _joined(score.of_intact(run), total)


def _intact_inputs(run: IntactRun) -> list[Array]:
    return [*(layer.input for layer in run.layers), run.last_stream]


def _inputs_between(model: FlatModel, run: IntactRun, share: float) -> list[Array]:
    """Each layer's input and the readout's, with the embeddings moved this `share` towards the donor's."""

    def step(layer: int, block: Stage, x: Array) -> tuple[Array, object]:
        return later_block(block, x, run.batch, run.layers[layer].prefix, {})

    x = run.layers[0].input + share * run.embedding_change
    return [x, *(output for _, output, _ in islice(run_layers(model, x, step, 0), model.config.layers))]


@partial(jax.jit, static_argnames=("shape", "by_position"))
def _added(
    total: Array | None,
    weight: float,
    gradient: Float[Array, "pair tail width"],
    embedding_change: Float[Array, "pair tail width"],
    products: list[Float[Array, "pair tail unit"]],
    shape: Shape,
    by_position: bool,
) -> Float[Array, "pair value"]:
    by_slot = jnp.stack(products, axis=1).swapaxes(2, 3)
    last = shape.tail - shape.read if by_position else 0  # the slots from there on count as one position
    units = jnp.concatenate([by_slot[..., :last], by_slot[..., last:].sum(-1, keepdims=True)], axis=-1)
    embeddings = (gradient * embedding_change).sum((1, 2))[:, None]
    values = weight * _joined(embeddings, units.reshape(len(units), -1))
    return values if total is None else total + values


@jax.jit
def _joined(first: Array, second: Array) -> Array:
    return jnp.concatenate([first, second], axis=1)
