"""`headwise cooperation`, and the function of that name."""

from typing import Annotated

from ...runs.commands import LOOK, Option, Result, command
from ...runs.options import ModelOptions, RunOptions
from ..options import REPLACE_HELP, Bos, Layers, Lengths, Names, Sites, TextOptions


@command(LOOK)
def cooperation(
    model: ModelOptions,
    texts: TextOptions,
    *,
    layers: Layers = 0,
    lengths: Lengths = None,
    site: Sites = "head",
    replace: Annotated[Names, Option(REPLACE_HELP, "mean,zero,resample")] = "mean,zero",
    orders: Annotated[
        int | str,
        Option(
            "How many random orders to remove the heads in, for each text. They show which heads matter "
            "(Shapley values) and how many are spare. 0 skips those and is much faster; all is exact, for up "
            "to 12 heads.",
            "N|all",
        ),
    ] = 1,
    interactions: Annotated[
        bool, Option("Also remove every pair of heads, to see which two interact.")
    ] = False,
    bos: Bos = True,
    run: RunOptions,
) -> Result:
    """Find out whether a layer's heads work alone, need each other, or stand in for each other.

    Compares the damage of removing all of them with what their single effects add up to.
    \f
    Each order comes with its reverse. The other options mean what they do in `redundancy`, but `replace`
    may name several. The tables are `effects`, `cooperation`, `layers`, `transitions` and `texts`; with
    orders, `shapley` and `damage`; and with `interactions`, `pairs`.
    """
    from .analysis import analyse, parse_orders, parse_removals
    from .measure import CooperationPlan

    sites, replacements = parse_removals(site, replace)
    given, subject = texts.read(model.model), model.open()
    plan = CooperationPlan(
        subject.layers(layers), sites, replacements, parse_orders(orders), bool(interactions)
    )
    return analyse(subject, given, run, plan, lengths, bos)
