"""The sweep workload in each library: GPT-2, 8 texts, lengths 1-16, 12 layers, 13 head ablations each.

Each worker returns a function that gives [kl or loss, text, layer, ablation, length] in bits.
Usage: python -m benchmarks.sweep_workers LIBRARY REPEATS ANSWER.npy
"""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from headwise.experiments.cli import keep_freed_memory  # where every release has it

from .measure import GPT2

TEXTS = Path(__file__).parents[1] / "tests" / "reference" / "texts.txt"
LAYERS, HEADS, LENGTH = 12, 12, 16

Sweep = Callable[[], np.ndarray]


def headwise() -> Sweep:
    from headwise.metrics import ablation_sweep, each_unit_and_all
    from headwise.weights import load_model, load_tokenizer

    model, tokenizer = load_model(GPT2), load_tokenizer(GPT2)
    texts = [tokenizer.encode(text, bos=False)[:LENGTH] for text in TEXTS.read_text().splitlines()]
    ablations = each_unit_and_all(model.config, "head")
    return lambda: np.array(
        ablation_sweep(model, texts, ablations, layers=range(LAYERS), bos=tokenizer.bos)[:2]
    )


def _with_torch(tokenizer: Any, logits: Callable[[Any, int, Any], Any]) -> Sweep:
    import torch

    lines = tokenizer(TEXTS.read_text().splitlines(), add_special_tokens=False)["input_ids"]
    return hook_loop(torch.tensor([[tokenizer.bos_token_id, *line[:LENGTH]] for line in lines]), logits)


def hook_loop(tokens: Any, logits: Callable[[Any, int, Any], Any]) -> Sweep:
    """A peer used well: the texts batched, one pass for all lengths, no gradients, nothing cached.

    `logits(tokens, layer, keep)` multiplies that layer's head outputs by `keep`.
    """
    import torch

    keeps = torch.cat([1 - torch.eye(HEADS), torch.zeros(1, HEADS)]).to(tokens.device)
    counts = torch.arange(1, LENGTH + 1, device=tokens.device)

    @torch.no_grad()
    def sweep() -> np.ndarray:
        intact = logits(tokens, 0, 1 - keeps[-1]).log_softmax(-1)
        probs = intact.exp()
        effects = torch.empty(2, len(tokens), LAYERS, len(keeps), LENGTH, device=tokens.device)
        for layer in range(LAYERS):
            for index, keep in enumerate(keeps):
                change = intact - logits(tokens, layer, keep).log_softmax(-1)
                losses = change[:, :-1].gather(-1, tokens[:, 1:, None])[..., 0]
                effects[0, :, layer, index] = (probs * change).sum(-1)[:, 1:]
                effects[1, :, layer, index] = losses.cumsum(-1) / counts
        return effects.cpu().numpy() / np.log(2)

    return sweep


def transformer_lens() -> Sweep:
    from transformer_lens import TransformerBridge

    model = TransformerBridge.boot_transformers(GPT2, device="cpu").eval()

    def logits(tokens: Any, layer: int, keep: Any) -> Any:
        hook = (f"blocks.{layer}.attn.hook_z", lambda z, hook: z * keep[:, None])
        return model.run_with_hooks(tokens, fwd_hooks=[hook])

    return _with_torch(model.tokenizer, logits)


def nnsight() -> Sweep:
    from nnsight import NNsight
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = NNsight(AutoModelForCausalLM.from_pretrained(GPT2).eval())

    def logits(tokens: Any, layer: int, keep: Any) -> Any:
        with model.trace(tokens, use_cache=False):
            projection = model.transformer.h[layer].attn.c_proj
            projection.input = projection.input * keep.repeat_interleave(64)
            result = model.lm_head.output.save()
        return result

    return _with_torch(AutoTokenizer.from_pretrained(GPT2), logits)


WORKERS = {"headwise": headwise, "TransformerLens": transformer_lens, "nnsight": nnsight}

if __name__ == "__main__":
    keep_freed_memory()  # as the headwise command does; the peers get it too
    library, repeats, answer = sys.argv[1:]
    sweep, seconds = WORKERS[library](), []
    for _ in range(int(repeats)):
        start = time.perf_counter()
        effects = sweep()
        seconds.append(time.perf_counter() - start)
        np.save(answer, effects)
    print(json.dumps(seconds))
