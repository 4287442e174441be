"""How fast an architecture trains, reads and writes on this device."""

import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax.sharding import Mesh
from jaxtyping import Array

from ...metrics.engine.batching import Progress
from ...models.budget import declared_budget
from ...models.cache import KVCache
from ...models.config import ModelConfig
from ...models.decoder import parameter_values, untrained, with_parameters
from ...models.devices.backend import backend
from ...models.layers import contract
from ...weights.files.hosts import on_first
from ..training.recipe import Recipe
from ..training.settings import TrainingSettings
from ..training.step import Values, arithmetic, first_state, language_step
from .scoring import PER_BYTE

_ROUNDS = 2
_SECONDS_A_ROUND = 0.05
_PASSES = 4  # the arms take turns, so that a slow spell of the machine does not fall on one alone
_BETTER = {"train_tokens_per_second": 1, "prefill_tokens_per_second": 1, "decode_ms_per_token": -1}


def _seconds(work: Callable[[], Any]) -> float:
    """The best of several rounds, after a call that compiles: whatever else a machine does only adds time."""
    jax.block_until_ready(work())

    def timed(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            jax.block_until_ready(work())
        return (time.perf_counter() - start) / calls

    once = timed(1)
    calls = on_first(lambda: math.ceil(_SECONDS_A_ROUND / once))
    return min(timed(calls) for _ in range(_ROUNDS))


def matmul_ceiling(settings: TrainingSettings) -> float:
    """FLOP/s of one large matmul on one device, in the arithmetic of training."""
    size = backend().ceiling_size
    matrix = jax.random.normal(jax.random.key(0), (size, size))
    with arithmetic(settings):
        return 2 * size**3 / _seconds(partial(jax.jit(partial(contract, "ri,oi->ro")), matrix, matrix))


@partial(jax.jit, static_argnames=("config", "slots"))
def _prefill(values: Values, tokens: Array, config: ModelConfig, slots: int) -> tuple[Array, KVCache | None]:
    model = with_parameters(config, values)
    cache = KVCache.empty(config, batch=len(tokens), slots=slots)
    output = model(tokens, positions=[-1], cache=cache, kernels=backend().fast_kernels)
    return output.logits[:, 0].argmax(-1), output.cache


@partial(jax.jit, static_argnames=("config", "count"))
def _decode(values: Values, token: Array, cache: KVCache, config: ModelConfig, count: int) -> Array:
    def step(_: int, carry: tuple[Array, Any]) -> tuple[Array, Any]:
        output = with_parameters(config, values)(
            carry[0][:, None], cache=carry[1], kernels=backend().fast_kernels
        )
        return output.logits[:, -1].argmax(-1), output.cache

    return jax.lax.fori_loop(0, count, step, (token, cache))[0]


def measure_speed(
    config: ModelConfig, settings: TrainingSettings, length: int, ceiling: float, mesh: Mesh | None
) -> dict[str, float]:
    """On untrained weights. Decoding is greedy, for one sequence, over the last tokens of `length`."""
    values = parameter_values(untrained(config, 0, mesh, over_data=settings.shard_state))
    shape = (settings.accumulate, settings.batch, length)
    tokens = np.random.default_rng(0).integers(config.vocab_size, size=shape, dtype=np.int32)
    prompts, count = jnp.asarray(tokens[0]), min(length // 2, 32)
    with arithmetic(settings):
        prefill = _seconds(partial(_prefill, values, prompts, config, length))
        token, cache = _prefill(values, prompts, config, length)
        # The first sequence, wound back to before its last tokens.
        cache = jax.tree.map(lambda each: each[:1] if each.ndim else each - count, cache)
        decode = _seconds(partial(_decode, values, token[:1], cache, config, count))
    state, step = first_state(values, settings), language_step(config, settings, config.bos_token or 0)

    def train() -> Array:
        nonlocal state
        state, figures = step(state, tokens, np.float32(0))
        return figures

    throughput = tokens.size / _seconds(train)
    return {
        "train_tokens_per_second": throughput,
        "share_of_ceiling": 3 * declared_budget(config, length).flops * throughput / ceiling,
        "prefill_tokens_per_second": prompts.size / prefill,
        "decode_ms_per_token": 1e3 * decode / count,
    }


def with_speeds(
    arms: pd.DataFrame, recipes: Sequence[Recipe], mesh: Mesh | None, progress: Progress
) -> pd.DataFrame:
    """Timed after all training, anew on each resumption, so that arms meet the same conditions."""
    ceiling = max(matmul_ceiling(recipes[0].settings) for _ in range(_PASSES)) * (mesh.size if mesh else 1)
    rows = []
    for recipe in [*recipes] * _PASSES:
        rows.append(measure_speed(recipe.config, recipe.settings, recipe.data.length, ceiling, mesh))
        progress(len(rows) / len(arms) / _PASSES)
    passes = pd.DataFrame(rows).groupby(np.arange(len(rows)) % len(arms))
    best = passes.max().assign(decode_ms_per_token=passes.decode_ms_per_token.min())
    arms = pd.concat([arms, best], axis=1).assign(
        ceiling_gflops=ceiling / 1e9, device=jax.devices()[0].device_kind
    )
    for speed, sign in _BETTER.items():
        arms[f"frontier_{speed.split('_')[0]}"] = on_frontier(
            arms[frontier_loss(arms)].to_numpy(), sign * arms[speed].to_numpy()
        )
    return arms


def frontier_loss(arms: pd.DataFrame) -> str:
    """Names the column to set against speed. On text it is per byte, which no tokenizer can flatter."""
    return PER_BYTE if PER_BYTE in arms and arms[PER_BYTE].notna().any() else "loss"


def on_frontier(loss: np.ndarray, speed: np.ndarray, slack: float = 1) -> np.ndarray:
    """True where no other arm is at least as good in both ways, and better in one.

    A speed counts as good as another if it reaches `slack` times that. A cost goes in as a negative speed.
    """
    as_good = (loss[:, None] <= loss) & (speed[:, None] >= speed * slack)
    return np.asarray(~(as_good & ~as_good.T).any(0))
