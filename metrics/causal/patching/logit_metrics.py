"""The metrics that read all logits after a prompt: those of sets of answers, `prob-diff`, and the user's."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ....models.devices.backend import matmul_precision
from ....models.ends import Unembed
from ....models.errors import HeadwiseError
from ....models.own_code import Own
from ...engine.vocabulary import LOGITS_AT_ONCE
from .pairs import Aligned, PairMetric

Logits = Float[Array, " vocab"]
SETS = ("answer", "foil")


def _logit_diff(logits: Logits, pair: dict[str, Array]) -> Array:
    return jax.nn.logsumexp(logits, where=pair["is_answer"]) - jax.nn.logsumexp(logits, where=pair["is_foil"])


def _prob_diff(logits: Logits, pair: dict[str, Array]) -> Array:
    return jnp.sum(jax.nn.softmax(logits) * (1 * pair["is_answer"] - pair["is_foil"]))


def _log_prob(logits: Logits, pair: dict[str, Array]) -> Array:
    return jax.nn.logsumexp(jax.nn.log_softmax(logits), where=pair["is_answer"]) / jnp.log(2)


_BUILT_IN = {"logit-diff": _logit_diff, "prob-diff": _prob_diff, "log-prob": _log_prob}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LogitScorer:
    """As the engine's `Scorer`, for one batch of pairs whose answers take one slot."""

    function: Callable[..., Any] = field(metadata={"static": True})
    unembed: Unembed
    data: dict[str, Any]  # with a row for each pair
    members: dict[str, Any]  # the ids in each of `SETS`, padded with one beyond the vocabulary

    def __call__(self, final: Float[Array, "row 1 embedding"]) -> Float[Array, "pair 1 variant 1"]:
        return self._by_row(self._score, final).reshape(len(self.members["answer"]), 1, -1, 1)

    def slope(self, final: Float[Array, "pair 1 embedding"]) -> Float[Array, "pair 1 embedding"]:
        return self._by_row(jax.grad(self._score), final)[:, None]

    def _score(self, state: Float[Array, " embedding"], number: Array) -> Array:
        logits = self.unembed.logits(state)
        pair = {name: jnp.asarray(values)[number] for name, values in self.data.items()}
        for name, ids in self.members.items():
            pair[f"is_{name}"] = jnp.zeros(len(logits), bool).at[ids[number]].set(True, mode="drop")
        with jax.default_matmul_precision(matmul_precision()):
            value = self.function(logits, pair)
        if value is None or isinstance(value, tuple | list | dict | str) or jnp.shape(value) != ():
            raise HeadwiseError(f"a metric must return one number for a pair's logits, not {value!r:.60}")
        return jnp.asarray(value, state.dtype)

    def _by_row(self, compute: Callable[[Array, Array], Array], final: Array) -> Array:
        numbers = jnp.arange(len(final)) // (len(final) // len(self.members["answer"]))
        at_once = max(LOGITS_AT_ONCE // len(self.unembed.weights), 1)
        return jax.lax.map(lambda row: compute(*row), (final[:, 0], numbers), batch_size=at_once)


def reads_logits(metric: PairMetric, pairs: Sequence[Aligned]) -> bool:
    return callable(metric) or metric == "prob-diff" or any(pair.given.has_sets for pair in pairs)


class LogitMetric:
    """A metric, checked against all of a job's pairs. Its `name` changes whenever what it computes does."""

    def __init__(
        self, metric: PairMetric, data: dict[str, np.ndarray], unembed: Unembed, pairs: Sequence[Aligned]
    ) -> None:
        if long := next((pair for pair in pairs if pair.given.further), None):
            raise HeadwiseError(f"pair {long.number}: beside sets of answers, every answer must be one token")
        # A new object compiles anew: the values that the user's function closes over may have changed.
        function = (
            _BUILT_IN[metric]
            if isinstance(metric, str)
            else partial(metric if isinstance(metric, Own) else Own(metric))
        )
        members = {}
        for name in SETS:
            ids = [getattr(pair, name) for pair in pairs]
            most = max(map(len, ids))
            members[name] = np.array(
                [each + [len(unembed.weights)] * (most - len(each)) for each in ids], int
            )
            data = {name: members[name][:, 0]} | data if set(map(len, ids)) == {1} else data
        self._whole, self.name = LogitScorer(function, unembed, data, members), str(metric)
        if callable(metric):
            final = np.zeros((1, 1, unembed.weights.shape[1]), np.float32)
            program = jax.jit(LogitScorer.__call__).lower(self.scorer(pairs[:1]), final).as_text()
            self.name = hashlib.sha256(
                b"".join([program.encode(), *map(np.ndarray.tobytes, data.values())])
            ).hexdigest()

    def scorer(self, pairs: Sequence[Aligned]) -> LogitScorer:
        whole, rows = self._whole, [pair.number for pair in pairs]
        data, members = jax.tree.map(lambda each: each[rows], (whole.data, whole.members))
        return replace(whole, data=data, members=members)
