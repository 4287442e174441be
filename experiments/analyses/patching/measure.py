"""Patches each site, exactly or by an estimate that is then checked."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from ....metrics.causal.patching.estimates import estimated_patches
from ....metrics.causal.patching.exact import Patch, exact_patches
from ....metrics.causal.patching.pairs import PromptPair, align
from ....metrics.engine.units import patch_site
from ....models.decoder import Decoder
from ....weights.tokenizers.tokenizer import Tokenizer
from ...runs.stages import Measured, run_metric
from .plan import Plan
from .tables import Positions, checks_table, effects_table, summary, well_covered, with_checks


def measure_patching(
    model: Measured, pairs: Sequence[PromptPair], tokenizer: Tokenizer, plan: Plan
) -> dict[str, pd.DataFrame]:
    """Returns the tables of `patch`. Copies of a pair are run and counted once, in an order of their own."""
    keys = [PromptPair(*map(tuple, pair)) for pair in pairs]
    places = {pair: place for place, pair in enumerate(sorted(set(keys)))}  # pyright: ignore[reportArgumentType]
    distinct, copies = list(places), np.array([places[pair] for pair in keys])
    positions = Positions([align(pair, plan.bos, plan.direction) for pair in keys], tokenizer)
    wanted = positions.from_end if plan.by_position else [None]
    common = {"bos": plan.bos, "direction": plan.direction, "metric": plan.metric}

    def exactly(stage: str, site: str, patches: list[Patch], into: Any = None) -> np.ndarray:
        return run_metric(model, stage, _exact, distinct, site, patches, into=into, **common)

    patching, effects, scores = [], [], None
    for site, layers in plan.sites.items():
        units = range(patch_site(site).count_in(model.config, layers))
        cells = pd.MultiIndex.from_product([layers, units, wanted], names=["layer", "unit", "position"])
        if plan.method == "exact":
            patches = [Patch(*cell) for cell in product(layers, units, wanted)]
            values = exactly(f"patching {site}", site, patches, plan.into)
        else:
            steps = plan.steps if plan.method == "integrated" else None
            options = common | {"by_position": plan.by_position, "steps": steps}
            values = run_metric(model, f"estimating {site}", _estimated, distinct, site, layers, **options)
        scores = values[:, :3].astype(np.float64) if scores is None else scores
        by_pair, gaps = values[:, 3:], _gaps(scores, plan)
        table = positions.labelled(site, cells.to_frame(index=False)).join(summary(by_pair, gaps))
        if plan.method != "exact" and plan.check:
            chosen = _to_check(well_covered(table[positions.is_patched(table)], len(distinct)), plan)
            places = np.unravel_index(chosen.index.to_numpy(int), (len(layers), len(units), len(wanted)))
            patches = [
                Patch(layers[at], int(unit), wanted[slot]) for at, unit, slot in zip(*places, strict=True)
            ]
            table = with_checks(table, chosen, exactly(f"checking {site}", site, patches)[:, 3:], gaps)
        patching.append(table[table.pairs > 0])
        effects.append(effects_table(patching[-1], by_pair, gaps, copies))

    assert scores is not None
    by_row = {"clean_metric": scores[:, 0], "corrupted_metric": scores[:, 1], "gap": _gaps(scores, plan)}
    if plan.method == "integrated":
        by_row["integrated_gap"] = scores[:, 2]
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
        tables["aligned"] = pd.DataFrame({"layer": layers}).join(summary(streams[:, 3:], by_row["gap"]))
    return tables


def _gaps(scores: Float[np.ndarray, "pair 3"], plan: Plan) -> Float[np.ndarray, " pair"]:
    """From the run that is patched to the other."""
    return (scores[:, 0] - scores[:, 1]) * (1 if plan.direction == "restore" else -1)


def _exact(model: Decoder, *arguments: Any, **options: Any) -> Float[np.ndarray, "pair 3+patch"]:
    """A stage's result is one array: the two prompts' metrics, a column for `_estimated`, and the effects."""
    patched = exact_patches(model, *arguments, **options)
    return np.column_stack([patched.clean, patched.corrupted, 0 * patched.clean, patched.effects])


def _estimated(model: Decoder, *arguments: Any, **options: Any) -> Float[np.ndarray, "pair 3+patch"]:
    effects, *by_pair = estimated_patches(model, *arguments, **options)
    return np.column_stack([*by_pair, effects.reshape(len(effects), -1)])


def _to_check(table: pd.DataFrame, plan: Plan) -> pd.Series:
    """Says by row why it is checked: as one of the largest estimates, or as drawn at random from the rest."""
    order = table.effect.abs().sort_values(ascending=False, kind="stable").index.to_numpy()
    largest, rest = order[: plan.check], np.sort(order[plan.check :])
    drawn = np.random.default_rng(plan.seed).choice(rest, min(plan.check, len(rest)), replace=False)
    return pd.Series(["largest"] * len(largest) + ["random"] * len(drawn), [*largest, *drawn], "str")
