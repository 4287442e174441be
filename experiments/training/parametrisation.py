"""CompleteP (Dey et al. 2025): scalings under which one learning rate suits every width and depth."""

from dataclasses import replace
from typing import NamedTuple

from ...models.config import ModelConfig
from ...models.errors import HeadwiseError
from ...models.layers import is_matrix
from .settings import TrainingSettings

_EMBEDDINGS = ("embedding.tokens", "embedding.positions", "embedding.by_layer.tokens", "head")


class Multipliers(NamedTuple):
    """A model's sizes over those of the base model. Without CompleteP both are 1."""

    width: float = 1.0
    depth: float = 1.0


def multipliers(config: ModelConfig, settings: TrainingSettings) -> Multipliers:
    if settings.parametrisation != "completep":
        return Multipliers()
    return Multipliers(config.width / settings.base_width, config.layers / settings.base_layers)


def is_hidden(name: str, axes: int) -> bool:
    """Whether the parameter is a matrix other than the embeddings and the unembedding."""
    return is_matrix(name, axes) and name not in _EMBEDDINGS


def parametrised(config: ModelConfig, settings: TrainingSettings) -> ModelConfig:
    """Returns the config with the scalings of the forward pass, which a saved model so keeps."""
    if settings.parametrisation != "completep":
        return config
    width, depth = multipliers(config, settings)
    if (scale := config.attention_scale) is None:
        if not isinstance(config.head_size, int):
            raise HeadwiseError("under completep, layers that differ in head_size need an attention_scale")
        scale = 1 / config.head_size
    return replace(
        config,
        logit_divisor=config.logit_divisor * width,
        residual_scale=config.residual_scale / depth,
        attention_scale=scale,
    )
