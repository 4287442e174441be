"""The memory that training needs."""

from dataclasses import replace

from jax.sharding import Mesh

from ...metrics.engine.batching import scored_keys
from ...models.config import RECURRENT_MIXERS, LayerConfig, ModelConfig
from ...models.mixers.recurrence import CHUNK
from ..runs.memory import mesh_sizes, shard_parameters
from .loss import logit_rows
from .settings import TrainingSettings


def _activations(config: ModelConfig, own: LayerConfig, length: int) -> int:
    """The numbers that one layer keeps for a token's gradient."""
    hidden = own.experts.top_k * own.experts.width if own.experts else own.ffn_width
    mixer = own.heads * (10 * own.head_size + 3 * scored_keys(config, length))
    if own.mixer in RECURRENT_MIXERS:  # with each chunk's first state
        sizes = own.head_size + own.value_size
        mixer = own.heads * (12 * sizes + 2 * own.head_size * own.value_size // CHUNK)
    elif own.taps:
        mixer = 10 * config.width
    return mixer + 4 * config.width * config.canon + config.ffn_depth * (6 * config.width + 4 * hidden)


def training_bytes(
    config: ModelConfig, settings: TrainingSettings, length: int, mesh: Mesh | None
) -> tuple[int, int]:
    """Returns what each device needs for one run's weights with their state, and for a micro-batch."""
    sizes = mesh_sizes(mesh)
    tokens = -(-settings.batch // sizes["data"]) * length
    by_layer = [_activations(config, own, length) for own in config.each_layer]
    layers = max(by_layer) + config.layers * config.width if settings.rematerialise else sum(by_layer)
    weights = 4 * shard_parameters(config, sizes, over_data=settings.shard_state)
    state = 3 * weights if settings.steps else 0  # the gradient and two moments
    logits = 4
    if settings.distil and settings.steps:  # a teacher has at most a KV head for each query head
        teacher = replace(config, kv_heads=config.heads)
        state += 4 * shard_parameters(teacher, sizes, over_data=settings.shard_state)
        logits += 2
    logits *= config.vocab_size * logit_rows(config.vocab_size, tokens)
    return weights + state, 4 * (tokens * layers + logits) // sizes["model"]
