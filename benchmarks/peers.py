"""For benchmarks that run JAX and PyTorch side by side in one process."""

import tempfile
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
import torch
from transformers import AutoModelForCausalLM

from headwise.models import Decoder
from headwise.weights import save_model

from .measure import timed

# PyTorch has no TPU device of its own, so there it runs on the host.
TORCH_DEVICE = "cuda" if jax.default_backend() == "gpu" else "cpu"
torch.set_float32_matmul_precision("highest")


def in_transformers(model: Decoder) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        peer = AutoModelForCausalLM.from_pretrained(save_model(model, folder, format="safetensors"))
        return peer.eval().to(TORCH_DEVICE)


def to_numpy(value: Any) -> np.ndarray:
    return value.detach().cpu().numpy() if isinstance(value, torch.Tensor) else np.asarray(value)


def best_seconds(ways: Mapping[str, Callable[[], Any]], rounds: int = 7) -> dict[str, float]:
    """The ways take turns, so that they meet the same noise."""
    seconds = dict.fromkeys(ways, float("inf"))
    for _ in range(rounds):
        for name, way in ways.items():
            time.sleep(0.3)  # lets the other library's threads stop spinning
            seconds[name] = min(seconds[name], timed(lambda way=way: to_numpy(way())))
    return seconds
