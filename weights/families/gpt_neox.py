"""GPT-NeoX and Pythia: partial rotary positions, a parallel residual, and q, k, v fused head by head."""

from dataclasses import replace

from ...models.config import ModelConfig
from .family import Family, Settings, Stored
from .rope import ROPE_DEFAULTS, read_rope, write_rope
from .sizes import read_sizes, write_sizes


def _read(settings: Settings) -> ModelConfig:
    usual = {"rope_theta": settings["rotary_emb_base"], "partial_rotary_factor": settings["rotary_pct"]}
    return replace(
        read_sizes(settings),
        rotary=read_rope({**settings, **usual}),
        norm="layer",
        norm_eps=settings["layer_norm_eps"],
        parallel_residual=settings["use_parallel_residual"],
        qkv_bias=settings["attention_bias"],
        output_bias=settings["attention_bias"],
        gated_ffn=False,
        ffn_bias=True,
    )


def _write(config: ModelConfig) -> Settings:
    rope = write_rope(config)
    return {
        **write_sizes(config),
        "rotary_emb_base": rope["rope_theta"],
        "rotary_pct": rope["partial_rotary_factor"],
        "rope_scaling": rope["rope_scaling"],
        "layer_norm_eps": config.norm_eps,
        "use_parallel_residual": config.parallel_residual,
        "attention_bias": config.qkv_bias,
    }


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
    aliases=(("rope_theta", "rotary_emb_base"), ("partial_rotary_factor", "rotary_pct")),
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
