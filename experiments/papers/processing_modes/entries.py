"""What a comparison keeps of each model, once the model itself is gone from memory."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy import sparse

from ....metrics.statistics.prefixes import shared_prefixes
from ....metrics.statistics.redundancy import ROUNDING
from ....models.config import ModelConfig
from ...analyses.cooperation.measure import ratio_contrasts
from ...analyses.redundancy.measure import length_contrasts
from ...report.wording import TINY
from ...runs.result import Result

SITES = ("head", "channels")
SMALL = 10**9  # parameters
# The cooperation ratio's protocols, each with its replacement. R's are a site and an effect.
RATIO_PROTOCOLS = {("head", f"cooperation_{replace}"): replace for replace in ("mean", "zero")}
PROTOCOLS = [*((site, effect) for site in SITES for effect in ROUNDING), *RATIO_PROTOCOLS]


def architecture(config: ModelConfig) -> str:
    attention = "MHA" if config.kv_ratio == 1 else f"GQA {config.kv_ratio:.3g}:1"
    attention = "latent attention" if config.latent else attention
    attention = " + ".join(dict.fromkeys(config.mixers)) or attention + ", shared across layers" * bool(
        config.kv_from
    )
    return f"MoE, {attention}" if config.sparse_layers else attention


@dataclass
class Entry:
    name: str
    folder: str
    config: ModelConfig | None = None
    parameters: int = 0
    active_parameters: int = 0
    tokenizer_notes: list[str] = field(default_factory=list)
    tokens: list[list[int]] = field(default_factory=list)  # of the texts, without BOS
    results: dict[str, Result] = field(default_factory=dict)  # by command
    errors: list[str] = field(default_factory=list)
    # By protocol, in the first layer that was ablated: the length contrast and its draws.
    contrasts: dict[tuple[str, str], tuple[float, np.ndarray]] = field(default_factory=dict)

    @property
    def bos(self) -> str:
        """The token in front of each text, as a report names it."""
        return next((result.run["bos_token"] for result in self.results.values()), "")

    @property
    def is_tiny(self) -> bool:
        return self.parameters < TINY

    @property
    def is_small(self) -> bool:
        """Whether the claims about small models are about this one."""
        return self.parameters < SMALL

    @property
    def sparse(self) -> bool:
        return bool(self.config and self.config.sparse_layers)

    @property
    def kv_ratio(self) -> float:
        """0 where there is none: latent attention, a hybrid and sharing across layers are not MHA or GQA."""
        config = self.config
        return config.kv_ratio if config and not (config.latent or config.mixers or config.kv_from) else 0


def having(entries: Sequence[Entry], command: str) -> list[Entry]:
    """Returns the entries for which `command` finished."""
    return [each for each in entries if command in each.results]


def _joint_clusters(openings: Sequence[np.ndarray]) -> np.ndarray:
    """Labels texts alike if they open alike under any model's tokenizer."""
    count = len(openings[0])
    texts, firsts = np.tile(np.arange(count), len(openings)), np.concatenate(openings)
    links = sparse.coo_array((np.ones(len(texts)), (texts, firsts)), shape=(count, count))
    return sparse.csgraph.connected_components(links, directed=False)[1]


def add_contrasts(entries: Sequence[Entry], texts: Sequence[str], seed: int) -> None:
    """Sets each entry's `contrasts`, on the texts and lengths that every model reaches.

    The texts are resampled alike for every model, so that the draws are paired.
    """
    if not (entries := having(entries, "redundancy")):
        return
    tables = [entry.results["redundancy"]["effects"] for entry in entries]
    lengths = sorted(set.intersection(*(set(table["length"]) for table in tables)))
    shared = set.intersection(*(set(table[table["length"] == lengths[-1]].text) for table in tables))
    order = sorted(shared, key=texts.__getitem__)
    tokens = [{text: entry.tokens[text] for text in order} for entry in entries]
    clusters = _joint_clusters([shared_prefixes(list(each.values()), lengths)[:, 0] for each in tokens])
    for entry, table, its_tokens in zip(entries, tables, tokens, strict=True):
        entry.contrasts = length_contrasts(table, its_tokens, lengths, seed, clusters)
        if "cooperation" in entry.results:
            ratios = ratio_contrasts(
                entry.results["cooperation"]["effects"], its_tokens, lengths, seed, clusters
            )
            entry.contrasts |= {key: ratios[name] for key, name in RATIO_PROTOCOLS.items() if name in ratios}
