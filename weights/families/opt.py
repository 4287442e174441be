"""OPT: learned positions offset by 2. The 350M layout is post-norm, with projected embeddings."""

from ...models.config import ModelConfig
from . import usual
from .family import Family, Stored
from .keys import Settings


def _read(settings: Settings) -> ModelConfig:
    before, embedding = settings["do_layer_norm_before"], settings["word_embed_proj_dim"]
    return usual.read(
        settings,
        **usual.LIKE_GPT2,
        position_offset=2,
        norm_placement="pre" if before else "post",
        final_norm=before and not settings["_remove_final_layer_norm"],
        embedding_width=None if embedding == settings["hidden_size"] else embedding,
    )


def _write(config: ModelConfig) -> Settings:
    return usual.write(config) | {
        "word_embed_proj_dim": config.embedding_width,
        "do_layer_norm_before": config.norm_placement == "pre",
        "_remove_final_layer_norm": not config.final_norm,
    }


_LAYER = "model.decoder.layers.{layer}"

OPT = Family(
    model_type="opt",
    architecture="OPTForCausalLM",
    defaults={
        "vocab_size": 50272,
        "max_position_embeddings": 2048,
        "hidden_size": 768,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "ffn_dim": 3072,
        "activation_function": "relu",
        "tie_word_embeddings": True,
        "word_embed_proj_dim": None,
        "do_layer_norm_before": True,
        "_remove_final_layer_norm": False,
        "layer_norm_elementwise_affine": True,
        "enable_bias": True,
    },
    read=_read,
    write=_write,
    heads_divide_width=True,
    tensors=(
        Stored("model.decoder.embed_tokens.weight", "embedding.tokens"),
        Stored("model.decoder.embed_positions.weight", "embedding.positions"),
        Stored("model.decoder.project_in", "embedding.project"),
        Stored(f"{_LAYER}.self_attn_layer_norm", ".attention_norm"),
        Stored(f"{_LAYER}.self_attn.q_proj", ".attention.q"),
        Stored(f"{_LAYER}.self_attn.k_proj", ".attention.k"),
        Stored(f"{_LAYER}.self_attn.v_proj", ".attention.v"),
        Stored(f"{_LAYER}.self_attn.out_proj", ".attention.output"),
        Stored(f"{_LAYER}.final_layer_norm", ".ffn_norm"),
        Stored(f"{_LAYER}.fc1", ".ffn.up"),
        Stored(f"{_LAYER}.fc2", ".ffn.down"),
        Stored("model.decoder.final_layer_norm", "readout.norm"),
        Stored("model.decoder.project_out", "readout.project"),
        Stored("lm_head.weight", "head"),
    ),
)
