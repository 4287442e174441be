"""What the families with recurrent or convolutional layers share."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ...models.config import ModelConfig, Recurrent
from ...models.errors import HeadwiseError
from .family import Stored
from .keys import Settings
from .llama import LAYER

_ATTENTION, LINEAR = "full_attention", "linear_attention"
_OLDER_NAMES = {"attention": _ATTENTION, "mamba": LINEAR}
# By the field of `Recurrent`.
DELTA_KEYS = {
    "heads": "linear_num_value_heads",
    "key_heads": "linear_num_key_heads",
    "key_size": "linear_key_head_dim",
    "value_size": "linear_value_head_dim",
    "taps": "linear_conv_kernel_dim",
}


def read_mixers(
    settings: Settings, mixer: str, is_attention: Callable[[int], bool], layer_type: str = LINEAR
) -> tuple[str, ...]:
    """`mixer` is what the `layer_type` stands for. `is_attention` decides if no key does."""
    layers = settings["num_hidden_layers"]
    kinds = settings["layer_types"] or [
        _ATTENTION if is_attention(at) else layer_type for at in range(layers)
    ]
    kinds = [_OLDER_NAMES.get(kind, kind) for kind in kinds]
    if len(kinds) != layers or not set(kinds) <= {_ATTENTION, layer_type}:
        raise HeadwiseError(f"layer_types must give {_ATTENTION} or {layer_type} for each of {layers} layers")
    if settings.get("hidden_act", "silu") not in ("silu", "swish"):
        raise HeadwiseError(
            "hidden_act must be silu, which is what follows the convolution of a recurrent layer"
        )
    return tuple("attention" if kind == _ATTENTION else mixer for kind in kinds)


def read_sizes(settings: Settings, keys: dict[str, str], **fixed: Any) -> Recurrent:
    return Recurrent(**{field: settings[key] for field, key in keys.items()} | fixed)


def write_hybrid(config: ModelConfig, keys: dict[str, str], layer_type: str = LINEAR) -> Settings:
    """The layers' types, and the `keys` for the sizes of those that are not attention."""
    kinds = [_ATTENTION if own.mixer == "attention" else layer_type for own in config.each_layer]
    sizes = vars(resolved_sizes(config))
    return {"layer_types": kinds} | {
        key: sizes[field] for field, key in keys.items() if sizes[field] is not None
    }


def resolved_sizes(config: ModelConfig) -> Recurrent:
    """`config.recurrent`, with every size spelled out."""
    for own in (each for each in config.each_layer if each.taps):
        sizes = {"heads": own.heads, "key_heads": own.kv_heads, "key_size": own.head_size, "taps": own.taps}
        eps = config.recurrent.norm_eps or config.norm_eps
        return replace(config.recurrent, **sizes, value_size=own.value_size, norm_eps=eps)
    return Recurrent()


def mixer_tensors(module: str, mixer: str, parts: dict[str, str], groups: str | None = None) -> list[Stored]:
    """`parts` gives, for each of the `module`'s tensors, the mixer's modules that it holds."""
    return [
        Stored(
            f"{LAYER}.{module}.{name}",
            " ".join(f".attention.{each}" for each in held.split()),
            groups=groups,
            mixer=mixer,
        )
        for name, held in parts.items()
    ]


RATES = {"A_log": "log_rate", "dt_bias": "step_bias"}
