"""The claims of Ichikawa (2026) and its predecessor, and the one rule that turns evidence into verdicts."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import pandas as pd

from ...report.wording import listed
from . import evidence
from .entries import Entry, having
from .evidence import EVERY, Evidence


class Claim(NamedTuple):
    claim: str
    statement: str
    published: str
    needs: str
    gather: Callable[[Sequence[Entry], int], Iterator[Evidence]]


CLAIMS = (
    Claim(
        "mha-transition",
        "MHA heads go from independent to cooperative near 4 tokens",
        "R about 1 to 2 below; 36 to 356 beyond",
        "a dense MHA model under 1B",
        evidence.mha_transition,
    ),
    Claim(
        "every-architecture",
        "Some length transition appears in every architecture",
        "eight models of four types",
        "models of all four types",
        evidence.every_architecture,
    ),
    Claim(
        "kv-sharing",
        "In GQA the transition depends on KV sharing",
        "8:1 keeps it, 4:1 hides it",
        "a dense model at 8:1 and one at 4:1",
        evidence.kv_sharing,
    ),
    Claim(
        "moe-routing",
        "In MoE the heads have no transition, and routing has one",
        "2 of 64 experts on short inputs, 18 on long",
        "a pretrained mixture of experts",
        evidence.moe_routing,
    ),
    Claim(
        "fixation-entropy",
        "Garden paths lower expert usage entropy",
        "layer 0 p < 0.0001, layer 15 p = 0.002",
        "a pretrained mixture of experts",
        partial(evidence.fixation, "entropy"),
    ),
    Claim(
        "fixation-persistence",
        "Garden paths shorten expert persistence",
        "layer 1 p = 0.045, layer 15 p = 0.010",
        "a pretrained mixture of experts",
        partial(evidence.fixation, "persistence"),
    ),
    Claim(
        "moe-cost",
        "Reanalysis costs more in MoE than in MHA",
        "+4.42 bits against +3.03",
        "a pretrained mixture of experts and a dense MHA model of like size",
        evidence.moe_cost,
    ),
    Claim(
        "layer-0",
        "Layer 0 carries the garden-path effect in small models",
        "ablating it removes 83%",
        "a model under 1B that shows the effect",
        evidence.layer_zero,
    ),
    Claim(
        "pruning",
        "Layer 0's heads can be pruned for short inputs",
        "without loss",
        "a model under 1B, with layer 0 among the layers",
        evidence.pruning,
    ),
)
NOT_TESTABLE = "not testable with these models"


def verdict(gathered: Sequence[Evidence], needs: str) -> tuple[str, str]:
    """A protocol supports a claim if its criterion holds for every model that it can judge."""
    judged = [each for each in gathered if each.holds is not None and not each.only_illustrates]
    protocols = list(dict.fromkeys(each.protocol for each in judged if each.protocol != EVERY))
    if not protocols:
        enough = (
            ", with enough texts, lengths and items"
            if any(not each.only_illustrates for each in gathered)
            else ""
        )
        causes = list(dict.fromkeys(each.only_illustrates for each in gathered if each.only_illustrates))
        illustration = f"; the figures of {listed(causes)} only illustrate it" if causes else ""
        return NOT_TESTABLE, f"it needs {needs}{enough}{illustration}"
    supporting = [
        name for name in protocols if all(each.holds for each in judged if each.protocol in (name, EVERY))
    ]
    if len(supporting) == len(protocols):
        return "supported", "it holds under every protocol"
    if supporting:
        return (
            "depends on the protocol",
            f"it holds only under {listed([f'“{name}”' for name in supporting])}",
        )
    if shared := [each for each in judged if each.protocol == EVERY and not each.holds]:
        return "not supported", f"it fails in {shared[0].model} under any protocol ({shared[0].detail})"
    checks = {name: [bool(each.holds) for each in judged if each.protocol == name] for name in protocols}
    nearest = max(protocols, key=lambda name: sum(checks[name]))
    passing = sum(checks[nearest])
    return "not supported", (
        f"no protocol supports it; the nearest is “{nearest}”, with {passing} of {len(checks[nearest])} "
        "checks"
        if passing
        else "it fails every check"
    )


def _lacking_types(entries: Sequence[Entry]) -> list[str]:
    entries = [each for each in having(entries, "redundancy") if not each.is_tiny]
    dense = [each for each in entries if not each.sparse]
    present = {
        "a small MHA model": any(each.kv_ratio == 1 and each.is_small for each in dense),
        "a GQA model": any(each.kv_ratio > 1 for each in dense),
        "a dense model of 1B or more": any(not each.is_small for each in dense),
        "a mixture of experts": len(dense) < len(entries),
    }
    return [name for name in present if not present[name]]


def claims_table(entries: Sequence[Entry], seed: int) -> pd.DataFrame:
    """Returns a row for each claim, protocol and model. A claim without evidence has one row."""
    rows = []
    for claim in CLAIMS:
        gathered = list(claim.gather(entries, seed))
        outcome, reason = verdict(gathered, claim.needs)
        if claim.claim == "every-architecture" and (lacking := _lacking_types(entries)):
            outcome, reason = NOT_TESTABLE, f"it also needs {listed(lacking)}"
            if any(each.only_illustrates for each in gathered):
                reason += "; a tiny model does not count"
        if outcome == NOT_TESTABLE and any(each.errors for each in entries):
            reason += "; a model that failed does not count"
        stated = {"claim": claim.claim, "statement": claim.statement, "published": claim.published}
        for each in gathered or [Evidence("", [], "")]:
            judged = {"verdict": outcome, "reason": reason, "protocol": each.protocol, "model": each.model}
            rows.append(stated | judged | each._asdict() | {"illustration": each.only_illustrates})
    return pd.DataFrame(rows).drop(columns="models").astype({"holds": "boolean"})
