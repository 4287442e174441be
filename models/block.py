"""One layer: attention and a feed-forward network around the residual stream."""

from collections.abc import Callable

import jax
from flax import nnx
from jaxtyping import Array, Float

from .attention import Attention
from .config import ModelConfig
from .experts import MixtureOfExperts
from .feed_forward import FeedForward
from .layers import Initialiser, Norm
from .layout import Layout
from .own_parts import editing, edits_of, module_for
from .sites import Tap, untapped


class SubBlock(nnx.Module):
    """The second or a later part of an hourglass FFN (Liao et al. 2026)."""

    def __init__(self, config: ModelConfig, init: Initialiser) -> None:
        self.norm = Norm(config.width, config, init)
        self.ffn = module_for(config, "ffn", FeedForward)(config, config.ffn_width, init)


class Block(nnx.Module):
    """Holds no layer number, so that layers of the same kind share one compilation."""

    def __init__(self, config: ModelConfig, layer: int, init: Initialiser) -> None:
        self.config = config
        self.edits = edits_of(config, f"{layer}.")
        self.attention_norm = Norm(config.width, config, init)
        self.attention = module_for(config, "attention", Attention)(config, layer, init)
        self.ffn_norm = Norm(config.width, config, init)
        if experts := config.layer(layer).experts:
            self.ffn = MixtureOfExperts(config, experts, init)
        else:
            self.ffn = module_for(config, "ffn", FeedForward)(config, config.ffn_width, init)
        self.further = nnx.List([SubBlock(config, init) for _ in range(1, config.ffn_depth)])

    def __call__(
        self, x: Float[Array, "batch position width"], layout: Layout, tap: Tap = untapped
    ) -> Float[Array, "batch kept width"]:
        """Keeps every position, unless the tap at `residual_mid` returns only those that will be read."""
        tap = editing(self.edits, layout, tap)

        def tapped(ffn: FeedForward | MixtureOfExperts, suffix: str = "") -> Callable[[Array], Array]:
            def suffixed(site: str, value: Array) -> Array:
                return tap(site + suffix, value)

            return lambda x: suffixed("ffn_output", ffn(suffixed("ffn_input", x), suffixed))

        x = tap("residual_pre", x)
        with jax.named_scope("attention"):
            middle = self._add(x, x, self.attention_norm, lambda x: self.attention(x, layout, tap))
        if not self.config.parallel_residual:
            x = middle = tap("residual_mid", middle)
        with jax.named_scope("ffn"):
            x = self._add(middle, x, self.ffn_norm, tapped(self.ffn))
            for number, part in enumerate(self.further, 1):
                x = self._add(x, x, part.norm, tapped(part.ffn, f"_{number}"))
        return tap("residual_post", x)

    def _add(self, stream: Array, x: Array, norm: Norm, sublayer: Callable[[Array], Array]) -> Array:
        scale = self.config.residual_scale
        match self.config.norm_placement:
            case "pre":
                return stream + scale * sublayer(norm(x))
            case "post":
                return norm(stream + scale * sublayer(x))
            case "output":
                return stream + scale * norm(sublayer(x))
