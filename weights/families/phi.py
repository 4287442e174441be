"""Phi-3 to Phi-4: Llama with fused projections, and LongRoPE for long contexts."""

from ...models.config import ModelConfig
from ...models.errors import HeadwiseError
from . import llama, usual
from .family import Family, Stored
from .keys import Settings
from .rope import rope_settings, rope_type


def _read(settings: Settings) -> ModelConfig:
    rope = rope_settings(settings)
    kind = rope_type(rope)
    if kind in ("su", "yarn"):  # its earlier names
        settings = {**settings, "rope_scaling": {**rope, "rope_type": "longrope"}}
    elif kind not in ("default", "longrope"):
        raise HeadwiseError(f"phi3 has the rope types default and longrope, not {kind!r}")
    config = usual.read(settings)
    if config.longest_short_text and config.layer(0).head_size != config.width // config.heads:
        raise HeadwiseError("with longrope, phi3's heads must fill the width")
    return config


PHI3 = Family(
    model_type="phi3",
    architecture="Phi3ForCausalLM",
    defaults={
        **llama.DEFAULTS,
        "vocab_size": 32064,
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "partial_rotary_factor": 1.0,
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "rms_norm_eps": 1e-5,
        "sliding_window": None,
    },
    read=_read,
    tensors=(
        Stored(f"{llama.LAYER}.self_attn.qkv_proj", ".attention.q .attention.k .attention.v"),
        Stored(f"{llama.LAYER}.mlp.gate_up_proj", ".ffn.gate .ffn.up"),
        *llama.TENSORS,
    ),
)
