"""GPT-Neo: like GPT-2, with unscaled attention scores and a window in every other layer."""

from dataclasses import replace

from ...models.config import ModelConfig
from ...models.errors import HeadwiseError
from .family import Family, Settings, Stored
from .sizes import read_sizes, write_sizes
from .window import with_window

_LAYER = "transformer.h.{layer}"
# Its own spellings of the usual keys.
_SPELLINGS = {
    "num_hidden_layers": "num_layers",
    "num_attention_heads": "num_heads",
    "hidden_act": "activation_function",
}


def _read(settings: Settings) -> ModelConfig:
    sizes = {usual: settings[own] for usual, own in _SPELLINGS.items()}
    sizes["intermediate_size"] = settings["intermediate_size"] or 4 * settings["hidden_size"]
    config = replace(
        read_sizes({**settings, **sizes}),
        norm="layer",
        norm_eps=settings["layer_norm_epsilon"],
        output_bias=True,
        attention_scale=1.0,
        gated_ffn=False,
        ffn_bias=True,
    )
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
    return {
        **{_SPELLINGS.get(key, key): value for key, value in write_sizes(config).items()},
        "layer_norm_epsilon": config.norm_eps,
        "attention_types": [[kinds, 1]],
        "window_size": config.window or config.context,
    }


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
