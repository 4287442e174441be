"""GPT-2: learned positions, LayerNorm, and linear weights stored [inputs, outputs]."""

from ...models.config import ModelConfig
from .family import Family, Settings, Stored, read_activation, write_activation


def _read(settings: Settings) -> ModelConfig:
    return ModelConfig(
        vocab_size=settings["vocab_size"],
        context=settings["n_positions"],
        width=settings["n_embd"],
        layers=settings["n_layer"],
        heads=settings["n_head"],
        kv_heads=settings["n_head"],
        head_size=settings["n_embd"] // settings["n_head"],
        ffn_width=settings["n_inner"] or 4 * settings["n_embd"],
        rotary=None,
        norm="layer",
        norm_eps=settings["layer_norm_epsilon"],
        qkv_bias=True,
        output_bias=True,
        attention_scale=None if settings["scale_attn_weights"] else 1.0,
        scale_by_layer=settings["scale_attn_by_inverse_layer_idx"],
        activation=read_activation(settings["activation_function"]),
        gated_ffn=False,
        ffn_bias=True,
        tied_embeddings=settings["tie_word_embeddings"],
    )


def _write(config: ModelConfig) -> Settings:
    return {
        "vocab_size": config.vocab_size,
        "n_positions": config.context,
        "n_embd": config.width,
        "n_layer": config.layers,
        "n_head": config.heads,
        "n_inner": config.ffn_width,
        "layer_norm_epsilon": config.norm_eps,
        "scale_attn_weights": config.attention_scale is None,
        "scale_attn_by_inverse_layer_idx": config.scale_by_layer,
        "activation_function": write_activation(config.activation),
        "tie_word_embeddings": config.tied_embeddings,
    }


GPT2 = Family(
    model_type="gpt2",
    architecture="GPT2LMHeadModel",
    defaults={
        "vocab_size": 50257,
        "n_positions": 1024,
        "n_embd": 768,
        "n_layer": 12,
        "n_head": 12,
        "n_inner": None,
        "layer_norm_epsilon": 1e-5,
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "activation_function": "gelu_new",
        "tie_word_embeddings": True,
    },
    aliases=(
        ("hidden_size", "n_embd"),
        ("max_position_embeddings", "n_positions"),
        ("num_attention_heads", "n_head"),
        ("num_hidden_layers", "n_layer"),
    ),
    read=_read,
    write=_write,
    heads_divide_width=True,
    prefix="transformer.",
    tensors=(
        Stored("transformer.wte.weight", "embedding.tokens"),
        Stored("transformer.wpe.weight", "embedding.positions"),
        Stored("transformer.h.{layer}.ln_1", ".attention_norm"),
        Stored(
            "transformer.h.{layer}.attn.c_attn", ".attention.q .attention.k .attention.v", transposed=True
        ),
        Stored("transformer.h.{layer}.attn.c_proj", ".attention.output", transposed=True),
        Stored("transformer.h.{layer}.ln_2", ".ffn_norm"),
        Stored("transformer.h.{layer}.mlp.c_fc", ".ffn.up", transposed=True),
        Stored("transformer.h.{layer}.mlp.c_proj", ".ffn.down", transposed=True),
        Stored("transformer.ln_f", "readout.norm"),
        Stored("lm_head.weight", "head"),
    ),
)
