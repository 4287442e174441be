"""One layer: a mixer, such as attention, and a feed-forward network around the residual stream."""

from functools import partial

import jax
from flax import nnx
from jaxtyping import Array, Float

from .config import ModelConfig
from .ffn.experts import MixtureOfExperts
from .ffn.feed_forward import FeedForward
from .layers import Initialiser, Norm
from .layout import Layout
from .mixers.attention import Attention
from .mixers.mixer import mixer_named
from .mixers.scoring import PAIR_SITES
from .own_parts import editing, edits_of, module_for
from .sites import Edit, Tap, untapped


def _output_norm(config: ModelConfig, init: Initialiser) -> Norm | None:
    return Norm(config.width, config, init) if config.norm_placement == "both" else None


class SubBlock(nnx.Module):
    """The second or a later part of an hourglass FFN (Liao et al. 2026)."""

    def __init__(self, config: ModelConfig, hidden: int, init: Initialiser) -> None:
        self.norm, self.output_norm = Norm(config.width, config, init), _output_norm(config, init)
        self.ffn = module_for(config, "ffn", FeedForward)(config, hidden, init)


class Block(nnx.Module):
    """Holds no layer number, so that layers of the same kind share one compilation.

    `attention` is the layer's mixer, of whatever kind.
    """

    def __init__(self, config: ModelConfig, layer: int, init: Initialiser) -> None:
        self.config, own = config, config.layer(layer)
        self.edits = edits_of(config, f"{layer}.")
        self.attention_norm = Norm(config.width, config, init)
        self.attention = module_for(config, own.mixer, mixer_named(own.mixer))(config, layer, init)
        if type(self.attention) is mixer_named(own.mixer):
            self.attention.check_parameters()
        self.ffn_norm = Norm(config.width, config, init)
        self.attention_output_norm, self.ffn_output_norm = (_output_norm(config, init) for _ in range(2))
        if experts := own.experts:
            self.ffn = MixtureOfExperts(config, experts, init)
        else:
            self.ffn = module_for(config, "ffn", FeedForward)(config, own.ffn_width, init)
        self.further = nnx.List([SubBlock(config, own.ffn_width, init) for _ in range(1, config.ffn_depth)])

    def __call__(
        self, x: Float[Array, "batch position width"], layout: Layout, tap: Tap = untapped
    ) -> Float[Array, "batch kept width"]:
        """Keeps every position, unless the tap at `residual_mid` returns only those that will be read."""
        tap = editing(self.edits, layout, tap)

        def add_ffn(stream: Array, x: Array, number: int) -> Array:
            def numbered(site: str, value: Array) -> Array:
                return tap(f"{site}_{number}" if number else site, value)

            def sublayer(x: Array) -> Array:
                ffn = self.further[number - 1].ffn if number else self.ffn
                return numbered("ffn_output", ffn(numbered("ffn_input", x), numbered))

            return self._add(stream, x, sublayer, self.norms[1 + number], partial(numbered, "ffn_normed"))

        x = tap("residual_pre", x)
        with jax.named_scope("attention"):
            normed = partial(tap, "attention_normed")
            middle = self._add(x, x, lambda x: self.attention(x, layout, tap), self.norms[0], normed)
        if not self.config.parallel_residual:
            x = middle = tap("residual_mid", middle)
        with jax.named_scope("ffn"):
            x = add_ffn(middle, x, 0)
            for number in range(1, self.config.ffn_depth):
                x = add_ffn(x, x, number)
        return tap("residual_post", x)

    @property
    def norms(self) -> list[tuple[Norm, Norm | None]]:
        """Each sublayer's norm, and its second one if it has one on both sides."""
        first = [(self.attention_norm, self.attention_output_norm), (self.ffn_norm, self.ffn_output_norm)]
        return first + [(part.norm, part.output_norm) for part in self.further]

    def _add(
        self, stream: Array, x: Array, sublayer: Edit, norms: tuple[Norm, Norm | None], tap_normed: Edit
    ) -> Array:
        scale, (norm, second_norm) = self.config.residual_scale, norms
        if second_norm is not None:
            return stream + scale * tap_normed(second_norm(sublayer(norm(x))))
        match self.config.norm_placement:
            case "post":
                return norm(stream + scale * sublayer(x))
            case "output":
                return stream + scale * tap_normed(norm(sublayer(x)))
            case _:
                return stream + scale * sublayer(norm(x))


def plain_attention(block: object) -> Attention | None:
    """The block's mixer, if its pattern is known to follow from its `scoring`, with no code of the user's."""
    if type(block) is not Block or type(block.attention) is not Attention:
        return None
    return None if any(site in PAIR_SITES for site, _ in block.edits) else block.attention
