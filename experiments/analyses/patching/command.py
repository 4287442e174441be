"""`headwise patch`, and the function of that name."""

from dataclasses import dataclass
from typing import Annotated

from ...runs.commands import LOOK, Option, Result, command
from ...runs.options import ModelOptions, RunOptions
from ..options import Bos, Layers, Names, PairOptions


@dataclass(frozen=True, kw_only=True)
class PatchOptions:
    site: Annotated[
        Names,
        Option(
            "What to copy between the runs: head (a head's output), q, k, v or pattern (its queries, keys, "
            "values or attention), residual, attention-output, ffn-output, neuron, expert or routing.",
            "LIST",
        ),
    ] = "head"
    layers: Layers = "all"
    method: Annotated[
        str,
        Option(
            "exact runs the model for each patch. The other two estimate all patches at once: attribution "
            "from one gradient, and integrated from several.",
            "exact|attribution|integrated",
        ),
    ] = "exact"
    direction: Annotated[
        str,
        Option(
            "restore copies the clean run's values into the corrupted run, and corrupt does the reverse.",
            "restore|corrupt",
        ),
    ] = "restore"
    metric: Annotated[
        str,
        Option(
            "How a run is scored: by the answer's logit minus the foil's; by the answer's log-probability, "
            "which is used if there is no foil; or by the KL divergence from the clean run's prediction.",
            "logit-diff|log-prob|kl",
        ),
    ] = "logit-diff"
    by_position: Annotated[bool, Option("Patch one token's position at a time.")] = False
    into: Annotated[
        str | None,
        Option(
            "Patch only the paths into these receivers: logits, or some heads' queries, keys or values, as "
            "in q:9.6,9.9,k:10.0.",
            "RECEIVERS",
        ),
    ] = None
    check: Annotated[
        int,
        Option(
            "With an estimating method: check the N largest estimates, and N random others, by exact "
            "patches.",
            "N",
        ),
    ] = 20
    steps: Annotated[int, Option("With --method integrated: how many gradients to average.", "N")] = 32


@command(LOOK, keeps_buffers=True)
def patch(
    model: ModelOptions, pairs: PairOptions, *, asked: PatchOptions, bos: Bos = True, run: RunOptions
) -> Result:
    """Find the heads, layers, neurons or experts that carry a behaviour.

    Runs pairs of prompts, a clean and a corrupted one, and copies one part at a time from one run into the
    other (activation patching). Without --pairs it uses 16 packaged, model-written pairs.
    \f
    `pairs` is a file, a DataFrame, or a list of (clean, corrupted, answer, foil). The tables are `patching`,
    `effects` and `pairs`; `checks` for an estimate; and `aligned` if a pair's prompts differ in length.
    """
    from .analysis import analyse

    return analyse(model, pairs, run, asked, bos)
