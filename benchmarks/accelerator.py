"""Sweeps, patching, the MoE block and training beside PyTorch on the same device, on random weights.

Usage: python -m benchmarks.accelerator [sweep] [patching] [experts] [training]
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
import torch
from flax import nnx

from headwise.metrics import Patch, ablation_sweep, each_unit_and_all, exact_patches
from headwise.models import Decoder
from headwise.weights.families.translation import read_config

from . import experts, training
from .measure import target, timed
from .peers import TORCH_DEVICE, best_seconds, in_transformers
from .sweep_workers import HEADS, LAYERS, LENGTH, hook_loop

ON_CPU = TORCH_DEVICE == "cpu"
Ways = tuple[Callable[[], Any], Callable[[], Any]]  # headwise's, and the hook loop's


def with_bos(texts: np.ndarray) -> Any:
    return torch.tensor(np.pad(texts, ((0, 0), (1, 0))), device=TORCH_DEVICE)


def ablation(model: Decoder, peer: Any, texts: np.ndarray) -> Ways:
    """The KL and the loss at every length, without each head of each layer, and without all of a layer's."""

    def logits(tokens: Any, layer: int, keep: Any) -> Any:
        projection = peer.transformer.h[layer].attn.c_proj
        with projection.register_forward_pre_hook(lambda _, inputs: inputs[0] * keep.repeat_interleave(64)):
            return peer(tokens, use_cache=False).logits

    ablations = each_unit_and_all(model.config, "head")
    ours = partial(ablation_sweep, model, texts.tolist(), ablations, layers=range(LAYERS), bos=0)
    return lambda: np.array(ours()[:2]), hook_loop(with_bos(texts), logits)


def patching(model: Decoder, peer: Any, texts: np.ndarray) -> Ways:
    """The difference of two logits after the last token, with each head's output taken from another text."""
    sources = texts[::-1]
    pairs = [
        (source, text, text[1:2], text[:1])
        for source, text in zip(sources.tolist(), texts.tolist(), strict=True)
    ]
    heads = [Patch(layer, head) for layer in range(LAYERS) for head in range(HEADS)]
    tokens, source_tokens = with_bos(texts), with_bos(sources)
    masks = torch.eye(HEADS, dtype=torch.bool, device=TORCH_DEVICE).repeat_interleave(64, dim=1)

    @torch.no_grad()
    def theirs() -> np.ndarray:
        projections, kept, differences = [block.attn.c_proj for block in peer.transformer.h], [], []
        hooks = [each.register_forward_pre_hook(lambda _, x: kept.append(x[0])) for each in projections]
        peer(source_tokens, use_cache=False, logits_to_keep=1)
        for hook in hooks:
            hook.remove()
        for projection, source in zip(projections, kept, strict=True):
            for mask in masks:
                with projection.register_forward_pre_hook(lambda _, x: torch.where(mask, source, x[0])):  # noqa: B023
                    logits = peer(tokens, use_cache=False, logits_to_keep=1).logits[:, 0]
                differences.append(logits.gather(1, tokens[:, 1:3]).diff())
        return torch.cat(differences, 1).cpu().numpy()

    def ours() -> np.ndarray:
        patched = exact_patches(model, pairs, "head", heads, bos=0)
        return patched.effects + patched.corrupted[:, None]

    return ours, theirs


def beside_hooks(job: Callable[..., Ways]) -> None:
    """On GPT-2's architecture: a small job, where launching work is the cost, and one that fills a GPU."""
    model = Decoder(read_config({"model_type": "gpt2"}), rngs=nnx.Rngs(0))
    peer = in_transformers(model)
    for count in [2] if ON_CPU else [8, 256]:
        ours, theirs = job(model, peer, np.random.default_rng(0).integers(1, 50_000, (count, LENGTH)))
        first = timed(ours)
        np.testing.assert_allclose(ours(), theirs(), atol=1e-4, rtol=1e-3)
        seconds = best_seconds({"headwise": ours, "a hook loop": theirs}, 1 if ON_CPU or count > 8 else 5)
        times = ", ".join(f"{name} {best:.3f} s" for name, best in seconds.items())
        print(f"{job.__name__} on {count} texts agrees: {times}; headwise's first call {first:.1f} s")
        target("Times as fast as a hook loop", seconds["a hook loop"] / seconds["headwise"], 10)


def train() -> None:
    batch, length = (1, 64) if ON_CPU else (8, 1024)
    share = training.compare(training.llama(768, 12, 2048, 32768, length), batch)
    target("Share of transformers' training throughput", share, 1)
    runs = 2 if ON_CPU else 32
    gain = training.compare(training.llama(128, 4, 512, 2048, 64), 16, runs)
    target(f"{runs} small runs in one step, times as fast as transformers' one at a time", gain, 10)


PARTS = {
    "sweep": partial(beside_hooks, ablation),
    "patching": partial(beside_hooks, patching),
    "experts": experts.main,
    "training": train,
}

if __name__ == "__main__":
    print(f"JAX is on {jax.devices()[0].device_kind} and PyTorch on {TORCH_DEVICE}, both in full float32.")
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
