"""From each pair's effects to the tables: positions and their tokens, means with intervals, and checks."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from ....metrics.causal.patching.pairs import Aligned
from ....metrics.engine.units import patch_site
from ....metrics.statistics.intervals import MIN_FOR_INTERVAL, ratio_of_means
from ....weights.tokenizers.tokenizer import Tokenizer
from ..pair_metrics import Gaps

MOST_EFFECTS = 2_000_000  # rows of `effects` for each site
KEYS = ["site", "layer", "unit", "position"]
_VALUES_AT_ONCE = 2**20


@dataclass(frozen=True)
class Positions:
    """Positions count from 0, which is BOS, if all prompts have one length; else back from −1."""

    pairs: Sequence[Aligned]
    tokenizer: Tokenizer

    @property
    def from_end(self) -> list[int]:
        return list(range(-max(len(pair.patched) for pair in self.pairs), 0))

    @property
    def _offset(self) -> int:
        lengths = {len(prompt) for pair in self.pairs for prompt in pair[:2]}
        return lengths.pop() if len(lengths) == 1 else 0

    def _token(self, position: int) -> str:
        """That of the first of the longest prompts; and after an arrow the donor's, if it differs."""
        pair = max(self.pairs, key=lambda each: len(each.patched))
        own = pair.patched[position]
        tokens = dict.fromkeys([own, pair.donor[position] if position >= -pair.suffix else own])
        return " →".join(self.tokenizer.decode([each]) for each in tokens)

    def labelled(self, site: str, cells: pd.DataFrame) -> pd.DataFrame:
        """Returns the columns that name each patch, from its layer, unit and position from the end."""
        table = cells.astype("Int64").astype({"layer": int})
        if not patch_site(site).unit:
            table["unit"] = pd.Series(pd.NA, table.index, "Int64")
        if table.position.notna().any():
            table["token"] = table.position.map({each: self._token(each) for each in self.from_end})
        table["position"] += self._offset
        table.insert(0, "site", site)
        return table

    def is_patched(self, table: pd.DataFrame) -> np.ndarray:
        """Which rows are about more than the prompts' common prefix."""
        reach = max(pair.suffix for pair in self.pairs)
        return (table.position - self._offset >= -reach).fillna(True).to_numpy(bool)


def well_covered(table: pd.DataFrame, pairs: int) -> pd.DataFrame:
    """The rows to rank and to draw: those at positions that five of the `pairs` have, or half of them."""
    return table[table.pairs >= min(MIN_FOR_INTERVAL, -(-pairs // 2), table.pairs.max())]


def summary(effects: Float[np.ndarray, "pair patch"], gaps: Gaps) -> pd.DataFrame:
    """For each patch, over the pairs that have it: the mean effect, and that over their mean gap.

    There is no share of a gap that is near 0, or that points the other way than that of all pairs.
    """
    blocks = np.array_split(effects, -(-effects.size // _VALUES_AT_ONCE) or 1, axis=1)
    effect, restored = (
        np.hstack([ratio_of_means(block, each[:, None]) for block in blocks]) + 0.0  # no −0
        for each in (np.ones_like(gaps.values), gaps.values)
    )
    is_counted = ~np.isnan(effects)
    counts = is_counted.sum(0)
    summed_gaps = np.einsum("p,pc->c", gaps.values * np.sign(gaps.values.mean()), is_counted)
    restored[:, (summed_gaps <= counts * gaps.least) | (not gaps.exists)] = np.nan
    columns = {"effect": effect[0], "restored": restored[0], "ci_low": restored[1], "ci_high": restored[2]}
    return pd.DataFrame(columns | {"effect_ci_low": effect[1], "effect_ci_high": effect[2], "pairs": counts})


def with_checks(
    table: pd.DataFrame, chosen: pd.Series, exact: Float[np.ndarray, "pair check"], gaps: Gaps
) -> pd.DataFrame:
    checks = summary(exact, gaps)[["effect", "restored", "ci_low", "ci_high"]].set_axis(chosen.index)
    return table.assign(checked=chosen).join(checks.add_prefix("exact_"))


def checks_table(patching: pd.DataFrame) -> pd.DataFrame:
    """How far the estimates' `restored` lies from the exact one, among the largest and among the random."""
    rows = patching.dropna(subset="checked")
    rows = rows.assign(error=(rows.restored - rows.exact_restored).abs(), size=rows.exact_restored.abs())
    return (
        rows.groupby(["site", "checked"])
        .agg(
            patches=("layer", "size"),
            mean_size=("size", "mean"),
            largest_size=("size", "max"),
            mean_error=("error", "mean"),
            largest_error=("error", "max"),
        )
        .reset_index()
    )


def effects_table(
    table: pd.DataFrame,
    effects: Float[np.ndarray, "distinct patch"],
    gaps: Gaps,
    copies: Int[np.ndarray, " pair"],
) -> pd.DataFrame:
    """A row for each pair and each row of `table`; or, if those are too many, each of its largest effects."""
    kept = table.effect.abs().nlargest(max(MOST_EFFECTS // len(copies), 1)).index.sort_values()
    values = effects[np.ix_(copies, kept.to_numpy())]
    own_gaps = np.where(np.abs(gaps.values) > gaps.rounding, gaps.values, np.nan)[copies, None]
    rows = table[KEYS].loc[np.tile(kept, len(copies))].reset_index(drop=True)
    rows.insert(0, "pair", np.arange(len(copies)).repeat(len(kept)))
    rows = rows.assign(effect=values.ravel(), restored=(values / own_gaps).ravel() + 0.0)
    return rows.dropna(subset="effect")
