"""GPT-NeoX and Pythia: partial rotary positions, a parallel residual, and q, k, v fused head by head."""

from ...models.config import ModelConfig
from . import usual
from .family import Family, Stored
from .keys import Settings
from .rope import ROPE_DEFAULTS

# The usual keys, and its own for them.
_ROPE_KEYS = (("rope_theta", "rotary_emb_base"), ("partial_rotary_factor", "rotary_pct"))


def _read(settings: Settings) -> ModelConfig:
    return usual.read({**settings, **{key: settings[own] for key, own in _ROPE_KEYS}}, **usual.LIKE_GPT2)


def _write(config: ModelConfig) -> Settings:
    settings = usual.write(config)
    rope = {own: settings.pop(key) for key, own in _ROPE_KEYS}
    return settings | rope


_LAYER = "gpt_neox.layers.{layer}"

GPT_NEOX = Family(
    model_type="gpt_neox",
    architecture="GPTNeoXForCausalLM",
    defaults={
        **ROPE_DEFAULTS,
        "vocab_size": 50432,
        "max_position_embeddings": 2048,
        "hidden_size": 6144,
        "num_hidden_layers": 44,
        "num_attention_heads": 64,
        "intermediate_size": 24576,
        "hidden_act": "gelu",
        "tie_word_embeddings": False,
        "rotary_emb_base": 10_000.0,
        "rotary_pct": 0.25,
        "layer_norm_eps": 1e-5,
        "use_parallel_residual": True,
        "attention_bias": True,
    },
    aliases=_ROPE_KEYS,
    read=_read,
    write=_write,
    heads_divide_width=True,
    prefix="gpt_neox.",
    tensors=(
        Stored("gpt_neox.embed_in.weight", "embedding.tokens"),
        Stored(f"{_LAYER}.input_layernorm", ".attention_norm"),
        Stored(
            f"{_LAYER}.attention.query_key_value", ".attention.q .attention.k .attention.v", groups="heads"
        ),
        Stored(f"{_LAYER}.attention.dense", ".attention.output"),
        Stored(f"{_LAYER}.post_attention_layernorm", ".ffn_norm"),
        Stored(f"{_LAYER}.mlp.dense_h_to_4h", ".ffn.up"),
        Stored(f"{_LAYER}.mlp.dense_4h_to_h", ".ffn.down"),
        Stored("gpt_neox.final_layer_norm", "readout.norm"),
        Stored("embed_out.weight", "head"),
        Stored("lm_head.weight", "head"),
    ),
)
