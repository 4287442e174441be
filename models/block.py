"""One layer: a mixer, such as attention, and a feed-forward network around the residual stream."""

from collections.abc import Callable
from dataclasses import replace

import jax
from flax import nnx
from jaxtyping import Array

from .config import MIXERS, LayerConfig, ModelConfig
from .devices.backend import with_kernels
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
from .sites import Tap, untapped
from .standing import Standing
from .stream import Relay, Stream

CANON_SITES = ("attention_canon", "ffn_canon")
LAYER_SCALE = "layer_scale"  # the parameter's name
Sublayer = Callable[[int, Array, Layout, Tap], Array]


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

    standing = Standing()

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

    def __call__(
        self, stream: Stream, layout: Layout, tap: Tap = untapped, *, sublayer: Sublayer | None = None
    ) -> Stream:
        """Keeps every position, unless the tap at `residual_mid` returns only those that will be read.

        `sublayer` takes the place of the method of that name.
        """
        tap = editing(self.edits, layout, self.standing.before(tap, layout))
        relay = Relay(stream, self.layer_config.sharing, tap)
        tap, run = relay.tap, sublayer or self.sublayer

        x = tap("residual_pre", relay.residual)
        with jax.named_scope("attention"):
            middle = self._added(0, x, run(0, x, layout, tap), tap)
        if not self.config.parallel_residual:
            x = middle = tap("residual_mid", middle)
        with jax.named_scope("ffn"):
            x = self._added(1, middle, run(1, x, layout, tap), tap)
            for number in range(2, len(self.norms)):
                x = self._added(number, x, run(number, x, layout, tap), tap)
        if self.embedding_gate is not None:
            x += run(len(self.norms), x, layout, tap)
        if self.layer_scale is not None:
            x *= jax.lax.stop_gradient(along(self.layer_scale, x))
        return relay.output(tap("residual_post", x))

    def sublayer(self, number: int, x: Array, layout: Layout, tap: Tap) -> Array:
        """One sublayer's output for the stream `x`, before any norm on it.

        Number 0 is the mixer. Then come the FFN, an hourglass's further sub-blocks, and any embedding gate.
        """
        return self.module_output(number, self.module_input(number, x, layout, tap), layout, tap)

    def module_input(self, number: int, x: Array, layout: Layout, tap: Tap) -> Array:
        """The stream after the sublayer's norm and its Canon layer, where it has those."""
        if number < len(self.norms) and self.layer_config.norm_placement in ("pre", "both"):
            x = self.norms[number][0](x)
        canon = (self.attention_canon, self.ffn_canon)[number] if number < 2 else None
        return x if canon is None else x + tap(canon.name, canon(x, layout, tap))

    def module_output(self, number: int, x: Array, layout: Layout, tap: Tap) -> Array:
        if number == 0:
            return self.attention(x, layout, tap)
        if self.embedding_gate is not None and number == len(self.norms):
            return self.embedding_gate(x, tap)

        def numbered(site: str, value: Array) -> Array:
            return tap(in_sublayer(site, number), value)

        ffn = self.further[number - 2].ffn if number > 1 else self.ffn
        if isinstance(ffn, MixtureOfExperts) and "expert_output" in self.standing.sites:
            ffn = with_kernels(ffn, replace(ffn.kernels, expert_outputs=True))
        return numbered("ffn_output", ffn(numbered("ffn_input", x), numbered))

    @property
    def norms(self) -> list[tuple[Norm, Norm | None]]:
        """Each sublayer's norm, and its second one if it has one on both sides."""
        first = [(self.attention_norm, self.attention_output_norm), (self.ffn_norm, self.ffn_output_norm)]
        return first + [(part.norm, part.output_norm) for part in self.further]

    def output_norm(self, number: int) -> Norm | None:
        """The norm through which a sublayer's output passes before it is added."""
        return self.norms[number][self.layer_config.norm_placement != "output"]

    def _added(self, number: int, stream: Array, output: Array, tap: Tap) -> Array:
        if (norm := self.output_norm(number)) is not None:
            output = tap(in_sublayer("ffn_normed", number) if number else "attention_normed", norm(output))
        stream = stream + self.config.residual_scale * output
        return self.norms[number][0](stream) if self.layer_config.norm_placement == "post" else stream


def in_sublayer(site: str, number: int) -> str:
    """The name of an FFN's site in the sublayer with this number."""
    return f"{site}_{number - 1}" if number > 1 else site


def plain_mixer(block: object) -> Mixer | None:
    """The block's mixer, if its pattern is known to follow from its `scoring`, with no code of the user's."""
    if type(block) is not Block or (name := block.layer_config.mixer) not in MIXERS:
        return None
    is_plain = type(block.attention) is mixer_named(name) and block.attention.SCORING_SITES
    return block.attention if is_plain and not any(site in PAIR_SITES for site, _ in block.edits) else None
