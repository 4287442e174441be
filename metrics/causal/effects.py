"""The effect of any interventions on a model's predictions, by a built-in metric or the user's own."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ...models.decoder import Decoder, check_tokens
from ...models.devices.backend import matmul_precision
from ...models.ends import Unembed
from ...models.errors import HeadwiseError
from ..engine.batching import Progress
from ..engine.edits import at_slots
from ..engine.interventions import Variant, as_numbers, position_mask
from ..engine.packing import Pack, Packing, Tokens, stacked
from ..engine.passes import check_texts
from ..engine.planning import Reduce, Reducer
from ..engine.replacements import Setting
from ..engine.sweep import run_sweep
from ..engine.variants import Variants
from ..engine.vocabulary import compare, summarise

# Of the intact logits, a variant's logits, both at one position, and the data of their text.
LogitMetric = Callable[[Float[Array, " vocab"], Float[Array, " vocab"], dict[str, Array]], Float[Array, ""]]

_DIVERGENCES = ("kl", "loss")
# Each with the token ids that it needs of `data`.
_ANSWER_METRICS: dict[str, tuple[tuple[str, ...], LogitMetric]] = {
    "log-prob": (
        ("answer",),
        lambda _, logits, data: jax.nn.log_softmax(logits)[data["answer"]] / jnp.log(2),
    ),
    "logit-diff": (("answer", "foil"), lambda _, logits, data: logits[data["answer"]] - logits[data["foil"]]),
}
_LOGITS_AT_ONCE = 2**26


def intervention_sweep(
    model: Decoder,
    texts: Sequence[Tokens],
    variants: Iterable[Variant],
    *,
    bos: int | None,
    metric: str | LogitMetric = "kl",
    data: Mapping[str, Any] | None = None,
    at: int | Sequence[int] | None = None,
    seed: int = 0,
    progress: Progress | None = None,
) -> np.ndarray:
    """Runs each variant on each text, and returns the metric as [text, variant, position].

    `texts` are token ids of any lengths, without BOS; `bos` is the id to put in front, or None. A variant
    is an `Intervention`, or a list of them to make together; an empty list is the intact model. Positions
    count the model's input, BOS included, and hold NaN where a text has ended. `at` measures only at one
    position, such as -1, or at one for each text, and gives [text, variant].

    `metric` is "kl", from the intact distribution; "loss", the rise in the next token's surprisal;
    "log-prob", of `data["answer"]`, all three in bits; or "logit-diff", that answer's logit minus that of
    `data["foil"]`. It may also be a JAX function `metric(intact, changed, data)`, which turns two vectors of
    logits at one position into a number. Each entry of `data` has a row for each text, and the metric sees
    its own text's. `seed` decides which texts "resample" takes its values from.
    """
    check_texts(model, texts, bos)
    # Each text has its own BOS, so that it can be changed in one text and not in the next.
    inputs = [np.asarray(text) if bos is None else np.r_[bos, text] for text in texts]
    setting = Setting(model, Packing(inputs, None), bos, seed)
    reducer, measure = _reducer(model, metric, _checked_data({} if data is None else data, len(texts)))
    checked = Variants(variants, setting)
    last = setting.lengths - 1
    if at is None:
        results = _at_every_position(checked, reducer, progress)[measure]
        if metric == "loss":
            results[np.arange(len(texts)), :, last] = np.nan  # no token follows
        return results
    read = as_numbers(at, "`at`")
    if read.shape not in ((), (len(texts),)):
        raise HeadwiseError(f"`at` must be one position, or one for each of the {len(texts)} texts")
    positions = position_mask(np.broadcast_to(read, len(texts))[:, None], setting.lengths.tolist()).argmax(1)
    results = run_sweep(checked, reducer, at=positions, progress=progress)[measure, ..., 0]
    if metric == "loss":
        if (positions == last).all():
            raise HeadwiseError(
                "no token follows the last position, so it has no loss; at=-2 scores the last token"
            )
        results[positions == last] = np.nan
    return results


def _at_every_position(variants: Variants, reducer: Reducer, progress: Progress | None) -> np.ndarray:
    """Before a variant's first change, the metric is that of the intact model."""
    count = len(variants.changes)
    if not any(use.some_positions for use in variants.sites.values()):
        return run_sweep(variants, reducer, progress=progress)
    variants.changes.append([])
    results = run_sweep(variants, reducer, progress=progress)
    for variant in range(count):
        before = np.arange(results.shape[-1]) < variants.first_positions(variant)[:, None]
        np.copyto(results[:, :, variant], results[:, :, count], where=before)
    return results[:, :, :count]


def _checked_data(data: Mapping[str, Any], texts: int) -> dict[str, np.ndarray]:
    if not hasattr(data, "items"):
        raise HeadwiseError("`data` must be a dict, such as {'answer': [one token id for each text]}")
    arrays = {name: as_numbers(values, f"data[{name!r}]") for name, values in data.items()}
    for name, array in arrays.items():
        if array.shape[:1] != (texts,):
            raise HeadwiseError(
                f"data[{name!r}] needs a row for each of the {texts} texts, not shape {array.shape}"
            )
    return arrays


def _reducer(model: Decoder, metric: str | LogitMetric, data: dict[str, np.ndarray]) -> tuple[Reducer, int]:
    """What computes `metric`, and which of its measures that is."""
    if callable(metric):
        return _of_logits(model, metric, data), 0
    if metric in _DIVERGENCES:

        def start(final: Array, packs: Sequence[Pack], read: np.ndarray) -> Reduce:
            following = np.take_along_axis(np.roll(stacked(packs, "tokens"), -1, axis=1), read, axis=1)
            return partial(compare, summarise(final, model.unembed), model.unembed, following, None)

        return Reducer(start, measures=2, finite=True), _DIVERGENCES.index(metric)
    if not isinstance(metric, str) or metric not in _ANSWER_METRICS:
        names = ", ".join([*_DIVERGENCES, *_ANSWER_METRICS])
        raise HeadwiseError(f"unknown metric {metric!r}; choose from {names}, or give a function")
    needs, function = _ANSWER_METRICS[metric]
    for name in needs:
        if name not in data or check_tokens(data[name], model.config).ndim != 1:
            raise HeadwiseError(f"the metric {metric} needs data[{name!r}], with one token id for each text")
    return Reducer(partial(_start_of_logits, _reduce_built_in, model, function, data), 1, finite=True), 0


def _of_logits(model: Decoder, metric: LogitMetric, data: dict[str, np.ndarray]) -> Reducer:
    # Compiled anew for each sweep: the values that `metric` closes over may have changed since the last.
    reduce = jax.jit(lambda *arguments: _reduce(*arguments), static_argnums=0)
    return Reducer(
        partial(_start_of_logits, reduce, model, lambda *each: metric(*each), data), 1, finite=False
    )


def _start_of_logits(
    reduce: Callable[..., Array],
    model: Decoder,
    metric: LogitMetric,
    data: dict[str, np.ndarray],
    final: Array,
    packs: Sequence[Pack],
    read: np.ndarray,
) -> Reduce:
    texts = np.take_along_axis(stacked(packs, "texts"), read, axis=1)
    intact = _logits(model.unembed, final)
    return partial(reduce, metric, model.unembed, intact, *jax.device_put((texts, data)))


_logits = jax.jit(Unembed.logits)


def _reduce(
    metric: LogitMetric,
    unembed: Unembed,
    intact: Array,
    texts: Array,
    data: Any,
    final: Array,
    slots: Array | None,
) -> Array:
    """Applies `metric` at each slot of each row, to as many slots at once as have room for their logits."""
    shape = (len(intact), len(final) // len(intact), final.shape[1])
    places = jnp.broadcast_to(at_slots(jnp.arange(texts.size).reshape(texts.shape), slots), shape)

    def at_one_slot(arguments: tuple[Array, Array]) -> Array:
        state, place = arguments
        of_text = {name: values[texts.ravel()[place]] for name, values in data.items()}
        value = metric(intact.reshape(texts.size, -1)[place], unembed.logits(state), of_text)
        if value is None or isinstance(value, tuple | list | dict) or jnp.shape(value) != ():
            raise HeadwiseError(
                f"a metric must return one number for its two vectors of logits, not {value!r:.60}"
            )
        return jnp.asarray(value, state.dtype)

    with jax.default_matmul_precision(matmul_precision()):
        states, at_once = final.reshape(places.size, -1), max(_LOGITS_AT_ONCE // intact.shape[-1], 1)
        return jax.lax.map(at_one_slot, (states, places.ravel()), batch_size=at_once).reshape(shape)[:, None]


_reduce_built_in = jax.jit(_reduce, static_argnums=0)
