"""Hybrids against transformers: a forward pass at 2,048 tokens, and a training step. Weights are random."""

from typing import Any

import jax
import numpy as np
import torch
from flax import nnx

from headwise.experiments.runs.allocator import keep_freed_memory
from headwise.models import Decoder, ModelConfig, count_parameters
from headwise.models.devices.backend import backend
from headwise.weights.families.translation import read_config

from .measure import describe_machine, target
from .peers import TORCH_DEVICE, best_seconds, in_transformers, to_numpy
from .training import compare

TOKENS, TRAINING_TOKENS, BATCH = 2048, 256, 8


def hybrids(width: int, length: int) -> dict[str, ModelConfig]:
    """Three recurrent layers and one of attention, in the proportions of the published families."""
    common = {"vocab_size": 4096, "hidden_size": width, "num_hidden_layers": 4, "tie_word_embeddings": True}
    common |= {
        "max_position_embeddings": length,
        "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    }
    qwen = {"model_type": "qwen3_5_text", "intermediate_size": 7 * width // 2, "head_dim": width // 4}
    qwen |= {"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_key_heads": width // 64}
    qwen |= {"linear_num_value_heads": width // 64}
    granite = {
        "model_type": "granitemoehybrid",
        "shared_intermediate_size": 4 * width,
        "num_local_experts": 0,
    }
    granite |= {"num_attention_heads": width // 64, "num_key_value_heads": width // 256}
    granite |= {"mamba_n_heads": width // 32, "mamba_d_state": 128, "attention_multiplier": 1 / 64}
    return {"gated DeltaNet": read_config(common | qwen), "Mamba-2": read_config(common | granite)}


def forward(config: ModelConfig) -> float:
    """Prints both times, and returns their ratio. headwise has the kernels that its analyses use."""
    model = Decoder(config, rngs=nnx.Rngs(0))
    peer, tokens = (
        in_transformers(model),
        np.random.default_rng(0).integers(config.vocab_size, size=(1, TOKENS)),
    )
    call = jax.jit(lambda model, tokens: model(tokens, kernels=backend().fast_kernels).logits)

    def ours() -> Any:
        return call(model, tokens).block_until_ready()

    @torch.inference_mode()
    def theirs() -> Any:
        return peer(torch.tensor(tokens, device=TORCH_DEVICE), use_cache=False).logits

    np.testing.assert_allclose(ours(), to_numpy(theirs()), atol=1e-3)
    seconds = best_seconds({"headwise": ours, "transformers": theirs}, rounds=4)
    times = ", ".join(f"{name} {best:.2f}" for name, best in seconds.items())
    print(f"{count_parameters(config):,} parameters: the logits agree; seconds: {times}")
    return seconds["transformers"] / seconds["headwise"]


def main() -> None:
    keep_freed_memory()
    print(describe_machine("jax", "torch", "transformers"))
    for name, config in hybrids(1024, TOKENS).items():
        target(f"{name}, {TOKENS:,} tokens: times as fast as transformers", forward(config), 1)
    for name, config in hybrids(256, TRAINING_TOKENS).items():
        target(f"{name}, a training step: times as fast as transformers", compare(config, BATCH), 1)


if __name__ == "__main__":
    main()
