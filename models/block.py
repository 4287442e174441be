"""One layer: a mixer, such as attention, and a feed-forward network around the residual stream."""

from dataclasses import replace
from functools import partial

import jax
from flax import nnx
from jaxtyping import Array

from .config import MIXERS, LayerConfig, ModelConfig
from .ffn.experts import MixtureOfExperts
from .ffn.feed_forward import FeedForward
from .ffn.normed_experts import NormedExperts
from .layer_embeddings import EmbeddingGate
from .layers import Initialiser, Norm, along
from .layout import Layout
from .mixers.mixer import Mixer, mixer_named, mixer_of, mixer_place
from .mixers.scoring import PAIR_SITES
from .mixers.short_convolution import CANON_TAPS, ShortConvolution
from .own_parts import editing, edits_of, module_for
from .sites import Edit, Tap, untapped
from .stream import Relay, Stream

CANON_SITES = ("attention_canon", "ffn_canon")
LAYER_SCALE = "layer_scale"  # the parameter's name


def _output_norm(config: ModelConfig, own: LayerConfig, init: Initialiser) -> Norm | None:
    return Norm(config.width, config, init) if own.norm_placement == "both" else None


class SubBlock(nnx.Module):
    """The second or a later part of an hourglass FFN (Liao et al. 2026)."""

    def __init__(self, config: ModelConfig, own: LayerConfig, init: Initialiser) -> None:
        self.norm, self.output_norm = Norm(config.width, config, init), _output_norm(config, own, init)
        self.ffn = module_for(config, "ffn", FeedForward)(config, own.ffn_width, init)


class Block(nnx.Module):
    """Holds no layer number, so that layers of the same kind share one compilation.

    `attention` is the layer's mixer, of whatever kind.
    """

    def __init__(self, config: ModelConfig, layer: int, init: Initialiser) -> None:
        self.config, self.layer_config = config, (own := config.layer(layer))
        self.edits = edits_of(config, f"{layer}.")
        self.attention_norm = Norm(config.width, config, init)
        self.attention = module_for(config, mixer_place(own), mixer_of(config, own))(config, layer, init)
        if own.mixer in MIXERS and type(self.attention) is mixer_named(own.mixer):
            self.attention.check_parameters()
        has_own_norms = own.experts and own.experts.own_norms
        self.ffn_norm = Norm(
            config.width, replace(config, norm_affine=False) if has_own_norms else config, init
        )
        self.attention_output_norm, self.ffn_output_norm = (_output_norm(config, own, init) for _ in range(2))
        if experts := own.experts:
            self.ffn = (NormedExperts if has_own_norms else MixtureOfExperts)(config, experts, init)
        else:
            self.ffn = module_for(config, "ffn", FeedForward)(config, own.ffn_width, init)
        self.further = nnx.List([SubBlock(config, own, init) for _ in range(1, config.ffn_depth)])
        self.attention_canon, self.ffn_canon = (
            ShortConvolution(site, config.width, CANON_TAPS, init) if config.canon else None
            for site in CANON_SITES
        )
        self.embedding_gate = EmbeddingGate(config, size, init) if (size := config.layer_embedding) else None
        self.layer_scale = init.constant(1, 1) if config.layer_scales else None

    def __call__(self, stream: Stream, layout: Layout, tap: Tap = untapped) -> Stream:
        """Keeps every position, unless the tap at `residual_mid` returns only those that will be read."""
        relay = Relay(stream, self.layer_config.sharing, editing(self.edits, layout, tap))
        tap = relay.tap

        def with_canon(x: Array, canon: ShortConvolution | None) -> Array:
            return x if canon is None else x + tap(canon.name, canon(x, layout, tap))

        def mix(x: Array) -> Array:
            return self.attention(with_canon(x, self.attention_canon), layout, tap)

        def add_ffn(stream: Array, x: Array, number: int) -> Array:
            def numbered(site: str, value: Array) -> Array:
                return tap(f"{site}_{number}" if number else site, value)

            def sublayer(x: Array) -> Array:
                ffn, canon = (self.further[number - 1].ffn, None) if number else (self.ffn, self.ffn_canon)
                return numbered("ffn_output", ffn(numbered("ffn_input", with_canon(x, canon)), numbered))

            return self._add(stream, x, sublayer, self.norms[1 + number], partial(numbered, "ffn_normed"))

        x = tap("residual_pre", relay.residual)
        with jax.named_scope("attention"):
            middle = self._add(x, x, mix, self.norms[0], partial(tap, "attention_normed"))
        if not self.config.parallel_residual:
            x = middle = tap("residual_mid", middle)
        with jax.named_scope("ffn"):
            x = add_ffn(middle, x, 0)
            for number in range(1, self.config.ffn_depth):
                x = add_ffn(x, x, number)
        if self.embedding_gate is not None:
            x += self.embedding_gate(x, tap)
        if self.layer_scale is not None:
            x *= jax.lax.stop_gradient(along(self.layer_scale, x))
        return relay.output(tap("residual_post", x))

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
        match self.layer_config.norm_placement:
            case "post":
                return norm(stream + scale * sublayer(x))
            case "output":
                return stream + scale * tap_normed(norm(sublayer(x)))
            case _:
                return stream + scale * sublayer(norm(x))


def plain_mixer(block: object) -> Mixer | None:
    """The block's mixer, if its pattern is known to follow from its `scoring`, with no code of the user's."""
    if type(block) is not Block or (name := block.layer_config.mixer) not in MIXERS:
        return None
    is_plain = type(block.attention) is mixer_named(name) and block.attention.SCORING_SITES
    return block.attention if is_plain and not any(site in PAIR_SITES for site, _ in block.edits) else None
