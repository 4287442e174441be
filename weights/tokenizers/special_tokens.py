"""Which special tokens open a document, separate two, and end a generated text."""

import re
from collections.abc import Mapping
from typing import Any

import tokenizers

from ...models.config import ModelConfig

# Chat models often name one of these as their BOS or EOS. In pretraining none stood beside a document.
_TURN_MARKER = re.compile(
    r"<\|(im_start|im_end|start_header_id|eot_id|eom_id|start_of_role|start|end|return|system|user|assistant)\|>"
    r"|<(start|end)_of_turn>|\[/?INST\]"
)
_SEPARATORS = ("<|endoftext|>", "<|end_of_text|>", "<eos>", "</s>")
# What transformers takes for `eos_token_id` where a config has no such key.
_FAMILY_EOS = {
    50256: "gpt2 gpt_neo",
    50279: "olmo2 olmo3 olmoe",
    32000: "phi3",
    128001: "smollm3",
    1: "gemma2 gemma3_text gemma4_text deepseek_v3",
    2: "gpt_neox opt llama mistral mixtral granite granitemoe granitemoehybrid deepseek_v2 lfm2",
    100257: "olmo_hybrid",
}


def special_ids(backend: tokenizers.Tokenizer) -> set[int]:
    return {number for number, token in backend.get_added_tokens_decoder().items() if token.special}


def spelling_of(entry: Any) -> str:
    """A token as a tokenizer's settings give it: as text, or as a table with its `content`."""
    return str(entry.get("content") if isinstance(entry, dict) else entry or "")


def named_token(backend: tokenizers.Tokenizer, settings: Mapping[str, Any], role: str) -> int | None:
    """The token that `tokenizer_config.json` gives a role, such as `bos_token`, if there is such a token."""
    return backend.token_to_id(spelling_of(settings[role])) if settings.get(role) else None


def is_turn_marker(backend: tokenizers.Tokenizer, token: int | None) -> bool:
    return token in special_ids(backend) and bool(_TURN_MARKER.fullmatch(backend.id_to_token(token) or ""))


def document_separator(backend: tokenizers.Tokenizer, config: ModelConfig) -> int | None:
    """The first EOS that is no marker of a chat's turns, or else the vocabulary's end-of-text token."""
    for token in (*config.eos_tokens, *map(backend.token_to_id, _SEPARATORS)):
        if token is not None and 0 <= token < config.vocab_size and not is_turn_marker(backend, token):
            return token
    return None


def default_bos(backend: tokenizers.Tokenizer, config: ModelConfig, named: int | None) -> int | None:
    """For a tokenizer that adds none. `named` is the BOS of `tokenizer_config.json`.

    A config's BOS that is no special token is mostly a default that was never set, so `named` goes before it.
    """
    token = config.bos_token if config.bos_token in special_ids(backend) or named is None else named
    return document_separator(backend, config) if token is None or is_turn_marker(backend, token) else token


def family_eos(family: str, vocab_size: int) -> tuple[int, ...]:
    return tuple(each for each, names in _FAMILY_EOS.items() if family in names.split() and each < vocab_size)
