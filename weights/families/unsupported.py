"""Says what keeps a checkpoint from loading, and which family that does load is nearest."""

import difflib
import json
import re
from collections.abc import Mapping

from . import FAMILIES
from .keys import Settings

# What the decoder lacks, and how a config shows it: by a setting in use, a layer's type, or its class.
_MISSING = {
    "an encoder": r"is_encoder_decoder|ForMaskedLM|model_type:(\w*bert\w*|t5)$",
    "a recurrence other than gated DeltaNet and Mamba-2": (
        r"^(linear_attn_config|lru_width|mamba_dt_rank)|model_type:(rwkv|minimax$|\w*xlstm|(falcon_)?mamba$)"
    ),
    "attention in chunks": r"attention_chunk_size|chunked_attention",
    "sparse attention with an indexer": r"^index_topk",
    "ALiBi positions": r"^alibi|model_type:(bloom|mpt)$",
}
_HYBRIDS = {
    r"^linear_(num|key|conv|attn)": "qwen3_next",
    r"mamba|ssm_|^state_size": "granitemoehybrid",
    r"^conv_L_cache": "lfm2",
    r"per_layer_input|^num_kv_shared_layers": "gemma4_text",
}
_QUANTISATIONS = {"fp8": "FP8", "fbgemm_fp8": "FP8", "mxfp4": "MXFP4", "gptq": "GPTQ", "awq": "AWQ"}
# Some tools say it in a file of their own, and leave the config as it was.
QUANTISATION_FILES = {
    "hf_quant_config.json": None,
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}


def _signs(published: Settings) -> list[str]:
    """The keys that are in use, and `key:value` for each text among their values."""
    inner = published.get("text_config")
    settings = {**published, **inner} if isinstance(inner, dict) else published
    return [
        sign
        for key, value in settings.items()
        if value
        for sign in (
            key,
            *(f"{key}:{text}" for text in re.findall(r'"(\w+)"', json.dumps(value, default=str))),
        )
    ]


def _nearest(model_type: str, signs: list[str]) -> str:
    if "kv_lora_rank" in signs:
        return "deepseek_v3"
    for pattern, family in _HYBRIDS.items():
        if any(re.search(pattern, sign) for sign in signs):
            return family
    has_experts = any(re.fullmatch(r"(num|n)_\w*experts\w*", sign) for sign in signs)
    alike = [
        name for name, each in FAMILIES.items() if ("num_experts_per_tok" in each.defaults) == has_experts
    ]
    related = [name for name in alike if name[:3] == model_type[:3]]
    return next(
        iter(difflib.get_close_matches(model_type, related, 1, 0)), "mixtral" if has_experts else "llama"
    )


def unsupported_architecture(published: Settings) -> str:
    model_type, signs = published.get("model_type"), _signs(published)
    missing = [part for part, pattern in _MISSING.items() if any(re.search(pattern, sign) for sign in signs)]
    cause = f"it has {' and '.join(missing)}, which headwise's decoder lacks"
    if not missing:
        cause = "headwise has no translation of its config and its tensors' names"
    return (
        f"the architecture {model_type!r:.40} is not supported: {cause}. The nearest family that loads is "
        f"{_nearest(str(model_type), signs)}; all are: {', '.join(FAMILIES)}"
    )


def quantisation_of(published: Settings, beside: Mapping[str, Settings]) -> str | None:
    """The format in which the weights are quantised, if they are. `beside` holds `QUANTISATION_FILES`."""
    method = None
    if not (settings := published.get("quantization_config") or published.get("quantization")):
        if not (file := next(filter(beside.get, beside), None)):
            return None
        settings, method = beside[file].get("quantization", beside[file]), QUANTISATION_FILES[file]
    if isinstance(settings, dict):
        if settings.get("quant_algo", "unstated") is None:  # only a serving engine's KV cache is
            return None
        method = settings.get("quant_method") or settings.get("quant_algo") or method
    return _QUANTISATIONS.get(method, method[:40]) if isinstance(method, str) else "an unnamed format"
