"""A training step against the same model's in transformers, with PyTorch's AdamW, in float32."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
import torch
from flax import nnx

from headwise.experiments.runs.allocator import keep_freed_memory
from headwise.experiments.training.data.labelled_tasks import MQAR
from headwise.experiments.training.loss import at_labels
from headwise.experiments.training.settings import DataSettings, TrainingSettings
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


def compare(config: ModelConfig, batch: int, runs: int | None = None, pairs: int | None = None) -> float:
    """Prints both throughputs, and returns their ratio. headwise may train several `runs` in one step.

    With `pairs` the task is MQAR, and otherwise the next of random tokens.
    """
    model, settings = Decoder(config, rngs=nnx.Rngs(0)), TrainingSettings(batch=batch)
    peer = in_transformers(model).train()
    tokens = np.random.default_rng(0).integers(
        config.vocab_size, size=(1, batch, config.context), dtype=np.int32
    )
    given, read, wanted = tokens, np.pad(tokens[0, :, :-1], ((0, 0), (1, 0))), tokens[0]
    if pairs:
        sizes = {"vocab_size": config.vocab_size, "length": config.context, "pairs": pairs}
        read, wanted = MQAR(DataSettings(task="mqar", **sizes)).training_batch(0, 0, batch)
        given = at_labels(read[None], wanted[None])
    state, inputs = first_state(parameter_values(model), settings), (given, np.float32(RATE))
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
    shifted, targets = (torch.tensor(each, dtype=torch.long, device=TORCH_DEVICE) for each in (read, wanted))

    def ours() -> Any:
        nonlocal state
        for _ in range(STEPS):
            state, figures = step(state, *inputs)
        return jax.device_get(figures)[..., 0]

    def all_logits() -> Any:
        logits = peer(shifted, use_cache=False).logits
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=-1)

    def logits_at_labels() -> Any:
        final = peer.model(shifted, use_cache=False).last_hidden_state[targets >= 0]
        return torch.nn.functional.cross_entropy(peer.lm_head(final), targets[targets >= 0])

    def theirs(objective: Callable[[], Any] = all_logits) -> Any:
        for _ in range(STEPS):
            optimiser.zero_grad()
            loss = objective()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(peer.parameters(), settings.clip)
            optimiser.step()
        return loss / np.log(2)

    np.testing.assert_allclose(ours(), to_numpy(theirs()), atol=1e-3, err_msg=f"the loss at step {STEPS}")
    ways = {"headwise": ours, "transformers": theirs}
    if pairs:
        ways["transformers, changed to form logits at the labels alone"] = partial(theirs, logits_at_labels)
    seconds = best_seconds(ways, rounds=5)
    seconds["headwise"] /= runs or 1
    rates = "; ".join(f"{name} {STEPS * tokens.size / best:,.0f}" for name, best in seconds.items())
    print(f"{count_parameters(config):,} parameters: the losses agree; tokens per second: {rates}")
    return seconds["transformers"] / seconds["headwise"]


def main() -> None:
    keep_freed_memory()
    print(describe_machine("jax", "torch", "transformers"))
    target("Share of transformers' throughput at 1M", compare(llama(128, 4, 512, 2048, 64), 16), 0.7)
    target("Share of transformers' throughput at 5M", compare(llama(256, 4, 1024, 4096, 64), 16), 0.85)
    for length, pairs in ((64, 4), (64, 16), (256, 16)):
        speed = compare(llama(128, 2, 512, 8192, length), 2048 // length, pairs=pairs)
        target(f"Times transformers' throughput on MQAR with {pairs} pairs in {length} tokens", speed, 2)


if __name__ == "__main__":
    main()
