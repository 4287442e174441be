"""How a study may differ from the one in its folder, and still use that one's finished runs."""

from functools import reduce
from itertools import product
from typing import Any

from ..inputs.configs import merged
from .record import Record

# These choose which runs there are and how they are read, and change no run.
_FREE_OPTIONS = {
    *("seeds", "arms", "factors", "order", "learning_rates", "extend_search", "budget"),
    *("measures", "ablate_layer", "minimal_pairs", "tests", "ladder", "frontier"),
    *("target_loss", "primary", "margin", "half_width", "max_seeds"),
}
_FREE_CLASSIFIER_OPTIONS = {"seeds", "strengths", "depths", "learning_rates"}
_OF_AN_ARM = ("model", "data", "training", "adjust", "draws", "same_loss_as")
ARMS = "arm_definitions"  # in a record: every arm that the folder has had, so that a name keeps its meaning
ARMS_WITHOUT_RUNS = "arms_without_runs"  # in a record: those that stored nothing, whose names are still free


def is_free(command: str, key: tuple[str, ...]) -> bool:
    """Whether a study may grow at `key`, a path in its record."""
    if command != "study" or key[0] != "options" or len(key) < 2:
        return False
    return key[1] in _FREE_OPTIONS or (key[1] == "classifiers" and key[-1] in _FREE_CLASSIFIER_OPTIONS)


def _present_arms(record: Record) -> dict[str, dict[str, Any]]:
    """Returns, for each of the study's arms, all that makes its runs differ from the shared settings."""
    options = record["options"]
    if record["command"] != "study" or "order" not in options:
        return {}
    levels = [each.items() for each in (options["arms"] or {"": {}}, *options["factors"].values())]
    arms: dict[str, dict[str, Any]] = {}
    sizes: dict[str, str] = {}  # of a ladder, in which an arm is adjusted to the first of its size
    for cell in product(*levels):
        name = "/".join(label for label, _ in cell if label)
        ladder = options.get("ladder")
        sizes[name] = cell[1 + list(options["factors"]).index(ladder["factor"])][0] if ladder else ""
        parts = [{key: part[key] for key in _OF_AN_ARM if part.get(key)} for _, part in cell]
        arms[name] = reduce(merged, parts)
        if draws := [part["draws"] for part in parts if "draws" in part]:
            arms[name]["draws"] = draws
        if data := record.get("arm_inputs", {}).get(name):
            arms[name]["input"] = data
    baselines: dict[str, str] = {}
    for name in options["order"]:
        if (baseline := baselines.setdefault(sizes[name], name)) != name and "adjust" in arms[name]:
            arms[name]["adjusted to"] = [options["budget"], arms[baseline]]
    return arms


def arm_definitions(record: Record) -> dict[str, dict[str, Any]]:
    arms = record.get(ARMS, {}) | _present_arms(record)
    return {name: arm for name, arm in arms.items() if name not in record.get(ARMS_WITHOUT_RUNS, ())}


def contains(record: Record, earlier: Record) -> bool:
    """Whether the study in `record` has every arm, seed, rate and measure of the `earlier` one."""
    if not _present_arms(earlier):
        return True
    now, was = record["options"], earlier["options"]
    return (
        now["seeds"] >= was["seeds"]
        and now["classifiers"] == was["classifiers"]
        and all(
            set(now[key]) >= set(was.get(key, ())) for key in ("order", "learning_rates", "measures", "tests")
        )
    )
