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
from ..engine.interventions import Variant, as_numbers, checked_data, position_mask
from ..engine.packing import Pack, Tokens, stacked
from ..engine.planning import Reduce, Reducer, Sweep
from ..engine.replacements import Setting
from ..engine.scores import Scorer
from ..engine.stage import at_slots
from ..engine.sweep import run_sweep
from ..engine.variants import Variants
from ..engine.vocabulary import LOGITS_AT_ONCE, keeps_distributions

# Of the intact run's logits or final state, a variant's, both at one position, and the data of their text.
Metric = Callable[[Float[Array, " size"], Float[Array, " size"], dict[str, Array]], Float[Array, ""]]

# Each with the token ids that it needs of `data`.
_METRICS = {"kl": (), "loss": (), "log-prob": ("answer",), "logit-diff": ("answer", "foil")}


def intervention_sweep(
    model: Decoder,
    texts: Sequence[Tokens],
    variants: Iterable[Variant],
    *,
    bos: int | None,
    metric: str | Metric = "kl",
    data: Mapping[str, Any] | None = None,
    at: int | Sequence[int] | None = None,
    seed: int = 0,
    progress: Progress | None = None,
    reads: str = "logits",
) -> np.ndarray:
    """Runs each variant on each text, and returns the metric as [text, variant, position].

    `texts` are token ids of any lengths, without BOS; `bos` is the id to put in front, or None. A variant
    is an `Intervention`, or a list of them to make together; an empty list is the intact model. Positions
    count the model's input, BOS included, and hold NaN where a text has ended. `at` measures only at one
    position, such as -1, or at one for each text, and gives [text, variant].

    `metric` is "kl", from the intact distribution; "loss", the rise in the next token's surprisal;
    "log-prob", of `data["answer"]`, all three in bits; or "logit-diff", that answer's logit minus that of
    `data["foil"]`. It may also be a JAX function `metric(intact, changed, data)`, which turns two vectors of
    logits at one position into a number; or, if it `reads` "final", two final states. Each entry of `data`
    has a row for each text, and the metric sees its own text's. `seed` decides which texts "resample" takes
    its values from.
    """
    setting = Setting(model, texts, bos, seed, own_bos=True)
    if reads not in ("logits", "final"):
        raise HeadwiseError(f"a metric reads 'logits' or 'final', not {reads!r:.60}")
    arrays, measure = checked_data(data, len(texts), "text"), int(metric == "loss")
    reducer = _own(model, metric, arrays, reads) if callable(metric) else _built_in(model, metric, arrays)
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
    results = run_sweep(Sweep(checked, reducer, positions), progress=progress)[0][measure, ..., 0]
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
    if not variants.some_positions:
        return run_sweep(Sweep(variants, reducer), progress=progress)[0]
    variants.changes.append([])
    results = run_sweep(Sweep(variants, reducer), progress=progress)[0]
    for variant in range(count):
        before = np.arange(results.shape[-1]) < variants.first_positions(variant)[:, None]
        np.copyto(results[:, :, variant], results[:, :, count], where=before)
    return results[:, :, :count]


def _built_in(model: Decoder, metric: str, data: dict[str, np.ndarray]) -> Reducer:
    if not isinstance(metric, str) or metric not in _METRICS:
        raise HeadwiseError(
            f"unknown metric {metric!r}; choose from {', '.join(_METRICS)}, or give a function"
        )
    for name in (needs := _METRICS[metric]):
        if name not in data or check_tokens(data[name], model.config).ndim != 1:
            raise HeadwiseError(f"the metric {metric} needs data[{name!r}], with one token id for each text")

    def start(final: Array, packs: Sequence[Pack], read: np.ndarray) -> Reduce:
        following = np.roll(stacked(packs, "tokens"), -1, axis=1)
        by_slot = [data[name][stacked(packs, "texts")] for name in needs] or [following]
        tokens = (np.take_along_axis(each, read, axis=1) for each in by_slot)
        return Scorer.of(metric if needs else "kl", model.unembed, final, *tokens)

    return Reducer(start, measures=1 if needs else 2, finite=True)


_logits = jax.jit(Unembed.logits)


def _own(model: Decoder, metric: Metric, data: dict[str, np.ndarray], reads: str) -> Reducer:
    unembed = model.unembed if reads == "logits" else None

    def keeps_logits(intact: Array) -> bool:
        return keeps_distributions(intact.shape[1], model.config.vocab_size)

    # Compiled anew for each sweep: the values that `metric` closes over may have changed since the last.
    @jax.jit
    def reduce(
        unembed: Unembed | None, intact: Array, texts: Array, data: Any, final: Array, slots: Any
    ) -> Array:
        """Applies `metric` at each slot of each row, to as many at once as have room for their logits."""
        shape = (len(intact), len(final) // len(intact), final.shape[1])
        places = jnp.broadcast_to(at_slots(jnp.arange(texts.size).reshape(texts.shape), slots), shape)

        def at_one_slot(arguments: tuple[Array, Array]) -> Array:
            state, place = arguments
            of_text = {name: values[texts.ravel()[place]] for name, values in data.items()}
            changed = state if unembed is None else unembed.logits(state)
            before = intact.reshape(texts.size, -1)[place]
            if unembed is not None and not keeps_logits(intact):
                before = unembed.logits(before)
            value = metric(before, changed, of_text)
            if value is None or isinstance(value, tuple | list | dict) or jnp.shape(value) != ():
                given = "final states" if unembed is None else "vectors of logits"
                raise HeadwiseError(f"a metric must return one number for its two {given}, not {value!r:.60}")
            return jnp.asarray(value, state.dtype)

        states, at_once = final.reshape(places.size, -1), max(LOGITS_AT_ONCE // model.config.vocab_size, 1)
        with jax.default_matmul_precision(matmul_precision()):
            return jax.lax.map(at_one_slot, (states, places.ravel()), batch_size=at_once).reshape(shape)

    def start(final: Array, packs: Sequence[Pack], read: np.ndarray) -> Reduce:
        texts = np.take_along_axis(stacked(packs, "texts"), read, axis=1)
        intact = _logits(unembed, final) if unembed is not None and keeps_logits(final) else final
        return partial(reduce, unembed, intact, *jax.device_put((texts, data)))

    return Reducer(start, measures=1, finite=False)
