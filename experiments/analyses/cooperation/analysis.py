"""What `headwise cooperation` does with an opened model, as `compare` does with each of its own."""

from numbers import Integral
from typing import Any

from ....metrics.causal.ablations import ATTENTION_SITES, SITES, unit_count
from ....metrics.causal.coalitions import coalition_count
from ....models.errors import HeadwiseError
from ...inputs import Texts
from ...inputs.lists import Names, Numbers, format_numbers, parse_names
from ...report.wording import counted
from ...runs.options import RunOptions
from ...runs.result import Result
from ...runs.stages import start_analysis
from ...runs.subject import Subject
from ..corpus import texts_input, texts_table, tokenise
from . import report
from .measure import REPLACEMENTS, CooperationPlan, measure_cooperation

_RESULTS_IN_A_ROW = 5  # so many of the sweep's results take the memory of one row of a table


class NoSecondText(HeadwiseError):
    """A replacement that draws on other texts has none to draw on."""


def parse_removals(site: Names, replace: Names) -> tuple[list[str], list[str]]:
    sites = parse_names(site, "site", SITES, all_means=ATTENTION_SITES)
    replacements = parse_names(replace, "replacement", REPLACEMENTS)
    if not sites or not replacements:
        raise HeadwiseError("choose at least one site, such as head, and one replacement, such as mean")
    return sites, replacements


def analyse(
    subject: Subject, given: Texts, run: RunOptions, plan: CooperationPlan, lengths: Numbers | None, bos: bool
) -> Result:
    config, sites, replacements = subject.config, plan.sites, plan.replacements
    if len(given.texts) < 2 and (needing := [name for name in replacements if name != "zero"]):
        raise NoSecondText(
            f"{given.source}: {needing[0]} replacement needs at least two texts; with one, use --replace zero"
        )
    plan.check(config)
    corpus, notes = tokenise(given, subject, lengths, bos)
    if replacements != ["zero"] and (second := sorted(corpus.counts)[-2]) < corpus.lengths[0]:
        raise NoSecondText(
            f"{given.source}: mean and resample replacement need two texts that reach a length, and the "
            f"second longest has {counted(second, 'token')}; use shorter --lengths, or --replace zero"
        )
    longest, units = corpus.lengths[-1], max(unit_count(config, name, plan.layers) for name in sites)
    coalitions = coalition_count(units, plan.orders, plan.interactions)
    cells = len(corpus.tokens) * len(plan.layers) * longest
    subject.require_memory(
        longest,
        rows=cells * (len(sites) * len(replacements) + coalitions // _RESULTS_IN_A_ROW),
        more=4 * 2 * (units + 1) * (longest + 1) * config.width,  # each single unit's residual stream, twice
        batch=coalitions,
        advice="use a smaller model, shorter lengths, or fewer texts, layers or orders",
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
        return staged.finish(report, tables, notes + report.notes(tables) + given.notes)


def parse_orders(orders: object) -> Any:
    """Returns a count as an `int`, however it was given. `check_coalitions` refuses what is neither."""
    if isinstance(orders, str):
        orders = orders.strip().lower()
        return int(orders) if orders.isdecimal() and len(orders) < 10 else orders
    return int(orders) if isinstance(orders, Integral) else orders
