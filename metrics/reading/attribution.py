"""Direct attribution: what each part writes towards a logit, with every norm held at the run's own scale.

With the norms' scales fixed, the logit is linear in the residual stream. So its direction is carried back
from the unembedding, and each part's output is read along the direction that holds where it is added.
A soft cap is held likewise: each logit keeps the ratio of its capped to its uncapped value.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ...models.block import Block
from ...models.config import ModelConfig
from ...models.decoder import Decoder
from ...models.devices.backend import backend, with_kernels
from ...models.ends import Readout, Unembed
from ...models.ffn.normed_experts import NormedExperts
from ...models.layers import Norm, along, contract, soft_cap
from ...models.layout import Layout
from ...models.sites import kernels_for, unit_shape
from ...models.stream import Bundle, residual_of
from ..engine.batching import Progress
from ..engine.caching import Cache, for_job
from ..engine.custom_models import check_model
from ..engine.packing import Pack
from ..engine.passes import EMBEDDING, layer_inputs, model_input
from ..engine.vocabulary import Chunks
from .lens import NO_FOIL, Targeted, map_targeted

Stream = Float[Array, "pack slot width"]
_READS = ("head_output", "attention_output", "ffn_output", "experts", "expert_output")


class Part(NamedTuple):
    layer: int  # −1 for the embedding, and the number of layers for the final norm
    name: str
    unit: int | None = None


def attributed_parts(config: ModelConfig) -> list[Part]:
    """The parts, in the order of `direct_attribution`. A `bias` is what a layer adds whatever the text."""
    parts = [Part(EMBEDDING, "embedding")]
    for layer in range(config.layers):
        parts += [Part(layer, "head", head) for head in range(unit_shape(config, "head_output", layer)[0])]
        if experts := config.layer(layer).experts:
            parts += [Part(layer, "expert", expert) for expert in range(experts.count)]
            parts += [Part(layer, "shared-expert")] if experts.shared_width else []
        else:
            parts += [
                Part(layer, "ffn", at if config.ffn_depth > 1 else None) for at in range(config.ffn_depth)
            ]
        parts += [Part(layer, "layer-embedding")] * bool(config.layer_embedding) + [Part(layer, "bias")]
    return [*parts, Part(config.layers, "bias")]


def direct_attribution(
    model: Decoder,
    texts: Sequence[Targeted],
    *,
    last_only: bool = False,
    cache: Cache | None = None,
    progress: Progress | None = None,
) -> Float[np.ndarray, "text part+1"]:
    """Attributes the target's logit minus the foil's, or without a foil minus the mean logit.

    A text's value is the mean over its positions, or with `last_only` that at its last. The last column is
    the difference itself, to which the others sum, unless the user's own code writes to the residual stream.
    """
    check_model(model, _READS)

    def compute(packs: Sequence[Pack], targets: Array, foils: Array) -> Array:
        streams, layout = layer_inputs(model, packs), model_input(packs)[1]
        direction, values = _from_logits(model.readout, model.unembed, streams.pop(), targets, foils)
        columns = [values]
        for layer in reversed(range(model.config.layers)):
            heads = unit_shape(model.config, "head_output", layer)[0]
            direction, values = _through_block(model.blocks[layer], streams[layer], layout, direction, heads)
            columns.append(values)
        return _joined(residual_of(streams[0]), direction, columns[::-1])

    cache = for_job(cache, model, [part for text in texts for part in text], "direct attribution")
    by_text = np.zeros((len(texts), len(attributed_parts(model.config)) + 1))
    for text, values in map_targeted(compute, model, texts, cache, progress):
        by_text[text] = values[-1] if last_only else values.mean(0, dtype=np.float64)
    return by_text


def _along(direction: Stream, x: Array) -> Float[Array, "pack slot 1"]:
    return (direction * x).sum(-1, keepdims=True)


def _through_norm(norm: Norm, x: Stream, direction: Stream) -> tuple[Stream, Float[Array, "pack slot 1"]]:
    """The direction before the norm of `x`, and what the norm's bias adds along the one after it."""

    def centred(values: Array) -> Array:
        return values - values.mean(-1, keepdims=True) if norm.centred else values

    scale = jax.lax.rsqrt(jnp.square(centred(x)).mean(-1, keepdims=True) + norm.eps)
    return centred(norm.gained(direction)) * scale, _along(direction, norm(jnp.zeros_like(x)))


def _cap_ratios(unembed: Unembed, uncapped: Array) -> Array:
    return jnp.where(uncapped == 0, 1, soft_cap(uncapped, unembed.cap) / uncapped)


def _mean_direction(unembed: Unembed, final: Array) -> Float[Array, "#pack #slot embedding"]:
    """The direction along which the final states give their mean logits."""
    if unembed.cap is None:
        return unembed.weights.mean(0, dtype=final.dtype)[None, None]
    chunks = Chunks(unembed)

    def add(total: Array, index: Array) -> tuple[Array, None]:
        chunk = chunks.unembed(index)
        ratios = _cap_ratios(unembed, chunk.uncapped.logits(final)) * chunks.is_new(index)[None, None]
        return total + contract("psv,ve->pse", ratios, chunk.weights), None

    return jax.lax.scan(add, jnp.zeros_like(final), chunks.indices)[0] / len(unembed.weights)


@jax.jit
def _from_logits(
    readout: Readout,
    unembed: Unembed,
    x: Stream,
    targets: Int[Array, "pack slot"],
    foils: Int[Array, "pack slot"],
) -> tuple[Stream, Float[Array, "pack slot 2"]]:
    """The direction in the last residual stream; the final norm's bias, and the difference in logits."""
    final = readout(x)

    def of_tokens(tokens: Array) -> Stream:
        ratios = _cap_ratios(unembed, unembed.uncapped.logit_of(final, tokens))
        return ratios[..., None] * unembed.weights[tokens].astype(x.dtype)

    others = jnp.where(foils[..., None] == NO_FOIL, _mean_direction(unembed, final), of_tokens(foils))
    direction = of_tokens(targets) - others
    total = _along(direction, final)
    direction, bias = direction / readout.divisor, jnp.zeros_like(total)
    if readout.project is not None:
        direction = contract("pse,ew->psw", direction, readout.project.weight[...])
    if readout.norm is not None:
        direction, bias = _through_norm(readout.norm, x, direction)
    return direction, jnp.concatenate([bias, total], axis=-1)


@partial(jax.jit, static_argnames="heads")
def _through_block(
    block: Block, x: Stream | Bundle, layout: Layout, direction: Stream, heads: int
) -> tuple[Stream, Array]:
    """From the direction at a layer's output: that at its input, and the values of its parts."""
    config, block = block.config, with_kernels(block, kernels_for(_READS, backend().fast_kernels))

    def run(gains: Float[Array, "pack slot head 1"]) -> tuple[Array, dict[str, Array]]:
        seen = {}
        block(x, layout, lambda site, v: seen.setdefault(site, v * gains if site == "head_output" else v))
        return seen["attention_output"], seen

    ones = jnp.ones((*direction.shape[:2], heads, 1), direction.dtype)
    attention, to_heads, seen = jax.vjp(run, ones, has_aux=True)
    outputs = [
        attention,
        seen["ffn_output"],
        *(seen[f"ffn_output_{at}"] for at in range(1, config.ffn_depth)),
    ]
    if block.layer_scale is not None:
        direction *= along(block.layer_scale, direction)
    embedded = [_along(direction, seen["layer_embedding_output"])] if config.layer_embedding else []
    direction, directions, bias = _through_sums(block, residual_of(x), outputs, direction)

    by_head = to_heads(directions[0])[0][..., 0]
    bias += _along(directions[0], attention) - by_head.sum(-1, keepdims=True)
    ffns = list(map(_along, directions[1:], outputs[1:]))
    if "experts" in seen:
        to_experts = directions[1]
        if isinstance(block.ffn, NormedExperts):
            to_experts = _through_norm(block.ffn.routed_norm, seen["routed_output"], to_experts)[0]
        chosen = (seen["expert_output"] * to_experts[:, :, None]).sum(-1, keepdims=True)
        experts = (chosen * jax.nn.one_hot(seen["experts"], seen["router_logits"].shape[-1])).sum(2)
        ffns = [experts, *[ffns[0] - experts.sum(-1, keepdims=True)] * ("shared_expert_output" in seen)]
    return direction, jnp.concatenate([by_head, *ffns, *embedded, bias], axis=-1)


def _through_sums(
    block: Block, stream: Stream, outputs: list[Stream], direction: Stream
) -> tuple[Stream, list[Stream], Float[Array, "pack slot 1"]]:
    """The direction at the layer's input and at each sublayer's output, and what the norms' biases add."""
    scale, placement = block.config.residual_scale, block.layer_config.norm_placement
    bias = jnp.zeros_like(stream[..., :1])
    if placement == "pre":
        return direction, [scale * direction] * len(outputs), bias
    norms, inputs = [first if second is None else second for first, second in block.norms], []
    for norm, output in zip(norms, outputs, strict=True):
        inputs.append(stream + scale * output if placement == "post" else output)
        stream = norm(inputs[-1]) if placement == "post" else stream
    directions = []
    for norm, x in zip(reversed(norms), reversed(inputs), strict=True):
        before, added = _through_norm(norm, x, direction if placement == "post" else scale * direction)
        direction, bias = before if placement == "post" else direction, bias + added
        directions.append(scale * before if placement == "post" else before)
    return direction, directions[::-1], bias


@jax.jit
def _joined(embedded: Stream, direction: Stream, columns: list[Array]) -> Array:
    return jnp.concatenate([_along(direction, embedded), *columns], axis=-1)
