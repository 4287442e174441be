"""The options of `headwise generate`."""

import sys
from typing import Annotated

from typer import Argument, Option

from .... import experiments
from ...cli import options as opt
from ...cli.commands import plain_command
from ...cli.devices import keep_compilations
from ...cli.help import LOOK


@plain_command(LOOK)
def generate(
    model: opt.Model,
    prompt: Annotated[str, Argument(metavar="PROMPT", help="The text to continue.")],
    max_new_tokens: Annotated[
        int | None,
        Option(
            metavar="N",
            help="Stop after so many tokens, or at a stop token.",
            show_default="32, if the context allows",
        ),
    ] = None,
    temperature: Annotated[
        float, Option(metavar="T", help="0 takes the likeliest token, and 1 draws from the model's own odds.")
    ] = 0.0,
    top_k: Annotated[int | None, Option(metavar="N", help="Draw among the N likeliest tokens.")] = None,
    top_p: Annotated[
        float | None, Option(metavar="P", help="Draw among the fewest tokens that have this probability.")
    ] = None,
    zero_heads: Annotated[
        str | None,
        Option(
            metavar="LIST",
            help="Set these heads' outputs to zero. 9.6,10.0 is head 6 of layer 9 and head 0 of layer 10.",
        ),
    ] = None,
    bos: opt.Bos = True,
    bos_token: opt.BosToken = None,
    literal: opt.Literal = False,
    tokenizer: opt.Tokenizer = None,
    revision: opt.Revision = None,
    code: opt.Code = None,
    seed: opt.Seed = 0,
    precision: opt.Precision = "highest",
    mesh: opt.Mesh = None,
) -> None:
    """Continue a prompt, with some heads switched off if you like."""
    keep_compilations()
    print(experiments.generate(**locals(), on_note=lambda note: print(f"Note: {note}", file=sys.stderr)))
