"""The options of `headwise convert`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from .... import experiments
from ...cli import options as opt
from ...cli.commands import plain_command
from ...cli.help import FILES
from . import MERGE_FILE


@plain_command(FILES)
def convert(
    model: opt.Model,
    destination: Annotated[Path, Argument(metavar="DEST", help="A new or empty folder.")],
    format: Annotated[
        str,
        Option(
            metavar="orbax|safetensors",
            help="orbax is headwise's own format, and safetensors is the one that transformers reads.",
        ),
    ] = "orbax",
    kv_heads: opt.KvHeads = None,
    kv_method: opt.KvMethod = "mean",
    texts: opt.Texts = None,
    column: opt.Column = None,
    sheet: opt.Sheet = None,
    encoding: opt.Encoding = None,
    max_tokens: opt.MaxTokens = 8192,
    revision: opt.Revision = None,
    code: opt.Code = None,
) -> None:
    """Save a model in another format, or with fewer or more key-value (KV) heads."""
    saved = experiments.convert(**locals(), progress=True)
    print(f"Saved {saved}")
    if (record := saved / MERGE_FILE).exists():
        for note in json.loads(record.read_text("utf-8"))["notes"]:
            print(f"Note: {note}")
    if not (saved / "tokenizer.json").exists():
        print("Note: it has no tokenizer that headwise reads; the analyses need a tokenizer.json there.")
