"""A config's `[model]` table, and the architecture that it describes."""

import os
from collections.abc import Collection, Mapping
from dataclasses import MISSING, fields, is_dataclass, replace
from functools import partial
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, Literal, get_args

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter, ValidationError, create_model

from ...models.config import OWN_MIXER, Latent, ModelConfig
from ...models.errors import HeadwiseError, naming
from ...models.own_code import Own
from ...models.own_parts import EDITS, MODULES, with_parts
from ...weights.families.translation import MAX_LAYERS, validate_config
from ...weights.files.supplied_code import Code
from ...weights.merging.pooling import regrouped
from ...weights.merging.repeats import DEFAULT_REPEATS
from ...weights.merging.windows import DEFAULT_TOKENS
from ..inputs.configs import Section, refuse_unknown, validated
from ..report.wording import listed
from ..runs.options import LoadingOptions
from ..runs.subject import Subject
from .data.base import Data

_FROM_DATA = ("vocab_size", "bos_token", "eos_tokens")
_Size = Annotated[int, Field(ge=1, le=2**20)]
_SIZE = TypeAdapter(_Size)


def _sizes(value: Any) -> int | list[int]:
    """One size, or one for each layer."""
    check = partial(_SIZE.validate_python, strict=True)
    try:
        return list(map(check, value)) if isinstance(value, list | tuple) else check(value)
    except ValidationError as error:
        raise HeadwiseError(f"{error.errors()[0]['msg'].lower()}, not {value!r:.40}") from None


_Sizes = Annotated[Any, AfterValidator(_sizes)]


def _plain_setting(annotation: Any, value: Any) -> Any:
    """TOML has no null, so `false` stands for none. A misspelt key in a part's table gets a hint."""
    kinds = get_args(annotation) or (annotation,)
    for kind in filter(is_dataclass, kinds) if isinstance(value, dict) else ():
        refuse_unknown(value, [each.name for each in fields(kind)] + ["as_kv_heads"] * (kind is Latent))
    return None if value is False and NoneType in kinds else value


def _code_or_none(value: Any) -> Own | None:
    """An arm turns off a part that `[model]` has with `false`."""
    if not (value is None or value is False or isinstance(value, Own)):
        raise HeadwiseError(f"input should be a function or a class, or its name, not {value!r:.40}")
    return value or None


_Part = Annotated[Any, AfterValidator(_code_or_none)]
# The keys are the fields of `ModelConfig`, which checks their values in the end. Sizes are checked first,
# since others are worked out from them.
_KEYS: dict[str, Any] = {
    each.name: (
        _Size
        if each.type is int and each.default is MISSING
        else Annotated[Any, AfterValidator(partial(_plain_setting, each.type))],
        None,
    )
    for each in fields(ModelConfig)
    if each.name not in _FROM_DATA
} | {
    "context": (Any, None),
    **dict.fromkeys(("kv_heads", "head_size", "ffn_width"), (_Sizes, None)),
    "layers": (Annotated[int, Field(ge=1, le=MAX_LAYERS)], None),
    "ffn_depth": (Annotated[int, Field(ge=1, le=64)], None),
    **dict.fromkeys(MODULES, (_Part, None)),
    "edits": (Annotated[dict[str, _Part], BeforeValidator(lambda edits: edits or {})], None),
    "from": (str, None),  # only for the hint at a misspelling: a table that has it is a `TrainedModel`
}
_FreshModel = create_model("FreshModel", __base__=Section, **_KEYS)


class TrainedModel(Section):
    """The keys that go with `from`."""

    revision: str | None = None
    kv_heads: _Sizes | None = None
    kv_method: Literal["mean", "fitted"] = "fitted"
    calibration_tokens: Annotated[int, Field(ge=2)] = DEFAULT_TOKENS
    calibration_repeats: Annotated[float, Field(ge=0, lt=1)] = DEFAULT_REPEATS

    @classmethod
    def of(cls, table: Mapping[str, Any]) -> "TrainedModel":
        return validated(cls, {key: value for key, value in table.items() if key != "from"}, "")

    @classmethod
    def refuse_misplaced(cls, unknown: Collection[str]) -> None:
        for key in unknown:
            keys = listed(list(cls.model_fields))
            raise HeadwiseError(f"with 'from', only {keys} can be set, not {key!r:.60}")


def beside(base: Path, name: str) -> str:
    """Returns `name` as a path from the config's folder if that exists, and otherwise as a hub name."""
    return str(base / name) if os.path.exists(base / name) else name


def open_start(table: Mapping[str, Any], base: Path, code: Code = None) -> Subject | None:
    """Opens the MODEL that `from` names, if the table has that key."""
    if "from" not in table:
        return None
    if not all(isinstance(table.get(key, ""), str) for key in ("from", "revision")):
        raise HeadwiseError("model: from and revision must be strings")
    return Subject(beside(base, table["from"]), table.get("revision"), LoadingOptions(code=code))


def read_architecture(table: Mapping[str, Any], data: Data, start: Subject | None) -> ModelConfig:
    with naming("model"):
        config = _fresh(table, data) if start is None else _continued(TrainedModel.of(table), start, data)
    if data.length > config.context:
        raise HeadwiseError(f"data.length ({data.length}) exceeds the model's context ({config.context})")
    if data.positions > config.context:
        if start:
            raise HeadwiseError(
                f"a task with labels needs a data.length below the context ({config.context})"
            )
        config = replace(config, context=data.positions)  # for the BOS
    return config


def _continued(changes: TrainedModel, start: Subject, data: Data) -> ModelConfig:
    config = start.config
    if start.tokenizer.overruling_bos is not None:
        config = replace(config, bos_token=data.bos)
    if config.eos_tokens and data.eos not in config.eos_tokens:  # a chat model also learns to end a document
        config = replace(config, eos_tokens=(*config.eos_tokens, data.eos))
    return regrouped(config, config.kv_heads if changes.kv_heads is None else changes.kv_heads)


def _fresh(table: Mapping[str, Any], data: Data) -> ModelConfig:
    checked = validated(_FreshModel, table, "")
    given = {"width": 64, "layers": 2, "heads": 4, "tied_embeddings": True, "context": data.length}
    given |= {key: getattr(checked, key) for key in table}
    parts = {place: given.pop(place, None) for place in MODULES}
    parts |= {EDITS + site: edit for site, edit in given.pop("edits", {}).items()}
    width, heads = given["width"], given["heads"]
    if "head_size" not in given and width % heads:
        raise HeadwiseError(f"heads ({heads}) must divide width ({width}), unless head_size is given")
    given = {"kv_heads": heads, "head_size": width // heads, "ffn_width": 4 * width} | given
    mixers = given.get("mixers", OWN_MIXER if parts["mixer"] else ())
    given["mixers"] = [mixers] * given["layers"] if isinstance(mixers, str) else mixers
    if isinstance(given.get("latent"), dict):
        given["latent"] = _latent(given["latent"], int(np.min(given["head_size"])))
    given |= {"vocab_size": data.vocab_size, "bos_token": data.bos, "eos_tokens": (data.eos,)}
    return with_parts(validate_config(given), {place: own for place, own in parts.items() if own})


def _latent(table: dict[str, Any], head_size: int) -> dict[str, Any]:
    """Half of each key is shared, by default. `as_kv_heads` asks for the cache size of so many KV heads."""
    table = {"shared_key_size": head_size // 4 * 2, **table}
    if (kv_heads := table.pop("as_kv_heads", None)) is None:
        return table
    if "kv_rank" in table or {type(kv_heads), type(table["shared_key_size"])} != {int} or kv_heads < 1:
        raise HeadwiseError("latent takes either kv_rank or as_kv_heads; its sizes are whole numbers from 1")
    return table | {"kv_rank": 2 * kv_heads * head_size - table["shared_key_size"]}
