"""The memory that training needs."""

from dataclasses import replace

from jax.sharding import Mesh

from ...metrics.engine.batching import scored_keys
from ...models.config import ModelConfig
from ..runs.memory import mesh_sizes, shard_parameters
from .loss import logit_rows
from .settings import TrainingSettings


def training_bytes(
    config: ModelConfig, settings: TrainingSettings, length: int, mesh: Mesh | None
) -> tuple[int, int]:
    """Returns what each device needs for one run's weights with their state, and for a micro-batch."""
    sizes = mesh_sizes(mesh)
    tokens = -(-settings.batch // sizes["data"]) * length
    hidden = config.experts.top_k * config.experts.width if config.experts else config.ffn_width
    layer = (
        10 * config.heads * config.head_size
        + 3 * config.heads * scored_keys(config, length)
        + config.ffn_depth * (6 * config.width + 4 * hidden)
    )
    layers = layer + config.layers * config.width if settings.rematerialise else config.layers * layer
    weights = 4 * shard_parameters(config, sizes, over_data=settings.shard_state)
    state = 3 * weights if settings.steps else 0  # the gradient and two moments
    logits = 4
    if settings.distil and settings.steps:  # a teacher has at most a KV head for each query head
        teacher = replace(config, kv_heads=config.heads)
        state += 4 * shard_parameters(teacher, sizes, over_data=settings.shard_state)
        logits += 2
    logits *= config.vocab_size * logit_rows(config.vocab_size, tokens)
    return weights + state, 4 * (tokens * layers + logits) // sizes["model"]
