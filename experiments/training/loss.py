"""The next-token loss, the two losses that keep a router healthy, and the divergence from a teacher."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ...metrics.engine.passes import run_block, run_layers
from ...models.config import Experts
from ...models.decoder import Decoder
from ...models.devices.backend import Kernels
from ...models.devices.placement import shards
from ...models.ffn.routing import log_scores
from ...models.layout import Layout


class Pass(NamedTuple):
    nats: Float[Array, "batch position"]
    guesses: Int[Array, "batch position"]
    balance: Float[Array, ""]  # both are means over the layers with experts, or 0
    z: Float[Array, ""]
    load: Float[Array, "sparse_layer expert"]
    logits: Float[Array, "batch position vocab"]


def router_losses(
    logits: Float[Array, "batch position expert"],
    chosen: Int[Array, "batch position k"],
    mask: Bool[Array, "#batch position"],
    settings: Experts,
) -> tuple[Array, Array, Array]:
    """The Switch Transformer's balance loss, which is 1 for an even load; ST-MoE's z loss; and the load."""
    count = logits.shape[-1]
    weight = jnp.broadcast_to(mask, logits.shape[:2])[..., None]
    weight = weight / weight.sum()
    load = jnp.zeros(count).at[chosen].add(weight / chosen.shape[-1])
    balance = count * jnp.sum(load * (weight * jax.nn.softmax(log_scores(logits, settings))).sum((0, 1)))
    return balance, jnp.sum(weight * jax.nn.logsumexp(logits, axis=-1, keepdims=True) ** 2), load


def teacher_divergence(
    teacher: Float[Array, "batch position vocab"], student: Float[Array, "batch position vocab"]
) -> Float[Array, "batch position"]:
    """Returns KL(teacher ‖ student) in nats, from their logits."""
    wanted = jax.nn.log_softmax(teacher)
    return jnp.sum(jnp.exp(wanted) * (wanted - jax.nn.log_softmax(student)), axis=-1)


def next_token_pass(
    model: Decoder,
    tokens: Int[Array, "batch position"],
    bos: int,
    *,
    rematerialise: bool = False,
    counted: Array | None = None,
    kernels: Kernels | None = None,
) -> Pass:
    """Predicts every one of `tokens`, the first from BOS.

    If the batch was filled up, `counted` is the number of real rows, which alone enter the routers' figures.
    """
    count, layout = len(tokens), Layout.from_mask(jnp.ones((1, tokens.shape[1]), bool))
    # Rows that only fill up the mesh's data axis count towards nothing.
    tokens = jnp.pad(tokens, ((0, -count % shards(model.unembedding, "batch")), (0, 0)))
    mask = jnp.broadcast_to(
        jnp.arange(len(tokens))[:, None] < (count if counted is None else counted), tokens.shape
    )
    run = partial(run_block, capture=("router_logits", "experts"), kernels=kernels)
    run = jax.checkpoint(run) if rematerialise else run  # pyright: ignore[reportPrivateImportUsage]
    inputs = jnp.pad(tokens[:, :-1], ((0, 0), (1, 0)), constant_values=bos)
    layers = list(run_layers(model, inputs, lambda _, stage, x: run(stage, x, layout)))
    routers = [
        router_losses(seen["router_logits"], seen["experts"], mask, experts)
        for *_, seen in layers
        if seen and (experts := model.config.experts)
    ]
    final = layers[-1][1].reshape(tokens.size, -1)
    logits = model.unembed.logits(final)
    # From the embedding and not the logits, so that the gradient scatters nothing as wide as the vocabulary.
    target = model.unembed.logit_of(final, tokens.ravel())
    nats = (jax.nn.logsumexp(logits, axis=-1) - target).reshape(tokens.shape)
    balance, z, load = map(
        jnp.stack, zip(*routers or [(jnp.zeros(()), jnp.zeros(()), jnp.zeros(0))], strict=True)
    )
    guesses, logits = logits.argmax(-1).reshape(tokens.shape), logits.reshape(*tokens.shape, -1)
    return Pass(nats[:count], guesses[:count], balance.mean(), z.mean(), load, logits[:count])
