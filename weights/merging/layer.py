"""Fits one layer. Its result keeps the layer's shape: each group's KV heads are copies of the shared one."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from ...models.block import Block
from .channels import Channels, Part, channel_sets
from .grouping import cheapest_groups, importance, pair_costs, readings
from .heads import Heads
from .moments import Regression, Survey, regression, spreads, survey
from .solver import adjoint, ratio, shared_head, with_floor
from .streams import Streams, summed
from .windows import token_count

_RANK_TOLERANCE = 1e-5  # a smaller share of the weights' largest singular value is rounding
_LEAST_SPREAD = 1e-3  # every direction counts as varying by this share of the mean, seen or not


class Grouped(NamedTuple):
    """A layer whose heads are so ordered that each group's are neighbours, and what it saw of the text."""

    block: Block
    groups: Int[np.ndarray, "group member"]  # the KV heads' former numbers
    seen: Survey


def surveyed(block: Block, streams: Streams) -> Survey:
    return summed(survey(block, *batch) for batch in streams)


def grouped(block: Block, seen: Survey, kv_heads: int) -> Grouped:
    heads = Heads(block)
    groups = np.arange(block.layer_config.kv_heads).reshape(kv_heads, -1)
    if kv_heads > 1:
        groups = cheapest_groups(pair_costs(heads, seen), kv_heads)
    order = groups.ravel()
    queries = np.arange(block.config.heads).reshape(len(order), -1)[order].ravel()
    heads.reorder(order)
    seen = Survey(
        seen.tokens,
        {channels: each[:, order][:, :, :, order] for channels, each in seen.covariance.items()},
        {channels: each[:, queries] for channels, each in seen.queries.items()},
        seen.outputs[queries],
    )
    return Grouped(heads.as_block(), groups, seen)


class _Basis(NamedTuple):
    """The singular value decomposition of each group's joined weights, without what is only rounding."""

    axes: np.ndarray  # [group, block, joined, coordinate]
    strengths: np.ndarray  # [group, block, coordinate]
    rows: np.ndarray  # [group, block, coordinate, input]

    @staticmethod
    def of(heads: Heads, channels: Channels, groups: int) -> "_Basis":
        writers = channels.take(heads.writers(channels.part))
        members = writers.reshape(groups, -1, *writers.shape[1:]).transpose(0, 3, 1, 4, 2)
        joined = members.reshape(groups, channels.blocks, -1, inputs := writers.shape[1])
        joined = np.pad(joined, [(0, 0)] * 3 + [(0, max(channels.size - inputs, 0))])
        axes, strengths, rows = np.linalg.svd(joined, full_matrices=False)
        kept = strengths > _RANK_TOLERANCE * strengths[..., :1]
        return _Basis(axes, strengths * kept, rows[..., :inputs] * kept[..., None])

    def to_coordinates(self) -> np.ndarray:
        matrix = ratio(1, self.strengths)[..., None] * adjoint(self.axes)
        return matrix.astype(np.complex64 if np.iscomplexobj(matrix) else np.float32)


def shared(layer: Grouped, streams: Streams, parts: Collection[Part]) -> Heads:
    """Returns the layer with `parts` merged, and each head's own map folded into its readers."""
    heads, count = Heads(layer.block), len(layer.groups)
    sets = [each for each in channel_sets(layer.block) if each.part in parts]
    bases = {each: _Basis.of(heads, each, count) for each in sets if not each.signs_only}
    maps = {channels: basis.to_coordinates() for channels, basis in bases.items()}
    seen = summed(spreads(layer.block, *batch, maps) for batch in streams)
    for channels in sets:
        if channels.signs_only:
            writer, own = _by_signs(heads, layer, channels)
        else:
            writer, own = _by_fit(heads, layer, channels, bases[channels], seen.pop(channels))
        writers, readers = heads.writers(channels.part), heads.readers(channels.part)
        channels.put(writers, writer.transpose(0, 3, 1, 2).repeat(len(writers) // count, axis=0))
        own = own.swapaxes(1, 2).reshape(len(readers), channels.blocks, channels.size, channels.size)
        channels.put(readers, (channels.take(readers).swapaxes(1, 2) @ own.conj()).swapaxes(1, 2))
        heads.set_writers(channels.part, writers)
        heads.set_readers(channels.part, readers)
    if "keys" in parts:
        heads.average_key_norm(count)
    return heads


def _by_fit(
    heads: Heads, layer: Grouped, channels: Channels, basis: _Basis, spread: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the shared weights, [group, block, size, input], and maps, [group, block, head, size, size]."""
    (count, members), blocks, size = layer.groups.shape, channels.blocks, channels.size
    wanted = (basis.axes * basis.strengths[..., None, :]).reshape(count, blocks, members, size, -1)
    reading = readings(heads, layer.seen, channels)
    if channels.part == "keys":
        reading = reading * importance(heads, layer.seen)[:, None, None]
    shared, own = shared_head(
        wanted.repeat(heads.own.heads // heads.own.kv_heads, axis=2),
        with_floor(spread, _LEAST_SPREAD + spread.shape[-1] / layer.seen.tokens),
        with_floor(reading, 1e-6).reshape(blocks, count, -1, size, size).swapaxes(0, 1),
    )
    # The shared head gets the size of the heads that it replaces, which suits 16-bit weights.
    scale = np.sqrt(np.square(basis.strengths).sum(-1) / (members * size))[..., None, None]
    scale = np.where(scale > 0, scale, 1)
    return scale * adjoint(shared[:, :, 0]) @ basis.rows, own / scale[:, :, None]


def _by_signs(heads: Heads, layer: Grouped, channels: Channels) -> tuple[np.ndarray, np.ndarray]:
    """Like `_by_fit`: each group's mean, after every channel has the sign that agrees with the others."""
    config, (count, members) = layer.block.config, layer.groups.shape
    covariance = layer.seen.covariance[channels].real.reshape(channels.blocks, count, members, count, members)
    leading = np.linalg.eigh(np.einsum("bgmgn->gbmn", covariance))[1][..., -1]
    signs = np.where(leading < 0, -1.0, 1.0)
    if channels.part == "keys" and config.qk_norm and config.norm == "layer":  # it subtracts their mean
        signs = np.ones_like(signs)
    writers = channels.take(heads.writers(channels.part))
    mean = np.einsum("gbm,gmibs->gbsi", signs / members, writers.reshape(count, members, *writers.shape[1:]))
    return mean, signs.repeat(heads.own.heads // heads.own.kv_heads, axis=2)[..., None, None]


def corrected(
    heads: Heads, streams: Streams, intact_block: Block, intact: Streams, *, advances_intact: bool
) -> Block:
    """Returns the layer with its output projection refitted, to come closest to the intact stream.

    The correction is a ridge regression, whose penalty counts as much as one token for each input.
    """
    block = heads.as_block()

    def terms() -> Iterator[Regression]:
        for number, ((before, _), batch) in enumerate(zip(intact, streams, strict=True)):
            sums, after = regression(intact_block, before, block, *batch)
            if advances_intact:
                intact.write(number, after)
            yield sums

    inputs, errors = summed(terms())
    strengths = inputs.diagonal()
    if "output.bias" in heads.values:  # which takes up the means freely
        strengths = strengths - (1 - 1e-4) * inputs[-1] ** 2 / strengths[-1]
    ridge = len(inputs) / token_count(streams.batches) * np.where(strengths > 0, strengths, 1)
    correction = np.linalg.solve(inputs + np.diag(ridge), errors)
    output = heads.values["output.weight"]
    output += correction[: output.shape[1]].T
    if "output.bias" in heads.values:
        heads.values["output.bias"] += correction[-1]
    return heads.as_block()
