"""The options of `headwise generate`."""

from typing import Annotated

from typer import Argument, Option

from .... import experiments
from ...cli import options as opt
from ...cli.commands import app
from ...cli.devices import keep_compilations


@app.command()
def generate(
    model: opt.Model,
    prompt: Annotated[str, Argument(metavar="PROMPT", help="The text to continue.")],
    max_new_tokens: Annotated[
        int | None,
        Option(
            metavar="N",
            help="Stop after so many tokens, or at EOS.",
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
        str | None, Option(metavar="LIST", help="Zero these heads' outputs at every step, as in 9.6,10.0.")
    ] = None,
    bos: opt.Bos = True,
    revision: opt.Revision = None,
    code: opt.Code = None,
    seed: opt.Seed = 0,
    precision: opt.Precision = "highest",
    mesh: opt.Mesh = None,
) -> None:
    """Print a prompt's continuation."""
    keep_compilations()
    print(experiments.generate(**locals()))
