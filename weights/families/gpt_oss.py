"""gpt-oss: attention sinks, and clamped experts with biases, which are published in MXFP4."""

from dataclasses import replace

from ...models.config import ModelConfig
from ..files.mxfp4 import with_blocks_expanded
from . import llama, usual
from .family import Family, Stored
from .keys import Settings

_EXPERTS = f"{llama.LAYER}.mlp.experts"
_VOCAB_SIZE, _BOS = 201088, 199998  # its config.json names no BOS; this is <|startoftext|>
_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def _read(settings: Settings) -> ModelConfig:
    settings = {**settings, "rope_parameters": settings["rope_parameters"] or _YARN}
    config = usual.read(settings, lambda layer: layer % 2 == 0, attention_sinks=True)
    config = replace(config, bos_token=_BOS if config.vocab_size == _VOCAB_SIZE else None)
    clamped = {"limit": float(settings["swiglu_limit"]), "slope": settings["swiglu_alpha"]}
    return replace(
        config, experts=config.experts and replace(config.experts, router_bias=True, bias=True, **clamped)
    )


def _write(config: ModelConfig) -> Settings:
    settings = usual.write(config, needs_window=True)
    if config.experts:
        settings |= {"swiglu_limit": config.experts.limit, "swiglu_alpha": config.experts.slope}
    return settings | {"rope_scaling": settings["rope_scaling"] or {"rope_type": "default"}}


GPT_OSS = Family(
    model_type="gpt_oss",
    architecture="GptOssForCausalLM",
    defaults={
        **{key: value for key, value in llama.DEFAULTS.items() if key != "hidden_act"},
        "vocab_size": _VOCAB_SIZE,
        "max_position_embeddings": 131072,
        "hidden_size": 2880,
        "num_hidden_layers": 36,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "intermediate_size": 2880,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150_000.0,
        "attention_bias": True,
        "sliding_window": 128,
        "layer_types": None,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
        "swiglu_limit": 7.0,
        "swiglu_alpha": 1.702,
    },
    aliases=(("num_experts", "num_local_experts"),),
    read=_read,
    write=_write,
    tensors=(
        *llama.TENSORS,
        Stored(f"{llama.LAYER}.self_attn.sinks", ".attention.sinks"),
        Stored(f"{llama.LAYER}.mlp.router", ".ffn.router"),
        # Gates and ups alternate.
        Stored(
            f"{_EXPERTS}.gate_up_proj",
            ".ffn.experts.gate .ffn.experts.up",
            transposed=True,
            groups="experts.width",
        ),
        Stored(
            f"{_EXPERTS}.gate_up_proj_bias",
            ".ffn.experts.gate_bias .ffn.experts.up_bias",
            groups="experts.width",
        ),
        Stored(f"{_EXPERTS}.down_proj", ".ffn.experts.down", transposed=True),
        Stored(f"{_EXPERTS}.down_proj_bias", ".ffn.experts.down_bias"),
    ),
    prepare=lambda tensors, _: with_blocks_expanded(tensors),
    quantisation="MXFP4",
)
