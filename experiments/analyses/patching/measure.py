"""Patches each site, exactly or by an estimate that is then checked."""

from itertools import compress, product
from typing import Any

import numpy as np
import pandas as pd

from ....metrics.causal.patching.estimates import estimated_patches
from ....metrics.causal.patching.exact import Patch, exact_patches
from ....metrics.causal.patching.pairs import PromptPair, align
from ....metrics.engine.batching import token_bytes
from ....metrics.engine.units import patch_site
from ....models.config import ModelConfig
from ....weights.tokenizers.tokenizer import Tokenizer
from ...runs.stages import Measured, run_metric
from ...runs.subject import Subject
from ..pair_metrics import ScoredPairs, shares_prefixes, to_check
from .plan import Plan
from .tables import MOST_EFFECTS, Positions, checks_table, effects_table, summary, well_covered, with_checks


def require_memory(subject: Subject, plan: Plan, tokens: list[PromptPair]) -> None:
    longest = max(max(len(pair.clean), len(pair.corrupted)) + len(pair.further) + 1 for pair in tokens)
    cells = sum(
        patch_site(name).count_in(subject.config, [at])
        for name, layers in plan.sites.items()
        for at in layers
    )
    cells *= longest + 1 if plan.by_position else 1
    subject.require_memory(
        longest,
        side_by_side=2,
        more=_kept_bytes(subject.config, plan, tokens),
        rows=2 * cells + min(cells * len(tokens), MOST_EFFECTS * len(plan.sites)) + cells * len(tokens) // 8,
        distributions=False,
        shorter="use shorter prompts" + ", or another site than pattern" * ("pattern" in plan.sites),
        fewer="use fewer pairs, sites or layers, or patch all positions at once",
    )


def _kept_bytes(config: ModelConfig, plan: Plan, tokens: list[PromptPair]) -> int:
    """What one pair takes beside a pass: each layer's change, and for patterns the whole matrices."""
    pairs = [align(pair, plan.bos, plan.direction) for pair in tokens]
    heads, neurons = (max(getattr(own, size) for own in config.each_layer) for size in ("heads", "ffn_width"))
    prefix = min(pair.prefix for pair in pairs) if shares_prefixes(config) else 0
    keys = max(max(pair.lengths) for pair in pairs)
    tail = keys - prefix
    floats = tail * config.layers * max(2 * config.width, neurons * ("neuron" in plan.sites))
    if plan.method != "exact":  # one layer's intermediates, for its gradient
        floats += tail * token_bytes(config, keys) // 4
    if "pattern" in plan.sites:
        floats += (heads + 1) * (4 * (keys + tail) ** 2 + config.layers * tail * keys)
    return 4 * floats


def measure_patching(
    model: Measured, scored: ScoredPairs, tokenizer: Tokenizer, plan: Plan
) -> dict[str, pd.DataFrame]:
    """Returns the tables of `patch`. Copies of a pair are run and counted once, in an order of their own."""
    distinct, places = scored.distinct()
    copies = np.array(places)
    positions = Positions([align(pair, plan.bos, plan.direction) for pair in scored.tokens], tokenizer)
    wanted = positions.from_end if plan.by_position else [None]
    common = scored.arguments(distinct) | {"direction": plan.direction}

    def exactly(stage: str, site: str, patches: list[Patch], into: Any = None) -> list[np.ndarray]:
        return run_metric(model, stage, exact_patches, site=site, patches=patches, into=into, **common)

    patching, effects, by_row = [], [], {}
    for site, layers in plan.sites.items():
        counts = {layer: patch_site(site).count_in(model.config, [layer]) for layer in layers}
        units = range(max(counts.values()))  # where a layer has fewer, the rest have no pairs, and no row
        cells = pd.MultiIndex.from_product([layers, units, wanted], names=["layer", "unit", "position"])
        if plan.method == "exact":
            patches = [Patch(*cell) for cell in product(layers, units, wanted)]
            exists = np.array([each.unit < counts[each.layer] for each in patches])
            found, *scores = exactly(
                f"patching {site}", site, list(compress(patches, exists)), plan.receivers
            )
            values = np.full((len(found), len(patches)), np.nan, found.dtype)
            values[:, exists] = found
        else:
            steps = plan.steps if plan.method == "integrated" else None
            options = common | {"by_position": plan.by_position, "steps": steps}
            values, *scores = run_metric(
                model, f"estimating {site}", estimated_patches, site=site, layers=layers, **options
            )
        by_row = by_row or _of_intact_runs(plan, *np.array(scores, np.float64))
        by_pair, gaps = values.reshape(len(values), -1), plan.gaps(by_row)
        table = positions.labelled(site, cells.to_frame(index=False)).join(summary(by_pair, gaps))
        if plan.method != "exact" and plan.check:
            covered = well_covered(table[positions.is_patched(table)], len(distinct))
            chosen = to_check(covered.effect, plan.check, plan.seed)
            places = np.unravel_index(chosen.index.to_numpy(int), (len(layers), len(units), len(wanted)))
            patches = [
                Patch(layers[at], int(unit), wanted[slot]) for at, unit, slot in zip(*places, strict=True)
            ]
            table = with_checks(table, chosen, exactly(f"checking {site}", site, patches)[0], gaps)
        patching.append(table[table.pairs > 0])
        effects.append(effects_table(patching[-1], by_pair, gaps, copies))

    is_first = ~pd.Series(copies).duplicated()
    tables = {
        "patching": pd.concat(patching, ignore_index=True),
        "effects": pd.concat(effects, ignore_index=True),
        "pairs": pd.DataFrame({name: each[copies] for name, each in by_row.items()} | {"counted": is_first}),
    }
    if "checked" in tables["patching"]:
        tables["checks"] = checks_table(tables["patching"])
    if not all(pair.is_equal for pair in positions.pairs):
        layers = sorted({layer for each in plan.sites.values() for layer in each})
        streams = exactly("patching the aligned stream", "residual", [Patch(layer) for layer in layers])
        tables["aligned"] = pd.DataFrame({"layer": layers}).join(summary(streams[0], plan.gaps(by_row)))
    return tables


def _of_intact_runs(
    plan: Plan, clean: np.ndarray, corrupted: np.ndarray, *embeddings: np.ndarray
) -> dict[str, np.ndarray]:
    columns = {"clean_metric": clean, "corrupted_metric": corrupted}
    columns["gap"] = plan.gaps(columns).values
    return columns | ({"integrated_gap": embeddings[0]} if plan.method == "integrated" else {})
