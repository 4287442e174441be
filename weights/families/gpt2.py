"""GPT-2: learned positions, LayerNorm, and linear weights stored [inputs, outputs]."""

from ...models.config import ModelConfig
from . import usual
from .family import Family, Stored
from .keys import Settings


def _read(settings: Settings) -> ModelConfig:
    scale = None if settings["scale_attn_weights"] else 1.0
    inner = {"n_inner": settings["n_inner"] or 4 * settings["n_embd"]}
    return usual.read({**settings, **inner}, **usual.LIKE_GPT2, attention_scale=scale)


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
    write=lambda config: usual.write(config) | {"scale_attn_weights": config.attention_scale is None},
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
