"""One MoE block on random weights: width 1024, 64 experts of width 512, top 8, 2,048 tokens."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np
import torch
from flax import nnx
from transformers import OlmoeConfig
from transformers.models.olmoe.modeling_olmoe import OlmoeSparseMoeBlock

from headwise.experiments.runs.allocator import keep_freed_memory
from headwise.models import Decoder, Experts, ModelConfig
from headwise.models.devices.backend import backend, with_kernels
from headwise.models.ffn.experts import MixtureOfExperts
from headwise.models.sites import untapped

from .measure import describe_machine, target
from .peers import TORCH_DEVICE, best_seconds, to_numpy

WIDTH, EXPERTS, HIDDEN, TOP_K, TOKENS = 1024, 64, 512, 8, 2048


@partial(jax.jit, static_argnums=2)
def sparse(ffn: MixtureOfExperts, x: jax.Array, kernel: str) -> jax.Array:
    return with_kernels(ffn, replace(backend().fast_kernels, experts=kernel))(x[None], untapped)[0]


@jax.jit
@jax.default_matmul_precision("highest")
def all_experts(ffn: MixtureOfExperts, x: jax.Array) -> jax.Array:
    probs = jax.nn.softmax(ffn.router(x))
    shares = jax.numpy.where(probs >= jax.lax.top_k(probs, TOP_K)[0][:, -1:], probs, 0)

    def add(total: jax.Array, expert: tuple[jax.Array, ...]) -> tuple[jax.Array, None]:
        gate, up, down, share = expert
        return total + share[:, None] * ((jax.nn.silu(x @ gate.T) * (x @ up.T)) @ down.T), None

    weights = (ffn.experts.gate[...], ffn.experts.up[...], ffn.experts.down[...])
    return jax.lax.scan(add, 0 * x, (*weights, shares.T))[0]


def in_transformers(ffn: MixtureOfExperts, implementation: str) -> OlmoeSparseMoeBlock:
    config = OlmoeConfig(
        hidden_size=WIDTH, intermediate_size=HIDDEN, num_experts=EXPERTS, num_experts_per_tok=TOP_K
    )
    config._experts_implementation = implementation
    block = OlmoeSparseMoeBlock(config)
    weights = {
        "gate.weight": ffn.router.weight[...],
        "experts.gate_up_proj": np.concatenate([ffn.experts.gate[...], ffn.experts.up[...]], axis=1),
        "experts.down_proj": ffn.experts.down[...],
    }
    block.load_state_dict({name: torch.tensor(np.asarray(value)) for name, value in weights.items()})
    return block.eval().requires_grad_(False).to(TORCH_DEVICE)


def main() -> None:
    keep_freed_memory()
    print(describe_machine("jax", "torch", "transformers"))
    sizes = {
        "vocab_size": 1,
        "context": 1,
        "layers": 1,
        "heads": 1,
        "kv_heads": 1,
        "head_size": 2,
        "ffn_width": 1,
    }
    config = ModelConfig(**sizes, width=WIDTH, experts=Experts(count=EXPERTS, top_k=TOP_K, width=HIDDEN))
    ffn = Decoder(config, rngs=nnx.Rngs(0)).blocks[0].ffn
    x = jax.device_put(np.random.default_rng(0).standard_normal((TOKENS, WIDTH), np.float32))
    usual = backend().fast_kernels.experts
    ways = {"headwise": partial(sparse, ffn, x, usual), "all experts": partial(all_experts, ffn, x)}
    if not backend().is_cpu:  # to show whether the backend's kernel is the right one
        others = [kernel for kernel in ("loop", "tiled", "grouped") if kernel != usual]
        ways |= {f"headwise, {kernel}": partial(sparse, ffn, x, kernel) for kernel in others}
    for implementation in ("eager", "grouped_mm"):
        ways[f"transformers, {implementation}"] = partial(
            in_transformers(ffn, implementation), torch.tensor(np.asarray(x)[None], device=TORCH_DEVICE)
        )

    ours = np.asarray(ways["headwise"]())
    for name, way in ways.items():
        np.testing.assert_allclose(to_numpy(way()).reshape(ours.shape), ours, atol=1e-5, err_msg=name)
    seconds = best_seconds(ways)
    print("The answers agree.")
    for name, best in seconds.items():
        print(f"{name:<28}{best:>8.4f} s")
    target("Times as fast as all experts", seconds["all experts"] / seconds["headwise"], 4)
    peer = min(best for name, best in seconds.items() if name.startswith("transformers"))
    target("Times as fast as transformers' faster way", peer / seconds["headwise"], 1)


if __name__ == "__main__":
    main()
