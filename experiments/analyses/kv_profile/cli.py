"""The options of `headwise kv-profile`."""

from typing import Annotated

from typer import Option

from ...cli import options as opt
from ...cli.commands import run_command
from ...cli.help import TEST


@run_command(TEST)
def kv_profile(
    model: opt.Model,
    texts: opt.Texts = None,
    column: opt.Column = None,
    sheet: opt.Sheet = None,
    encoding: opt.Encoding = None,
    kv_heads: opt.KvHeads = None,
    kv_method: opt.KvMethod = "fitted",
    layers: opt.Layers = "all",
    scored: Annotated[
        int,
        Option(
            metavar="N",
            help="Measure the loss on up to this many of the texts, and fit the merge on the others.",
        ),
    ] = 32,
    max_length: opt.MaxLength = 64,
    max_tokens: opt.MaxTokens = 8192,
    revision: opt.Revision = None,
) -> None:
    """Find the layers that lose most when their heads share keys and values.

    Merges the key-value (KV) heads of one layer at a time, and measures the rise in loss.
    """
