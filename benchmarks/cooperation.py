"""Coalitions against TransformerLens hooks: GPT-2, 8 texts, lengths 1-16, 12 layers, one pair of orders.

That is 33 coalitions in each layer. Each side runs in a process of its own, under both replacements.
"""

import json
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from headwise.experiments.runs.allocator import keep_freed_memory
from headwise.metrics.causal.coalitions import SampledOrders, coalition_sweep

from .measure import GPT2, HEADWISE, describe_machine, run, run_module, target
from .sweep_workers import HEADS, LAYERS, LENGTH, TEXTS

REPLACEMENTS = ("mean", "zero")
# Gives [text, layer, effect, length]: kl_all, kl_additive, nonadditive, and the Shapley values.
Work = Callable[[str, range], np.ndarray]


def headwise() -> Work:
    from headwise.weights import load_model, load_tokenizer

    model, tokenizer = load_model(GPT2), load_tokenizer(GPT2)
    texts = [tokenizer.encode(text, bos=False)[:LENGTH] for text in TEXTS.read_text().splitlines()]

    def work(replace: str, layers: range) -> np.ndarray:
        effects = coalition_sweep(model, texts, layers=layers, bos=tokenizer.bos, replace=replace)
        return np.concatenate([np.stack(effects[:3], axis=2), effects.shapley], axis=2)

    return work


def transformer_lens() -> Work:
    """The texts are batched, each with its own coalition, and one pass gives every length."""
    import torch
    from transformer_lens import TransformerBridge

    torch.set_grad_enabled(False)
    model = TransformerBridge.boot_transformers(GPT2, device="cpu").eval()
    lines = model.tokenizer(TEXTS.read_text().splitlines(), add_special_tokens=False)["input_ids"]
    texts = [line[:LENGTH] for line in lines]
    tokens = torch.tensor([[model.tokenizer.bos_token_id, *text] for text in texts])
    game = SampledOrders(HEADS, 1, texts, seed=0)
    coalitions = [*np.eye(HEADS, dtype=bool), np.ones(HEADS, bool), *game.between]

    def without(removed: np.ndarray, layer: int, replace: str) -> tuple[Any, Any]:
        """The log-probabilities, and the residual stream before the final norm."""
        mask, streams = torch.from_numpy(removed).reshape(-1, 1, HEADS, 1), []
        hooks = [
            (
                f"blocks.{layer}.attn.hook_z",
                lambda z, hook: torch.where(mask, z.mean(0) if replace == "mean" else 0, z),
            ),
            (f"blocks.{LAYERS - 1}.hook_resid_post", lambda stream, hook: streams.append(stream)),
        ]
        return model.run_with_hooks(tokens, fwd_hooks=hooks).log_softmax(-1), streams[0]

    def work(replace: str, layers: range) -> np.ndarray:
        intact, stream = without(np.zeros(HEADS, bool), 0, replace)
        probs, by_layer = intact.exp(), []
        for layer in layers:
            kls, summed = [], stream
            for place, removed in enumerate(coalitions):
                log_probs, changed = without(removed, layer, replace)
                kls.append((probs * (intact - log_probs)).sum(-1))
                if place < HEADS:
                    summed = summed + (changed - stream)
                elif place == HEADS:
                    whole = log_probs
            predicted = model.unembed(model.ln_final(summed)).log_softmax(-1)
            gap = whole - predicted
            variance = (probs * (gap - (probs * gap).sum(-1, keepdim=True)) ** 2).sum(-1)
            effects = torch.stack([kls[HEADS], (probs * (intact - predicted)).sum(-1), variance / 2], 1)
            by_layer.append(
                np.concatenate([effects.numpy(), game.values(torch.stack(kls, 1).numpy())[0]], axis=1)
            )
        return np.stack(by_layer, axis=1)[..., 1:] / np.log(2)

    return work


WORKERS = {"headwise": headwise, "TransformerLens": transformer_lens}


def time_one_side(library: str, answer: str) -> None:
    keep_freed_memory()  # as the headwise command does; the peer gets it too
    work, seconds, effects = WORKERS[library](), {}, []
    for replace in REPLACEMENTS:
        work(replace, range(LAYERS - 2, LAYERS))  # compiles, or warms up
        start = time.perf_counter()
        effects.append(work(replace, range(LAYERS)))
        seconds[replace] = time.perf_counter() - start
    np.save(answer, effects)
    print(json.dumps(seconds))


def main(scratch: Path) -> None:
    print(describe_machine("jax", "torch", "transformer-lens"))
    processes = {name: run_module("cooperation", name, scratch / f"{name}.npy") for name in WORKERS}
    np.testing.assert_allclose(*(np.load(scratch / f"{name}.npy") for name in WORKERS), atol=1e-4, rtol=0.01)
    options = ["--texts", TEXTS, "--layers", "all", "--lengths", "1-16", "--out", scratch / "run"]
    command = run([HEADWISE, "cooperation", GPT2, *options])

    seconds = {name: json.loads(each.output.splitlines()[-1]) for name, each in processes.items()}
    print(f"The answers agree.\n{'':<18}{'mean s':>8}{'zero s':>8}{'peak GB':>9}")
    for name, each in seconds.items():
        print(f"{name:<18}{each['mean']:>8.1f}{each['zero']:>8.1f}{processes[name].gigabytes:>9.2f}")
    print(f"The command, with both and its report: {command.seconds:.1f} s")
    for replace in REPLACEMENTS:
        ratio = seconds["TransformerLens"][replace] / seconds["headwise"][replace]
        target(f"Times as fast as TransformerLens with {replace}, once compiled", ratio, 3)
    target("Peak GB of the command", command.gigabytes, 2.5, at_most=True)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        time_one_side(*sys.argv[1:])
    else:
        with tempfile.TemporaryDirectory() as folder:
            main(Path(folder))
