"""SmolLM3: Llama with no positions in every fourth layer."""

from ...models.config import ModelConfig
from ...models.errors import HeadwiseError
from . import llama, usual
from .family import Family
from .keys import Settings


def _read(settings: Settings) -> ModelConfig:
    layers = settings["num_hidden_layers"]
    # In spite of its name, that list has a 1 for each layer that is rotated.
    is_rotated = settings["no_rope_layers"] or [
        (layer + 1) % settings["no_rope_layer_interval"] for layer in range(layers)
    ]
    if len(is_rotated) < layers:
        raise HeadwiseError(f"no_rope_layers must give 0 or 1 for each of {layers} layers")
    unrotated = tuple(layer for layer in range(layers) if not is_rotated[layer])
    return usual.read(settings, unrotated.__contains__, unrotated_layers=unrotated)


def _write(config: ModelConfig) -> Settings:
    is_rotated = [int(layer not in config.unrotated_layers) for layer in range(config.layers)]
    return usual.write(config) | {"no_rope_layers": is_rotated}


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
    tensors=llama.TENSORS,
)
