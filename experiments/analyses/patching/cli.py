"""The options of `headwise patch`."""

from typing import Annotated

from typer import Option

from ...cli import options as opt
from ...cli.commands import run_command
from ...cli.help import LOOK


@run_command(LOOK, has_short_steps=True)
def patch(
    model: opt.Model,
    pairs: opt.Pairs = None,
    site: Annotated[
        str,
        Option(
            metavar="LIST",
            help="What to copy between the runs: head (a head's output), q, k, v or pattern (its queries, "
            "keys, values or attention), residual, attention-output, ffn-output, neuron, expert or routing.",
        ),
    ] = "head",
    layers: opt.Layers = "all",
    method: Annotated[
        str,
        Option(
            metavar="exact|attribution|integrated",
            help="exact runs the model for each patch. The other two estimate all patches at once: "
            "attribution from one gradient, and integrated from several.",
        ),
    ] = "exact",
    direction: Annotated[
        str,
        Option(
            metavar="restore|corrupt",
            help="restore copies the clean run's values into the corrupted run, and corrupt does the "
            "reverse.",
        ),
    ] = "restore",
    metric: Annotated[
        str,
        Option(
            metavar="logit-diff|log-prob|kl",
            help="How a run is scored: by the answer's logit minus the foil's; by the answer's "
            "log-probability, which is used if there is no foil; or by the KL divergence from the clean "
            "run's prediction.",
        ),
    ] = "logit-diff",
    by_position: Annotated[
        bool, Option("--by-position", help="Patch one token's position at a time.")
    ] = False,
    into: Annotated[
        str | None,
        Option(
            metavar="RECEIVERS",
            help="Patch only the paths into these receivers: logits, or some heads' queries, keys or values, "
            "as in q:9.6,9.9,k:10.0.",
        ),
    ] = None,
    check: Annotated[
        int,
        Option(
            metavar="N",
            help="With an estimating method: check the N largest estimates, and N random others, by exact "
            "patches.",
        ),
    ] = 20,
    steps: Annotated[
        int, Option(metavar="N", help="With --method integrated: how many gradients to average.")
    ] = 32,
    clean: opt.Clean = None,
    corrupted: opt.Corrupted = None,
    answer: opt.Answer = None,
    foil: opt.Foil = None,
    answer_ids: opt.AnswerIds = None,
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
    """Find the heads, layers, neurons or experts that carry a behaviour.

    Runs pairs of prompts, a clean and a corrupted one, and copies one part at a time from one run into the
    other (activation patching). Without --pairs it uses 16 packaged, model-written pairs.
    """
