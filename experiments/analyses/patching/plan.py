"""The options of a patching run, checked and put into the terms of the metrics."""

from dataclasses import dataclass, replace
from numbers import Integral

from ....metrics.causal.patching.estimates import check_estimate
from ....metrics.causal.patching.pairs import DIRECTIONS, METRICS, PromptPair
from ....metrics.causal.patching.paths import LOGITS, Receiver, Receivers, check_receivers, sending_layers
from ....metrics.engine.units import PATCH_SITES, UNITS, patch_site
from ....models.config import ModelConfig
from ....models.errors import HeadwiseError, parse_choice
from ...inputs.lists import Names, format_numbers, parse_heads
from ...inputs.prompt_pairs import PromptPairs
from ..layers import left_out, named_layers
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
    parse_choice(asked.metric, "metric", METRICS)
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


def parse_receivers(asked: str | None) -> Receivers | None:
    """Reads `logits`, or a list as `q:9.6,9.9,k:10.0`, in which a site holds until the next."""
    if asked is None or (asked := str(asked).strip().lower()) == LOGITS:
        return asked
    receivers, site = [], ""
    for part in asked.split(","):
        named, _, head = part.rpartition(":")
        if not (site := named.strip() or site):
            raise HeadwiseError(
                f"cannot read --into {asked!r:.60}; write logits, or heads as q:9.6,9.9,k:10.0"
            )
        receivers += [Receiver(site, *each) for each in parse_heads(head)]
    return sorted(set(receivers))


def receivers_text(into: Receivers) -> str:
    return into if isinstance(into, str) else ",".join(f"{site}:{layer}.{head}" for site, layer, head in into)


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
        if not (wanted := [layer for layer in wanted if layer in sending_layers(config, into)]):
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


def possible_metric(metric: str, given: PromptPairs, tokens: list[PromptPair]) -> tuple[str, PromptPairs]:
    """Returns the metric to use, and the pairs with a note if that is not the one asked for."""
    if metric != "logit-diff":
        return metric, given
    if not given.pairs[0].foil:
        cause = "There is no column 'foil', and --foil names none"
    elif given.may_leave_out and any(len(pair.answer) + len(pair.foil) > 2 for pair in tokens):
        cause = "This tokenizer splits some answers"
    else:
        return metric, given
    return "log-prob", replace(given, notes=(*given.notes, f"{cause}, so the metric is log-prob."))
