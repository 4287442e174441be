"""What a study measures inside each trained model: redundancy, routing, and attention on the first token."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from ...metrics.ablations import each_unit_and_all
from ...metrics.batching import map_packs
from ...metrics.choices import chosen_experts
from ...metrics.packing import Pack, Packing
from ...metrics.passes import captures
from ...metrics.prefixes import shared_prefixes
from ...metrics.redundancy import ROUNDING, length_contrast
from ...metrics.sweep import ablation_sweep
from ...models.decoder import Decoder
from ..analyses.redundancy.measure import Grid, score_tables
from ..analyses.routing.measure import layer_tables
from .runner import Outcome

Texts = Int[np.ndarray, "text position"]


def add_redundancy(outcome: Outcome, model: Decoder, texts: Texts, bos: int, layer: int, seed: int) -> None:
    """At the head site, whose number of units does not change with the KV ratio."""
    grid = Grid([layer], each_unit_and_all(model.config, "head"), list(range(1, texts.shape[1] + 1)))
    effects = ablation_sweep(model, texts.tolist(), grid.ablations, layers=grid.layers, bos=bos)
    tables = score_tables(effects, grid, texts.tolist(), range(len(texts)), seed)
    prefixes = shared_prefixes(texts.tolist(), grid.lengths)
    outcome.tables.update({name: tables[name] for name in ("redundancy", "transitions")})
    for effect, values in effects._asdict().items():
        contrast, draws = length_contrast(
            values[:, 0], grid.lengths, prefixes=prefixes, rounding=ROUNDING[effect], seed=seed
        )
        outcome.measures[f"contrast_{effect}"], outcome.draws[f"contrast_{effect}"] = contrast, draws.tolist()


def add_routing(outcome: Outcome, model: Decoder, texts: Texts, bos: int, seed: int) -> None:
    choices = chosen_experts(model, texts.tolist(), bos=bos)
    tables = layer_tables(choices, texts.tolist(), model.config, list(range(1, texts.shape[1] + 1)), seed)
    outcome.tables.update(routing=tables["summary"], routing_transitions=tables["transitions"])
    active = tables["summary"].query("measure == 'active_top1'")
    active = active[active["length"] == texts.shape[1]]
    outcome.measures.update(
        active_top1=active["mean"].mean(), active_over_shuffled=(active["mean"] / active.shuffled).mean()
    )


def first_token_attention(model: Decoder, texts: Texts, bos: int) -> float:
    """The weight that a text's tokens give to BOS, averaged over layers, heads and tokens."""

    def compute(packs: Sequence[Pack]) -> Array:
        return jnp.mean(
            jnp.stack([each["pattern"][..., 0].mean(1) for each in captures(model, packs, ("pattern",))]),
            axis=0,
        )

    return float(
        np.mean([own[1:] for _, own in map_packs(compute, Packing(texts.tolist(), bos), model, None, None)])
    )
