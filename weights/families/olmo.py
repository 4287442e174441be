"""OLMo 2 and OLMoE norm the whole q and k projections. OLMo 2 norms each sublayer's output, not its input."""

from dataclasses import replace

from ...models.config import ModelConfig
from . import llama
from .family import Family, Settings, Stored
from .mixture import EXPERT_TENSORS, with_experts, write_experts

_DEFAULTS = {**llama.DEFAULTS, "vocab_size": 50304, "rms_norm_eps": 1e-5, "attention_bias": False}


def _read_olmoe(settings: Settings) -> ModelConfig:
    config = replace(llama.read(settings), qk_norm="projection", clip_qkv=settings["clip_qkv"])
    return with_experts(config, settings, renormalise=settings["norm_topk_prob"])


OLMO2 = Family(
    model_type="olmo2",
    architecture="Olmo2ForCausalLM",
    defaults=_DEFAULTS,
    read=lambda settings: replace(llama.read(settings), qk_norm="projection", norm_placement="output"),
    write=llama.write,
    prefix="model.",
    tensors=(
        *llama.PROJECTIONS,
        Stored(f"{llama.LAYER}.post_attention_layernorm", ".attention_norm"),
        Stored(f"{llama.LAYER}.post_feedforward_layernorm", ".ffn_norm"),
    ),
)

OLMOE = Family(
    model_type="olmoe",
    architecture="OlmoeForCausalLM",
    defaults={
        # In transformers, its heads always fill the width.
        **{key: value for key, value in _DEFAULTS.items() if key != "head_dim"},
        "max_position_embeddings": 4096,
        "hidden_size": 2048,
        "num_hidden_layers": 16,
        "num_attention_heads": 16,
        "intermediate_size": 2048,
        "clip_qkv": None,
        "num_experts": 64,
        "num_experts_per_tok": 8,
        "norm_topk_prob": False,
    },
    aliases=(("num_local_experts", "num_experts"),),
    read=_read_olmoe,
    write=lambda config: {**llama.write(config), **write_experts(config), "clip_qkv": config.clip_qkv},
    heads_divide_width=True,
    prefix="model.",
    tensors=(*llama.TENSORS, *EXPERT_TENSORS),
)
