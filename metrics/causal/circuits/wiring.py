"""One layer as nodes: what each sender writes, and a pass in which each receiver reads its own stream."""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ....models.block import Block, in_sublayer
from ....models.devices.backend import backend, with_kernels
from ....models.ffn.experts import MixtureOfExperts
from ....models.ffn.normed_experts import NormedExperts
from ....models.layers import Linear, Norm, along, contract
from ....models.layout import Layout
from ....models.sites import Tap, untapped
from ....models.stream import Stream
from ...engine.stage import Captured, Tails, run_rows
from .graph import sublayer_inlets

Parts = Float[Array, "part row slot width"]
# From the layer's receivers that are wanted, and the sites so far: what they read beside the stream.
Offsets = Callable[[int, slice, Captured], Parts]


def sending_sites(block: Block) -> tuple[str, ...]:
    """The sites that `sent` reads, where the layer has them."""
    ffns = (in_sublayer("ffn_output", number) for number in range(1, len(block.norms)))
    return "head_output", "experts", "expert_output", "shared_expert_output", "layer_embedding_output", *ffns


def sent(block: Block, seen: Captured, sublayers: int | None = None) -> Parts:
    """What each sender adds to the stream: all the layer's, or those of its first `sublayers`."""
    count = len(block.norms) + (block.embedding_gate is not None)
    return jnp.concatenate([_sent_by(block, seen, number) for number in range(sublayers or count)])


def _sent_by(block: Block, seen: Captured, number: int) -> Parts:
    if number == len(block.norms):
        return seen["layer_embedding_output"][None]
    if number == 0:
        heads, output = seen["head_output"], block.attention.output
        parts = contract("rths,whs->hrtw", heads, output.weight[...].reshape(-1, *heads.shape[2:]))
        parts = _sharing_bias(parts, output)
    elif number == 1 and isinstance(ffn := block.ffn, MixtureOfExperts):
        is_chosen = jax.nn.one_hot(seen["experts"], ffn.settings.count)
        parts = contract("rtcw,rtce->ertw", seen["expert_output"], is_chosen)
        parts = _normed(parts, ffn.routed_norm if isinstance(ffn, NormedExperts) else None)
        parts = parts if ffn.shared is None else jnp.concatenate([parts, seen["shared_expert_output"][None]])
    else:
        parts = seen[in_sublayer("ffn_output", number)][None]
    return block.config.residual_scale * _normed(parts, block.output_norm(number))


def _sharing_bias(parts: Parts, module: Linear | Norm) -> Parts:
    """A later norm makes a bias vary with the run, so it must belong to some sender."""
    return parts if module.bias is None else parts + along(module.bias, parts) / len(parts)


def _normed(parts: Parts, norm: Norm | None) -> Parts:
    """Each part's share of the norm of their sum, at that sum's scale."""
    if norm is None:
        return parts
    parts = parts - parts.mean(-1, keepdims=True) if norm.centred else parts
    scale = jax.lax.rsqrt(jnp.square(parts.sum(0, keepdims=True)).mean(-1, keepdims=True) + norm.eps)
    return _sharing_bias(norm.gained(parts * scale), norm)


def run_wired(
    block: Block, x: Stream, layout: Layout, tails: Tails | None, offsets: Offsets
) -> tuple[Stream, Captured]:
    """Runs a layer whose receivers read the stream plus `offsets(sublayer, receivers, sites so far)`."""
    block = with_kernels(block, replace(backend().comparing_kernels, expert_outputs=True))
    inlets, seen = sublayer_inlets(block.config, block.layer_config), {}
    starts = [0, *accumulate(sum(each.groups for each in group) for group in inlets)]

    def sublayer(number: int, x: Array, layout: Layout, tap: Tap) -> Array:
        prepare = jax.vmap(partial(block.module_input, number, layout=layout, tap=untapped))
        inputs, start = [], starts[number]
        for inlet in inlets[number]:
            inputs.append(
                prepare(x[None] + offsets(number, slice(start, start := start + inlet.groups), seen))
            )
        if number == 1 and isinstance(ffn := block.ffn, MixtureOfExperts):
            return ffn.of_inputs(inputs[0][0], inputs[1][: ffn.settings.count], inputs[1][-1], tap)
        if not inlets[number][0].maps:
            return block.module_output(number, inputs[0][0], layout, tap)
        mixer = block.attention
        for inlet, own in zip(inlets[number], inputs, strict=True):
            for path in inlet.maps:
                mixer = _reading(mixer, path, own)
        return mixer(x, layout, tap)

    wired = partial(block, sublayer=sublayer)
    return run_rows(wired, x, layout, tails, lambda _, site, value: seen.setdefault(site, value)), seen


def _reading(module: Any, path: str, inputs: Parts) -> Any:
    """A view of `module` whose linear map at `path` takes `inputs`, whatever it is given."""
    name, _, rest = path.partition(".")
    view, part = copy.copy(module), getattr(module, name)
    vars(view)[name] = _reading(part, rest, inputs) if rest else _FedApart(part, inputs)
    return view


class _FedApart(Linear):
    """A linear map of which each group of outputs has an input of its own."""

    def __init__(self, linear: Linear, inputs: Parts) -> None:
        self.weight, self.bias, self.inputs = linear.weight, linear.bias, inputs

    def __call__(self, x: Array) -> Float[Array, "row slot outputs"]:
        weight = self.weight[...].reshape(len(self.inputs), -1, x.shape[-1])
        y = contract("grtw,gsw->rtgs", self.inputs, weight).reshape(*x.shape[:2], -1)
        return y if self.bias is None else y + along(self.bias, y)
