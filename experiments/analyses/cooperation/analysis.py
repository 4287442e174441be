"""`headwise cooperation` as a function: checks the input, and runs the measure in a job."""

from numbers import Integral
from typing import Any

from ....metrics.causal.ablations import ATTENTION_SITES, SITES, check_ablations, unit_count
from ....metrics.causal.coalitions import check_coalitions, coalition_count
from ....models.devices.mesh import MeshSpec
from ....models.errors import HeadwiseError
from ....weights.files.supplied_code import Code
from ...inputs.lists import Names, Numbers, format_numbers, parse_names
from ...report.wording import counted
from ...runs.job import Out, RunOptions
from ...runs.result import Result
from ...runs.stages import start_analysis
from ...runs.subject import Model, TokenizerSource, open_subject
from ..corpus import TextSource, load_texts, texts_input, texts_table, tokenise
from . import report
from .measure import REPLACEMENTS, Plan, measure_cooperation

_RESULTS_IN_A_ROW = 5  # so many of the sweep's results take the memory of one row of a table


class NoSecondText(HeadwiseError):
    """A replacement that draws on other texts has none to draw on."""


def cooperation(
    model: Model,
    texts: TextSource = None,
    *,
    layers: Numbers = 0,
    lengths: Numbers | None = None,
    site: Names = "head",
    replace: Names = "mean,zero",
    orders: int | str = 1,
    interactions: bool = False,
    bos: bool = True,
    bos_token: int | str | None = None,
    literal: bool = False,
    column: str | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
    revision: str | None = None,
    tokenizer: TokenizerSource = None,
    code: Code = None,
    seed: int = 0,
    precision: str = "highest",
    mesh: MeshSpec = None,
    out: Out = None,
    overwrite: bool = False,
    progress: bool = False,
) -> Result:
    """Compares the damage of removing all of a layer's units with what their single effects predict.

    `orders` is how many random orders of removal each text gets, each with its reverse; 0 is none, and
    "all" is exact. `interactions` also removes every pair. The other options mean what they do in
    `redundancy`, but `replace` may name several.

    The tables are `effects`, `cooperation`, `layers`, `transitions` and `texts`; with orders, `shapley`
    and `damage`; and with `interactions`, `pairs`.
    """
    run = RunOptions(seed, precision, out, overwrite, progress)
    sites = parse_names(site, "site", SITES, all_means=ATTENTION_SITES)
    replacements = parse_names(replace, "replacement", REPLACEMENTS)
    given = load_texts(texts, column, model, sheet, encoding)
    if not sites or not replacements:
        raise HeadwiseError("choose at least one site, such as head, and one replacement, such as mean")
    if len(given.texts) < 2 and (needing := [name for name in replacements if name != "zero"]):
        raise NoSecondText(
            f"{given.source}: {needing[0]} replacement needs at least two texts; with one, use --replace zero"
        )

    subject = open_subject(model, revision, tokenizer, mesh, code, bos_token, literal)
    config = subject.config
    plan = Plan(subject.layers(layers), sites, replacements, _read_orders(orders), bool(interactions))
    for name in replacements:
        check_ablations(config, sites, plan.layers, name)
    for name in sites:
        check_coalitions(config, name, plan.orders)
    corpus, notes = tokenise(given, subject, lengths, bos)
    if replacements != ["zero"] and (second := sorted(corpus.counts)[-2]) < corpus.lengths[0]:
        raise NoSecondText(
            f"{given.source}: mean and resample replacement need two texts that reach a length, and the "
            f"second longest has {counted(second, 'token')}; use shorter --lengths, or --replace zero"
        )
    longest, units = corpus.lengths[-1], max(unit_count(config, name) for name in sites)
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
    with start_analysis("cooperation", subject, run, options, inputs, names, [texts]) as (job, staged):
        tables = measure_cooperation(staged, corpus, plan, seed=seed)
        tables["texts"] = texts_table(given, corpus.counts)
        return job.finish(report, subject.name, tables, notes + report.notes(tables) + given.notes)


def _read_orders(orders: object) -> Any:
    """Returns a count as an `int`, however it was given. `check_coalitions` refuses what is neither."""
    if isinstance(orders, str):
        orders = orders.strip().lower()
        return int(orders) if orders.isdecimal() and len(orders) < 10 else orders
    return int(orders) if isinstance(orders, Integral) else orders
