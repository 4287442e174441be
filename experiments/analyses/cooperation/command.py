"""`headwise cooperation`, and the function of that name."""

from numbers import Integral
from typing import Annotated, Any

from ....models.errors import HeadwiseError
from ...runs.commands import LOOK, Option, Result, command
from ...runs.options import ModelOptions, RunOptions
from ..options import REPLACE_HELP, Bos, Layers, Lengths, Names, Sites, TextOptions

_RESULTS_IN_A_ROW = 5  # so many of the sweep's results take the memory of one row of a table


class NoSecondText(HeadwiseError):
    """A replacement that draws on other texts has none to draw on."""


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
    from ....metrics.causal.coalitions import coalition_count
    from ...inputs.lists import format_numbers, parse_names
    from ...report.wording import counted
    from ...runs.stages import start_analysis
    from ..corpus import load_texts, texts_input, texts_table, tokenise
    from ..redundancy.measure import parse_sites
    from . import report
    from .measure import REPLACEMENTS, CooperationPlan, measure_cooperation

    sites, replacements = parse_sites(site), parse_names(replace, "replacement", REPLACEMENTS)
    if not replacements:
        raise HeadwiseError("choose at least one replacement, such as mean")
    given, subject = load_texts(texts, model.model), model.open()
    plan = CooperationPlan(
        subject.layers(layers), sites, replacements, _parse_orders(orders), bool(interactions)
    )
    config = subject.config
    if len(given.texts) < 2 and (needing := [name for name in replacements if name != "zero"]):
        raise NoSecondText(
            f"{given.source}: {needing[0]} replacement needs at least two texts; with one, use --replace zero"
        )
    left_out = plan.check(config)
    corpus, notes = tokenise(given, subject, lengths, bos)
    if replacements != ["zero"] and (second := sorted(corpus.counts)[-2]) < corpus.lengths[0]:
        raise NoSecondText(
            f"{given.source}: mean and resample replacement need two texts that reach a length, and the "
            f"second longest has {counted(second, 'token')}; use shorter --lengths, or --replace zero"
        )
    longest, units = corpus.lengths[-1], max(count for name in sites for count in plan.by_size(config, name))
    coalitions = coalition_count(units, plan.orders, plan.interactions)
    cells = len(corpus.tokens) * len(plan.layers) * longest
    subject.require_memory(
        longest,
        rows=cells * (len(sites) * len(replacements) + coalitions // _RESULTS_IN_A_ROW),
        more=4 * 2 * (units + 1) * (longest + 1) * config.width,  # each single unit's residual stream, twice
        batch=coalitions,
        fewer="use shorter lengths, or fewer texts, layers or orders",
    )

    options = {
        "layers": format_numbers(plan.layers),
        "lengths": format_numbers(corpus.lengths),
        "site": ",".join(sites),
        "replace": ",".join(replacements),
        "orders": plan.orders,
        "interactions": plan.interactions,
        "bos": bos,
    }
    inputs, names = texts_input(given, corpus.tokens, corpus.bos), [*plan.tables(), "texts"]
    with start_analysis("cooperation", subject, run, options, inputs, names) as staged:
        tables = measure_cooperation(staged, corpus, plan, seed=run.seed)
        tables["texts"] = texts_table(given, corpus.counts)
        return staged.finish(report, tables, left_out + notes + report.notes(tables) + given.notes)


def _parse_orders(orders: object) -> Any:
    """Returns a count as an `int`, however it was given. `check_coalitions` refuses what is neither."""
    if isinstance(orders, str):
        orders = orders.strip().lower()
        return int(orders) if orders.isdecimal() and len(orders) < 10 else orders
    return int(orders) if isinstance(orders, Integral) else orders
