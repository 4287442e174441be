"""How much of the reanalysis cost each layer's attention carries, beside the damage done by cutting it."""

import numpy as np
import pandas as pd

from ....metrics.causal.ablations import BIAS, Ablation, Effects, ablation_sweep
from ....metrics.statistics.intervals import ratio_of_means
from ...runs.stages import Measured, run_metric
from ..words import Spelled
from .pairs import Pairs, pooled


def ablation_table(
    model: Measured, spelled: Spelled, pairs: Pairs, intact: np.ndarray, layers: list[int]
) -> pd.DataFrame:
    """Returns a row for each layer, site and replacement. `intact` is each pair's cost in the whole model."""
    rows = []
    for replace in ("zero", "mean"):
        has_bias = replace == "zero" and model.config.output_bias
        sites = ["head", "channels", BIAS] if has_bias else ["head", "channels"]
        stage, ablations = f"ablating, {replace}", list(map(Ablation, sites))
        options = {"layers": layers, "replace": replace, "bos": spelled.bos}
        changes = Effects(
            *run_metric(model, stage, ablation_sweep, spelled.tokens, ablations, **options)
        ).token_loss
        by_word = [text.sums(change) for text, change in zip(spelled.texts, changes, strict=True)]
        ablated = intact[:, None, None] + pairs.costs(by_word, 0)
        for column, layer in enumerate(layers):
            for place, site in enumerate(sites):
                share = _share_removed(pairs, intact, ablated[:, column, place])
                damage = pd.Series(changes[:, column, place].ravel(), dtype=float).mean()
                rows.append(
                    {"layer": layer, "site": site, "replace": replace, **share, "loss_change": damage}
                )
    return pd.DataFrame(rows).sort_values("layer", kind="stable", ignore_index=True)


def _share_removed(pairs: Pairs, intact: np.ndarray, ablated: np.ndarray) -> dict[str, float]:
    """Returns the share of the cost that an ablation removes. Both costs are pooled over the same pairs."""
    both = pooled(pairs.keys, np.stack([np.where(np.isnan(ablated), np.nan, intact), ablated], axis=1))
    both = both[~np.isnan(both).any(1)]
    before, after = pd.DataFrame(both).mean()
    _, low, high = ratio_of_means(both[:, :1] - both[:, 1:], both[:, :1])[:, 0]
    removed = 1 - after / before if before else np.nan
    return {
        "n": len(both),
        "cost_intact": before,
        "cost": after,
        "removed": removed,
        "removed_low": low,
        "removed_high": high,
    }
