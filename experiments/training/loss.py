"""The loss on next tokens or on labels, the two that keep a router healthy, and the KL from a teacher."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ...metrics.engine.passes import run_block, run_layers
from ...models.config import Experts
from ...models.decoder import Decoder
from ...models.devices.backend import Kernels, backend
from ...models.devices.chunks import in_blocks, joined, recomputed
from ...models.devices.placement import shards
from ...models.ends import Unembed
from ...models.ffn.routing import log_scores
from ...models.layout import Layout

_LOGITS_IN_A_CHUNK = 2**25


class Labelled(NamedTuple):
    """Sequences that have labels at some places, where alone logits are formed."""

    inputs: Int[Any, "*batch position"]  # BOS first
    places: Int[Any, "*batch label"]
    labels: Int[Any, "*batch label"]  # below 0 in the room that a sequence has left over


def at_labels(
    inputs: Int[np.ndarray, "*batch position"], labels: Int[np.ndarray, "*batch position"]
) -> Labelled:
    """The room for a sequence's labels is a power of 2, so that few shapes are compiled."""
    most = int((labels >= 0).sum(-1).max(initial=1))
    places = np.argsort(labels < 0, axis=-1, kind="stable")[..., : 1 << (most - 1).bit_length()]
    return Labelled(
        *(each.astype(np.int32) for each in (inputs, places, np.take_along_axis(labels, places, -1)))
    )


class Pass(NamedTuple):
    nats: Float[Array, "batch position"]  # of a `Labelled` batch, these are by label and not by position
    guesses: Int[Array, "batch position"]
    balance: Float[Array, ""]  # both are means over the layers with experts, or 0
    z: Float[Array, ""]
    load: Float[Array, "sparse_layer expert"]
    divergence: Float[Array, "batch position"] | None = None  # from a teacher, in nats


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
    teacher: Float[Array, "token vocab"], student: Float[Array, "token vocab"]
) -> Float[Array, " token"]:
    """Returns KL(teacher ‖ student) in nats, from their logits."""
    wanted = jax.nn.log_softmax(teacher)
    return jnp.sum(jnp.exp(wanted) * (wanted - jax.nn.log_softmax(student)), axis=-1)


def logit_rows(vocab_size: int, tokens: int) -> int:
    """For how many of a device's `tokens` the logits exist at once. In chunks, they are computed twice."""
    chunk = max(_LOGITS_IN_A_CHUNK // vocab_size, backend().attention_block)
    return tokens if tokens <= 4 * chunk else chunk


def _predictions(unembeds: list[Unembed], finals: list[Array], tokens: Array) -> list[Array]:
    """Each token's loss and the guess at it, by the first model; and the KL from any second one."""
    logits = [unembed.logits(final) for unembed, final in zip(unembeds, finals, strict=True)]
    # From the embedding and not the logits, so that the gradient scatters nothing as wide as the vocabulary.
    nats = jax.nn.logsumexp(logits[0], axis=-1) - unembeds[0].logit_of(finals[0], tokens)
    return [nats, logits[0].argmax(-1), *(teacher_divergence(each, logits[0]) for each in logits[1:])]


def _in_chunks(models: list[Decoder], finals: list[Array], tokens: Array) -> list[Array]:
    """`_predictions`, for a few positions at a time if their logits are large."""
    length, rows = tokens.shape[1], len(tokens) // shards(models[0].unembedding, "batch")
    most = max(logit_rows(models[0].config.vocab_size, rows * length) // rows, 1)

    def of_chunk(chunk: tuple[list[Array], Array]) -> list[Array]:
        flat = jax.tree.map(lambda each: each.reshape(-1, *each.shape[2:]), chunk)
        values = _predictions([model.unembed for model in models], *flat)
        return [each.reshape(chunk[1].shape) for each in values]

    if most >= length:
        return of_chunk((finals, tokens))
    chunks = jax.tree.map(partial(in_blocks, most=most), (finals, tokens))
    return [joined(each, length) for each in jax.lax.map(recomputed(of_chunk), chunks)]


def _rematerialised(run: Callable[..., Any], always: Bool[Array, ""]) -> Callable[..., Any]:
    """`run`, whose gradient computes its intermediates again. `always` is true, unknown to the compiler.

    On a CPU, XLA would compute every layer again before any gradient, and so save nothing. It cannot take
    that work out of a branch, which waits for the gradient of its result.
    """
    run = jax.checkpoint(run)  # pyright: ignore[reportPrivateImportUsage]

    def zeros(*arguments: Any) -> Any:
        return jax.tree.map(jnp.zeros_like, jax.eval_shape(run, *arguments))

    return partial(jax.lax.cond, always, run, zeros) if backend().is_cpu else run


def next_token_pass(
    model: Decoder,
    batch: Int[Array, "batch position"] | Labelled,
    bos: int,
    *,
    teacher: Decoder | None = None,
    rematerialise: bool = False,
    counted: Array | None = None,
    kernels: Kernels | None = None,
) -> Pass:
    """Predicts every token of the batch, the first from BOS; or else its labels.

    If the batch was filled up, `counted` is the number of real rows, which alone enter the routers' figures.
    """
    count = len(batch.inputs if isinstance(batch, Labelled) else batch)
    # Rows that only fill up the mesh's data axis count towards nothing.
    filling = (0, -count % shards(model.unembedding, "batch")), (0, 0)
    batch = jax.tree.map(lambda each: jnp.pad(each, filling), batch)
    if isinstance(batch, Labelled):
        inputs, targets = batch.inputs, jnp.maximum(batch.labels, 0)
    else:
        inputs, targets = jnp.pad(batch[:, :-1], ((0, 0), (1, 0)), constant_values=bos), batch
    layout = Layout.of_length(inputs.shape[1])
    mask = jnp.broadcast_to(
        jnp.arange(len(inputs))[:, None] < (count if counted is None else counted), inputs.shape
    )
    run = partial(run_block, capture=("router_logits", "experts"), kernels=kernels)
    run = _rematerialised(run, always=targets.min() >= 0) if rematerialise else run
    models = [model] if teacher is None else [model, teacher]
    passes = [list(run_layers(each, inputs, lambda _, stage, x: run(stage, x, layout))) for each in models]
    routers = [
        router_losses(seen["router_logits"], seen["experts"], mask, experts)
        for *_, seen in passes[0]
        if seen and (experts := model.config.experts)
    ]
    balance, z, load = map(
        jnp.stack, zip(*routers or [(jnp.zeros(()), jnp.zeros(()), jnp.zeros(0))], strict=True)
    )
    finals = [layers[-1][1] for layers in passes]
    if isinstance(batch, Labelled):
        finals = [jnp.take_along_axis(each, batch.places[..., None], axis=1) for each in finals]
    nats, guesses, *divergence = (each[:count] for each in _in_chunks(models, finals, targets))
    return Pass(nats, guesses, balance.mean(), z.mean(), load, *divergence)
