"""The frozen description of a decoder. Every architecture is a value of `ModelConfig`."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, NamedTuple, TypeVar, cast

from .config_checks import check_config
from .config_parts import Experts, Latent, Recurrent, Rotary, Settings
from .errors import HeadwiseError
from .stream import Sharing, sharing

Activation = Literal["gelu", "gelu_tanh", "relu", "silu"]
# pre: x + f(norm(x)); post: norm(x + f(x)); output: x + norm(f(x)); both: x + norm(f(norm(x)))
Placement = Literal["pre", "post", "output", "both"]
MIXERS = ["attention", "delta", "mamba2", "convolution"]  # each has a file of its name in `mixers/`
OWN_MIXER = "own"  # in `mixers`, it stands for the user's class
RECURRENT_MIXERS = ("delta", "mamba2")
# These fields take one value, or one for each layer.
BY_LAYER = ("kv_heads", "head_size", "ffn_width", "keys_as_values", "norm_placement")

T = TypeVar("T")


def in_layer(setting: T | tuple[T, ...], layer: int) -> T:
    return cast(T, setting[layer] if isinstance(setting, tuple) else setting)


class LayerConfig(NamedTuple):
    """The settings that may differ from one layer of a model to the next."""

    mixer: str
    heads: int
    kv_heads: int  # in a recurrent layer, the groups of heads that share queries and keys
    head_size: int  # of queries and keys
    value_size: int
    ffn_width: int
    norm_placement: Placement
    experts: Experts | None
    latent: Latent | None = None
    window: int | None = None  # keys that a query sees, its own included; None: all
    score_scale: float = 1.0
    rotary: Rotary | None = None
    rotary_size: int = 0
    keys_as_values: bool = False
    has_value_norm: bool = False
    sharing: Sharing = Sharing()
    taps: int = 0  # of the mixer's short convolution


@dataclass(frozen=True, kw_only=True)
class ModelConfig(Settings):
    """A decoder's architecture. The defaults are those of a Llama-style model."""

    vocab_size: int
    context: int
    width: int
    layers: int
    heads: int
    kv_heads: int | tuple[int, ...]
    head_size: int | tuple[int, ...]
    ffn_width: int | tuple[int, ...]

    mixers: tuple[str, ...] = ()  # one of `MIXERS` for each layer; by default, attention in all
    recurrent: Recurrent = Recurrent()
    negative_eigenvalues: bool = False  # `delta` writes and erases with 2β, so that a state can change sign
    canon: bool = False  # a short convolution is added to the input of each mixer and each FFN

    rotary: Rotary | None = Rotary()  # None: learned positions
    position_offset: int = 0  # unused rows at the top of the learned table
    window_rotary: Rotary | None = None  # if set, it replaces `rotary` in the layers with a window
    unrotated_layers: tuple[int, ...] = ()  # layers that get no positions at all

    norm: Literal["layer", "rms"] = "rms"
    norm_eps: float = 1e-5
    norm_affine: bool = True
    norm_placement: Placement | tuple[Placement, ...] = "pre"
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
    kv_from: tuple[int, ...] = ()  # for each layer, the one whose keys and values it uses: itself, or earlier
    keys_as_values: bool | tuple[bool, ...] = False  # one projection gives both
    value_norm: bool = False  # each head's values are normed, with no gain

    ffn_depth: int = 1  # residual sub-blocks in a row, each with its own norm: the hourglass's K
    activation: Activation = "silu"
    gated_ffn: bool = True
    ffn_bias: bool = False
    experts: Experts | None = None

    tied_embeddings: bool = False
    embedding_width: int | None = None  # if set, embeddings are projected to `width` and back
    embedding_scale: float = 1.0
    layer_embedding: int | None = None  # the size of a further embedding for each layer, as in Gemma 4
    layer_scales: bool = False  # a stored number multiplies the stream that leaves each layer
    residual_scale: float = 1.0
    logit_divisor: float = 1.0
    logit_cap: float | None = None  # logits become cap · tanh(logit / cap)

    bos_token: int | None = None
    eos_tokens: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        for name in (*BY_LAYER, "mixers", "kv_from"):
            if isinstance(given := getattr(self, name), list | tuple) and (given or name in BY_LAYER):
                if len(given) != self.layers:
                    what = "name" if name == "mixers" else "value"
                    raise HeadwiseError(
                        f"{name} needs a {what} for each of {self.layers} layers, not {len(given)}"
                    )
                is_uniform = name in BY_LAYER and len(set(given)) == 1
                object.__setattr__(self, name, given[0] if is_uniform else tuple(given))
        # One architecture has one config.
        if set(self.mixers) <= {"attention"}:
            object.__setattr__(self, "mixers", ())
        if list(self.kv_from) == list(range(len(self.kv_from))):
            object.__setattr__(self, "kv_from", ())
        check_config(self, [*MIXERS, OWN_MIXER])

    @property
    def named_layers(self) -> tuple[int, ...]:
        """The layers that any list of exceptions names."""
        dense = self.experts.dense_layers if self.experts else ()
        return self.full_attention_layers + self.unrotated_layers + dense

    @property
    def attention_layers(self) -> tuple[int, ...]:
        return tuple(layer for layer in range(self.layers) if self._mixer(layer) == "attention")

    @property
    def sparse_layers(self) -> tuple[int, ...]:
        """The layers that have experts."""
        return tuple(layer for layer in range(self.layers) if self._experts(layer))

    @property
    def kv_ratio(self) -> float:
        """Query heads per KV head, over all layers of attention. Without any it is 0."""
        counts = [in_layer(self.kv_heads, layer) for layer in self.attention_layers]
        ratio = self.heads * len(counts) / (sum(counts) or 1)
        return int(ratio) if ratio.is_integer() else ratio

    @property
    def longest_short_text(self) -> int | None:
        return self.rotary.longest_short_text if self.rotary else None

    @property
    def each_layer(self) -> list[LayerConfig]:
        return [self.layer(layer) for layer in range(self.layers)]

    @property
    def first_attention(self) -> LayerConfig:
        """The first layer of attention, or else the first layer."""
        return self.layer(min(self.attention_layers, default=0))

    def layer(self, layer: int) -> LayerConfig:
        """What one layer is. Modules and metrics take its sizes and its kind from here alone."""
        self.check_layer(layer)
        return _layers_of(self)[layer]

    def _layer(self, layer: int) -> LayerConfig:
        size, sizes = in_layer(self.head_size, layer), self.recurrent
        is_last = bool(self.layer_embedding) and layer == self.layers - 1
        own = LayerConfig(
            mixer=self._mixer(layer),
            heads=self.heads,
            kv_heads=in_layer(self.kv_heads, layer),
            head_size=size,
            value_size=size,
            ffn_width=in_layer(self.ffn_width, layer),
            norm_placement=in_layer(self.norm_placement, layer),
            experts=self._experts(layer),
            sharing=sharing(self.kv_from, layer, self._window, is_last_layer=is_last),
        )
        if own.mixer == "convolution":  # it has no heads, so all its channels count as one
            return own._replace(heads=1, kv_heads=1, value_size=self.width, taps=sizes.taps or 3)
        if own.mixer in RECURRENT_MIXERS:
            return own._replace(
                heads=sizes.heads or self.heads,
                kv_heads=sizes.key_heads or sizes.heads or self.heads,
                head_size=sizes.key_size or size,
                value_size=sizes.value_size or size,
                taps=sizes.taps or 4,
            )
        return self._with_attention(own, layer)

    def _with_attention(self, own: LayerConfig, layer: int) -> LayerConfig:
        window, latent, rotated = self._window(layer), self.latent, 0
        if rotary := (self.window_rotary if window else None) or self.rotary:
            rotated = latent.shared_key_size if latent else int(own.head_size * rotary.fraction)
        scale = own.head_size**-0.5 if self.attention_scale is None else self.attention_scale
        return own._replace(
            value_size=(latent and latent.value_size) or own.head_size,
            latent=latent,
            window=window,
            score_scale=scale / (layer + 1 if self.scale_by_layer else 1),
            rotary=rotary if rotated and layer not in self.unrotated_layers else None,
            rotary_size=rotated,
            keys_as_values=in_layer(self.keys_as_values, layer),
            has_value_norm=self.value_norm,
        )

    def _mixer(self, layer: int) -> str:
        return self.mixers[layer] if self.mixers else "attention"

    def _window(self, layer: int) -> int | None:
        return None if layer in self.full_attention_layers else self.window

    def _experts(self, layer: int) -> Experts | None:
        return self.experts if self.experts and layer not in self.experts.dense_layers else None

    def check_layer(self, layer: int) -> None:
        if not 0 <= layer < self.layers:
            raise HeadwiseError(f"layer {layer} is out of range: the model has layers 0-{self.layers - 1}")


@lru_cache(maxsize=64)
def _layers_of(config: ModelConfig) -> list[LayerConfig]:
    """Kept, since every call of a model asks for each layer many times."""
    return [config._layer(layer) for layer in range(config.layers)]
