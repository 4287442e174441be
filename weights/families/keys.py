"""The keys of `config.json` that each give one field of a `ModelConfig`, under every family's spelling."""

from collections.abc import Mapping
from typing import Any

from ...models.config import Activation, ModelConfig
from ...models.errors import HeadwiseError

Settings = Mapping[str, Any]

# By field. Of two keys that a family has, the later one is read.
KEYS = {
    "vocab_size": ["vocab_size"],
    "context": ["max_position_embeddings", "n_positions"],
    "width": ["hidden_size", "n_embd"],
    "layers": ["num_hidden_layers", "num_layers", "n_layer"],
    "heads": ["num_attention_heads", "num_heads", "n_head"],
    "kv_heads": ["num_key_value_heads"],
    "head_size": ["head_dim"],
    "ffn_width": ["intermediate_size", "ffn_dim", "n_inner"],
    "activation": ["hidden_act", "hidden_activation", "activation_function"],
    "tied_embeddings": ["tie_word_embeddings"],
    "norm_eps": ["rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "norm_eps"],
    "norm_affine": ["layer_norm_elementwise_affine"],
    "parallel_residual": ["use_parallel_residual"],
    "qkv_bias": ["qkv_bias", "attention_bias", "enable_bias"],
    "output_bias": ["attention_bias", "enable_bias"],
    "ffn_bias": ["mlp_bias", "enable_bias"],
    "clip_qkv": ["clip_qkv"],
    "attention_scale": ["attention_multiplier"],
    "scale_by_layer": ["scale_attn_by_inverse_layer_idx"],
    "score_cap": ["attn_logit_softcapping"],
    "embedding_scale": ["embedding_multiplier"],
    "residual_scale": ["residual_multiplier"],
    "logit_divisor": ["logits_scaling"],
    "logit_cap": ["final_logit_softcapping"],
}
_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}


def read_keys(settings: Settings) -> dict[str, Any]:
    """Returns the fields that `settings` give. By default the heads share no keys, and fill the width."""
    fields = {field: settings[key] for field, keys in KEYS.items() for key in keys if key in settings}
    if (name := fields.get("activation", "silu")) not in _ACTIVATIONS:
        raise HeadwiseError(f"the activation {name!r} is not supported; these are: {', '.join(_ACTIVATIONS)}")
    return fields | {
        "activation": _ACTIVATIONS[name],
        "kv_heads": fields.get("kv_heads") or fields["heads"],
        "head_size": fields.get("head_size") or fields["width"] // fields["heads"],
    }


def write_keys(config: ModelConfig) -> Settings:
    activation = next(name for name, ours in _ACTIVATIONS.items() if ours == config.activation)
    first = config.first_attention  # a family whose layers differ says so in keys of its own
    fields = vars(config) | {name: getattr(first, name) for name in ("kv_heads", "head_size", "ffn_width")}
    fields |= {"activation": activation, "attention_scale": first.score_scale}
    return {key: fields[field] for field, keys in KEYS.items() for key in keys}
