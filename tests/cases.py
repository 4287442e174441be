"""Small `config.json`s that between them use every branch of every family."""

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
