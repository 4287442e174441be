"""LFM2: a gated short convolution in most layers, and attention with a QK-norm in the rest."""

from ...models.config import ModelConfig, Recurrent
from . import llama, usual
from .family import Family, Stored
from .hybrid import mixer_tensors, read_mixers, write_hybrid
from .keys import Settings

_KEYS = {"taps": "conv_L_cache", "bias": "conv_bias"}


def _ffn_width(settings: Settings) -> int:
    width = settings["block_ff_dim"] or settings["intermediate_size"]
    if not settings["block_auto_adjust_ff_dim"]:
        return width
    width, multiplier, step = (
        2 * width // 3,
        settings["block_ffn_dim_multiplier"],
        settings["block_multiple_of"],
    )
    return width if multiplier is None else -(-int(multiplier * width) // step) * step


def _read(settings: Settings) -> ModelConfig:
    listed, bias, is_tied = settings["full_attn_idxs"], settings["conv_bias"], settings["tie_embedding"]
    changes = {"intermediate_size": _ffn_width(settings)} | (
        {} if is_tied is None else {"tie_word_embeddings": is_tied}
    )
    return usual.read(
        {**settings, **changes},
        mixers=read_mixers(settings, "convolution", lambda at: listed is None or at in listed, "conv"),
        recurrent=Recurrent(taps=settings["conv_L_cache"], bias=bias, convolution_bias=bias),
        qk_norm="head",
    )


def _write(config: ModelConfig) -> Settings:
    return {**usual.write(config), **write_hybrid(config, _KEYS, "conv"), "block_auto_adjust_ff_dim": False}


LFM2 = Family(
    model_type="lfm2",
    architecture="Lfm2ForCausalLM",
    defaults={
        **{key: value for key, value in llama.DEFAULTS.items() if key not in ("hidden_act", "rms_norm_eps")},
        "vocab_size": 65536,
        "max_position_embeddings": 128000,
        "hidden_size": 2560,
        "num_key_value_heads": 8,
        "intermediate_size": 12288,
        "norm_eps": 1e-5,
        "tie_word_embeddings": True,
        "rope_theta": 1e6,
        "conv_bias": False,
        "conv_L_cache": 3,
        "block_multiple_of": 256,
        "block_ffn_dim_multiplier": 1.0,
        "block_auto_adjust_ff_dim": True,
        **dict.fromkeys(("layer_types", "full_attn_idxs", "block_ff_dim", "tie_embedding")),
    },
    read=_read,
    write=_write,
    tensors=(
        *llama.PROJECTIONS[:4],
        Stored(f"{llama.LAYER}.self_attn.out_proj", ".attention.output"),
        Stored(f"{llama.LAYER}.self_attn.q_layernorm", ".attention.q_norm"),
        Stored(f"{llama.LAYER}.self_attn.k_layernorm", ".attention.k_norm"),
        *mixer_tensors(
            "conv",
            "convolution",
            {"in_proj": "input_gate gate v", "conv": "convolution", "out_proj": "output"},
        ),
        Stored(f"{llama.LAYER}.feed_forward.w1", ".ffn.gate"),
        Stored(f"{llama.LAYER}.feed_forward.w3", ".ffn.up"),
        Stored(f"{llama.LAYER}.feed_forward.w2", ".ffn.down"),
        Stored(f"{llama.LAYER}.operator_norm", ".attention_norm"),
        Stored(f"{llama.LAYER}.ffn_norm", ".ffn_norm"),
        Stored("model.embedding_norm", "readout.norm"),
        Stored("lm_head.weight", "head"),
    ),
)
