"""The top-k mixture of experts."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from ..config import Experts, ModelConfig
from ..devices.backend import Kernels
from ..layers import Initialiser, Linear, contract
from ..own_parts import edits_of, module_for
from ..sites import Tap, untapped
from .dispatch import EXPERT_AXES, Gating, dispatch
from .feed_forward import FeedForward
from .routing import route


class ExpertWeights(nnx.Module):
    """Gated FFNs, stacked [expert, outputs, inputs]."""

    AXES = EXPERT_AXES

    def __init__(self, width: int, experts: Experts, init: Initialiser) -> None:
        self.gate = init.normal(experts.count, experts.width, width)
        self.up = init.normal(experts.count, experts.width, width)
        self.down = init.normal(experts.count, width, experts.width)
        self.gate_bias, self.up_bias, self.down_bias = (
            init.constant(0, experts.count, outputs) if experts.bias else None
            for outputs in (experts.width, experts.width, width)
        )


class MixtureOfExperts(nnx.Module):
    kernels = Kernels()

    def __init__(self, config: ModelConfig, experts: Experts, init: Initialiser) -> None:
        self.gating = Gating(config.activation, experts.limit, experts.slope)
        self.settings = experts
        self.edits_outputs = "expert_output" in dict(edits_of(config, ""))
        router = module_for(config, "router", partial(Linear, bias=experts.router_bias))
        self.router = router(config.width, experts.count, init)
        self.choice_bias = init.constant(0, experts.count) if experts.choice_bias else None
        self.experts = ExpertWeights(config.width, experts, init)
        self.shared = FeedForward(config, experts.shared_width, init) if experts.shared_width else None
        self.shared_gate = Linear(config.width, 1, init) if self.shared and experts.shared_gated else None

    def __call__(
        self, x: Float[Array, "batch position width"], tap: Tap
    ) -> Float[Array, "batch position width"]:
        return self.of_inputs(x, x, x, tap)

    def of_inputs(self, for_router: Array, for_experts: Array, for_shared: Array, tap: Tap) -> Array:
        """The output if each part has an input of its own. `for_experts` is as in `routed`."""
        y = self.routed(for_experts, *self.choose(for_router, tap), tap)
        if self.shared is not None:
            gate = 1 if self.shared_gate is None else jax.nn.sigmoid(self.shared_gate(for_shared))
            y = y + tap("shared_expert_output", gate * self.shared(for_shared, untapped))
        return y

    def choose(self, x: Array, tap: Tap) -> tuple[Array, Array]:
        """Each token's experts, and their weights."""
        bias = None if self.choice_bias is None else self.choice_bias[...]
        return route(tap("router_logits", self.router(x)), self.settings, bias, tap)

    def routed(self, x: Array, chosen: Array, shares: Array, tap: Tap) -> Array:
        """The weighted sum of the chosen experts' outputs. `x` may have a first axis, by expert."""
        run, rows = self._run, x.reshape(-1, x.shape[-1])
        if x.ndim == 4 or self.kernels.expert_outputs or self.edits_outputs:  # each choice counts as a token
            if x.ndim == 4:
                rows = jnp.take_along_axis(jnp.moveaxis(x, 0, 2), chosen[..., None], axis=2)
            else:
                rows = jnp.repeat(rows, chosen.shape[-1], axis=0)
            y = run(rows.reshape(chosen.size, -1), chosen.reshape(-1, 1), shares.reshape(-1, 1))
            y = tap("expert_output", y.reshape(*chosen.shape, -1)).sum(2)
        else:
            y = run(rows, chosen.reshape(len(rows), -1), shares.reshape(len(rows), -1)).reshape(x.shape)
        # An edit that names no expert must not pass for one that removes it.
        return jnp.where(((chosen >= 0) & (chosen < self.settings.count)).all(-1, keepdims=True), y, jnp.nan)

    def _run(self, rows: Array, chosen: Array, shares: Array) -> Array:
        stacks = (getattr(self.experts, name) for name in EXPERT_AXES)
        weights = tuple(each[...] for each in stacks if each is not None)
        y = dispatch(self.gating, self.kernels, weights, rows, chosen, shares)
        if self.experts.down_bias is None:
            return y
        # Added here, so that it counts once where several devices hold slices of one expert.
        return y + contract("tk,tkw->tw", shares, self.experts.down_bias[...][chosen])
