"""OLMo 2, OLMo 3 and OLMoE norm the whole q and k projections.

The first two norm each sublayer's output, not its input. OLMo 3 adds windows.
"""

from dataclasses import replace
from functools import partial

from ...models.config import ModelConfig
from ...models.errors import HeadwiseError
from . import llama, usual
from .family import Family, Stored
from .keys import Settings
from .mixture import EXPERT_TENSORS
from .rope import read_by_layer_type, write_rope_by_layer_type

_OLMO3_THETA = 500_000.0
_DEFAULTS = {**llama.DEFAULTS, "vocab_size": 50304, "rms_norm_eps": 1e-5, "attention_bias": False}
_read = partial(usual.read, qk_norm="projection", norm_placement="output")


def _read_olmo3(settings: Settings) -> ModelConfig:
    if settings["rope_theta"] != _OLMO3_THETA and not settings["rope_parameters"]:
        raise HeadwiseError(
            "releases of transformers disagree on whether this rope_theta holds in the layers with a window; "
            "give rope_parameters for full_attention and sliding_attention"
        )
    return read_by_layer_type(lambda full: _read(full, lambda at: (at + 1) % 4 > 0), settings, _OLMO3_THETA)


OLMO2 = Family(
    model_type="olmo2",
    architecture="Olmo2ForCausalLM",
    defaults=_DEFAULTS,
    read=_read,
    tensors=(
        *llama.PROJECTIONS,
        Stored(f"{llama.LAYER}.post_attention_layernorm", ".attention_norm"),
        Stored(f"{llama.LAYER}.post_feedforward_layernorm", ".ffn_norm"),
    ),
)

OLMO3 = replace(
    OLMO2,
    model_type="olmo3",
    architecture="Olmo3ForCausalLM",
    defaults={**_DEFAULTS, "rope_theta": _OLMO3_THETA, "sliding_window": 4096, "layer_types": None},
    read=_read_olmo3,
    write=lambda config: {**usual.write(config, needs_window=True), **write_rope_by_layer_type(config)},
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
    read=partial(usual.read, qk_norm="projection"),
    heads_divide_width=True,
    tensors=(*llama.TENSORS, *EXPERT_TENSORS),
)
