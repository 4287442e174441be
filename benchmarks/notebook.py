"""A notebook's loop on GPT-2, against TransformerLens: 20 prompts of different lengths, after one warm call.

Each side has a process of its own, with the allocator that a notebook has. Steering has a new strength for
each prompt. Then headwise alone runs many more lengths, to show that its memory does not grow with them.
"""

import json
import sys
import tempfile
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import tokenizers
from huggingface_hub import hf_hub_download

from .measure import GPT2, describe_machine, run_module, target, timed

LAYERS, LAYER, NEW_TOKENS = 12, 6, 16
LENGTHS, WARM = range(8, 48, 2), 7
DIRECTION = np.random.default_rng(0).standard_normal(768).astype(np.float32)
# By name: from a prompt's ids, with BOS, to what is compared.
Jobs = dict[str, Callable[[list[int]], np.ndarray]]


def prompt(length: int) -> list[int]:
    text = (files("headwise.experiments") / "data" / "texts.txt").read_text("utf-8")[:8000]
    ids = tokenizers.Tokenizer.from_file(hf_hub_download(GPT2, "tokenizer.json")).encode(text).ids
    return [50256, *ids[10 * length :][: length - 1]]


def steering(ids: list[int]) -> np.ndarray:
    return len(ids) / 40 * DIRECTION


def headwise() -> Jobs:
    from headwise.metrics import Intervention, Targeted, generate_tokens, logit_lens
    from headwise.weights import load_model

    model = load_model(GPT2)

    def capture(ids: list[int]) -> np.ndarray:
        output = model([ids], capture=["residual_post", "pattern"])
        return np.r_[
            np.asarray(output.logits)[0, -1, :9], np.asarray(output.captured["pattern"])[5, 0, 1, -1]
        ]

    def lens(ids: list[int]) -> np.ndarray:
        return logit_lens(model, [Targeted(ids, ids, [-1] * len(ids))])[0].top_log_prob[:, 1:].T.ravel()

    def generate(ids: list[int]) -> np.ndarray:
        edit = Intervention("residual_pre", layers=LAYER, value=steering(ids), add=True)
        return np.array(generate_tokens(model, [ids], bos=None, max_new_tokens=NEW_TOKENS, edit=edit)[0])

    return {"capture": capture, "lens": lens, "steered generation": generate}


def transformer_lens() -> Jobs:
    import torch
    from transformer_lens import TransformerBridge

    torch.set_grad_enabled(False)
    model = TransformerBridge.boot_transformers(GPT2, device="cpu").eval()
    streams = [f"blocks.{layer}.hook_out" for layer in range(LAYERS)]
    patterns = [f"blocks.{layer}.attn.hook_pattern" for layer in range(LAYERS)]

    def capture(ids: list[int]) -> np.ndarray:
        logits, cache = model.run_with_cache(torch.tensor([ids]), names_filter=streams + patterns)
        return np.r_[logits[0, -1, :9], cache[patterns[5]][0, 1, -1]]

    def lens(ids: list[int]) -> np.ndarray:
        _, cache = model.run_with_cache(torch.tensor([ids]), names_filter=streams)
        logits = model.unembed(model.ln_final(torch.cat([cache[name] for name in streams])))
        return (logits.amax(-1) - logits.logsumexp(-1)).numpy().ravel() / np.log(2)

    def generate(ids: list[int]) -> np.ndarray:
        added = torch.from_numpy(steering(ids))
        with model.hooks(fwd_hooks=[(f"blocks.{LAYER}.hook_in", lambda x, hook: x + added)]):
            whole = model.generate(
                torch.tensor([ids]), max_new_tokens=NEW_TOKENS, do_sample=False, verbose=False
            )
        return whole[0, len(ids) :].numpy()

    return {"capture": capture, "lens": lens, "steered generation": generate}


WORKERS = {"headwise": headwise, "TransformerLens": transformer_lens}


def _work(library: str, answers: str) -> dict[str, Any]:
    jobs, prompts, figures, results = WORKERS[library](), list(map(prompt, LENGTHS)), {}, {}
    for name, job in jobs.items():
        results[name], first = [], prompt(WARM)
        warm = timed(lambda: job(first))  # noqa: B023  (called at once, as is the next)
        figures[name] = warm, timed(lambda: results[name].extend(map(job, prompts)))  # noqa: B023
    np.savez(answers, **{name: np.concatenate(each) for name, each in results.items()})
    if library == "headwise":
        before, more = psutil.Process().memory_info().rss, list(map(prompt, range(9, 48, 2)))
        for job in jobs.values():
            list(map(job, more))
        figures["growth"] = psutil.Process().memory_info().rss / before
    return figures


def main(scratch: Path) -> None:
    print(describe_machine("jax", "torch", "transformer-lens"))
    runs = {library: run_module("notebook", library, scratch / f"{library}.npz") for library in WORKERS}
    ours, theirs = (json.loads(each.output.splitlines()[-1]) for each in runs.values())
    answers, expected = (np.load(scratch / f"{library}.npz") for library in WORKERS)
    for name in theirs:
        np.testing.assert_allclose(answers[name], expected[name], atol=2e-3, err_msg=name)
    print(
        f"The answers agree.\n{'Seconds: the warm call, the loop':<34}{'headwise':>14}{'TransformerLens':>17}"
    )
    for name in theirs:
        print(
            f"{name:<34}{ours[name][0]:>7.2f}{ours[name][1]:>7.2f}{theirs[name][0]:>10.2f}{theirs[name][1]:>7.2f}"
        )
    print("Peak GB: " + ", ".join(f"{library} {each.gigabytes:.2f}" for library, each in runs.items()))
    for name in theirs:
        target(f"Times as fast, {name}", theirs[name][1] / ours[name][1], 1)
    target("Memory after 20 more lengths, over that before", ours["growth"], 1.05, at_most=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(_work(*sys.argv[1:])))
    else:
        with tempfile.TemporaryDirectory() as folder:
            main(Path(folder))
