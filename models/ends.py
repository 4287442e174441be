"""The two ends of the decoder: tokens into the residual stream, and the stream out to logits."""

from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from .config import ModelConfig
from .layer_embeddings import LayerEmbeddings
from .layers import Initialiser, Linear, Norm, soft_cap, times_weight
from .layout import Layout
from .own_parts import editing, edits_of
from .sites import Tap, untapped
from .standing import Standing
from .stream import Bundle, Stream


class Embedding(nnx.Module):
    AXES: ClassVar = {"tokens": ("vocab", "width"), "positions": (None, "width"), "project": (None, "width")}
    standing = Standing()

    def __init__(self, config: ModelConfig, init: Initialiser) -> None:
        self.config = config
        self.edits = edits_of(config, "embedding")
        self.tokens = init.normal(config.vocab_size, config.embedding_width or config.width)
        self.project = Linear(config.embedding_width, config.width, init) if config.embedding_width else None
        rows = config.context + config.position_offset
        self.positions = None if config.rotary else init.normal(rows, config.width)
        self.by_layer = LayerEmbeddings(config, size, init) if (size := config.layer_embedding) else None

    def __call__(self, tokens: Int[Array, "batch position"], layout: Layout, tap: Tap = untapped) -> Stream:
        # Traced ids cannot be checked; one out of range then gives NaN, not another token's row.
        x = self.tokens[...].at[tokens].get(mode="fill", wrap_negative_indices=False)
        x = x.astype(jnp.promote_types(x.dtype, jnp.float32))
        x = editing(self.edits, layout, self.standing.before(tap, layout))(
            "embedding", x * self.config.embedding_scale
        )
        if self.project is not None:
            x = self.project(x)
        if self.positions is not None:
            x = x + self.positions[...][layout.positions + self.config.position_offset].astype(x.dtype)
        return x if self.by_layer is None else Bundle(x, embeddings=self.by_layer(tokens, x))


class Readout(nnx.Module):
    """Turns the last residual stream into the final state, from which `Unembed` forms the logits."""

    AXES: ClassVar = {"project": (None, "width")}
    standing = Standing()

    def __init__(self, config: ModelConfig, init: Initialiser) -> None:
        self.edits = edits_of(config, "final")
        self.divisor = config.logit_divisor
        self.norm = Norm(config.width, config, init) if config.final_norm else None
        self.project = Linear(config.width, config.embedding_width, init) if config.embedding_width else None

    def __call__(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch embedding"]:
        if self.norm is not None:
            x = self.norm(x)
        if self.project is not None:
            x = self.project(x)
        return editing(self.edits, None, self.standing.before(untapped, None))("final", x / self.divisor)


class ReadoutStage(NamedTuple):
    """The readout, called as the embedding and a block are."""

    readout: Readout

    def __call__(self, x: Array, layout: Layout, tap: Tap) -> Array:
        return tap("final", self.readout(x))


class Unembed(NamedTuple):
    """Turns final states into logits. Nothing else multiplies by the unembedding."""

    weights: Float[Array, "vocab embedding"]  # of the whole vocabulary, or of a chunk of it
    cap: float | Array | None = None

    @property
    def uncapped(self) -> "Unembed":
        """The part that is linear in the final state."""
        return Unembed(self.weights)

    def logits(
        self, final: Float[Array, "*batch embedding"], *, weights_first: bool = False
    ) -> Float[Array, "*batch vocab"]:
        rows = times_weight(final.reshape(-1, final.shape[-1]), self.weights, weights_first)
        return soft_cap(rows, self.cap).reshape(*final.shape[:-1], -1)

    def logit_of(
        self, final: Float[Array, "... embedding"], tokens: Int[Array, "..."]
    ) -> Float[Array, "..."]:
        """One token's logit for each final state, without the rest of the vocabulary."""
        return soft_cap(jnp.sum(final * self.weights[tokens].astype(final.dtype), axis=-1), self.cap)

    def rise(self, before: Array, change: Array) -> Array:
        """How far logits move when their uncapped values `before` move by `change`.

        It is no difference of two logits, so its rounding is in proportion to the change.
        """
        if (cap := self.cap) is None:
            return change
        return soft_cap(change, cap) * (1 - jnp.tanh(before / cap) * jnp.tanh((before + change) / cap))
