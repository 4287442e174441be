"""Gemma 4's mixture: experts beside a dense FFN, with gains and norms of their own."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from ..config import Experts, ModelConfig
from ..layers import Initialiser, Norm, along
from ..sites import Tap, untapped
from .experts import MixtureOfExperts


class NormedExperts(MixtureOfExperts):
    """Its input is normed with no gain: the router, the experts and the dense FFN each have their own."""

    def __init__(self, config: ModelConfig, experts: Experts, init: Initialiser) -> None:
        super().__init__(config, experts, init)
        self.router_gain, self.routed_gain, self.shared_gain = (
            init.constant(1, config.width) for _ in range(3)
        )
        self.expert_scales = init.constant(1, experts.count)
        self.routed_norm, self.shared_norm = (Norm(config.width, config, init) for _ in range(2))

    def __call__(
        self, x: Float[Array, "batch position width"], tap: Tap
    ) -> Float[Array, "batch position width"]:
        assert self.shared is not None
        chosen, shares = self.choose(x * along(self.router_gain, x) * x.shape[-1] ** -0.5, tap)
        shares *= jnp.asarray(self.expert_scales[...], x.dtype)[chosen]
        routed = tap("routed_output", self.routed(x * along(self.routed_gain, x), chosen, shares, tap))
        shared = self.shared_norm(self.shared(x * along(self.shared_gain, x), untapped))
        return self.routed_norm(routed) + tap("shared_expert_output", shared)
