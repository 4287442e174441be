"""Reads a model's tokenizer: `tokenizer.json`, or a byte-level BPE's `vocab.json` and `merges.txt`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers

from ...models.config import ModelConfig
from ...models.errors import HeadwiseError
from ..files.hub import Source
from .chat import ChatTemplate, read_template
from .settings import apply_settings
from .special_tokens import named_token, spelling_of
from .tokenizer import Tokenizer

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
        return list(filter(source.has, ("vocab.json", "merges.txt", "tokenizer_config.json")))
    return []


@dataclass(frozen=True)
class TokenizerFiles:
    """Reads each file once, when it is first needed. `family` is the model's type."""

    source: Source
    family: str

    @cached_property
    def settings(self) -> dict[str, Any]:
        """`tokenizer_config.json`, with what older folders keep in `special_tokens_map.json`."""
        settings = self.source.optional_json("tokenizer_config.json")
        if "added_tokens_decoder" in settings:
            return settings
        return settings | self.source.optional_json("special_tokens_map.json")

    @cached_property
    def backend(self) -> tokenizers.Tokenizer:
        source = self.source
        paths = [str(source.path(file)) for file in tokenizer_files(source)]
        if not paths:
            missing = source.missing("the tokenizer (tokenizer.json, or vocab.json with merges.txt)")
            raise HeadwiseError(f"{missing}; put it there, or name a model that has it with --tokenizer")
        settings = self.settings
        listed = {} if "added_tokens_decoder" in settings else source.optional_json("added_tokens.json")
        try:
            if len(paths) == 1:
                backend = tokenizers.Tokenizer.from_file(paths[0])
            else:
                backend = tokenizers.Tokenizer(tokenizers.models.BPE.from_file(paths[0], paths[1]))
                _finish_byte_level(backend, settings, self.family)
                settings = {"eos_token": "<|endoftext|>"} | settings  # as transformers has it for such files
            _add_tokens(backend, settings, listed)
        except Exception as error:  # tokenizers raises no narrower type
            raise HeadwiseError(f"{paths[0]} is not a tokenizer ({error})") from None
        return backend

    @property
    def template_reader(self) -> Callable[[], ChatTemplate | None]:
        return partial(read_template, self.source, self.settings)

    def tokenizer(self, config: ModelConfig, notes: list[str]) -> Tokenizer:
        """Returns the tokenizer that follows the settings, for the model that `config` describes."""
        notes = notes + apply_settings(self.backend, self.settings)
        if self.source.unreached and not self.source.has("tokenizer_config.json"):
            notes.append(
                f"No tokenizer_config.json is in the cache, and {self.source.unreached}; if the model has "
                "one, its settings are not followed."
            )
        named = named_token(self.backend, self.settings, "bos_token")
        return Tokenizer(
            self.backend, config, named_bos=named, notes=notes, read_template=self.template_reader
        )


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
        backend.normalizer = normalizers.NFC()
        backend.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])
