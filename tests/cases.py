"""Small `config.json`s that between them use every branch of every family.

A name that ends in `fused` is saved in the layout that transformers 5 holds in memory.
"""

VOCAB = 320
_COMMON = {"vocab_size": VOCAB, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
_SIZES = _COMMON | {
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "max_position_embeddings": 128,
}
_GQA = _SIZES | {"num_key_value_heads": 2}
_GPT2 = _COMMON | {"model_type": "gpt2", "n_embd": 24, "n_layer": 3, "n_head": 4, "n_positions": 128}
_NEOX = _SIZES | {"model_type": "gpt_neox", "hidden_size": 32, "num_attention_heads": 2}
_LLAMA = _GQA | {"model_type": "llama", "head_dim": 8}
# With 96 tokens, all three bands of frequencies matter.
_LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}

CASES = {
    "gpt2": _GPT2,
    "gpt2-erf-untied": _GPT2 | {"activation_function": "gelu", "tie_word_embeddings": False, "n_inner": 20},
    "gpt2-scaled-by-layer": _GPT2 | {"scale_attn_by_inverse_layer_idx": True, "layer_norm_epsilon": 0.01},
    "gpt2-unscaled": _GPT2 | {"scale_attn_weights": False},
    "neox": _NEOX,
    "neox-serial-old-rope": _NEOX
    | {"use_parallel_residual": False, "rotary_pct": 0.5, "rotary_emb_base": 50},
    "neox-new-rope": _NEOX
    | {"attention_bias": False, "rope_parameters": {"rope_theta": 70.0, "partial_rotary_factor": 0.75}},
    "llama": _LLAMA,
    "llama-mha-biases": _SIZES | {"model_type": "llama", "attention_bias": True, "mlp_bias": True},
    "llama-mqa-tied": _LLAMA | {"num_key_value_heads": 1, "tie_word_embeddings": True, "rms_norm_eps": 0.01},
    "llama3-old-rope": _LLAMA | {"head_dim": 32, "rope_theta": 500.0, "rope_scaling": _LLAMA3},
    "llama3-new-rope": _LLAMA | {"head_dim": 32, "rope_parameters": _LLAMA3 | {"rope_theta": 500.0}},
}

_OPT = _SIZES | {"model_type": "opt", "ffn_dim": 40}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
_WINDOW = {"num_hidden_layers": 3, "use_sliding_window": True, "sliding_window": 2}
_MIXED = ["sliding_attention", "full_attention"]
# Twelve experts, so that their names sort wrongly.
_TOP = _GQA | {"num_experts_per_tok": 3}
_OLMOE = _TOP | {"model_type": "olmoe", "num_experts": 12}
_QWEN_MOE = _TOP | {"num_experts": 12, "moe_intermediate_size": 16}
_QWEN2_MOE = _QWEN_MOE | {"model_type": "qwen2_moe", "shared_expert_intermediate_size": 20}
_QWEN3_MOE = _QWEN_MOE | {"model_type": "qwen3_moe", "head_dim": 8}

CASES |= {
    "llama-linear-rope": _LLAMA | {"rope_scaling": {"type": "linear", "factor": 3.0}},
    "llama-yarn": _LLAMA | {"head_dim": 32, "rope_scaling": _YARN},
    "llama-yarn-options": _LLAMA
    | {
        "head_dim": 32,
        "rope_parameters": _YARN
        | {"rope_theta": 100.0, "beta_fast": 4, "beta_slow": 0.5, "truncate": False}
        | {"mscale": 2.0, "mscale_all_dim": 0.5},
    },
    "opt": _OPT,
    "opt-350m": _OPT | {"do_layer_norm_before": False, "word_embed_proj_dim": 16},
    "opt-bare": _OPT
    | {"enable_bias": False, "layer_norm_elementwise_affine": False, "tie_word_embeddings": False},
    "mistral": _GQA | {"model_type": "mistral", "sliding_window": 2, "head_dim": 8},
    "mistral-mixed-window": _GQA
    | {"model_type": "mistral", "sliding_window": 3, "layer_types": _MIXED, "head_dim": 4},
    "qwen2-window-off": _GQA | {"model_type": "qwen2", "sliding_window": 2, "max_window_layers": 0},
    "qwen2-window": _GQA | _WINDOW | {"model_type": "qwen2", "max_window_layers": 1},
    "qwen3": _GQA | {"model_type": "qwen3", "head_dim": 8, "tie_word_embeddings": True},
    "qwen3-layer-types": _GQA
    | _WINDOW
    | {"model_type": "qwen3", "head_dim": 8, "attention_bias": True, "layer_types": [*_MIXED, _MIXED[0]]},
    "olmo2": _GQA | {"model_type": "olmo2"},
    "olmoe": _OLMOE,
    "olmoe-clipped-renormalised": _OLMOE | {"clip_qkv": 0.8, "norm_topk_prob": True},
    "mixtral": _TOP | {"model_type": "mixtral", "num_local_experts": 12},
    "mixtral-window-fused": _TOP | {"model_type": "mixtral", "num_local_experts": 4, "sliding_window": 5},
    "qwen2-moe": _QWEN2_MOE,
    "qwen2-moe-mixed-fused": _QWEN2_MOE
    | _WINDOW
    | {"mlp_only_layers": [1], "norm_topk_prob": True, "qkv_bias": False},
    "qwen3-moe": _QWEN3_MOE | {"norm_topk_prob": True},
    "qwen3-moe-sparse-step-fused": _QWEN3_MOE | _WINDOW | {"decoder_sparse_step": 2},
    "granitemoe": _TOP
    | {"model_type": "granitemoe", "num_local_experts": 12, "tie_word_embeddings": True}
    | {
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.3,
        "residual_multiplier": 0.6,
        "logits_scaling": 2.0,
    },
    "granitemoe-fused": _TOP | {"model_type": "granitemoe"},
}
