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

# Caps, windows and limits are small enough to matter.
_GEMMA = _GQA | {"head_dim": 8, "sliding_window": 3, "query_pre_attn_scalar": 5}
_GEMMA3 = _GEMMA | {"model_type": "gemma3_text", "num_hidden_layers": 3}
_LINEAR = {"rope_type": "linear", "factor": 8.0}
_LONGROPE = {"short_factor": [1.0, 1.5, 2.0], "long_factor": [2.0, 5.0, 9.0]}
_PHI3 = _GQA | {"model_type": "phi3", "hidden_size": 48, "partial_rotary_factor": 0.75}
_OLMO3 = _GQA | {"model_type": "olmo3", "sliding_window": 3}
_DEEPSEEK = _SIZES | {
    "num_key_value_heads": 6,
    "kv_lora_rank": 10,
    "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 8,
    "v_head_dim": 5,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 16,
    "rms_norm_eps": 0.01,
    "first_k_dense_replace": 1,
}
_GROUPS = {"n_group": 4, "topk_group": 2, "q_lora_rank": 14}
_SHARPENED = {"rope_theta": 100.0, "rope_scaling": _YARN | {"mscale": 1.3, "mscale_all_dim": 0.707}}
_GPT_OSS = _TOP | {"model_type": "gpt_oss", "head_dim": 8, "num_local_experts": 12, "sliding_window": 3}

CASES |= {
    "gemma2": _GEMMA
    | {"model_type": "gemma2", "attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.0},
    "gemma3-old-rope": _GEMMA3
    | {
        "sliding_window_pattern": 2,
        "rope_theta": 500.0,
        "rope_local_base_freq": 20.0,
        "rope_scaling": _LINEAR,
    },
    "gemma3-new-rope": _GEMMA3
    | {"layer_types": [*_MIXED, _MIXED[1]], "final_logit_softcapping": 3.0, "tie_word_embeddings": False}
    | {"rope_parameters": {"full_attention": {"rope_type": "default"}, "sliding_attention": _LINEAR}},
    "phi3-long": _PHI3
    | {"original_max_position_embeddings": 32, "rope_scaling": _LONGROPE | {"type": "longrope"}},
    "phi3-short": _PHI3
    | {
        "original_max_position_embeddings": 96,
        "rope_scaling": _LONGROPE | {"type": "su"},
        "sliding_window": 5,
    },
    "gpt-neo": _COMMON
    | {"model_type": "gpt_neo", "hidden_size": 24, "num_layers": 2, "num_heads": 4, "window_size": 3}
    | {"attention_types": [[["global", "local"], 1]], "max_position_embeddings": 128},
    "smollm3": _GQA
    | {"model_type": "smollm3", "no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 3},
    "olmo3": _OLMO3 | {"num_hidden_layers": 4, "rope_scaling": _YARN | {"attention_factor": 1.2}},
    "olmo3-new-rope": _OLMO3
    | {"layer_types": _MIXED, "head_dim": 16}
    | {
        "rope_parameters": {
            "full_attention": _YARN | {"rope_theta": 50.0, "beta_fast": 3},
            "sliding_attention": {"rope_type": "default", "rope_theta": 20.0},
        }
    },
    "deepseek-v2-lite": _DEEPSEEK | _SHARPENED | {"model_type": "deepseek_v2", "q_lora_rank": None},
    "deepseek-v2-groups-fused": _DEEPSEEK
    | _GROUPS
    | {"model_type": "deepseek_v2", "topk_method": "group_limited_greedy", "routed_scaling_factor": 3.0}
    | {"attention_bias": True, "mlp_bias": True},
    "deepseek-v3": _DEEPSEEK
    | _GROUPS
    | _SHARPENED
    | {"model_type": "deepseek_v3", "first_k_dense_replace": 0},
    "deepseek-v3-halves-fused": _DEEPSEEK
    | _GROUPS
    | {"model_type": "deepseek_v3", "rope_interleave": False, "norm_topk_prob": False},
    "gpt-oss": _GPT_OSS | {"hidden_size": 32, "intermediate_size": 32, "swiglu_limit": 1.0},
}

_DELTA = _GQA | {
    "head_dim": 16,
    "num_attention_heads": 4,
    "layer_types": ["linear_attention", "full_attention"],
}
_DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 8}
_DELTA |= {"linear_value_head_dim": 4, "linear_conv_kernel_dim": 3}
_SHARED_EXPERT = _QWEN_MOE | {"shared_expert_intermediate_size": 20}
_MULTIPLIERS = {"embedding_multiplier": 3.0, "attention_multiplier": 0.2, "residual_multiplier": 0.5}
_MAMBA = _GQA | _MULTIPLIERS | {"model_type": "granitemoehybrid", "shared_intermediate_size": 20}
_MAMBA |= {"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 20, "logits_scaling": 2.0}
_GEMMA4 = _GQA | {"model_type": "gemma4_text", "num_attention_heads": 4, "sliding_window": 3}
_GEMMA4 |= {"head_dim": 8, "global_head_dim": 16, "vocab_size_per_layer_input": VOCAB}

CASES |= {
    "granite": _GQA | _MULTIPLIERS | {"model_type": "granite", "logits_scaling": 2.0, "mlp_bias": True},
    "qwen3-5": _DELTA | {"model_type": "qwen3_5_text", "attention_bias": True},
    # transformers keeps the recurrence in float32, and at the usual epsilon a norm makes that 1.3e-4 here.
    "qwen3-5-moe-fused": _SHARED_EXPERT
    | {"rms_norm_eps": 1e-3}
    | _DELTA
    | {"model_type": "qwen3_5_moe_text", "layer_types": None, "full_attention_interval": 2}
    | {"rope_parameters": {"rope_theta": 50.0, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}},
    "qwen3-next": _SHARED_EXPERT | _DELTA | {"model_type": "qwen3_next", "mlp_only_layers": [1]},
    "olmo-hybrid": _DELTA | {"model_type": "olmo_hybrid", "rms_norm_eps": 0.01},
    "olmo-hybrid-no-positions-fused": _SIZES
    | {"model_type": "olmo_hybrid", "linear_allow_neg_eigval": False}
    | {"rope_parameters": {"rope_type": "default", "rope_theta": None}},
    "granite-hybrid": _MAMBA
    | {"layer_types": ["mamba", "attention"], "position_embedding_type": "nope", "num_local_experts": 12},
    "granite-hybrid-dense": _MAMBA
    | {"layer_types": ["full_attention", "linear_attention"], "position_embedding_type": "rope"}
    | {"num_local_experts": 0, "mamba_n_groups": 2, "mamba_proj_bias": True, "mamba_conv_bias": False}
    | {"time_step_limit": [0.3, 1.5]},
    "lfm2": _GQA | {"model_type": "lfm2", "full_attn_idxs": [1], "block_ff_dim": 50, "block_multiple_of": 8},
    "lfm2-biases": _GQA
    | {"model_type": "lfm2", "layer_types": ["full_attention", "conv"], "conv_bias": True, "conv_L_cache": 2}
    | {"block_auto_adjust_ff_dim": False, "tie_embedding": False},
    # Its scores are not scaled. At the usual epsilon, transformers' own float32 is 1.3e-4 from its float64.
    "gemma4-shared": _GEMMA4
    | {"rms_norm_eps": 0.1}
    | {
        "num_hidden_layers": 5,
        "layer_types": [*_MIXED, "sliding_attention", *_MIXED],
        "num_kv_shared_layers": 3,
    }
    | {"hidden_size_per_layer_input": 6, "use_double_wide_mlp": True, "final_logit_softcapping": 3.0},
    "gemma4-moe": _GEMMA4
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0}
    | {"enable_moe_block": True, "num_experts": 12, "top_k_experts": 3, "moe_intermediate_size": 16},
}


def is_unordered(case):
    """Whether transformers gives a token's experts in no particular order."""
    return case.startswith("deepseek")
