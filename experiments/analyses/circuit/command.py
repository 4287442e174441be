"""`headwise circuit`, and the function of that name."""

from dataclasses import dataclass, replace
from typing import Annotated

from ...runs.commands import LOOK, Option, Result, command, input_file
from ...runs.options import ModelOptions, PathName, RunOptions
from ..options import Bos, Chat, Check, Metric, Numbers, PairOptions, Steps


@dataclass(frozen=True, kw_only=True)
class CircuitOptions:
    method: Annotated[
        str,
        Option(
            "How edges are scored: integrated averages several gradients, and attribution takes one.",
            "integrated|attribution",
        ),
    ] = "integrated"
    steps: Steps = 5
    metric: Metric = "logit-diff"
    sizes: Annotated[
        Numbers | None,
        Option(
            "How many of the largest scores each circuit starts from, such as 50,200,all.",
            "LIST",
            "0.1% to 100% of the edges",
        ),
    ] = None
    target: Annotated[
        float, Option("Draw and save the smallest circuit that reaches this faithfulness.", "SHARE")
    ] = 0.8
    test_share: Annotated[
        float,
        Option(
            "The share of the pairs that are kept for running circuits. With 0, all pairs both choose and "
            "test them.",
            "SHARE",
        ),
    ] = 0.5
    random: Annotated[int, Option("How many random circuits to run at each size.", "N")] = 3
    check: Check = 20
    split_kv: Annotated[
        bool,
        Option("Give each head its own keys and values, so that edges count as in a model that shares none."),
    ] = False
    circuit: Annotated[
        PathName | None,
        input_file("Score nothing, and run the circuit in this file of MIB's format on all pairs."),
    ] = None


@command(LOOK, keeps_buffers=True)
def circuit(
    model: ModelOptions,
    pairs: PairOptions,
    *,
    asked: CircuitOptions,
    chat: Chat = False,
    bos: Bos = True,
    run: RunOptions,
) -> Result:
    """Find the edges between heads, FFNs and experts that carry a behaviour.

    Scores every edge on some pairs of prompts, keeps the largest, and tests on the other pairs whether those
    alone do the task. Without --pairs it uses 16 packaged, model-written pairs.
    \f
    `pairs` is as in `patch`. The tables are `faithfulness`, `edges` and `pairs`; `checks`; and with the
    default sizes, `areas`.
    """
    from ....metrics.causal.circuits.graph import circuit_graph
    from ...inputs.circuits import read_circuit
    from ...runs.stages import start_analysis
    from .. import prompts
    from ..corpus import PAIRS_FILE, STIMULI_FILE
    from ..pair_metrics import chosen_metric, require_columns, scored_pairs
    from .mib import FILE, in_graph, mib_json, needs_split
    from .plan import check_choices, make_plan, require_memory, with_split_kv
    from .report import CircuitReport
    from .search import find_circuit

    asked = replace(asked, metric=chosen_metric(asked.metric, model.code))
    check_choices(asked)
    require_columns(given := prompts.load_pairs(pairs, model.model, (PAIRS_FILE, STIMULI_FILE)), asked.metric)
    stored = None if asked.circuit is None else read_circuit(asked.circuit)
    subject = model.open()
    if stored and needs_split(stored, subject.config):
        asked = replace(asked, split_kv=True)
    config, prepare = with_split_kv(subject.config, asked.split_kv)
    graph = circuit_graph(config)
    reading = {"answer_space": pairs.answer_space, "bos": bos, "chat": chat, "needs_equal": "circuits"}
    scored = scored_pairs(given, subject.tokenizer, asked.metric, **reading)
    plan = make_plan(asked, graph, scored, run.seed, stored and in_graph(stored, graph))
    require_memory(subject, plan)

    inputs = prompts.pairs_input(scored.given, scored.tokens, scored.bos)
    inputs |= {"circuit": (stored.source, stored.edges)} if stored else {}
    with start_analysis("circuit", subject, run, plan.options(), inputs, plan.table_names()) as staged:
        if (folder := staged.job.folder) and not plan.runs_given:
            folder.reserve(FILE)
        found = find_circuit(replace(staged, config=config, load=lambda: prepare(staged.load())), plan)
        tables = found.tables
        tables["pairs"] = prompts.pairs_table(
            scored.given, scored.tokens, subject.tokenizer, **tables["pairs"]
        )
        report = CircuitReport(plan, found.circuit, found.scores)
        notes = [*scored.given.notes, *scored.scored_note(subject.tokenizer), *report.notes(tables)]
        files = (
            {FILE: mib_json(graph, found.scores, found.circuit, asked.split_kv)}
            if folder and not plan.runs_given
            else {}
        )
        return staged.finish(report, tables, [*notes, *scored.given.reading], files)
