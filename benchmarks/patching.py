"""Patching all 144 heads of GPT-2, against TransformerLens's `get_act_patch_attn_head_out_all_pos`.

The pairs are the eight of TransformerLens's notebook if HEADWISE_TEST_DATA names the public test data, and
else packaged ones. More pairs are made from those by changing the names. Each side has a process of its own.
"""

import json
import os
import sys
import tempfile
from collections.abc import Callable
from importlib.resources import files
from itertools import islice, permutations
from pathlib import Path
from statistics import median

import numpy as np
import pandas as pd

from headwise.experiments.runs.allocator import keep_freed_memory

from .measure import GPT2, HEADWISE, describe_machine, run, run_module, target, timed

NAMES = ("Anna", "Peter", "Susan", "David", "Laura", "Mark", "Alice", "Sarah", "Paul", "Emma")
Work = Callable[[pd.DataFrame], np.ndarray]  # gives the share that each head restores


def write_pairs(count: int, path: Path) -> Path:
    data = os.environ.get("HEADWISE_TEST_DATA")
    source = Path(data, "ioi") if data else Path(str(files("headwise.experiments") / "data"))
    eight = pd.read_csv(source / "pairs.csv").head(8)
    rows = eight.to_numpy().tolist()
    for names in islice(permutations(NAMES, 2), count // 8 - 1):
        for *prompts, answer, foil in eight.to_numpy():
            renamed = dict(zip((answer, foil), names, strict=True))
            rows.append(
                [*(" ".join(renamed.get(word, word) for word in each.split()) for each in prompts), *names]
            )
    pd.DataFrame(rows, columns=eight.columns).to_csv(path, index=False)
    return path


def headwise(method: str) -> Work:
    from headwise.metrics import Patch, PromptPair, estimated_patches, exact_patches
    from headwise.weights import load_model, load_tokenizer

    model, tokenizer = load_model(GPT2), load_tokenizer(GPT2)
    patches = [Patch(layer, head) for layer in range(12) for head in range(12)]

    def work(table: pd.DataFrame) -> np.ndarray:
        texts = [(*row[:2], f" {row[2]}", f" {row[3]}") for row in table.to_numpy()]
        pairs = [PromptPair(*(each.ids for each in tokenizer.encode_all(row))) for row in texts]
        if method == "exact":
            effects, clean, corrupted = exact_patches(model, pairs, "head", patches, bos=tokenizer.bos)
        else:
            effects, clean, corrupted, _ = estimated_patches(
                model, pairs, "head", range(12), bos=tokenizer.bos
            )
        return effects.mean(0).ravel() / (clean - corrupted).mean()

    return work


def transformer_lens() -> Work:
    import torch
    from transformer_lens import TransformerBridge, patching

    torch.set_grad_enabled(False)
    model = TransformerBridge.boot_transformers(GPT2, device="cpu").eval()

    def work(table: pd.DataFrame) -> np.ndarray:
        def tokens(texts: pd.Series, start: list[int]) -> torch.Tensor:
            rows = model.tokenizer(texts.tolist(), add_special_tokens=False)["input_ids"]
            return torch.tensor([start + row for row in rows])

        clean, corrupted = (tokens(table[name], [model.tokenizer.bos_token_id]) for name in table.columns[:2])
        answers, foils = (tokens(" " + table[name], []) for name in table.columns[2:])

        def difference(logits: torch.Tensor) -> torch.Tensor:
            return (logits[:, -1].gather(1, answers) - logits[:, -1].gather(1, foils)).mean()

        logits, cache = model.run_with_cache(clean, names_filter=lambda name: name.endswith("hook_z"))
        high, low = difference(logits), difference(model(corrupted))
        patched = patching.get_act_patch_attn_head_out_all_pos(model, corrupted, cache, difference)
        return ((patched - low) / (high - low)).numpy().ravel()

    return work


def time_one_side(method: str, pairs: str, answer: str) -> None:
    """headwise runs once to compile. Its runs are short, so the median of five is taken."""
    keep_freed_memory()  # as the headwise command does; the peer gets it too
    table, work = pd.read_csv(pairs), transformer_lens() if method == "peer" else headwise(method)
    first = timed(lambda: np.save(answer, work(table)))
    print(json.dumps(first if method == "peer" else median(timed(lambda: work(table)) for _ in range(5))))


def main(scratch: Path) -> None:
    print(describe_machine("jax", "torch", "transformer-lens"))
    pairs = {count: write_pairs(count, scratch / f"{count}.csv") for count in (8, 64, 80)}
    seconds, whole, shares = {}, {}, {}
    print(f"{'':<30}{'work s':>8}{'process s':>11}{'peak GB':>9}")
    for key in (("exact", 8), ("peer", 8), ("attribution", 64), ("peer", 64)):
        whole[key] = process = run_module("patching", key[0], pairs[key[1]], scratch / "shares.npy")
        seconds[key], shares[key] = (
            json.loads(process.output.splitlines()[-1]),
            np.load(scratch / "shares.npy"),
        )
        name = f"{'TransformerLens' if key[0] == 'peer' else key[0]}, {key[1]} pairs"
        print(f"{name:<30}{seconds[key]:>8.2f}{process.seconds:>11.1f}{process.gigabytes:>9.2f}", flush=True)
    np.testing.assert_allclose(shares["exact", 8], shares["peer", 8], atol=1e-3)
    few, many = (
        run([HEADWISE, "patch", GPT2, "--pairs", pairs[n], "--out", scratch / str(n)]) for n in (8, 80)
    )
    for count, command in ((8, few), (80, many)):
        print(f"{f'the command, {count} pairs':<38}{command.seconds:>11.1f}{command.gigabytes:>9.2f}")
    print("The exact answers agree.")
    target("Times as fast once compiled", seconds["peer", 8] / seconds["exact", 8], 15)
    target("Times as fast as whole processes", whole["peer", 8].seconds / few.seconds, 4)
    target("Attribution's times as fast on 64 pairs", seconds["peer", 64] / seconds["attribution", 64], 100)
    target("Time of ten times the pairs", many.seconds / few.seconds, 11, at_most=True)
    target("Memory of ten times the pairs", many.gigabytes / few.gigabytes, 1.3, at_most=True)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        time_one_side(*sys.argv[1:])
    else:
        with tempfile.TemporaryDirectory() as folder:
            main(Path(folder))
