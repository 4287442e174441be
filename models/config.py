"""The frozen description of a decoder. Every architecture is a value of `ModelConfig`."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from .errors import HeadwiseError

Activation = Literal["gelu", "gelu_tanh", "relu", "silu"]


def _require_positive(config: object, *names: str) -> None:
    for name in names:
        value = getattr(config, name)
        if value is not None and not value > 0:
            raise HeadwiseError(f"{name} must be positive, not {value}")


@dataclass(frozen=True, kw_only=True)
class Rotary:
    """Rotary positions, on the first `fraction` of each head's channels."""

    theta: float = 10_000.0
    fraction: float = 1.0
    scaling: Literal["none", "linear", "llama3", "yarn"] = "none"
    factor: float = 1.0
    original_context: int | None = None
    # A frequency that turns fewer than `slow_turns` times in the original context is divided by
    # `factor`, one that turns more than `fast_turns` times is kept, and those between are blended.
    slow_turns: float = 1.0
    fast_turns: float = 4.0
    round_bands: bool = True  # YaRN: whether the blend starts and ends on whole channels
    amplitude: float = 1.0  # YaRN: multiplies the cosines and sines

    def __post_init__(self) -> None:
        _require_positive(self, "theta", "factor", "original_context", "slow_turns", "amplitude")
        if not 0 <= self.fraction <= 1:
            raise HeadwiseError(f"the rotary fraction must lie between 0 and 1, not {self.fraction}")
        if self.scaling in ("llama3", "yarn") and self.original_context is None:
            raise HeadwiseError(f"{self.scaling} rope scaling needs original_context")
        if self.fast_turns <= self.slow_turns:
            raise HeadwiseError(f"fast_turns ({self.fast_turns}) must exceed slow_turns ({self.slow_turns})")


@dataclass(frozen=True, kw_only=True)
class Experts:
    """A top-k mixture of gated experts, which replaces the FFN in all but `dense_layers`."""

    count: int
    top_k: int
    width: int
    renormalise: bool = False  # whether the chosen experts' weights are made to sum to 1
    shared_width: int | None = None  # an FFN that every token uses
    shared_gated: bool = True  # whether a learned sigmoid scales its output
    dense_layers: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        _require_positive(self, "count", "top_k", "width", "shared_width")
        if self.top_k > self.count:
            raise HeadwiseError(f"top_k ({self.top_k}) exceeds the number of experts ({self.count})")


class LayerConfig(NamedTuple):
    """The settings that may differ from one layer of a model to the next."""

    window: int | None  # keys that a query sees, its own included; None: all
    score_scale: float
    rotary: Rotary | None
    experts: Experts | None


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """A decoder's architecture. The defaults are those of a Llama-style model."""

    vocab_size: int
    context: int
    width: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    ffn_width: int

    rotary: Rotary | None = Rotary()  # None: learned positions
    position_offset: int = 0  # unused rows at the top of the learned table

    norm: Literal["layer", "rms"] = "rms"
    norm_eps: float = 1e-5
    norm_affine: bool = True
    # pre: x + f(norm(x)); post: norm(x + f(x)); output: x + norm(f(x))
    norm_placement: Literal["pre", "post", "output"] = "pre"
    final_norm: bool = True
    parallel_residual: bool = False

    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: Literal["head", "projection"] | None = None
    clip_qkv: float | None = None
    attention_scale: float | None = None  # None: 1 / sqrt(head_size)
    scale_by_layer: bool = False  # also divide attention scores by layer + 1
    window: int | None = None  # keys that a query sees, its own included
    full_attention_layers: tuple[int, ...] = ()  # layers that ignore the window
    # Multiplies each head's output by 1 + gate_strength (σ(x W) − 1), as a whole or channel by channel.
    attention_gate: Literal["head", "element"] | None = None
    gate_strength: float = 1.0

    ffn_depth: int = 1  # residual sub-blocks in a row, each with its own norm: the hourglass's K
    activation: Activation = "silu"
    gated_ffn: bool = True
    ffn_bias: bool = False
    experts: Experts | None = None

    tied_embeddings: bool = False
    embedding_width: int | None = None  # if set, embeddings are projected to `width` and back
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_divisor: float = 1.0

    bos_token: int | None = None
    eos_tokens: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        _require_positive(self, "vocab_size", "context", "width", "layers", "heads", "kv_heads", "head_size")
        _require_positive(self, "ffn_width", "norm_eps", "window", "embedding_width", "logit_divisor")
        _require_positive(self, "ffn_depth")
        if self.ffn_depth > 1 and self.experts:
            raise HeadwiseError("an ffn_depth above 1 cannot be combined with experts")
        if not 0 <= self.gate_strength <= 1:
            raise HeadwiseError(f"gate_strength must lie between 0 and 1, not {self.gate_strength}")
        if self.heads % self.kv_heads:
            raise HeadwiseError(f"kv_heads ({self.kv_heads}) must divide heads ({self.heads})")
        if self.rotary_size % 2:
            raise HeadwiseError(f"rotary positions need an even number of channels, not {self.rotary_size}")
        if self.parallel_residual and self.norm_placement == "post":
            raise HeadwiseError("a parallel residual cannot be combined with post-norm")
        for layer in self.full_attention_layers + (self.experts.dense_layers if self.experts else ()):
            self.check_layer(layer)

    @property
    def kv_ratio(self) -> int:
        """Query heads per KV head."""
        return self.heads // self.kv_heads

    @property
    def score_scale(self) -> float:
        return self.head_size**-0.5 if self.attention_scale is None else self.attention_scale

    @property
    def rotary_size(self) -> int:
        return int(self.head_size * self.rotary.fraction) if self.rotary else 0

    @property
    def sparse_layers(self) -> tuple[int, ...]:
        """The layers that have experts."""
        return tuple(layer for layer in range(self.layers) if self.layer(layer).experts)

    def layer(self, layer: int) -> LayerConfig:
        """What one layer is. Modules ask this, and never read the lists of exceptions."""
        self.check_layer(layer)
        return LayerConfig(
            window=None if layer in self.full_attention_layers else self.window,
            score_scale=self.score_scale / (layer + 1 if self.scale_by_layer else 1),
            rotary=self.rotary if self.rotary_size else None,
            experts=self.experts if self.experts and layer not in self.experts.dense_layers else None,
        )

    def check_layer(self, layer: int) -> None:
        if not 0 <= layer < self.layers:
            raise HeadwiseError(f"layer {layer} is out of range: the model has layers 0-{self.layers - 1}")
