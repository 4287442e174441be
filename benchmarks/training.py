"""A training step against the same model's in transformers, with PyTorch's AdamW, in float32."""

from typing import Any

import jax
import numpy as np
import torch
from flax import nnx

from headwise.experiments.runs.allocator import keep_freed_memory
from headwise.experiments.training.settings import TrainingSettings
from headwise.experiments.training.step import first_state, language_step
from headwise.models import Decoder, ModelConfig, count_parameters
from headwise.models.decoder import parameter_values

from .measure import describe_machine, target
from .peers import TORCH_DEVICE, best_seconds, in_transformers, to_numpy

STEPS, RATE = 5, 1e-4


def llama(width: int, layers: int, ffn_width: int, vocab_size: int, length: int) -> ModelConfig:
    heads = max(width // 64, 4)
    sizes = {"heads": heads, "kv_heads": heads, "head_size": width // heads, "ffn_width": ffn_width}
    return ModelConfig(
        vocab_size=vocab_size, context=length, width=width, layers=layers, **sizes, tied_embeddings=True
    )


def compare(config: ModelConfig, batch: int, runs: int | None = None) -> float:
    """Prints both throughputs, and returns their ratio. headwise may train several `runs` in one step."""
    model, settings = Decoder(config, rngs=nnx.Rngs(0)), TrainingSettings(batch=batch)
    peer = in_transformers(model).train()
    tokens = np.random.default_rng(0).integers(
        config.vocab_size, size=(1, batch, config.context), dtype=np.int32
    )
    state, inputs = first_state(parameter_values(model), settings), (tokens, np.float32(RATE))
    step = language_step(config, settings, 0, together=bool(runs))
    if runs:
        state, inputs = jax.tree.map(lambda each: jax.numpy.stack([each] * runs), (state, inputs))
    groups = [
        {
            "params": [each for each in peer.parameters() if (each.ndim > 1) == decays],
            "weight_decay": 0.1 * decays,
        }
        for decays in (True, False)
    ]
    optimiser = torch.optim.AdamW(groups, RATE, betas=(0.9, 0.95), fused=True)
    targets = torch.tensor(tokens[0], dtype=torch.long, device=TORCH_DEVICE)
    shifted = torch.nn.functional.pad(targets[:, :-1], (1, 0))

    def ours() -> Any:
        nonlocal state
        for _ in range(STEPS):
            state, figures = step(state, *inputs)
        return jax.device_get(figures)[..., 0]

    def theirs() -> Any:
        for _ in range(STEPS):
            optimiser.zero_grad()
            loss = torch.nn.functional.cross_entropy(
                peer(shifted, use_cache=False).logits.flatten(0, 1), targets.flatten()
            )
            loss.backward()
            torch.nn.utils.clip_grad_norm_(peer.parameters(), settings.clip)
            optimiser.step()
        return loss / np.log(2)

    np.testing.assert_allclose(ours(), to_numpy(theirs()), atol=1e-3, err_msg=f"the loss at step {STEPS}")
    seconds = best_seconds({"headwise": ours, "transformers": theirs}, rounds=5)
    seconds["headwise"] /= runs or 1
    rates = ", ".join(f"{name} {STEPS * tokens.size / best:,.0f}" for name, best in seconds.items())
    print(f"{count_parameters(config):,} parameters: the losses agree; tokens per second: {rates}")
    return seconds["transformers"] / seconds["headwise"]


def main() -> None:
    keep_freed_memory()
    print(describe_machine("jax", "torch", "transformers"))
    target("Share of transformers' throughput at 1M", compare(llama(128, 4, 512, 2048, 64), 16), 0.7)
    target("Share of transformers' throughput at 5M", compare(llama(256, 4, 1024, 4096, 64), 16), 0.85)


if __name__ == "__main__":
    main()
