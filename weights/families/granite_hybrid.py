"""Granite 4: Mamba-2 among layers of attention, which mostly have no positions, and a shared FFN."""

import math
from dataclasses import replace

from ...models.config import ModelConfig
from . import usual
from .family import Family, Stored
from .granite import GRANITE_MOE
from .hybrid import RATES, mixer_tensors, read_mixers, read_sizes, write_hybrid
from .keys import Settings
from .llama import LAYER

_KEYS = {
    "heads": "mamba_n_heads",
    "key_heads": "mamba_n_groups",
    "key_size": "mamba_d_state",
    "taps": "mamba_d_conv",
    "bias": "mamba_proj_bias",
    "convolution_bias": "mamba_conv_bias",
}
_MAMBA = {
    "in_proj": "gate v k q step",
    "conv1d": "v_convolution k_convolution q_convolution",
    "D": "skip",
    "norm": "norm",
    "out_proj": "output",
}


def _read(settings: Settings) -> ModelConfig:
    # transformers writes infinity as {"__float__": "Infinity"}.
    limits = settings["time_step_limit"] or (0.0, math.inf)
    least, largest = (float(each["__float__"] if isinstance(each, dict) else each) for each in limits)
    sizes = {
        "value_size": int(settings["mamba_expand"] * settings["hidden_size"]) // settings["mamba_n_heads"]
    }
    sizes |= {"least_step": least} | ({"largest_step": largest} if largest < math.inf else {})
    config = usual.read(
        settings if settings["position_embedding_type"] == "rope" else usual.without_positions(settings),
        mixers=read_mixers(settings, "mamba2", lambda _: False),
        recurrent=read_sizes(settings, _KEYS, **sizes),
    )
    shared = settings["shared_intermediate_size"]
    experts = config.experts and replace(config.experts, shared_width=shared, shared_gated=False)
    return replace(config, ffn_width=shared, experts=experts)


def _write(config: ModelConfig) -> Settings:
    own, experts = next((each for each in config.each_layer if each.taps), None), config.experts
    least, largest = config.recurrent.least_step, config.recurrent.largest_step
    return {
        "num_local_experts": 0,
        **usual.write(config),
        "mamba_n_heads": 1,
        **write_hybrid(config, _KEYS),
        "mamba_expand": own.heads * own.value_size // config.width if own else 2,
        "time_step_limit": [least, largest or math.inf] if least or largest else None,
        "position_embedding_type": "rope" if config.rotary and config.rotary.fraction else "nope",
        "shared_intermediate_size": experts.shared_width if experts else config.layer(0).ffn_width,
    }


GRANITE_HYBRID = Family(
    model_type="granitemoehybrid",
    architecture="GraniteMoeHybridForCausalLM",
    defaults={
        **GRANITE_MOE.defaults,
        "shared_intermediate_size": 1024,
        "position_embedding_type": None,
        "layer_types": None,
        **dict(zip(_KEYS.values(), (128, 1, 256, 4, False, True), strict=True)),
        "mamba_expand": 2,
        "time_step_limit": None,
    },
    aliases=(("layers_block_type", "layer_types"),),
    read=_read,
    write=_write,
    tensors=(
        Stored(f"{LAYER}.shared_mlp.input_linear", ".ffn.gate .ffn.up"),
        Stored(f"{LAYER}.shared_mlp.output_linear", ".ffn.down"),
        Stored(f"{LAYER}.shared_mlp.input_linear", ".ffn.shared.gate .ffn.shared.up"),
        Stored(f"{LAYER}.shared_mlp.output_linear", ".ffn.shared.down"),
        *(each for each in GRANITE_MOE.tensors if ".mlp." not in each.name),
        *mixer_tensors("mamba", "mamba2", _MAMBA | RATES),
    ),
)
