"""Reads a model's tokenizer: `tokenizer.json`, or a byte-level BPE's `vocab.json` and `merges.txt`."""

from typing import Any

import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers

from ..models.errors import HeadwiseError
from .hub import Source

# Qwen cuts text into words by this pattern. All other such tokenizers use GPT-2's, the library's default.
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def tokenizer_files(source: Source) -> list[str]:
    """Empty if there is no tokenizer."""
    if source.has("tokenizer.json"):
        return ["tokenizer.json"]
    if source.has("vocab.json") and source.has("merges.txt"):
        return [
            "vocab.json",
            "merges.txt",
            *(["tokenizer_config.json"] * source.has("tokenizer_config.json")),
        ]
    return []


def read_settings(source: Source) -> dict[str, Any]:
    return source.json("tokenizer_config.json") if source.has("tokenizer_config.json") else {}


def read_backend(source: Source, family: str) -> tokenizers.Tokenizer:
    paths = [str(source.path(file)) for file in tokenizer_files(source)]
    if not paths:
        raise source.missing("the tokenizer (tokenizer.json, or vocab.json with merges.txt)")
    settings = read_settings(source) if len(paths) > 1 else {}
    try:
        if len(paths) == 1:
            return tokenizers.Tokenizer.from_file(paths[0])
        backend = tokenizers.Tokenizer(tokenizers.models.BPE.from_file(paths[0], paths[1]))
        _finish_byte_level(backend, settings, family)
    except Exception as error:  # tokenizers raises no narrower type
        raise HeadwiseError(f"{paths[0]} is not a tokenizer ({error})") from None
    return backend


def _finish_byte_level(backend: tokenizers.Tokenizer, settings: dict, family: str) -> None:
    qwen = family.startswith("qwen")
    to_bytes = pre_tokenizers.ByteLevel(
        add_prefix_space=bool(settings.get("add_prefix_space")), use_regex=not qwen
    )
    backend.pre_tokenizer, backend.decoder = to_bytes, decoders.ByteLevel()
    if qwen:
        words = pre_tokenizers.Split(tokenizers.Regex(_QWEN_WORDS), "isolated")
        backend.normalizer, backend.pre_tokenizer = (
            normalizers.NFC(),
            pre_tokenizers.Sequence([words, to_bytes]),
        )
    added = {int(number): token for number, token in settings.get("added_tokens_decoder", {}).items()}
    for number, token in sorted(added.items()):
        flags = {flag: token[flag] for flag in ("special", "lstrip", "rstrip", "normalized") if flag in token}
        backend.add_tokens([tokenizers.AddedToken(token["content"], **flags)])
        if backend.token_to_id(token["content"]) != number:
            raise ValueError(f"the added token {token['content']!r} cannot be given id {number}")
