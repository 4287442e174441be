"""Reads a model's tokenizer: `tokenizer.json`, or a byte-level BPE's `vocab.json` and `merges.txt`."""

from typing import Any

import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers

from ...models.errors import HeadwiseError
from ..files.hub import Source
from .special_tokens import spelling_of

# Qwen cuts text into words by this pattern. All other such tokenizers use GPT-2's, the library's default.
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_TOKEN_FLAGS = ("special", "lstrip", "rstrip", "normalized", "single_word")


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
    """`tokenizer_config.json`, with what older folders keep in `special_tokens_map.json`."""
    settings = source.optional_json("tokenizer_config.json")
    if "added_tokens_decoder" in settings:
        return settings
    return settings | source.optional_json("special_tokens_map.json")


def read_backend(source: Source, family: str) -> tokenizers.Tokenizer:
    paths = [str(source.path(file)) for file in tokenizer_files(source)]
    if not paths:
        missing = source.missing("the tokenizer (tokenizer.json, or vocab.json with merges.txt)")
        raise HeadwiseError(f"{missing}; put it there, or name a model that has it with --tokenizer")
    settings = read_settings(source)
    listed = {} if "added_tokens_decoder" in settings else source.optional_json("added_tokens.json")
    try:
        if len(paths) == 1:
            backend = tokenizers.Tokenizer.from_file(paths[0])
        else:
            backend = tokenizers.Tokenizer(tokenizers.models.BPE.from_file(paths[0], paths[1]))
            _finish_byte_level(backend, settings, family)
            settings = {"eos_token": "<|endoftext|>"} | settings  # as transformers has it for such files
        _add_tokens(backend, settings, listed)
    except Exception as error:  # tokenizers raises no narrower type
        raise HeadwiseError(f"{paths[0]} is not a tokenizer ({error})") from None
    return backend


def _add_tokens(backend: tokenizers.Tokenizer, settings: dict[str, Any], listed: dict[str, int]) -> None:
    """Adds the tokens that only the files beside the vocabulary name. `listed` is `added_tokens.json`."""
    roles = [settings.get(f"{role}_token") for role in ("bos", "eos", "unk", "pad", "sep", "cls", "mask")]
    for key in ("additional_special_tokens", "extra_special_tokens"):
        more = settings.get(key) or []
        roles += more.values() if isinstance(more, dict) else more
    special = set(map(spelling_of, filter(None, roles)))
    ids = {each: number for each in special if (number := backend.token_to_id(each)) is not None} | listed
    added = {number: {"content": each, "special": each in special} for each, number in ids.items()}
    added |= {int(number): token for number, token in settings.get("added_tokens_decoder", {}).items()}
    present = {token.content for token in backend.get_added_tokens_decoder().values()}
    for number, token in sorted(added.items()):
        if token["content"] not in present:
            flags = {flag: token[flag] for flag in _TOKEN_FLAGS if flag in token}
            backend.add_tokens([tokenizers.AddedToken(token["content"], **flags)])
            if backend.token_to_id(token["content"]) != number:
                raise ValueError(f"the added token {token['content']!r} cannot be given id {number}")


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
