"""What the recurrent mixers have in common: all but their rates, and what follows the recurrence."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..config import LayerConfig, ModelConfig
from ..devices.backend import Kernels
from ..layers import Initialiser, Linear, Norm, along, contract
from ..layout import Layout
from ..own_parts import edits_of
from .mixer import DecodingState, Inlet, Mixer, Shortcuts, Site, Tap
from .recurrence import Recurrence, Values, in_chunks
from .short_convolution import ShortConvolution
from .unrolled import Unrolled, with_edited_states

Rates = Float[Array, "batch position head"]
# As in Mamba-2. Their products make the heads forget over anything from one token to a thousand.
_FIRST_STEPS, _FIRST_RATES = (1e-3, 0.1), (1.0, 16.0)


class RecurrentMixer(Mixer):
    AXES: ClassVar = {
        **dict.fromkeys(("q", "k"), ("kv_heads", "width")),
        **dict.fromkeys(("v", "gate", "step", "write"), ("heads", "width")),
        "output": ("width", "heads"),
    }
    SITES: ClassVar = {
        "q": Site("position kv_head size"),
        "k": Site("position kv_head size"),
        "v": Site("position head value_size"),
        "log_decay": Site("position head"),
        "write": Site("position head"),
        "state": Site("position head size value_size"),
        "pattern": Site("head position key"),
        "state_output": Site("position head value_size"),
        "gate": Site("position head value_size"),
    }
    SCORING_SITES: ClassVar = ("q", "k", "log_decay", "write")
    SHORTCUTS: ClassVar = Shortcuts(packed=True, in_order=True, lanes=True)
    ERASES: ClassVar[bool]  # whether a token erases as strongly as it writes, or not at all
    kernels = Kernels()

    @staticmethod
    def axis_sizes(config: ModelConfig, layer: LayerConfig) -> dict[str, int]:
        return {"kv_head": layer.kv_heads, "size": layer.head_size}

    @classmethod
    def decoding_state(cls, layer: LayerConfig) -> DecodingState:
        tails = {f"{name}_tail": (layer.taps - 1, width) for name, width in _widths(layer).items()}
        return DecodingState(carried={"state": (layer.heads, layer.head_size, layer.value_size), **tails})

    @classmethod
    def mixing_flops(cls, layer: LayerConfig, length: int) -> float:
        """Those of the plain recurrence: a decay, and two or three products with the state."""
        state = layer.heads * layer.head_size * layer.value_size
        return (5 + 2 * cls.ERASES) * state + 2 * layer.taps * sum(_widths(layer).values())

    @classmethod
    def inlets(cls, config: ModelConfig, layer: LayerConfig) -> list[Inlet]:
        gates = Inlet("gate", layer.heads, ("gate", "step", *["write"] * cls.ERASES))
        return [
            *(Inlet(name, layer.kv_heads, (name,)) for name in "qk"),
            Inlet("v", layer.heads, ("v",)),
            gates,
        ]

    def __init__(self, config: ModelConfig, layer: int, init: Initialiser) -> None:
        self.settings = settings = config.recurrent
        self.layer_config = own = config.layer(layer)
        self.edited = frozenset(dict(edits_of(config, f"{layer}.")))
        widths, linear = _widths(own), partial(Linear, init=init, bias=settings.bias)
        self.q, self.k, self.v = (linear(config.width, width) for width in widths.values())
        self.q_convolution, self.k_convolution, self.v_convolution = (
            ShortConvolution(f"{name}_tail", width, own.taps, init, bias=settings.convolution_bias)
            for name, width in widths.items()
        )
        self.step = linear(config.width, own.heads)
        quantiles = (np.arange(own.heads) + 0.5) / own.heads
        steps = np.exp(np.interp(quantiles, [0, 1], np.log(_FIRST_STEPS)))
        self.step_bias = init.constant(np.log(np.expm1(steps)), own.heads)
        self.log_rate = init.constant(np.log(np.interp(quantiles, [0, 1], _FIRST_RATES)), own.heads)
        self.gate, self.output = linear(config.width, widths["v"]), linear(widths["v"], config.width)

    def output_norm(self, size: int, config: ModelConfig, init: Initialiser) -> Norm:
        """An RMS norm with a plain gain, whatever the model's other norms are."""
        eps = self.settings.norm_eps or config.norm_eps
        return Norm(size, replace(config, norm="rms", norm_eps=eps, norm_affine=True, norm_offset=0.0), init)

    def keys_and_write(self, x: Array, q: Array, k: Array, step: Rates) -> tuple[Array, Array, Rates]:
        """Returns the queries and keys as the recurrence takes them, and how strongly each token writes."""
        raise NotImplementedError

    def finish(self, outputs: Values, v: Values, gate: Values) -> Values:
        raise NotImplementedError

    def mix_tokens(self, x: Float[Array, "batch position width"], layout: Layout, tap: Tap) -> Values:
        own, settings = self.layer_config, self.settings

        def by_head(linear: Linear, convolution: ShortConvolution, size: int) -> Array:
            return jax.nn.silu(convolution(linear(x), layout, tap)).reshape(*x.shape[:2], -1, size)

        q, k = (
            by_head(self.q, self.q_convolution, own.head_size),
            by_head(self.k, self.k_convolution, own.head_size),
        )
        step = self.step(x)
        step = jax.nn.softplus(step + along(self.step_bias, step))
        step = jnp.clip(step, settings.least_step or None, settings.largest_step)
        q, k, write = self.keys_and_write(x, q, k, step)
        sites = {"q": tap("q", q), "k": tap("k", k)}
        v = tap("v", by_head(self.v, self.v_convolution, own.value_size))
        sites["log_decay"] = tap("log_decay", -jnp.exp(along(self.log_rate, step)) * step)
        sites["write"] = tap("write", write)
        outputs = tap("state_output", self._recur(self.scoring(sites, layout), v, tap))
        return self.finish(outputs, v, tap("gate", jax.nn.silu(self.gate(x)).reshape(v.shape)))

    def scoring(self, sites: Mapping[str, Array], layout: Layout) -> Unrolled:
        """From the values at `SCORING_SITES`."""
        q, k, log_decay, write = (sites[name] for name in self.SCORING_SITES)
        recurrence = Recurrence(q, k, log_decay, write, write if self.ERASES else None)
        return Unrolled(recurrence.within(layout), layout, jnp.arange(q.shape[1])[None])

    def _recur(self, unrolled: Unrolled, v: Values, tap: Tap) -> Values:
        recurrence, formed, edited = unrolled.recurrence, self.kernels.unrolled | self.edited, None
        state = tap("before.state", recurrence.empty_state(v))
        if "state" in formed:
            edited = with_edited_states(
                recurrence, v, state, unrolled.layout.segments >= 0, partial(tap, "state")
            )
        outputs, state = edited or in_chunks(recurrence, v, state)
        tap("after.state", state)
        if "pattern" in formed and self.taps_pairs:
            pattern = unrolled.pair_sites()["pattern"]
            if (tapped := tap("pattern", pattern)) is not pattern:
                outputs += contract("bhij,bjhv->bihv", tapped - pattern, v)
        return outputs


def _widths(layer: LayerConfig) -> dict[str, int]:
    keys = layer.kv_heads * layer.head_size
    return {"q": keys, "k": keys, "v": layer.heads * layer.value_size}
