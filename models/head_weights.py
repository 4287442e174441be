"""Attention's weights by head, their products, and how heads compose (Elhage et al. 2021)."""

from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float

from .devices.placement import fetch
from .errors import HeadwiseError, parse_choice
from .factored import Factored
from .layers import Linear, Norm
from .mixers.attention import Attention

if TYPE_CHECKING:
    from .decoder import Decoder

Reading = Float[np.ndarray, "head width _"]
Bias = Float[np.ndarray, "head _"]


@dataclass(frozen=True, eq=False, repr=False)
class HeadWeights:
    """One layer's attention. Vectors are rows: head h's query, unrotated, is x @ q[h] + q_bias[h]."""

    q: Reading
    k: Reading
    v: Reading
    output: Float[np.ndarray, "head _ width"]
    q_bias: Bias
    k_bias: Bias
    v_bias: Bias

    def __repr__(self) -> str:
        return "HeadWeights of {} heads, with a width of {} and a size of {}".format(*self.q.shape)

    @property
    def ov(self) -> Factored:
        """[head, width, width]: x @ ov[h] is what the head writes when it attends to x alone."""
        return Factored(self.v, self.output)

    @property
    def qk(self) -> Factored:
        """[head, width, width]: x @ qk[h] @ y is the score of x for y, before its scale and any rotation."""
        return Factored(self.q, self.k.mT)


# An affine map is held as a matrix [inputs + 1, outputs], whose last row is the bias.
def _on_host(parameter: Any) -> np.ndarray:
    return fetch(parameter[...]).astype(np.float64)


def _affine(linear: Linear) -> np.ndarray:
    if type(linear) is not Linear:
        raise HeadwiseError(f"{type(linear).__name__} is a custom module, with no known weights by head")
    weight = _on_host(linear.weight).T
    return np.vstack([weight, np.zeros(weight.shape[1]) if linear.bias is None else _on_host(linear.bias)])


def _then_norm(affine: np.ndarray, norm: Norm | None) -> np.ndarray:
    """The map and then the norm, but for its division. A shorter norm acts on each head."""
    if norm is None:
        return affine
    outputs = affine.reshape(len(affine), -1, norm.size)
    if norm.centred:
        outputs = outputs - outputs.mean(-1, keepdims=True)
    outputs = outputs * (1 if norm.weight is None else norm.offset + _on_host(norm.weight))
    outputs[-1] += 0 if norm.bias is None else _on_host(norm.bias)
    return outputs.reshape(affine.shape)


def _after_norm(norm: Norm | None, affine: np.ndarray) -> np.ndarray:
    """The norm, but for its division, and then the map."""
    if norm is None:
        return affine
    weight, bias = affine[:-1], affine[-1]
    bias = bias if norm.bias is None else bias + _on_host(norm.bias) @ weight
    weight = weight if norm.weight is None else weight * (norm.offset + _on_host(norm.weight))[:, None]
    return np.vstack([weight - weight.mean(0) if norm.centred else weight, bias])


def _chained(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    joined = first @ second[:-1]
    joined[-1] += second[-1]
    return joined


def _maps(attention: Attention, fold: bool) -> dict[str, np.ndarray]:
    """From the attention's input to its queries, and to any keys and values that it makes itself."""
    q, k, v, own = attention.q, attention.k, attention.v or attention.k, attention.layer_config
    if k is None or v is None:
        return {"q": _then_norm(_affine(q), attention.q_norm if fold else None)}
    if (short := attention.compression) is None:
        norms = (attention.q_norm, attention.k_norm, None) if fold else (None,) * 3
        return dict(zip("qkv", map(_then_norm, map(_affine, (q, k, v)), norms), strict=True))

    def through(down: Linear | None, norm: Norm | None, up: Linear) -> np.ndarray:
        whole = _affine(up)
        whole = whole if down is None else _chained(_then_norm(_affine(down), norm if fold else None), whole)
        return whole.reshape(len(whole), own.heads, -1)

    queries, keys = through(short.query, short.query_norm, q), through(short.kv, short.kv_norm, k)
    shared = _affine(short.shared_key)[:, None].repeat(own.heads, axis=1)
    order = np.arange(shared.shape[-1])  # as at the sites: the rotated channels come first
    order = np.r_[order[::2], order[1::2]] if short.settings.interleaved and short.rotary else order
    queries = np.dstack([queries[..., keys.shape[-1] :][..., order], queries[..., : keys.shape[-1]]])
    maps = queries, np.dstack([shared[..., order], keys]), through(short.kv, short.kv_norm, v)
    return {name: each.reshape(len(each), -1) for name, each in zip("qkv", maps, strict=True)}


def head_weights(model: "Decoder", layer: int | np.integer, *, fold: bool) -> HeadWeights:
    config = model.config
    if not isinstance(layer, Integral) or not 0 <= layer < config.layers:
        raise HeadwiseError(f"there is no layer {layer!r}: the model has layers 0-{config.layers - 1}")
    own, maps = config.layer(layer := int(layer)), {}
    for at in dict.fromkeys([config.kv_from[layer] if config.kv_from else layer, layer]):
        block = model.blocks[at]
        if not isinstance(block.attention, Attention):
            raise HeadwiseError(f"layer {at} has {type(block.attention).__name__} in the place of attention")
        norm = block.attention_norm if fold and block.layer_config.norm_placement in ("pre", "both") else None
        maps |= {name: _after_norm(norm, each) for name, each in _maps(block.attention, fold).items()}
    block, parts = model.blocks[layer], {}
    for name, size in (("q", own.head_size), ("k", own.head_size), ("v", own.value_size)):
        by_head = maps[name].reshape(config.width + 1, -1, size).swapaxes(0, 1)
        by_head = by_head.repeat(own.heads // len(by_head), axis=0)
        parts |= {name: by_head[:, :-1], f"{name}_bias": by_head[:, -1]}
    output = _then_norm(_affine(block.attention.output), block.output_norm(0) if fold else None)[:-1]
    if fold:
        output = config.residual_scale * output
        # Where every reader of the stream takes its mean away, none sees the mean of what a head writes.
        if config.norm == "layer" and own.norm_placement != "output":
            output -= output.mean(-1, keepdims=True)
    parts["output"] = output.reshape(own.heads, own.value_size, -1)
    return HeadWeights(**{name: np.ascontiguousarray(each, np.float32) for name, each in parts.items()})


def composition_scores(
    model: "Decoder", into: str, *, fold: bool = True
) -> Float[np.ndarray, "layer head layer head"]:
    """How much of what one head writes a later one reads `into` its "q", "k" or "v": ‖AB‖ / (‖A‖ ‖B‖).

    The writer comes first. It is NaN where the other head cannot read it, or either does not exist.
    """
    into, config = parse_choice(into, "kind of composition", tuple("qkv")), model.config
    most = max(layer.heads for layer in config.each_layer)
    scores, written = np.full((config.layers, most) * 2, np.nan), {}
    for layer in config.attention_layers:
        heads = model.heads(layer, fold=fold)
        read = _thin({"q": heads.qk, "k": heads.qk.T, "v": heads.ov}[into])
        source = config.kv_from[layer] if config.kv_from and into != "q" else layer
        for earlier, writes in written.items():
            if earlier < source:
                products = np.tensordot(writes, read, (1, 1))
                scores[earlier, : len(writes), layer, : len(read)] = np.linalg.norm(products, axis=(1, 3))
        written[layer] = _thin(heads.ov.T)
    return scores


def _thin(matrices: Factored) -> Float[np.ndarray, "head width rank"]:
    """Of norm 1, and with the same norm as the matrices in any product that has them on the right."""
    thin = matrices.left @ np.linalg.qr(matrices.right.mT).R.mT
    with np.errstate(invalid="ignore"):  # a head whose weights are all 0 has no score
        return thin / np.linalg.norm(thin, axis=(1, 2), keepdims=True)
