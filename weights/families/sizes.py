"""The keys that nearly every family spells alike."""

from ...models.config import ModelConfig
from .family import Settings, read_activation, write_activation


def read_sizes(settings: Settings) -> ModelConfig:
    heads = settings["num_attention_heads"]
    return ModelConfig(
        vocab_size=settings["vocab_size"],
        context=settings["max_position_embeddings"],
        width=settings["hidden_size"],
        layers=settings["num_hidden_layers"],
        heads=heads,
        kv_heads=settings.get("num_key_value_heads") or heads,
        head_size=settings.get("head_dim") or settings["hidden_size"] // heads,
        ffn_width=settings["intermediate_size"],
        rotary=None,
        activation=read_activation(settings["hidden_act"]),
        tied_embeddings=settings["tie_word_embeddings"],
    )


def write_sizes(config: ModelConfig) -> Settings:
    return {
        "vocab_size": config.vocab_size,
        "max_position_embeddings": config.context,
        "hidden_size": config.width,
        "num_hidden_layers": config.layers,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.kv_heads,
        "head_dim": config.head_size,
        "intermediate_size": config.ffn_width,
        "hidden_act": write_activation(config.activation),
        "tie_word_embeddings": config.tied_embeddings,
    }
