"""The options of a patching run, checked and put into the terms of the metrics."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any

from ....metrics.causal.patching.estimates import check_estimate
from ....metrics.causal.patching.pairs import DIRECTIONS
from ....metrics.causal.patching.paths import (
    LOGITS,
    Receiver,
    Receivers,
    check_receivers,
    is_ffn,
    sending_layers,
)
from ....metrics.engine.units import PATCH_SITES, UNITS, patch_site
from ....models.config import ModelConfig
from ....models.errors import HeadwiseError, parse_choice
from ...inputs.lists import Names, format_numbers, parse_heads, parse_numbers
from ..layers import left_out, named_layers
from ..pair_metrics import Gaps
from .command import PatchOptions

METHODS = ("exact", "attribution", "integrated")
# The names that the table of sites and other libraries have.
_OTHER_NAMES = {UNITS[name].site.replace("_", "-"): name for name in PATCH_SITES}
_OTHER_NAMES |= {"z": "head", "query": "q", "key": "k", "value": "v"}


@dataclass(frozen=True, kw_only=True)
class Plan(PatchOptions):
    """The options, with what they mean in one model."""

    sites: dict[str, list[int]]  # each with its layers
    receivers: Receivers | None
    bos: int | None
    seed: int

    def gaps(self, pairs: Any) -> Gaps:
        """From the run that is patched to the other, by the columns `clean_metric` and `corrupted_metric`."""
        ends = pairs["corrupted_metric"], pairs["clean_metric"]
        return Gaps.of(self.metric, *(ends if self.direction == "restore" else ends[::-1]))

    def options(self) -> dict[str, object]:
        """For the run's record, without what the method does not use."""
        return {
            "site": list(self.sites),
            "layers": format_numbers(sorted({layer for layers in self.sites.values() for layer in layers})),
            "method": self.method,
            "direction": self.direction,
            "metric": self.metric,
            "by_position": self.by_position,
            "into": self.receivers and receivers_text(self.receivers),
            "check": None if self.method == "exact" else self.check,
            "steps": self.steps if self.method == "integrated" else None,
            "bos": self.bos is not None,
        }


def check_choices(asked: PatchOptions) -> None:
    method, check, steps = parse_choice(asked.method, "method", METHODS), asked.check, asked.steps
    parse_choice(asked.direction, "direction", DIRECTIONS)
    if not isinstance(check, Integral) or not isinstance(steps, Integral) or check < 0:
        raise HeadwiseError(f"--check and --steps must be whole numbers from 0, not {check} and {steps}")
    if method != "exact":
        check_estimate(asked.direction, asked.metric, steps if method == "integrated" else None)
        if asked.into is not None:
            raise HeadwiseError("path patching (--into) needs --method exact")


def parse_sites(asked: Names) -> list[str]:
    names = [str(name).strip().lower() for name in (asked.split(",") if isinstance(asked, str) else asked)]
    names = [_OTHER_NAMES.get(name.replace("_", "-"), name.replace("_", "-")) for name in names or [""]]
    return list(dict.fromkeys(parse_choice(name, "site", PATCH_SITES) for name in names))


def parse_receivers(asked: str | None, layers: int) -> Receivers | None:
    """Reads `logits`, or a list as `q:9.6,9.9,k:10.0,ffn:11`, in which a site holds until the next."""
    if asked is None or (asked := str(asked).strip().lower()) == LOGITS:
        return asked
    receivers, site = [], ""
    for part in asked.split(","):
        before, _, head = part.rpartition(":")
        if not (site := before.strip() or site):
            raise HeadwiseError(
                f"cannot read --into {asked!r:.60}; write logits, or a list as q:9.6,9.9,k:10.0,ffn:11"
            )
        if is_ffn(site):
            named = parse_numbers(head, "layer", range(layers), f"the model has layers 0-{layers - 1}")
            receivers += [Receiver(site, layer) for layer in named]
        elif site in ("q", "k", "v"):
            receivers += [Receiver(site, *each) for each in parse_heads(head)]
        else:
            raise HeadwiseError(f"a path goes into q, k, v, ffn or the logits, not into {site!r:.40}")
    return sorted(set(receivers))


def receivers_text(into: Receivers) -> str:
    if isinstance(into, str):
        return into
    return ",".join(f"{site}:{layer}" + f".{head}" * (not is_ffn(site)) for site, layer, head in into)


def sites_with_layers(
    config: ModelConfig, names: list[str], layers: list[int], into: Receivers | None
) -> dict[str, list[int]]:
    """Gives each site those of `layers` that have it. An hourglass has its FFN's sites in each sub-block."""
    sites = {}
    for name in names:
        if into is not None:
            check_receivers(config, name, into)
        if not (present := patch_site(name).layers_in(config)):
            cause = "every layer has experts" if name == "neuron" else "the model has no experts"
            cause = cause if name in ("neuron", "expert", "routing") else "no layer's mixer has it"
            raise HeadwiseError(f"there is no site {name}, since {cause}")
        if not (wanted := [layer for layer in layers if layer in present]):
            raise HeadwiseError(f"only the layers {format_numbers(present)} have the site {name}")
        if not (wanted := [layer for layer in wanted if layer in sending_layers(config, name, into)]):
            raise HeadwiseError("a path needs a sender in a layer below a receiver, and none of --layers is")
        depth = config.ffn_depth if name in ("ffn-output", "neuron") else 1
        sites |= {f"{name}-{at}" if at else name: wanted for at in range(depth)}
    return sites


def layer_notes(config: ModelConfig, names: list[str], layers: list[int]) -> list[str]:
    """Says which of `layers` lack a site, and where a site means more than its name says."""
    notes = [
        note
        for name in names
        for note in left_out([at for at in layers if not patch_site(name).is_in(config, at)], f"site {name}")
    ]
    if "head" in names and (headless := [at for at in layers if config.layer(at).mixer == "convolution"]):
        notes.append(f"{named_layers(headless, 'has', 'have')} no heads, so head 0 is the whole convolution.")
    if config.kv_from and {"k", "v"} & set(names):
        notes.append("A patch of keys or values reaches every later layer that uses them.")
    if (config.kv_from or config.layer_embedding) and "residual" in names:
        notes.append(
            "In this model, later layers also read keys or embeddings that come from below. A patch of the "
            "residual stream leaves those as they were."
        )
    return notes
