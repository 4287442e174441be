"""The text model inside a checkpoint that also takes images or sound."""

import re
from typing import Any

from ...models.config import ModelConfig
from ..files.tensor_files import Tensors
from .keys import Settings

# `mtp` predicts further ahead, which transformers skips too.
_OTHER_PARTS = (
    r"(model\.)?(vision_tower|audio_tower|multi_modal_projector|embed_vision|embed_audio|visual|mtp)\."
)


def text_settings(published: Settings, **whole: Any) -> Settings:
    """As in transformers, the whole model says whether the head is tied. `whole` are its own defaults."""
    shared = {key: value for key, value in published.items() if key.endswith(("_token_id", "_embeddings"))}
    return {**(published.get("text_config") or {}), **whole, **shared}


def text_tensors(tensors: Tensors, _: ModelConfig) -> Tensors:
    """Such a checkpoint has its text model under a longer name."""
    return {
        re.sub(r"^(model\.)?language_model\.(model\.)?", "", name): read
        for name, read in tensors.items()
        if not re.match(_OTHER_PARTS, name)
    }
