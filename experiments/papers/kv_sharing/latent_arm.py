"""The latent-attention arm of `study kv-sharing`, which not every change to the study's model allows."""

from typing import Any

_ARM, _ITS_MODEL = "latent", {"latent": {"as_kv_heads": 4}}
_SMALLEST_HEAD = 4  # a rotated pair of shared channels, and as many of the head's own


def _obstacle(model: dict[str, Any]) -> str | None:
    for key in ("from", "attention", "qk_norm", "clip_qkv"):
        if model.get(key):
            return f"model.{key}"
    if isinstance(rotary := model.get("rotary"), dict) and rotary.get("fraction", 1) != 1:
        return "a rotary fraction"
    width, heads, size = (model.get(key) for key in ("width", "heads", "head_size"))
    if size is None and isinstance(width, int) and isinstance(heads, int) and heads:
        size = width // heads
    return "heads so small" if isinstance(size, int) and size < _SMALLEST_HEAD else None


def without_impossible_latent_arm(content: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Returns the study's definition, and a note if the packaged arm had to go."""
    arms, model = content.get("arms"), content.get("model")
    arm = arms.get(_ARM) if isinstance(arms, dict) else None
    is_packaged = isinstance(arm, dict) and arm.get("model") == _ITS_MODEL
    if not (is_packaged and isinstance(model, dict) and (obstacle := _obstacle(model))):
        return content, []
    others = {name: each for name, each in content["arms"].items() if name != _ARM}
    return content | {"arms": others}, [
        f"The arm with latent attention is left out, as it cannot have {obstacle}."
    ]
