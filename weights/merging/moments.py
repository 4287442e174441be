"""Sums over the tokens of one batch of windows, from which a layer is fitted. Each is one compiled call."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Inexact

from ...models.block import Block
from ...models.devices.backend import Kernels, with_kernels
from ...models.layout import Layout
from .channels import Channels, channel_sets

Stream = Float[Array, "window position width"]
Mask = Bool[Array, "window position"]

_einsum = partial(jnp.einsum, precision="highest")


def _sites(block: Block, x: Stream, mask: Mask) -> dict[str, Array]:
    """Returns every site. The compiler drops whatever the caller does not use."""
    sites = {}
    with_kernels(block, Kernels(outliers_apart=False))(x, Layout.from_mask(mask), sites.setdefault)
    return sites


def _of_part(
    sites: dict[str, Array], channels: Channels
) -> Inexact[Array, "window position head block size"]:
    return channels.take(sites["k" if channels.part == "keys" else "v"])


def _centred(values: Array, mask: Mask) -> Array:
    """Takes each window's mean off, and sets the padding to 0."""
    weight = jnp.expand_dims(mask, range(2, values.ndim)).astype(values.real.dtype)
    mean = (weight * values).sum(1, keepdims=True) / jnp.maximum(weight.sum(1, keepdims=True), 1)
    return weight * (values - mean)


@jax.jit
def output_of(block: Block, x: Stream, mask: Mask) -> Stream:
    return _sites(block, x, mask)["residual_post"]


class Survey(NamedTuple):
    """What grouping needs. The dicts have an entry for each set of channels."""

    tokens: Array
    covariance: dict[Channels, Inexact[Array, "block kv_head size kv_head size"]]
    queries: dict[Channels, Inexact[Array, "block head size size"]]  # their second moments, for keys
    outputs: Float[Array, "head size size"]  # the covariance of each head's output


@jax.jit
def survey(block: Block, x: Stream, mask: Mask) -> Survey:
    sites, covariance, queries = _sites(block, x, mask), {}, {}
    for channels in channel_sets(block):
        values = _centred(_of_part(sites, channels), mask.at[:, 0].set(False))  # BOS is an outlier
        covariance[channels] = _einsum("wpgbs,wphbt->bgsht", values, values.conj())
        if channels.part == "keys":
            scaled = channels.take(sites["q"] * block.attention.scale * mask[:, :, None, None])
            queries[channels] = _einsum("wphbs,wphbt->bhst", scaled, scaled.conj())
    outputs = _centred(sites["head_output"], mask)
    return Survey(mask.sum(), covariance, queries, _einsum("wphs,wpht->hst", outputs, outputs))


@jax.jit
def spreads(
    block: Block,
    x: Stream,
    mask: Mask,
    to_coordinates: dict[Channels, Inexact[Array, "group block coordinate joined"]],
) -> dict[Channels, Inexact[Array, "group block head coordinate coordinate"]]:
    """Returns how each group's keys or values vary, as each of its query heads sees them.

    A softmax feels only how keys differ among those that one query attends to, so that is their covariance.
    Values reach the output only as the head's weighted mean of them, so that is what varies.
    """
    sites, sums = _sites(block, x, mask), {}
    for channels, basis in to_coordinates.items():
        groups, (windows, length) = len(basis), mask.shape
        pattern = (sites["pattern"] * mask[:, None, :, None]).reshape(windows, groups, -1, length, length)
        members = _of_part(sites, channels).reshape(
            windows, length, groups, -1, channels.blocks, channels.size
        )
        joined = members.swapaxes(3, 4).reshape(windows, length, groups, channels.blocks, -1)
        values = _einsum("gbcj,wpgbj->wpgbc", basis, joined)
        # Centring only spares the subtraction below some rounding. Beside a sink, the keys' mean matters.
        if channels.part == "keys" and not block.config.attention_sinks:
            values = _centred(values, mask)
        attend = partial(_einsum, "wghqp,wpgbc->wqgbhc", pattern)
        attended = attend(values.real) + 1j * attend(values.imag) if channels.is_complex else attend(values)
        if channels.part == "values" and block.config.output_bias:  # the bias takes up their mean
            attended -= mask[:, :, None, None, None, None] * attended.sum((0, 1), keepdims=True) / mask.sum()
        sums[channels] = _einsum("wqgbhc,wqgbhd->gbhcd", attended, attended.conj())
        if channels.part == "keys":
            weighted = _einsum("wghp,wpgbc->wpgbhc", pattern.sum(3).astype(values.dtype), values)
            sums[channels] = _einsum("wpgbhc,wpgbd->gbhcd", weighted, values.conj()) - sums[channels]
    return sums


class Regression(NamedTuple):
    """The normal equations for a correction to the output projection."""

    inputs: Float[Array, "input input"]
    errors: Float[Array, "input width"]


@jax.jit
def regression(
    intact_block: Block, intact: Stream, block: Block, x: Stream, mask: Mask
) -> tuple[Regression, Stream]:
    """Returns the sums, and the intact block's output.

    The error is what keeps the merged model's residual stream from the intact one's, so it includes what
    earlier layers got wrong. A token counts by its relative error, as the next norm will see it.
    """
    config, wanted, sites = block.config, _sites(intact_block, intact, mask), _sites(block, x, mask)
    error = wanted["attention_output"] - sites["attention_output"]
    stream = wanted["attention_output"]
    if block.layer_config.norm_placement in (
        "pre",
        "post",
    ):  # an output that is normed cannot make up for the stream
        error, stream = error + (intact - x) / config.residual_scale, stream + intact / config.residual_scale
    inputs = sites["head_output"].reshape(*mask.shape, -1)
    if config.output_bias:
        inputs = jnp.pad(inputs, ((0, 0), (0, 0), (0, 1)), constant_values=1)
    weighted = inputs * (mask / (jnp.square(stream).sum(-1) + 1e-12))[..., None]
    sums = Regression(_einsum("wpi,wpj->ij", weighted, inputs), _einsum("wpi,wpj->ij", weighted, error))
    return sums, wanted["residual_post"]
