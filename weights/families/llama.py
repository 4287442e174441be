"""Llama, and the base of the families that descend from it."""

from .family import Family, Stored
from .rope import ROPE_DEFAULTS

LAYER = "model.layers.{layer}"

DEFAULTS = {
    **ROPE_DEFAULTS,
    "vocab_size": 32000,
    "max_position_embeddings": 2048,
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": None,
    "head_dim": None,
    "intermediate_size": 11008,
    "hidden_act": "silu",
    "tie_word_embeddings": False,
    "rms_norm_eps": 1e-6,
}

# An entry counts only in a model that has its parameter.
PROJECTIONS = (
    Stored("model.embed_tokens.weight", "embedding.tokens"),
    Stored(f"{LAYER}.self_attn.q_proj", ".attention.q"),
    Stored(f"{LAYER}.self_attn.k_proj", ".attention.k"),
    Stored(f"{LAYER}.self_attn.v_proj", ".attention.v"),
    Stored(f"{LAYER}.self_attn.o_proj", ".attention.output"),
    Stored(f"{LAYER}.self_attn.q_norm", ".attention.q_norm"),
    Stored(f"{LAYER}.self_attn.k_norm", ".attention.k_norm"),
    Stored(f"{LAYER}.mlp.gate_proj", ".ffn.gate"),
    Stored(f"{LAYER}.mlp.up_proj", ".ffn.up"),
    Stored(f"{LAYER}.mlp.down_proj", ".ffn.down"),
    Stored("model.norm", "readout.norm"),
    Stored("lm_head.weight", "head"),
)
TENSORS = (
    *PROJECTIONS,
    Stored(f"{LAYER}.input_layernorm", ".attention_norm"),
    Stored(f"{LAYER}.post_attention_layernorm", ".ffn_norm"),
)

LLAMA = Family(
    model_type="llama",
    architecture="LlamaForCausalLM",
    defaults={**DEFAULTS, "attention_bias": False, "mlp_bias": False},
    heads_divide_width=True,
    tensors=TENSORS,
)
