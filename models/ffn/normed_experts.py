"""Gemma 4's mixture: experts beside a dense FFN, with gains and norms of their own."""

import jax.numpy as jnp
from jaxtyping import Array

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

    def of_inputs(self, for_router: Array, for_experts: Array, for_shared: Array, tap: Tap) -> Array:
        assert self.shared is not None
        x = for_router * along(self.router_gain, for_router)
        chosen, shares = self.choose(x * x.shape[-1] ** -0.5, tap)
        shares *= jnp.asarray(self.expert_scales[...], x.dtype)[chosen]
        routed = self.routed(for_experts * along(self.routed_gain, for_experts), chosen, shares, tap)
        routed = tap("routed_output", routed)
        shared = self.shared_norm(self.shared(for_shared * along(self.shared_gain, for_shared), untapped))
        return self.routed_norm(routed) + tap("shared_expert_output", shared)
