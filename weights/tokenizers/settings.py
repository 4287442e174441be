"""What a tokenizer puts in front of a text: a BOS token, and a space."""

from collections.abc import Mapping
from typing import Any

import tokenizers
from tokenizers import normalizers, pre_tokenizers, processors

from .special_tokens import named_token, spelling_of


def added_bos(backend: tokenizers.Tokenizer) -> int | None:
    """The first token that the backend's post-processor puts before a text, if it puts any."""
    if backend.post_processor is None:
        return None
    probe = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
    probe.post_processor = backend.post_processor
    encoding = probe.encode("a")
    return encoding.ids[0] if encoding.special_tokens_mask[0] else None


def set_added_bos(backend: tokenizers.Tokenizer, token: int) -> None:
    spelling = backend.id_to_token(token) or ""
    backend.post_processor = processors.TemplateProcessing(
        single="BOS $A", special_tokens=[{"id": "BOS", "ids": [token], "tokens": [spelling]}]
    )


def written(backend: tokenizers.Tokenizer, text: str) -> str:
    """`text` as the vocabulary spells it."""
    normalizer, splitter = backend.normalizer, backend.pre_tokenizer
    text = text if normalizer is None else normalizer.normalize_str(text)
    return text if splitter is None else "".join(piece for piece, _ in splitter.pre_tokenize_str(text))


def adds_space(backend: tokenizers.Tokenizer) -> bool:
    return written(backend, "a").startswith((" ", "Ġ", "▁"))


def apply_settings(backend: tokenizers.Tokenizer, settings: Mapping[str, Any]) -> list[str]:
    """Makes `backend` follow `tokenizer_config.json`. Returns notes on what could not be followed."""
    notes, bos = [], named_token(backend, settings, "bos_token")
    if bos is None and (spelling := spelling_of(settings.get("bos_token"))):
        notes.append(f"tokenizer_config.json names the BOS {spelling!r:.40}, which is not a token.")
    if bos is not None and settings.get("add_bos_token") is True and added_bos(backend) is None:
        set_added_bos(backend, bos)
    wanted = settings.get("add_prefix_space")
    if isinstance(wanted, bool) and wanted != adds_space(backend):
        _set_prefix_space(backend, wanted)
        if wanted != adds_space(backend):
            notes.append(
                f"tokenizer_config.json has add_prefix_space {str(wanted).lower()}, which this tokenizer's "
                f"steps cannot express, so {'no' if wanted else 'a'} space goes before a text's first word."
            )
    return notes


def _steps(component: Any) -> list[Any]:
    is_sequence = isinstance(component, normalizers.Sequence | pre_tokenizers.Sequence)
    return list(component) if is_sequence else [component]  # pyright: ignore[reportArgumentType]


def _set_prefix_space(backend: tokenizers.Tokenizer, wanted: bool) -> None:
    for index, step in enumerate(_steps(backend.pre_tokenizer)):
        # After another step has cut the text, ByteLevel would put a space before every piece.
        if isinstance(step, pre_tokenizers.ByteLevel) and (index == 0 or not wanted):
            step.add_prefix_space = wanted
        elif isinstance(step, pre_tokenizers.Metaspace):
            step.prepend_scheme = "first" if wanted else "never"
    steps = _steps(backend.normalizer)
    kept = [step for step in steps if not isinstance(step, normalizers.Prepend)]
    if not wanted and len(kept) < len(steps):
        backend.normalizer = normalizers.Sequence(kept)
