"""`headwise patch`: checks the input, and runs the measure in a job."""

from dataclasses import replace

from ....metrics.causal.patching.pairs import PromptPair, align, refusal
from ....metrics.engine.units import patch_site
from ....models.errors import HeadwiseError
from ...inputs.prompt_pairs import PromptPairs
from ...runs.options import ModelOptions, RunOptions
from ...runs.result import Result
from ...runs.stages import start_analysis
from ...runs.subject import Subject
from ..options import PairOptions
from ..prompts import (
    at_first_difference,
    encode_pairs,
    load_pairs,
    pairs_input,
    pairs_table,
    scored_note,
    usable_pairs,
)
from .command import PatchOptions
from .measure import measure_patching
from .plan import Plan, check_choices, parse_receivers, parse_sites, sites_with_layers
from .report import PatchingReport
from .tables import MOST_EFFECTS


def analyse(
    model: ModelOptions, pairs: PairOptions, run: RunOptions, asked: PatchOptions, bos: bool
) -> Result:
    method, direction, metric = asked.method, asked.direction, asked.metric
    names, receivers = parse_sites(asked.site), parse_receivers(asked.into)
    check_choices(asked)
    given = load_pairs(pairs, model.model)
    for name in ("corrupted",) if metric == "kl" else ("corrupted", "answer"):
        if not getattr(given.pairs[0], name):
            other = ", or use --metric kl" if name == "answer" else ""
            raise HeadwiseError(
                f"{given.source}: there is no column {name!r} with text in it; give --{name}{other}"
            )
    subject = model.open()
    sites = sites_with_layers(subject.config, names, subject.layers(asked.layers), receivers)
    tokens, bos_id = encode_pairs(given, subject.tokenizer, pairs.answer_space, bos)
    contrasted = list(map(at_first_difference, tokens))
    metric, given = _possible_metric(metric, given, contrasted)
    tokens = contrasted if metric == "logit-diff" else tokens
    plan = Plan(
        **vars(replace(asked, metric=metric)), sites=sites, receivers=receivers, bos=bos_id, seed=run.seed
    )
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
        "checks": method != "exact" and asked.check,
        "aligned": any(len(pair.clean) != len(pair.corrupted) for pair in tokens),
    }
    table_names = ["patching", "effects", "pairs", *(name for name in optional if optional[name])]
    inputs = pairs_input(given, tokens, bos_id)
    with start_analysis("patch", subject, run, plan.options(), inputs, table_names) as staged:
        tables = measure_patching(staged, tokens, subject.tokenizer, plan)
        tables["pairs"] = pairs_table(given, tokens, subject.tokenizer, **tables["pairs"])
        report = PatchingReport(plan)
        example, *notes = report.notes(tables)
        if metric != "kl":
            first = tokens[0] if metric == "logit-diff" else tokens[0]._replace(foil=[])
            example += f" {scored_note(first, subject.tokenizer)}"
        return staged.finish(report, tables, [*given.notes, example, *notes, *given.reading])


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
        len(layers) * patch_site(name).count_in(subject.config, layers) for name, layers in plan.sites.items()
    )
    cells *= longest + 1 if plan.by_position else 1
    subject.require_memory(
        2 * longest,
        rows=2 * cells + min(cells * len(tokens), MOST_EFFECTS * len(plan.sites)) + cells * len(tokens) // 8,
        distributions=False,
        advice="use fewer pairs, sites or layers, or patch all positions at once",
    )
