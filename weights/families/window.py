"""Sliding-window settings."""

from collections.abc import Callable
from dataclasses import replace

from ...models.config import ModelConfig
from ...models.errors import HeadwiseError
from .keys import Settings

_SLIDING, _FULL = "sliding_attention", "full_attention"
LAYER_TYPES = (_FULL, _SLIDING)


def with_window(config: ModelConfig, settings: Settings, slides: Callable[[int], bool]) -> ModelConfig:
    if not settings.get("use_sliding_window", True) or not settings.get("sliding_window"):
        return config
    kinds = settings.get("layer_types") or [
        _SLIDING if slides(layer) else _FULL for layer in range(config.layers)
    ]
    if len(kinds) != config.layers or not set(kinds) <= {_SLIDING, _FULL}:
        raise HeadwiseError(f"layer_types must give {_SLIDING} or {_FULL} for each of {config.layers} layers")
    if _SLIDING not in kinds:
        return config
    full = tuple(layer for layer, kind in enumerate(kinds) if kind == _FULL)
    return replace(config, window=settings["sliding_window"], full_attention_layers=full)


def write_window(config: ModelConfig, always: bool) -> Settings:
    kinds = [_SLIDING if config.layer(layer).window else _FULL for layer in range(config.layers)]
    return {
        "use_sliding_window": config.window is not None,
        "sliding_window": config.window or (config.context if always else None),
        "layer_types": kinds if config.window or always else None,
    }
