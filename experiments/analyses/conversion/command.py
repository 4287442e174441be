"""`headwise convert`, and the function of that name."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from ...runs.commands import FILES, Option, command
from ...runs.options import MODEL, Code, PathName, Revision
from ..options import FITTED_TOKENS, KvHeads, KvMethod, MaxTokens, TextOptions
from . import MERGE_FILE


@dataclass(frozen=True, kw_only=True)
class ConversionOptions:
    format: Annotated[
        str,
        Option(
            "orbax is headwise's own format, and safetensors is the one that transformers reads.",
            "orbax|safetensors",
        ),
    ] = "orbax"
    kv_heads: KvHeads = None
    kv_method: KvMethod = "mean"
    max_tokens: MaxTokens = FITTED_TOKENS
    revision: Revision = None
    code: Code = None
    progress: bool = False


def _show(saved: Path) -> None:
    print(f"Saved {saved}")
    if (record := saved / MERGE_FILE).exists():
        for note in json.loads(record.read_text("utf-8"))["notes"]:
            print(f"Note: {note}")
    if not (saved / "tokenizer.json").exists():
        print("Note: it has no tokenizer that headwise reads; the analyses need a tokenizer.json there.")


@command(FILES, show=_show, keeps_buffers=True)
def convert(
    model: Annotated[PathName, MODEL],
    destination: Annotated[PathName, Option("A new or empty folder.", "DEST", parsed_as=Path)],
    *,
    texts: TextOptions,
    asked: ConversionOptions,
) -> Path:
    """Save a model in another format, or with fewer or more key-value (KV) heads.
    \f
    It copies the config, the weights, any tokenizer and any held-out samples. `kv_heads` merges the KV
    heads, or repeats them. A fit is on `texts`. An export keeps the model's family.
    """
    from .analysis import save_converted

    return save_converted(model, destination, texts, asked)
