"""The definition of `study kv-sharing --pool MODEL`, whose arms depend on that model."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from ....models.errors import HeadwiseError
from ....weights.checkpoint import open_checkpoint
from ....weights.files.supplied_code import Code
from ....weights.merging.pooling import fewer_kv_heads
from ...analyses.calibration import is_fit
from ...inputs.configs import merged
from ...inputs.files import DATA
from ..command import Pooling

_CLAIMED_RATIO = 4  # it is said to hide what higher ratios keep, so those are compared with it too


def _check(options: Pooling) -> None:
    if options.pool is None and replace(options, revision=options.revision or None) != Pooling():
        raise HeadwiseError(
            "--kv-method, --max-tokens, --repeats, --distil, --uptrain and --revision go with --pool MODEL"
        )
    if options.distil and not options.uptrain:
        raise HeadwiseError("--distil is a way of uptraining; give the number of steps with --uptrain")
    is_fit("fitted" if options.kv_method is None else options.kv_method, options.max_tokens, options.repeats)


def with_pooling(content: dict[str, Any], options: Pooling, code: Code) -> dict[str, Any]:
    """Adds any model, with the steps and the data; and the arms, unless the user's config has its own."""
    _check(options)
    if (model := options.pool) is None:
        return content
    config = open_checkpoint(model, options.revision or None, code).config
    if not isinstance(config.kv_heads, int):
        raise HeadwiseError(
            f"the layers of {model} differ in their KV heads, so it has no one ratio to pool from"
        )
    counts = [config.kv_heads, *reversed(fewer_kv_heads(config, model, "pool"))]
    path = Path(model).expanduser()
    start: dict[str, Any] = {"from": str(path.absolute()) if path.is_dir() else os.fspath(model)}
    if options.revision:
        start["revision"] = options.revision
    # What is left out here is that of a stored run, or of the config's format.
    if options.kv_method is not None:
        start["kv_method"] = options.kv_method
    if options.max_tokens != Pooling.max_tokens:
        start["calibration_tokens"] = options.max_tokens
    if options.repeats != Pooling.repeats:
        start["calibration_repeats"] = options.repeats
    changes = {
        "model": start,
        "data": {"length": min(content["data"]["length"], config.context)} | _texts(content["data"], options),
        "training": {"steps": options.uptrain} | ({"distil": 1.0} if options.distil else {}),
    }
    return {"arms": _arms({config.heads // count: count for count in counts})} | merged(content, changes)


def _texts(data: dict[str, Any], options: Pooling) -> dict[str, Any]:
    """The packaged texts are scored, if no others are given. A fit then has the packaged prose."""
    if data.keys() >= {"files", "held_out"} and not options.uptrain and options.kv_method == "mean":
        raise HeadwiseError(
            "--texts is text to fit or to uptrain on, and this study does neither; leave out "
            "--kv-method mean, add --uptrain, or give only --held-out"
        )
    if data.keys() & {"task", "files", "tokens"}:
        return {}
    if options.uptrain:
        raise HeadwiseError("--uptrain needs text to train on; give it with --texts")
    return {"held_out": data.get("held_out", str(DATA / "texts.txt"))}


def _arms(kv_heads: dict[int, int]) -> dict[str, Any]:
    """Returns the model as it is, an arm for each other ratio, and a control for each of those."""
    first, *others = kv_heads
    arms: dict[str, Any] = {f"ratio-{first}": {"model": {"kv_heads": kv_heads[first]}}}
    for ratio in others:
        against = [first, _CLAIMED_RATIO] if _CLAIMED_RATIO in others and ratio > _CLAIMED_RATIO else [first]
        arms[f"ratio-{ratio}"] = {
            "model": {"kv_heads": kv_heads[ratio]},
            "against": [f"ratio-{each}" for each in against],
            "group": "shared KV heads",
        }
    return arms | {
        f"noise-as-{ratio}": {"same_loss_as": f"ratio-{ratio}", "group": "the same loss from noise"}
        for ratio in others
    }
