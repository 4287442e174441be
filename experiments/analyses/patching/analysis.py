"""`headwise patch` as a function: checks the input, and runs the measure in a job."""

from collections.abc import Sequence
from dataclasses import replace

from ....metrics.causal.patching.pairs import PromptPair, align
from ....metrics.causal.patching.setting import refusal
from ....metrics.causal.patching.sites import patch_site, unit_count
from ....models.devices.mesh import MeshSpec
from ....models.errors import HeadwiseError
from ....weights.files.supplied_code import Code
from ...inputs.lists import Names, Numbers
from ...inputs.prompt_pairs import PairColumns, PairSource, PromptPairs
from ...runs.job import Out, RunOptions
from ...runs.result import Result
from ...runs.stages import start_analysis
from ...runs.subject import Model, Subject, TokenizerSource, open_subject
from ..prompts import (
    at_first_difference,
    encode_pairs,
    load_pairs,
    pairs_input,
    pairs_table,
    scored_note,
    usable_pairs,
)
from .measure import measure_patching
from .plan import Plan, check_choices, parse_receivers, parse_sites, sites_with_layers
from .report import Report
from .tables import MOST_EFFECTS


def patch(
    model: Model,
    pairs: PairSource = None,
    *,
    site: Names = "head",
    layers: Numbers = "all",
    method: str = "exact",
    direction: str = "restore",
    metric: str = "logit-diff",
    by_position: bool = False,
    into: str | None = None,
    check: int = 20,
    steps: int = 32,
    clean: str | None = None,
    corrupted: str | None = None,
    answer: str | None = None,
    foil: str | None = None,
    answer_ids: bool | None = None,
    types: Names | None = None,
    answer_space: bool = True,
    factors: str | Sequence[str] | None = None,
    contrast: str | None = None,
    region: str | int | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
    bos: bool = True,
    bos_token: int | str | None = None,
    literal: bool = False,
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
    """Patches each unit of each site from one prompt's run into the other's.

    `pairs` is a file, a DataFrame, or a list of (clean, corrupted, answer, foil). The tables are `patching`,
    `effects` and `pairs`; `checks` for an estimate; and `aligned` if a pair's prompts differ in length.
    """
    run = RunOptions(seed, precision, out, overwrite, progress)
    names, receivers = parse_sites(site), parse_receivers(into)
    check_choices(method, direction, metric, check, steps, receivers is not None)
    columns = PairColumns(clean, corrupted, answer, foil, answer_ids)
    given = load_pairs(
        pairs,
        columns,
        model,
        types,
        factors=factors,
        contrast=contrast,
        region=region,
        sheet=sheet,
        encoding=encoding,
    )
    for name in ("corrupted",) if metric == "kl" else ("corrupted", "answer"):
        if not getattr(given.pairs[0], name):
            other = ", or use --metric kl" if name == "answer" else ""
            raise HeadwiseError(
                f"{given.source}: there is no column {name!r} with text in it; give --{name}{other}"
            )
    subject = open_subject(model, revision, tokenizer, mesh, code, bos_token, literal)
    sites = sites_with_layers(subject.config, names, subject.layers(layers), receivers)
    tokens, bos_id = encode_pairs(given, subject.tokenizer, answer_space, bos)
    contrasted = list(map(at_first_difference, tokens))
    metric, given = _possible_metric(metric, given, contrasted)
    tokens = contrasted if metric == "logit-diff" else tokens
    plan = Plan(sites, method, direction, metric, by_position, receivers, check, steps, bos_id, seed)
    if metric == "kl":
        tokens = [PromptPair(*pair[:2], [], []) for pair in tokens]

    def first_refusal(pair: PromptPair) -> str | None:
        strictest = "pattern" if "pattern" in sites else names[0]
        return refusal(
            align(pair, bos_id, direction), strictest, metric, is_integrated=method == "integrated"
        )

    given, tokens = usable_pairs(given, tokens, subject.config.context - (bos_id is not None), first_refusal)
    _require_memory(subject, plan, tokens)

    optional = {
        "checks": method != "exact" and check,
        "aligned": any(len(pair.clean) != len(pair.corrupted) for pair in tokens),
    }
    table_names = ["patching", "effects", "pairs", *(name for name in optional if optional[name])]
    inputs = pairs_input(given, tokens, bos_id)
    with start_analysis("patch", subject, run, plan.options(), inputs, table_names, [pairs]) as (job, staged):
        tables = measure_patching(staged, tokens, subject.tokenizer, plan)
        tables["pairs"] = pairs_table(given, tokens, subject.tokenizer, **tables["pairs"])
        report = Report(plan)
        example, *notes = report.notes(tables)
        if metric != "kl":
            first = tokens[0] if metric == "logit-diff" else tokens[0]._replace(foil=[])
            example += f" {scored_note(first, subject.tokenizer)}"
        return job.finish(report, subject.name, tables, [*given.notes, example, *notes, *given.reading])


def _possible_metric(metric: str, given: PromptPairs, tokens: list[PromptPair]) -> tuple[str, PromptPairs]:
    """Returns the metric to use, and the pairs with a note if that is not the one asked for."""
    if metric != "logit-diff":
        return metric, given
    if not given.pairs[0].foil:
        cause = "There is no column 'foil', and --foil names none"
    elif given.may_leave_out and any(len(pair.answer) + len(pair.foil) > 2 for pair in tokens):
        cause = "This tokenizer splits some answers"
    else:
        return metric, given
    return "log-prob", replace(given, notes=(*given.notes, f"{cause}, so the metric is log-prob."))


def _require_memory(subject: Subject, plan: Plan, tokens: list[PromptPair]) -> None:
    longest = max(max(len(pair.clean), len(pair.corrupted)) + len(pair.answer) for pair in tokens)
    cells = sum(
        len(layers) * unit_count(subject.config, patch_site(name)) for name, layers in plan.sites.items()
    )
    cells *= longest + 1 if plan.by_position else 1
    subject.require_memory(
        2 * longest,
        rows=2 * cells + min(cells * len(tokens), MOST_EFFECTS * len(plan.sites)) + cells * len(tokens) // 8,
        distributions=False,
        advice="use fewer pairs, sites or layers, or patch all positions at once",
    )
