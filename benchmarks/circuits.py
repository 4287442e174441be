"""Scoring GPT-2's 32,491 edges, against TransformerLens's edge attribution; and running a circuit.

The pairs are those of greater-than if HEADWISE_TEST_DATA names the public test data, and else packaged ones.
The metric is the difference of two logits. Each side has a process of its own.
"""

import json
import os
import sys
import tempfile
from importlib.resources import files
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import pandas as pd

from headwise.experiments.runs.allocator import keep_freed_memory

from .measure import GPT2, HEADWISE, describe_machine, run, run_module, target, timed

SMOLLM2, GRANITE = "HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"
PAIRS, PEER_PAIRS, CIRCUITS = 64, 3, 9
READERS = {"q_input": "<q>", "k_input": "<k>", "v_input": "<v>"}


def table_of_pairs(count: int) -> pd.DataFrame:
    """Answers have any space that they need."""
    if data := os.environ.get("HEADWISE_TEST_DATA"):
        table = pd.read_csv(Path(data, "circuits", "greater_than.csv")).query("2 < label < 98").head(count)
        return table.assign(
            answer=(table.label + 1).map("{:02}".format), foil=(table.label - 1).map("{:02}".format)
        )
    table = pd.read_csv(str(files("headwise.experiments") / "data" / "pairs.csv"))
    table = table.iloc[list(islice(cycle(range(len(table))), count))]
    return table.assign(answer=" " + table.answer, foil=" " + table.foil)


def token_pairs(count: int) -> list[list[list[int]]]:
    from headwise.weights import load_tokenizer

    tokenizer, rows = load_tokenizer(GPT2), table_of_pairs(count)[["clean", "corrupted", "answer", "foil"]]
    return [[each.ids for each in tokenizer.encode_all(row)] for row in rows.to_numpy().tolist()]


def headwise() -> dict[str, object]:
    """Seconds for each pair, once compiled; and the scores that TransformerLens's should equal."""
    import jax

    from headwise.metrics import circuit_graph, edge_scores, run_circuits
    from headwise.models import Kernels
    from headwise.weights import load_model

    model, pairs, bos = load_model(GPT2), token_pairs(PAIRS), 50256
    graph, scores = circuit_graph(model.config), edge_scores(model, pairs, bos=bos)
    circuits, longest = [graph.largest(scores, 200)] * CIRCUITS, max(len(pair[0]) for pair in pairs)
    clean, corrupted = (
        np.array([[bos] * (1 + longest - len(pair[at])) + pair[at] for pair in pairs]) for at in (0, 1)
    )
    fastest = Kernels(outliers_apart=False)
    plain = jax.jit(lambda model, tokens: model(tokens, positions=[-1], kernels=fastest).logits)
    ways = {
        "scores": lambda: edge_scores(model, pairs, bos=bos),
        "one circuit": lambda: run_circuits(model, pairs, circuits[:1], bos=bos),
        "many circuits": lambda: run_circuits(model, pairs, circuits, bos=bos),
        "plain pass": lambda: [np.asarray(plain(model, tokens)) for tokens in (clean, corrupted)],
    }
    rounds = [{name: timed(way) / PAIRS for name, way in ways.items()} for _ in range(4)]
    at_the_corrupted_run = edge_scores(model, pairs[:PEER_PAIRS], bos=bos, steps=1)
    return {
        "seconds": pd.DataFrame(rounds[1:]).min().to_dict(),
        "scores": dict(zip(graph.names(), at_the_corrupted_run, strict=True)),
    }


def transformer_lens() -> dict[str, object]:
    import torch
    from transformer_lens import TransformerBridge
    from transformer_lens.tools.analysis.attribution_patching import (
        EdgeAttributionConfig,
        Node,
        attribution_patch,
    )

    def name(node: Node) -> str:
        if node.head is not None:
            return f"a{node.layer}.h{node.head}{READERS.get(node.kind, '')}"
        return {"embed": "input", "logits": "logits"}.get(node.kind, f"m{node.layer}")

    model, config = (
        TransformerBridge.boot_transformers(GPT2, device="cpu").eval(),
        EdgeAttributionConfig("edge"),
    )
    results, seconds, scores = [], [], {}
    for *prompts, (answer,), (foil,) in token_pairs(PEER_PAIRS):
        tokens = [torch.tensor([[50256, *prompt]]) for prompt in prompts]

        def work(tokens: list = tokens, answer: int = answer, foil: int = foil) -> None:
            results.append(
                attribution_patch(model, *tokens, lambda x: x[0, -1, answer] - x[0, -1, foil], config)
            )

        seconds.append(timed(work))
        for (sender, receiver), score in results.pop().edge_scores.items():  # it has one for each position
            edge = f"{name(sender)}->{name(receiver)}"
            scores[edge] = scores.get(edge, 0) + score / PEER_PAIRS
    return {"seconds": min(seconds), "scores": scores}


def main(scratch: Path) -> None:
    print(describe_machine("jax", "torch", "transformer-lens"))
    ours, theirs = (
        json.loads(run_module("circuits", side).output.splitlines()[-1]) for side in ("ours", "theirs")
    )
    assert ours["scores"].keys() == theirs["scores"].keys()
    error = max(abs(score - theirs["scores"][edge]) for edge, score in ours["scores"].items())
    assert error < 1e-3, error
    print(
        f"With one step, all {len(ours['scores']):,} scores agree within {error:.0e}. Seconds for each pair:"
    )
    seconds = ours["seconds"] | {"TransformerLens's scores": theirs["seconds"]}
    for name, each in seconds.items():
        print(f"{name:<28}{each:>8.4f}")
    target("Five steps' times as fast as TransformerLens's one", theirs["seconds"] / seconds["scores"], 25)
    plain, further = (
        seconds["plain pass"],
        (seconds["many circuits"] - seconds["one circuit"]) / (CIRCUITS - 1),
    )
    target(
        "A circuit with both intact runs, over a plain pass of both prompts",
        seconds["one circuit"] / plain,
        2,
        at_most=True,
    )
    target(
        "Each further circuit, over a plain pass of the clean prompts alone",
        2 * further / plain,
        2,
        at_most=True,
    )

    peaks = {}
    for count in (PAIRS, 8 * PAIRS):
        _, _, answers, foils = zip(*token_pairs(count), strict=True)
        table = table_of_pairs(count).assign(answer=answers, foil=foils)
        table.to_json(path := scratch / f"{count}.jsonl", orient="records", lines=True)
        options = ["--pairs", path, "--answer-ids", "--sizes", 200, "--check", 0, "--test-share", 0]
        peaks[count] = run([HEADWISE, "circuit", GPT2, *options, "--out", scratch / str(count)])
    for model in (GPT2, SMOLLM2, GRANITE):
        peaks[model] = run([HEADWISE, "circuit", model, "--out", scratch / model])
    for name, process in peaks.items():
        label = f"{name} pairs, one size" if isinstance(name, int) else f"{name}, the defaults"
        print(f"{label:<58}{process.seconds:>7.1f} s{process.gigabytes:>6.2f} GB")
    target(
        "Memory of eight times the pairs",
        peaks[8 * PAIRS].gigabytes / peaks[PAIRS].gigabytes,
        1.2,
        at_most=True,
    )
    target("SmolLM2's gigabytes", peaks[SMOLLM2].gigabytes, 3, at_most=True)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        keep_freed_memory()  # as the headwise command does; the peer gets it too
        print(json.dumps(headwise() if sys.argv[1] == "ours" else transformer_lens()))
    else:
        with tempfile.TemporaryDirectory() as folder:
            main(Path(folder))
