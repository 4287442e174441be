"""SmolLM3: Llama with no positions in every fourth layer."""

from dataclasses import replace

from ...models.config import ModelConfig
from ...models.errors import HeadwiseError
from . import llama
from .family import Family, Settings
from .window import with_window, write_window


def _read(settings: Settings) -> ModelConfig:
    config = llama.read(settings)
    # In spite of its name, that list has a 1 for each layer that is rotated.
    is_rotated = settings["no_rope_layers"] or [
        (layer + 1) % settings["no_rope_layer_interval"] for layer in range(config.layers)
    ]
    if len(is_rotated) < config.layers:
        raise HeadwiseError(f"no_rope_layers must give 0 or 1 for each of {config.layers} layers")
    unrotated = tuple(layer for layer in range(config.layers) if not is_rotated[layer])
    return with_window(replace(config, unrotated_layers=unrotated), settings, unrotated.__contains__)


def _write(config: ModelConfig) -> Settings:
    is_rotated = [int(layer not in config.unrotated_layers) for layer in range(config.layers)]
    return {**llama.write(config), **write_window(config, by_layer=True), "no_rope_layers": is_rotated}


SMOLLM3 = Family(
    model_type="smollm3",
    architecture="SmolLM3ForCausalLM",
    defaults={
        **llama.LLAMA.defaults,
        "vocab_size": 128256,
        "max_position_embeddings": 32768,
        "hidden_size": 2048,
        "num_hidden_layers": 36,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "tie_word_embeddings": True,
        "rope_theta": 2e6,
        "no_rope_layers": None,
        "no_rope_layer_interval": 4,
        "use_sliding_window": False,
        "sliding_window": None,
        "layer_types": None,
    },
    read=_read,
    write=_write,
    prefix="model.",
    tensors=llama.TENSORS,
)
