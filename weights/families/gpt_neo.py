"""GPT-Neo: like GPT-2, with unscaled attention scores and a window in every other layer."""

from ...models.config import ModelConfig
from ...models.errors import HeadwiseError
from . import usual
from .family import Family, Stored
from .keys import Settings
from .window import with_window

_LAYER = "transformer.h.{layer}"


def _read(settings: Settings) -> ModelConfig:
    inner = {"intermediate_size": settings["intermediate_size"] or 4 * settings["hidden_size"]}
    config = usual.read({**settings, **inner}, **usual.LIKE_GPT2 | {"qkv_bias": False}, attention_scale=1.0)
    runs = settings["attention_types"] or [[["global", "local"], 12]]
    fault = HeadwiseError(f"attention_types must give global or local for each of {config.layers} layers")
    if (
        any(len(run) != 2 for run in runs)
        or sum(len(kinds) * times for kinds, times in runs) != config.layers
    ):
        raise fault
    by_layer = [kind for kinds, times in runs for kind in kinds * times]
    if not set(by_layer) <= {"global", "local"}:
        raise fault
    return with_window(
        config, {"sliding_window": settings["window_size"]}, lambda at: by_layer[at] == "local"
    )


def _write(config: ModelConfig) -> Settings:
    kinds = ["local" if config.layer(layer).window else "global" for layer in range(config.layers)]
    windows = {"attention_types": [[kinds, 1]], "window_size": config.window or config.context}
    return usual.write(config) | windows


GPT_NEO = Family(
    model_type="gpt_neo",
    architecture="GPTNeoForCausalLM",
    defaults={
        "vocab_size": 50257,
        "max_position_embeddings": 2048,
        "hidden_size": 2048,
        "num_layers": 24,
        "num_heads": 16,
        "intermediate_size": None,
        "attention_types": None,
        "window_size": 256,
        "activation_function": "gelu_new",
        "layer_norm_epsilon": 1e-5,
        "tie_word_embeddings": True,
    },
    aliases=(("num_hidden_layers", "num_layers"), ("num_attention_heads", "num_heads")),
    read=_read,
    write=_write,
    heads_divide_width=True,
    prefix="transformer.",
    tensors=(
        Stored("transformer.wte.weight", "embedding.tokens"),
        Stored("transformer.wpe.weight", "embedding.positions"),
        Stored(f"{_LAYER}.ln_1", ".attention_norm"),
        Stored(f"{_LAYER}.attn.attention.q_proj", ".attention.q"),
        Stored(f"{_LAYER}.attn.attention.k_proj", ".attention.k"),
        Stored(f"{_LAYER}.attn.attention.v_proj", ".attention.v"),
        Stored(f"{_LAYER}.attn.attention.out_proj", ".attention.output"),
        Stored(f"{_LAYER}.ln_2", ".ffn_norm"),
        Stored(f"{_LAYER}.mlp.c_fc", ".ffn.up"),
        Stored(f"{_LAYER}.mlp.c_proj", ".ffn.down"),
        Stored("transformer.ln_f", "readout.norm"),
        Stored("lm_head.weight", "head"),
    ),
)
