"""What a comparison keeps of each model, once the model itself is gone from memory."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from scipy import sparse

from ....metrics.prefixes import shared_prefixes
from ....metrics.redundancy import ROUNDING, length_contrast
from ....metrics.statistics import DRAWS
from ....models.config import ModelConfig
from ...runs.result import Result

SITES = ("head", "channels")
PROTOCOLS = [(site, effect) for site in SITES for effect in ROUNDING]


def architecture(config: ModelConfig) -> str:
    attention = "MHA" if config.kv_ratio == 1 else f"GQA {config.kv_ratio}:1"
    return f"MoE, {attention}" if config.sparse_layers else attention


@dataclass
class Entry:
    name: str
    folder: str
    config: ModelConfig | None = None
    parameters: int = 0
    tokenizer_notes: list[str] = field(default_factory=list)
    tokens: list[list[int]] = field(default_factory=list)  # of the texts, without BOS
    results: dict[str, Result] = field(default_factory=dict)  # by command
    errors: list[str] = field(default_factory=list)
    # By site and effect, in the first layer that was ablated: the length contrast and its draws.
    contrasts: dict[tuple[str, str], tuple[float, np.ndarray]] = field(default_factory=dict)

    @property
    def bos(self) -> str:
        """The token in front of each text, as a report names it."""
        return next((result.run["bos_token"] for result in self.results.values()), "")

    @property
    def sparse(self) -> bool:
        return bool(self.config and self.config.sparse_layers)

    @property
    def kv_ratio(self) -> int:
        return self.config.kv_ratio if self.config else 0


def _joint_clusters(openings: Sequence[np.ndarray]) -> np.ndarray:
    """Labels texts alike if they open alike under any model's tokenizer."""
    count = len(openings[0])
    texts, firsts = np.tile(np.arange(count), len(openings)), np.concatenate(openings)
    links = sparse.coo_array((np.ones(len(texts)), (texts, firsts)), shape=(count, count))
    return sparse.csgraph.connected_components(links, directed=False)[1]


def add_contrasts(entries: Sequence[Entry], texts: Sequence[str], seed: int) -> None:
    """On the texts and lengths that every model reaches, resampled alike, so that the draws are paired."""
    tables = {
        entry.name: entry.results["redundancy"]["effects"]
        for entry in entries
        if "redundancy" in entry.results
    }
    if not tables:
        return
    lengths = sorted(set.intersection(*(set(table["length"]) for table in tables.values())))
    shared = set.intersection(*(set(table[table["length"] == lengths[-1]].text) for table in tables.values()))
    order = sorted(shared, key=texts.__getitem__)
    measured = [entry for entry in entries if entry.name in tables]
    prefixes = [shared_prefixes([entry.tokens[text] for text in order], lengths) for entry in measured]
    clusters = _joint_clusters([each[:, 0] for each in prefixes])
    for entry, entry_prefixes in zip(measured, prefixes, strict=True):
        table = tables[entry.name]
        for site, effect in PROTOCOLS:
            rows = table[(table.site == site) & (table.layer == table.layer.min())]
            wide: pd.DataFrame = rows.pivot(index=["text", "length"], columns="unit", values=effect).dropna(
                axis=1, how="all"
            )
            wide = wide.reindex(pd.MultiIndex.from_product([order, lengths]))
            # Without BOS the losses have no value at length 1.
            values = wide.to_numpy().reshape(len(order), len(lengths), wide.shape[1]).swapaxes(1, 2)
            usable = ~np.isnan(values).any((0, 1))
            entry.contrasts[site, effect] = (
                length_contrast(
                    values[..., usable],
                    np.array(lengths)[usable].tolist(),
                    prefixes=entry_prefixes[:, usable],
                    clusters=clusters,
                    rounding=ROUNDING[effect],
                    seed=seed,
                )
                if values.size and usable.any() and wide.shape[1] > 1
                else (np.nan, np.full(DRAWS, np.nan))
            )
