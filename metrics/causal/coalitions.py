"""Removes sets of a layer's units, and compares the damage with what their single effects predict."""

from collections.abc import Sequence
from itertools import combinations
from math import comb
from numbers import Integral
from typing import Literal, NamedTuple

import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Bool, Float, Int

from ...models.config import ModelConfig
from ...models.decoder import Decoder
from ...models.errors import HeadwiseError
from ..engine.batching import Progress
from ..engine.caching import Cache, for_job
from ..engine.packing import Tokens, canonical_order
from ..engine.passes import check_texts
from ..engine.planning import Sweep
from ..engine.replacements import Setting
from ..engine.sweep import run_sweep
from ..engine.variants import Variants
from ..statistics.prefixes import alike_exactly
from .ablations import check_ablations, divergences, removal, unit_count
from .additive import against_prediction

MOST_EXACT_UNITS = 12  # 4,095 coalitions
MOST_ORDERS = 1000

Orders = int | Literal["all"]


class CoalitionEffects(NamedTuple):
    """In bits. Index n − 1 of the last axis is length n; what cannot be computed is NaN."""

    kl_all: Float[np.ndarray, "text layer length"]
    kl_additive: Float[np.ndarray, "text layer length"]
    nonadditive: Float[np.ndarray, "text layer length"]
    token_loss: Float[np.ndarray, "text layer length"]  # the rise in token n's surprisal, with all removed
    # Without orders, these two have no units. `damage` is by the number of units removed, from 0.
    shapley: Float[np.ndarray, "text layer unit length"]
    damage: Float[np.ndarray, "text layer removed length"]
    # In the order of itertools.combinations(units, 2); there are none without `interactions`.
    pairs: Float[np.ndarray, "text layer pair length"]


def check_coalitions(config: ModelConfig, site: str, orders: object, layers: Sequence[int] = ()) -> None:
    """Refuses a site that has nothing to cooperate, and `orders` that cannot be run there."""
    units = unit_count(config, site, layers)
    if units < 2:
        raise HeadwiseError(f"this model has one unit at the site {site}, and cooperation takes two or more")
    if orders != "all" and not (isinstance(orders, Integral) and 0 <= int(orders) <= MOST_ORDERS):
        raise HeadwiseError(
            f"orders must be a whole number from 0 to {MOST_ORDERS:,}, or all; not {orders!r:.40}"
        )
    if orders == "all" and units > MOST_EXACT_UNITS:
        raise HeadwiseError(
            f"exact Shapley values take at most {MOST_EXACT_UNITS} units, and the site {site} has {units}; "
            "give a number of orders to sample"
        )


def coalition_count(units: int, orders: Orders, interactions: bool) -> int:
    """How many runs of each text a layer takes."""
    between = 2**units - units - 2 if orders == "all" else 2 * orders * (units - 2)
    return units + 1 + between + (comb(units, 2) if interactions else 0)


def coalition_sweep(
    model: Decoder,
    texts: Sequence[Tokens],
    *,
    layers: Sequence[int],
    bos: int | None,
    site: str = "head",
    replace: str | ArrayLike = "mean",
    orders: Orders = 1,
    interactions: bool = False,
    seed: int = 0,
    cache: Cache | None = None,
    progress: Progress | None = None,
) -> CoalitionEffects:
    """In each layer in turn, removes each unit of `site`, all of them, and the sets between.

    `texts`, `bos` and `replace` are those of `ablation_sweep`; `replace` may also be an array, as in an
    `Intervention`. Each text gets its own `orders` random orders of removal, and the reverse of each; "all"
    removes every set, which makes the Shapley values exact. `interactions` adds every pair.
    """
    if not len(layers):
        raise HeadwiseError("a sweep needs at least one layer")
    check_texts(model, texts, bos)
    check_coalitions(model.config, site, orders, layers)
    name = replace if isinstance(replace, str) else None
    check_ablations(model.config, [site], layers, "zero" if name is None else name)
    units = unit_count(model.config, site, layers)
    game = EverySet(units) if orders == "all" else SampledOrders(units, orders, texts, seed)
    pairs = list(combinations(range(units), 2)) if interactions else []
    singles = np.eye(units, dtype=bool)
    removed = [*singles, singles.any(0), *game.between, *(singles[i] | singles[j] for i, j in pairs)]

    # These change BOS in another way in each text.
    own_bos = name is None or (name == "zero" and any(each.ndim > 1 for each in removed))
    distinct_layers = list(dict.fromkeys(layers))
    variants = Variants(
        [removal(model, site, each, layer, replace) for layer in distinct_layers for each in removed],
        Setting(model, texts, bos, seed, own_bos=own_bos),
    )
    joints = [
        against_prediction(list(range(start, start + units)), start + units, pairs)
        for start in range(0, len(variants.changes), len(removed))
    ]
    settings = (bos, site, replace, orders, interactions, seed)
    sweep = Sweep(variants, divergences(model), joints=joints, each_alone=bool(orders or pairs))
    results, joint_results = run_sweep(sweep, for_job(cache, model, texts, "coalitions", *settings), progress)

    by_layer, after_bos = [], np.s_[..., int(bos is not None) :]
    for column in map(distinct_layers.index, layers):
        kl, joint = results[0, :, column * len(removed) : (column + 1) * len(removed)], joint_results[column]
        kl, without_pairs = kl[after_bos], len(removed) - len(pairs)
        shapley, damage = game.values(kl[:, :without_pairs]) if orders else (kl[:, :0], kl[:, :0])
        joint = joint[after_bos]
        if bos is None:  # nothing predicts the first token
            joint[:, 3, 0] = np.nan
        whole = joint[:, :4]
        if name is not None:  # an array may give each text values of its own
            whole = alike_exactly(whole, texts, only_copies=name == "resample")
        by_layer.append((*whole.swapaxes(0, 1), shapley, damage, kl[:, without_pairs:] - joint[:, 4:]))
    return CoalitionEffects(
        *(np.stack(each, axis=1, dtype=np.float32) for each in zip(*by_layer, strict=True))
    )


# Both kinds of game take the KL of each single unit, of all units, and of their own sets `between` those.
Values = Float[np.ndarray, "text coalition length"]


class SampledOrders:
    """For each text, random orders of removal, and the reverse of each."""

    def __init__(self, units: int, orders: int, texts: Sequence[Tokens], seed: int) -> None:
        drawn = np.random.default_rng(seed).random((len(texts), orders, units)).argsort(-1)
        drawn = drawn[np.argsort(canonical_order(texts))]  # so that the order of the texts changes nothing
        # At which step each unit goes.
        self._steps: Int[np.ndarray, "text order unit"] = np.concatenate([drawn, units - 1 - drawn], axis=1)
        self.between = [steps < size for steps in self._steps.swapaxes(0, 1) for size in range(2, units)]

    def values(self, kl: Values) -> tuple[np.ndarray, np.ndarray]:
        """The Shapley values and the damage curve."""
        texts, orders, units = self._steps.shape
        path = np.zeros((texts, orders, units + 1, kl.shape[-1]))
        path += 0 * kl[:, None, :1]  # NaN past a text's end
        path[:, :, 1] = kl[np.arange(texts)[:, None], self._steps.argmin(-1)]
        path[:, :, 2:units] = kl[:, units + 1 :].reshape(texts, orders, units - 2, kl.shape[-1])
        path[:, :, units] = kl[:, None, units]
        shapley = np.take_along_axis(np.diff(path, axis=2), self._steps[..., None], axis=2).mean(1)
        damage = path.mean(1)
        damage[:, 1] = kl[:, :units].mean(1)  # every single unit has been run, and not only a sample
        return shapley, damage


class EverySet:
    def __init__(self, units: int) -> None:
        sets = [each for size in (1, units, *range(2, units)) for each in combinations(range(units), size)]
        self._members: Bool[np.ndarray, "coalition unit"] = np.array(
            [np.isin(range(units), each) for each in sets]
        )
        self.between = list(self._members[units + 1 :])

    def values(self, kl: Values) -> tuple[np.ndarray, np.ndarray]:
        """The Shapley values and the damage curve."""
        units, sizes = self._members.shape[1], self._members.sum(1)
        # In this share of all orders, a given unit comes right after a given set of this size.
        share = np.array([*(1 / (units * comb(units - 1, size)) for size in range(units)), 0])
        weights = np.where(self._members.T, share[sizes - 1], -share[sizes])
        means = np.array([(sizes == size) / comb(units, size) for size in range(units + 1)])
        return weights @ kl, means @ kl
