"""OLMo Hybrid: gated DeltaNet with negative eigenvalues, normed on its input, among OLMo 2's layers."""

from collections.abc import Callable
from functools import partial

import numpy as np

from ...models.config import ModelConfig
from ...models.errors import HeadwiseError
from ..files.tensor_files import Tensors
from . import llama, usual
from .family import Family, Stored
from .hybrid import DELTA_KEYS, RATES, mixer_tensors, read_mixers, read_sizes, write_hybrid
from .keys import Settings
from .olmo import OLMO2
from .rope import rope_settings

_delta = partial(mixer_tensors, "linear_attn", "delta")


def _read(settings: Settings) -> ModelConfig:
    layers, heads = settings["num_hidden_layers"], settings["num_attention_heads"]
    mixers = read_mixers(settings, "delta", lambda at: at % 4 == 3 or at + 1 == layers < 4)
    if len(set(mixers)) < 2:
        raise HeadwiseError("this family needs layers of both linear_attention and full_attention")
    sizes = {"heads": heads, "key_heads": heads} | {
        field: settings[key] for field, key in DELTA_KEYS.items() if settings[key] is not None
    }
    sizes.setdefault("key_size", int(0.75 * settings["hidden_size"] / sizes["key_heads"]))
    sizes.setdefault("value_size", 2 * sizes["key_size"])
    has_positions = rope_settings(settings).get("rope_theta", settings["rope_theta"]) is not None
    return usual.read(
        settings if has_positions else usual.without_positions(settings),
        mixers=mixers,
        recurrent=read_sizes(settings, {}, **sizes, norm_eps=1e-5),
        negative_eigenvalues=settings["linear_allow_neg_eigval"],
        qk_norm="projection",
        norm_placement=tuple("output" if mixer == "attention" else "pre" for mixer in mixers),
    )


def _write(config: ModelConfig) -> Settings:
    settings = {**usual.write(config), **write_hybrid(config, DELTA_KEYS)}
    if config.rotary and not config.rotary.fraction:
        settings |= {"rope_theta": None, "rope_parameters": {"rope_type": "default", "rope_theta": None}}
    return settings | {"linear_allow_neg_eigval": config.negative_eigenvalues}


def _with_one_convolution(tensors: Tensors, _: ModelConfig) -> Tensors:
    """Files may cut it in three: by queries, keys and values, or as transformers saves it, into thirds."""
    joined = dict(tensors)
    for first in (name for name in tensors if name.endswith(".q_conv1d.weight")):
        names = [first.replace(".q_conv1d", f".{part}_conv1d") for part in "qkv"]
        if all(name in tensors for name in names):
            reads = [joined.pop(name) for name in names]
            joined[first.replace(".q_conv1d", ".conv1d")] = partial(_joined, reads)
    return joined


def _joined(reads: list[Callable[[], np.ndarray]]) -> np.ndarray:
    return np.concatenate([read() for read in reads])


OLMO_HYBRID = Family(
    model_type="olmo_hybrid",
    architecture="OlmoHybridForCausalLM",
    defaults={
        **llama.DEFAULTS,
        "vocab_size": 100352,
        "max_position_embeddings": 65536,
        "hidden_size": 3840,
        "num_attention_heads": 30,
        "attention_bias": False,
        "layer_types": None,
        **dict.fromkeys(DELTA_KEYS.values()),
        "linear_conv_kernel_dim": 4,
        "linear_allow_neg_eigval": True,
    },
    read=_read,
    write=_write,
    prepare=_with_one_convolution,
    tensors=(
        *llama.PROJECTIONS,
        *(Stored(each.name, each.parts, mixer="attention") for each in OLMO2.tensors[-2:]),
        *(Stored(each.name, each.parts, mixer="delta") for each in llama.TENSORS[-2:]),
        Stored(f"{llama.LAYER}.attention_layer_norm", ".attention_norm", mixer="delta"),
        Stored(f"{llama.LAYER}.feedforward_layer_norm", ".ffn_norm", mixer="delta"),
        Stored(f"{llama.LAYER}.feedforward_layer_norm", ".attention_norm", mixer="attention"),
        *_delta({f"{name}_proj": name for name in "qkv"}),
        *_delta(
            {"a_proj": "step", "b_proj": "write", "g_proj": "gate", "o_proj": "output", "o_norm": "norm"}
        ),
        *_delta({"conv1d": "q_convolution k_convolution v_convolution"} | RATES),
    ),
)
