"""`headwise patch`, and the function of that name."""

from dataclasses import dataclass, replace
from typing import Annotated

from ...runs.commands import LOOK, Option, Result, command
from ...runs.options import ModelOptions, RunOptions
from ..options import Bos, Chat, Check, Layers, Metric, Names, PairOptions, Steps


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
    metric: Metric = "logit-diff"
    by_position: Annotated[bool, Option("Patch one token's position at a time.")] = False
    into: Annotated[
        str | None,
        Option(
            "Patch only the paths into these receivers: logits; some heads' queries, keys or values, as "
            "in q:9.6,9.9,k:10.0; or some layers' FFNs, as in ffn:10.",
            "RECEIVERS",
        ),
    ] = None
    check: Check = 20
    steps: Steps = 32


@command(LOOK, keeps_buffers=True)
def patch(
    model: ModelOptions,
    pairs: PairOptions,
    *,
    asked: PatchOptions,
    chat: Chat = False,
    bos: Bos = True,
    run: RunOptions,
) -> Result:
    """Find the heads, layers, neurons or experts that carry a behaviour.

    Runs pairs of prompts, a clean and a corrupted one, and copies one part at a time from one run into the
    other (activation patching). Without --pairs it uses 16 packaged, model-written pairs.
    \f
    `pairs` is a file, a DataFrame, or a list of (clean, corrupted, answer, foil), in which a prompt may be
    token ids or messages. The tables are `patching`, `effects` and `pairs`; `checks` for an estimate; and
    `aligned` if a pair's prompts differ in length.
    """
    from ....metrics.causal.patching.pairs import equal_lengths_for
    from ...runs.stages import start_analysis
    from .. import prompts
    from ..pair_metrics import chosen_metric, require_columns, scored_pairs
    from .measure import measure_patching, require_memory
    from .plan import Plan, check_choices, layer_notes, parse_receivers, parse_sites, sites_with_layers
    from .report import PatchingReport

    method, metric = asked.method, chosen_metric(asked.metric, model.code)
    names = parse_sites(asked.site)
    check_choices(asked)
    require_columns(given := prompts.load_pairs(pairs, model.model), metric)
    subject = model.open()
    layers, receivers = subject.layers(asked.layers), parse_receivers(asked.into, subject.config.layers)
    sites = sites_with_layers(subject.config, names, layers, receivers)
    needs_equal = equal_lengths_for("pattern" * ("pattern" in sites), method == "integrated")
    reading = {"answer_space": pairs.answer_space, "bos": bos, "chat": chat, "needs_equal": needs_equal}
    given, tokens, bos_id, metric, _ = scored = scored_pairs(given, subject.tokenizer, metric, **reading)
    plan = Plan(
        **vars(replace(asked, metric=metric)), sites=sites, receivers=receivers, bos=bos_id, seed=run.seed
    )
    require_memory(subject, plan, tokens)

    optional = {
        "checks": method != "exact" and asked.check,
        "aligned": any(len(pair.clean) != len(pair.corrupted) for pair in tokens),
    }
    table_names = ["patching", "effects", "pairs", *(name for name in optional if optional[name])]
    inputs = prompts.pairs_input(given, tokens, bos_id)
    with start_analysis("patch", subject, run, plan.options(), inputs, table_names) as staged:
        tables = measure_patching(staged, scored, subject.tokenizer, plan)
        tables["pairs"] = prompts.pairs_table(given, tokens, subject.tokenizer, **tables["pairs"])
        report = PatchingReport(plan)
        example, *notes = report.notes(tables)
        notes += layer_notes(subject.config, names, layers)
        example = " ".join([example, *scored.scored_note(subject.tokenizer)])
        return staged.finish(report, tables, [*given.notes, example, *notes, *given.reading])
