"""The options of `headwise patch`."""

from typing import Annotated

from typer import Option

from ...cli import options as opt
from ...cli.commands import run_command


@run_command(has_short_steps=True)
def patch(
    model: opt.Model,
    pairs: opt.Pairs = None,
    site: Annotated[
        str,
        Option(
            metavar="LIST",
            help="What to patch: head, q, k, v, pattern, residual, attention-output, ffn-output, neuron, "
            "expert or routing.",
        ),
    ] = "head",
    layers: opt.Layers = "all",
    method: Annotated[
        str,
        Option(
            metavar="exact|attribution|integrated",
            help="A run for each patch, or an estimate of all at once: from one gradient, or from several.",
        ),
    ] = "exact",
    direction: Annotated[
        str,
        Option(
            metavar="restore|corrupt",
            help="Put the clean run's values into the corrupted run, or the reverse.",
        ),
    ] = "restore",
    metric: Annotated[
        str,
        Option(
            metavar="logit-diff|log-prob|kl",
            help="The answer's logit minus the foil's; the answer's log-probability, which is used if there "
            "is no foil; or the KL from the clean run's prediction.",
        ),
    ] = "logit-diff",
    by_position: Annotated[bool, Option("--by-position", help="Patch one position at a time.")] = False,
    into: Annotated[
        str | None,
        Option(
            metavar="RECEIVERS",
            help="Path patching: only into the logits, or into heads' q, k or v, as in q:9.6,9.9,k:10.0.",
        ),
    ] = None,
    check: Annotated[
        int, Option(metavar="N", help="Patch the N largest estimates exactly, and N others at random.")
    ] = 20,
    steps: Annotated[int, Option(metavar="N", help="The gradients that the method integrated takes.")] = 32,
    types: opt.Types = None,
    answer_space: opt.AnswerSpace = True,
    factors: opt.Factors = None,
    contrast: opt.Contrast = None,
    region: opt.Region = None,
    sheet: opt.Sheet = None,
    encoding: opt.Encoding = None,
    bos: opt.Bos = True,
    revision: opt.Revision = None,
) -> None:
    """Find the heads, layers, neurons or experts that carry a behaviour, by activation patching.

    Without --pairs it uses 16 packaged, model-written pairs.
    """
