"""The frozen description of a decoder. Every architecture is a value of `ModelConfig`."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from .config_parts import Experts, Latent, Rotary, Settings
from .errors import HeadwiseError, parse_choice

Activation = Literal["gelu", "gelu_tanh", "relu", "silu"]
MIXERS = ["attention"]  # each has a file of its name in `mixers/`


class LayerConfig(NamedTuple):
    """The settings that may differ from one layer of a model to the next."""

    mixer: str
    heads: int
    kv_heads: int
    head_size: int
    value_size: int
    ffn_width: int
    latent: Latent | None
    window: int | None  # keys that a query sees, its own included; None: all
    score_scale: float
    rotary: Rotary | None
    rotary_size: int
    experts: Experts | None


@dataclass(frozen=True, kw_only=True)
class ModelConfig(Settings):
    """A decoder's architecture. The defaults are those of a Llama-style model."""

    vocab_size: int
    context: int
    width: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    ffn_width: int
    mixers: tuple[str, ...] = ()  # one of `MIXERS` for each layer; by default, attention in all

    rotary: Rotary | None = Rotary()  # None: learned positions
    position_offset: int = 0  # unused rows at the top of the learned table
    window_rotary: Rotary | None = None  # if set, it replaces `rotary` in the layers with a window
    unrotated_layers: tuple[int, ...] = ()  # layers that get no positions at all

    norm: Literal["layer", "rms"] = "rms"
    norm_eps: float = 1e-5
    norm_affine: bool = True
    # pre: x + f(norm(x)); post: norm(x + f(x)); output: x + norm(f(x)); both: x + norm(f(norm(x)))
    norm_placement: Literal["pre", "post", "output", "both"] = "pre"
    norm_offset: float = 0.0  # a norm's gain is this plus its weight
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
    score_cap: float | None = None  # scores become cap · tanh(score / cap)
    attention_sinks: bool = False  # each head has a learned score for attending to nothing
    latent: Latent | None = None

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
    logit_cap: float | None = None  # logits become cap · tanh(logit / cap)

    bos_token: int | None = None
    eos_tokens: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        self._require_positive("vocab_size", "context", "width", "layers", "heads", "kv_heads", "head_size")
        self._require_positive("ffn_width", "norm_eps", "window", "embedding_width", "logit_divisor")
        self._require_positive("ffn_depth", "score_cap", "logit_cap")
        if self.ffn_depth > 1 and self.experts:
            raise HeadwiseError("an ffn_depth above 1 cannot be combined with experts")
        if not 0 <= self.gate_strength <= 1:
            raise HeadwiseError(f"gate_strength must lie between 0 and 1, not {self.gate_strength}")
        if self.heads % self.kv_heads:
            raise HeadwiseError(f"kv_heads ({self.kv_heads}) must divide heads ({self.heads})")
        self._check_mixers()
        self._check_rotation()
        self._check_latent()
        if self.parallel_residual and self.norm_placement == "post":
            raise HeadwiseError("a parallel residual cannot be combined with post-norm")
        for layer in self.named_layers:
            self.check_layer(layer)

    def _check_mixers(self) -> None:
        if len(self.mixers) not in (0, self.layers):
            raise HeadwiseError(
                f"mixers needs a name for each of {self.layers} layers, not {len(self.mixers)}"
            )
        for name in self.mixers:
            parse_choice(name, "mixer", MIXERS)
        if set(self.mixers) == {"attention"}:  # one architecture has one config
            object.__setattr__(self, "mixers", ())

    def _check_rotation(self) -> None:
        if self.rotary_size % 2:
            raise HeadwiseError(f"rotary positions need an even number of channels, not {self.rotary_size}")
        if (self.window_rotary or self.unrotated_layers) and not self.rotary:
            raise HeadwiseError("window_rotary and unrotated_layers need rotary positions")
        if self.rotary and (other := self.window_rotary):
            if not self.window:
                raise HeadwiseError("window_rotary is for the layers with a window, and there are none")
            if other.fraction != self.rotary.fraction or other.longest_short_text:
                raise HeadwiseError("window_rotary must have the same fraction as rotary, and no longrope")
        if self.rotary and self.rotary.longest_short_text:
            counts = {len(self.rotary.short_factors), len(self.rotary.long_factors)}
            if counts != {self.rotary_size // 2}:
                raise HeadwiseError(f"longrope needs {self.rotary_size // 2} short and as many long factors")

    def _check_latent(self) -> None:
        if self.latent is None:
            return
        if self.kv_heads != self.heads:
            raise HeadwiseError("latent attention gives each head its own keys, so kv_heads must equal heads")
        if self.latent.shared_key_size >= self.head_size:
            raise HeadwiseError(f"shared_key_size must be less than head_size, which is {self.head_size}")
        if self.qk_norm or self.clip_qkv or (self.rotary and self.rotary.fraction != 1):
            raise HeadwiseError("latent attention cannot have qk_norm, clip_qkv or a rotary fraction")

    @property
    def named_layers(self) -> tuple[int, ...]:
        """The layers that any list of exceptions names."""
        dense = self.experts.dense_layers if self.experts else ()
        return self.full_attention_layers + self.unrotated_layers + dense

    @property
    def kv_ratio(self) -> int:
        """Query heads per KV head."""
        return self.heads // self.kv_heads

    @property
    def score_scale(self) -> float:
        return self.head_size**-0.5 if self.attention_scale is None else self.attention_scale

    @property
    def rotary_size(self) -> int:
        if not self.rotary:
            return 0
        return self.latent.shared_key_size if self.latent else int(self.head_size * self.rotary.fraction)

    @property
    def value_size(self) -> int:
        """The size of one head's values and output."""
        return (self.latent and self.latent.value_size) or self.head_size

    @property
    def longest_short_text(self) -> int | None:
        return self.rotary.longest_short_text if self.rotary else None

    @property
    def sparse_layers(self) -> tuple[int, ...]:
        """The layers that have experts."""
        return tuple(layer for layer in range(self.layers) if self.layer(layer).experts)

    @property
    def each_layer(self) -> list[LayerConfig]:
        return [self.layer(layer) for layer in range(self.layers)]

    def layer(self, layer: int) -> LayerConfig:
        """What one layer is. Modules and metrics take its sizes and its kind from here alone."""
        self.check_layer(layer)
        window = None if layer in self.full_attention_layers else self.window
        rotary = (self.window_rotary if window else None) or self.rotary
        return LayerConfig(
            mixer=self.mixers[layer] if self.mixers else "attention",
            heads=self.heads,
            kv_heads=self.kv_heads,
            head_size=self.head_size,
            value_size=self.value_size,
            ffn_width=self.ffn_width,
            latent=self.latent,
            window=window,
            score_scale=self.score_scale / (layer + 1 if self.scale_by_layer else 1),
            rotary=rotary if self.rotary_size and layer not in self.unrotated_layers else None,
            rotary_size=self.rotary_size,
            experts=self.experts if self.experts and layer not in self.experts.dense_layers else None,
        )

    def check_layer(self, layer: int) -> None:
        if not 0 <= layer < self.layers:
            raise HeadwiseError(f"layer {layer} is out of range: the model has layers 0-{self.layers - 1}")
