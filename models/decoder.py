"""The one decoder."""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import ClassVar, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.core import Tracer
from jax.sharding import Mesh
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float

from .block import LAYER_SCALE, Block
from .cache import KVCache
from .call import Caller, Output, has_only_our_code, is_traced
from .config import RECURRENT_MIXERS, LayerConfig, ModelConfig
from .devices.backend import Kernels
from .devices.placement import putting, shardings
from .ends import Embedding, Readout, Unembed
from .errors import HeadwiseError
from .ffn.routing import CHOICE_BIAS
from .head_weights import HeadWeights, head_weights
from .layers import Initialiser
from .sites import Edit, Probe
from .standing import edited_sites

Module = TypeVar("Module", bound=nnx.Module)
UNCOUNTED = (CHOICE_BIAS, LAYER_SCALE)  # the parameters that no gradient moves


class Decoder(nnx.Module):
    """A causal transformer. It is a pytree, so it passes through `jax.jit`, `vmap` and `grad`.

    `rngs` draws untrained weights of type `dtype`. With `rngs=None` the weights are
    `jax.ShapeDtypeStruct`s, which describe a model of any size without allocating it. An `Initialiser`
    in its place makes the weights in its own way.
    """

    AXES: ClassVar = {"head": ("vocab", "width")}

    def __init__(
        self, config: ModelConfig, *, rngs: nnx.Rngs | Initialiser | None, dtype: DTypeLike = jnp.float32
    ) -> None:
        init = rngs if isinstance(rngs, Initialiser) else Initialiser(rngs, dtype)
        self.config = config
        self.embedding = Embedding(config, init)
        self.blocks = nnx.List([Block(config, layer, init) for layer in range(config.layers)])
        self.readout = Readout(config, init)
        self.head = None if config.tied_embeddings else init.normal(*self.embedding.tokens.shape)

    def __repr__(self) -> str:
        """A short summary. `nnx.display(model)` lists every module and weight."""
        config = self.config
        mixers, ffns = (dict.fromkeys(map(words, config.each_layer)) for words in (_mixer_words, _ffn_words))
        return (
            f"Decoder of {_counted_size(self):,} parameters in {self.unembedding.dtype}\n"
            f"  layers: {config.layers}, of width {config.width:,}\n"
            f"  {'mixers' if config.mixers else 'attention'}: {'; '.join(mixers)}\n"
            f"  feed-forward: {'; '.join(sorted(ffns, reverse=True))}\n"
            f"  vocabulary: {config.vocab_size:,} tokens; context: {config.context:,} tokens"
            + (f"\n  standing edits: {sites}" if (sites := edited_sites(self)) else "")
        )

    __str__ = __repr__

    @property
    def unembedding(self) -> Float[Array, "vocab embedding"]:
        return (self.embedding.tokens if self.head is None else self.head).get_value()

    @property
    def unembed(self) -> Unembed:
        return Unembed(self.unembedding, self.config.logit_cap)

    def __call__(
        self,
        tokens: ArrayLike | Sequence[Sequence[int]],
        *,
        mask: ArrayLike | Sequence[Sequence[int]] | None = None,
        capture: str | Iterable[str] = (),
        positions: ArrayLike | Sequence[int] | None = None,
        edit: Mapping[str, Edit] | None = None,
        cache: KVCache | None = None,
        kernels: Kernels | None = None,
    ) -> Output:
        """Runs `tokens`, int [batch, position].

        `mask` is false at padding. `capture` names the sites to return, and `edit` maps sites to
        functions that replace their values. With `positions`, the logits and the captures have only those
        of `tokens`' columns. With a `cache`, the tokens follow those that it holds, and the output has the
        cache with them added. `kernels` chooses faster ways to compute.

        Outside `jax.jit`, layers are compiled for a few lengths, to which the tokens are padded inside.
        """
        tokens = tokens if isinstance(tokens, Tracer) else check_tokens(tokens, self.config)
        if mask is not None:
            mask = jnp.asarray(mask, bool) if is_traced(mask) else np.asarray(mask, bool)
        if tokens.ndim == 1:
            raise HeadwiseError(
                f"tokens must be [batch, position], not of shape {tokens.shape}; add a batch axis, as in "
                "model([tokens])"
            )
        shape = (tokens if mask is None else mask).shape
        if tokens.ndim != 2 or shape != tokens.shape:
            raise HeadwiseError(
                f"tokens and mask must have one shape [batch, position], not {tokens.shape} and {shape}"
            )
        check_length(tokens.shape[1], self.config)
        if not isinstance(kernels, Kernels | None):
            raise HeadwiseError(f"kernels must be a headwise.models.Kernels, not {kernels!r:.60}")
        kept = None if positions is None else _check_positions(positions, tokens.shape[1])
        probe = Probe(self.config, [capture] if isinstance(capture, str) else capture, edit or {})
        # Under `jax.jit` the caller compiles the whole; and the user's own code must run on each call.
        in_stages = not is_traced(tokens, mask, kept, cache, jnp.add(0, 0)) and has_only_our_code(self)
        return Caller(self, kernels or Kernels(), in_stages=in_stages)(tokens, mask, probe, kept, cache)

    def heads(self, layer: int | np.integer, *, fold: bool = False) -> HeadWeights:
        """The weights of one layer's attention, by head, with each KV head repeated for those that read it.

        With `fold`, the norms' gains and biases are folded in, and under LayerNorm the weights are centred.
        """
        return head_weights(self, layer, fold=fold)


def _check_positions(positions: ArrayLike | Sequence[int], length: int) -> Array | np.ndarray:
    """Returns them counted from the start."""
    given = jnp.atleast_1d(positions) if isinstance(positions, Tracer) else np.atleast_1d(positions)
    if given.ndim != 1 or given.size == 0 or not np.issubdtype(given.dtype, np.integer):
        raise HeadwiseError(f"positions must be a list of whole numbers, such as [-1], not {positions!r:.60}")
    if isinstance(given, np.ndarray) and (wrong := given[(given < -length) | (given >= length)]).size:
        raise HeadwiseError(f"position {wrong[0]} is out of range: the tokens have positions 0-{length - 1}")
    return given + length * (given < 0)


def _mixer_words(layer: LayerConfig) -> str:
    if layer.mixer in RECURRENT_MIXERS:
        return f"{layer.mixer}, {layer.heads} heads with a state of {layer.head_size} × {layer.value_size}"
    if layer.mixer != "attention":
        return layer.mixer
    keys = f"with a latent vector of {layer.latent.kv_rank}" if layer.latent else f"{layer.kv_heads} KV heads"
    source = "" if layer.sharing.reads is None else " from an earlier layer"
    return f"{layer.heads} heads of size {layer.head_size}, {keys}{source}"


def _ffn_words(layer: LayerConfig) -> str:
    if experts := layer.experts:
        return f"top {experts.top_k} of {experts.count} experts of width {experts.width:,}"
    return f"width {layer.ffn_width:,}"


def check_tokens(tokens: object, config: ModelConfig) -> np.ndarray:
    """Refuses ids that are not in the vocabulary. A device would clamp them, or answer with NaN."""
    try:
        ids = np.asarray(tokens)
    except ValueError:
        raise HeadwiseError("the rows of tokens differ in length: pad them and give a mask") from None
    if ids.dtype.kind == "U":
        raise HeadwiseError("tokens must be integer ids, not text; get them with tokenizer.encode(text)")
    if ids.size == 0 or not np.issubdtype(ids.dtype, np.integer):
        raise HeadwiseError(f"tokens must be integer ids, at least one; got {ids.size} of type {ids.dtype}")
    if (wrong := ids[(ids < 0) | (ids >= config.vocab_size)]).size:
        raise HeadwiseError(f"token id {wrong[0]} is outside the vocabulary, 0-{config.vocab_size - 1}")
    return ids


def check_length(length: int, config: ModelConfig) -> None:
    if length > config.context:
        raise HeadwiseError(f"{length} tokens exceed the model's context of {config.context}")


def parameters(model: nnx.Module) -> dict[str, nnx.Param]:
    """A model's parameters by dotted name, such as `blocks.0.attention.q.weight`."""
    return {
        ".".join(map(str, path)): node for path, node in nnx.iter_graph(model) if isinstance(node, nnx.Param)
    }


def filled(model: Module, values: Mapping[str, Array]) -> Module:
    """Sets the model's parameters to `values`, and returns it."""
    for name, slot in parameters(model).items():
        slot.set_value(values[name])
    return model


@lru_cache(maxsize=16)
def outline(config: ModelConfig) -> Decoder:
    """A model of shapes alone. Building one is slow, so it is shared: never change it."""
    return Decoder(config, rngs=None)


def with_parameters(config: ModelConfig, values: Mapping[str, Array]) -> Decoder:
    """The inverse of `parameter_values`."""
    return filled(Decoder(config, rngs=None), values)


def parameter_values(model: nnx.Module) -> dict[str, Array]:
    return {name: each.get_value() for name, each in parameters(model).items()}


def placed(model: Decoder, mesh: Mesh | None, *, over_data: bool = False) -> Decoder:
    """The model on `mesh`, or as it is if that is None."""
    if mesh is None:
        return model
    put = putting(model, mesh, over_data=over_data)
    return filled(
        nnx.clone(model), {name: put(name, value) for name, value in parameter_values(model).items()}
    )


def untrained(
    config: ModelConfig,
    seed: int,
    mesh: Mesh | None,
    *,
    dtype: DTypeLike = jnp.float32,
    over_data: bool = False,
) -> Decoder:
    """`Decoder(config, rngs=nnx.Rngs(seed))`, with each device drawing only its own slices."""
    if mesh is None:
        return Decoder(config, rngs=nnx.Rngs(seed), dtype=dtype)
    draw = jax.jit(
        lambda: parameter_values(Decoder(config, rngs=nnx.Rngs(seed), dtype=dtype)),
        out_shardings=shardings(Decoder(config, rngs=None), mesh, over_data=over_data),
    )
    return with_parameters(config, draw())


def count_parameters(config: ModelConfig) -> int:
    """Allocates nothing. Tied embeddings count once, and `UNCOUNTED` ones, as in transformers, not."""
    return _counted_size(outline(config))


def _counted_size(model: Decoder) -> int:
    return sum(each.size for name, each in parameters(model).items() if not name.endswith(UNCOUNTED))
