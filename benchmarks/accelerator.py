"""The sweep, the MoE block and training beside PyTorch on the same device, on random weights."""

import sys
from functools import partial
from typing import Any

import jax
import numpy as np
import torch
from flax import nnx

from headwise.metrics import ablation_sweep, each_unit_and_all
from headwise.models import Decoder
from headwise.weights.translation import read_config

from . import experts, training
from .measure import target
from .peers import TORCH_DEVICE, best_seconds, in_transformers
from .sweep_workers import LAYERS, LENGTH, hook_loop


def sweep() -> None:
    """The sweep workload, on GPT-2's architecture."""
    model = Decoder(read_config({"model_type": "gpt2"}), rngs=nnx.Rngs(0))
    peer, texts = in_transformers(model), np.random.default_rng(0).integers(1, 50_000, (8, LENGTH))

    def logits(tokens: Any, layer: int, keep: Any) -> Any:
        projection = peer.transformer.h[layer].attn.c_proj
        with projection.register_forward_pre_hook(lambda _, inputs: inputs[0] * keep.repeat_interleave(64)):
            return peer(tokens, use_cache=False).logits

    ours = partial(
        ablation_sweep,
        model,
        texts.tolist(),
        each_unit_and_all(model.config, "head"),
        layers=range(LAYERS),
        bos=0,
    )
    theirs = hook_loop(torch.tensor(np.pad(texts, ((0, 0), (1, 0))), device=TORCH_DEVICE), logits)
    for own, other, tolerance in zip(ours(), theirs(), (1e-4, 1e-3), strict=False):
        np.testing.assert_allclose(own, other, atol=tolerance, rtol=1e-3)
    seconds = best_seconds(
        {"headwise": ours, "a hook loop": theirs}, rounds=1 if TORCH_DEVICE == "cpu" else 5
    )
    print("The sweeps agree: " + ", ".join(f"{name} {best:.3f} s" for name, best in seconds.items()))
    target("Times as fast as a hook loop", seconds["a hook loop"] / seconds["headwise"], 10)


def train() -> None:
    batch, length = (1, 64) if TORCH_DEVICE == "cpu" else (8, 1024)
    target(
        "Share of transformers' training throughput",
        training.compare(training.llama(768, 12, 2048, 32768, length), batch),
        1,
    )


PARTS = {"sweep": sweep, "experts": experts.main, "training": train}

if __name__ == "__main__":
    print(f"JAX is on {jax.devices()[0].device_kind} and PyTorch on {TORCH_DEVICE}, both in full float32.")
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
