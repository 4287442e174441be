"""The text on which KV heads are fitted, and the record of a merge."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int

from ...models.config import ModelConfig
from ...models.errors import HeadwiseError, parse_choice
from ...weights.merging.channels import obstacle
from ...weights.merging.model import FittedModel
from ...weights.merging.repeats import DEFAULT_REPEATS, check_repeats
from ...weights.merging.windows import DEFAULT_TOKENS, check_max_tokens
from ...weights.tokenizers.tokenizer import Tokenizer
from .conversion import MERGE_FILE

AVERAGING_NOTE = (
    "The KV heads were averaged, which does much damage. The method fitted, for --kv-method or a config's "
    "kv_method, loses far less."
)
_PLACES = 32
_CHARACTERS_A_TOKEN = 16  # more than tokens have


def is_fit(kv_method: str, max_tokens: int, repeats: float) -> bool:
    """Checks the options of a merge, and returns whether it is fitted."""
    is_fitted = parse_choice(kv_method, "KV method", ("mean", "fitted")) == "fitted"
    if not is_fitted and (max_tokens, repeats) != (DEFAULT_TOKENS, DEFAULT_REPEATS):
        raise HeadwiseError("--max-tokens and --repeats go with --kv-method fitted")
    check_repeats(repeats)
    check_max_tokens(max_tokens)
    return is_fitted


def calibration_tokens(texts: Sequence[str], tokenizer: Tokenizer, max_tokens: int) -> list[list[int]]:
    """Returns each text's tokens, with a line break after them. Of many texts it encodes only enough."""
    try:
        line_break = tokenizer.encode("\n", bos=False)
    except HeadwiseError:  # the vocabulary of a synthetic task has none
        line_break = []
    enough = _CHARACTERS_A_TOKEN * max_tokens
    chosen = list(_excerpts(texts, enough)) if sum(map(len, texts)) > enough else texts
    return [each.ids + line_break for each in tokenizer.encode_all(chosen) if each.ids]


def token_stream(texts: Sequence[str], tokenizer: Tokenizer) -> Int[np.ndarray, " token"]:
    """Returns the texts end to end; or of very many, parts with some hundred thousand tokens."""
    return np.array([token for text in calibration_tokens(texts, tokenizer, 2**16) for token in text], int)


def fitted_on(tokens: int, repeats: float, source: str) -> str:
    planted = f", with repeated random tokens as about {repeats:.0%} of them" if repeats else ""
    return f"The KV heads were fitted on {tokens:,} tokens of {source}{planted}."


def merge_record(former: ModelConfig, merged: ModelConfig) -> dict[str, Any]:
    """Describes a merge by averaging."""
    heads = {"former_kv_heads": former.kv_heads, "kv_heads": merged.kv_heads}
    note = "The KV heads were averaged, which does much damage." if obstacle(former) else AVERAGING_NOTE
    return heads | {"method": "mean", "notes": [note]}


def fit_record(former: ModelConfig, fitted: FittedModel, source: str, repeats: float) -> dict[str, Any]:
    """Describes a fit on the text called `source`."""
    return merge_record(former, fitted.model.config) | {
        "method": "fitted",
        "notes": [fitted_on(fitted.tokens, repeats, source), *fitted.notes],
        "texts": source,
        "tokens": fitted.tokens,
        "repeats": repeats,
        "former_heads": fitted.former_heads.tolist(),
    }


def write_merge_record(record: dict[str, Any], model_folder: Path) -> None:
    (model_folder / MERGE_FILE).write_text(json.dumps(record, indent=2) + "\n", "utf-8")


def _excerpts(texts: Sequence[str], characters: int) -> Iterator[str]:
    """Yields runs of consecutive texts, from evenly spread places, with about so many characters in all."""
    places = min(_PLACES, len(texts))
    for place in range(places):
        left = -(-characters // places)
        for text in texts[place * len(texts) // places : (place + 1) * len(texts) // places]:
            if len(text) >= left:
                yield text[:left].rpartition(" ")[0] or text[:left]
                break
            yield text
            left -= len(text)
