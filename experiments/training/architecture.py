"""From a config's `[model]` table to an architecture, and to the weights with which training starts."""

import os
from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from ...models.config import Experts, Latent, ModelConfig, Rotary
from ...models.decoder import Decoder, parameter_values, placed
from ...models.errors import HeadwiseError
from ...models.own_code import Own
from ...models.own_parts import EDITS, MODULES, with_parts
from ...weights.families.translation import MAX_LAYERS, validate_config
from ...weights.files.supplied_code import Code
from ...weights.merging.pooling import regrouped, with_kv_heads
from ...weights.merging.windows import DEFAULT_TOKENS, check_max_tokens
from ..analyses.calibration import KV_METHODS
from ..inputs.configs import naming, refuse_unknown
from ..inputs.lists import parse_choice
from ..report.wording import listed
from ..runs.subject import Subject
from .data.base import Data
from .distillation import Teacher
from .initialisation import fresh_model
from .own_checks import check_own_code, require_causal
from .parametrisation import parametrised
from .settings import TrainingSettings

_FROM_DATA = ("vocab_size", "bos_token", "eos_tokens")
_KEYS = [each.name for each in fields(ModelConfig) if each.name not in _FROM_DATA]
_NULLABLE = [each.name for each in fields(ModelConfig) if each.default is None] + ["rotary"]
_WITH_FROM = ["revision", "kv_heads", "kv_method", "calibration_tokens"]
_LIMITS = {"layers": MAX_LAYERS, "ffn_depth": 64}


def beside(base: Path, name: str) -> str:
    """Returns `name` as a path from the config's folder if that exists, and otherwise as a hub name."""
    return str(base / name) if os.path.exists(base / name) else name


def open_start(table: Mapping[str, Any], base: Path, code: Code = None) -> Subject | None:
    """Opens the MODEL that `from` names, if the table has that key."""
    if "from" not in table:
        return None
    if not all(isinstance(table.get(key, ""), str) for key in ("from", "revision")):
        raise HeadwiseError("model: from and revision must be strings")
    return Subject(beside(base, table["from"]), table.get("revision"), None, None, code)


def head_option(start: Subject | None) -> dict[str, str | None]:
    """Keeps a run with the stored head apart from one of release 0.1.0, which dropped that head."""
    return {"output_head": "as stored" if start and start.has_own_head else None}


def head_notes(start: Subject | None) -> list[str]:
    if not (start and start.has_own_head):
        return []
    return [f"{start.name} is marked as tied, but its stored output head differs; the head is kept, untied."]


def read_architecture(table: Mapping[str, Any], data: Data, start: Subject | None) -> ModelConfig:
    with naming("model"):
        config = _fresh(table, data) if start is None else _continued(table, start, data)
    if data.length > config.context:
        raise HeadwiseError(f"data.length ({data.length}) exceeds the model's context ({config.context})")
    return config


def ready_to_train(
    config: ModelConfig, settings: TrainingSettings, length: int, start: Subject | None
) -> ModelConfig:
    """Returns the config under its parametrisation, once any code of the user's has been tried."""
    if start and settings.parametrisation != "standard":
        raise HeadwiseError("a trained model keeps its parametrisation; leave training.parametrisation out")
    if settings.distil and not start:
        raise HeadwiseError("training.distil learns from the model that model.from names, so it needs one")
    check_own_code(config, settings, length)
    return parametrised(config, settings)


def _continued(table: Mapping[str, Any], start: Subject, data: Data) -> ModelConfig:
    config = start.config
    if start.tokenizer.overruling_bos is not None:
        config = replace(config, bos_token=data.bos)
    if config.eos_tokens and data.eos not in config.eos_tokens:  # a chat model also learns to end a document
        config = replace(config, eos_tokens=(*config.eos_tokens, data.eos))
    if others := [key for key in table if key not in ("from", *_WITH_FROM)]:
        raise HeadwiseError(f"with 'from', only {listed(_WITH_FROM)} can be set, not {others[0]!r:.60}")
    parse_choice(table.get("kv_method", KV_METHODS[0]), "kv_method", KV_METHODS)
    check_max_tokens(table.get("calibration_tokens", DEFAULT_TOKENS))
    if type(kv_heads := table.get("kv_heads", config.kv_heads)) is not int:
        raise HeadwiseError(f"kv_heads must be a whole number, not {kv_heads!r:.40}")
    return regrouped(config, kv_heads)


def _fresh(table: Mapping[str, Any], data: Data) -> ModelConfig:
    refuse_unknown(table, [*_KEYS, *MODULES, "edits", "from"])
    parts = _own_parts(table)
    table = {key: value for key, value in table.items() if key in _KEYS}
    for key, kind in (("rotary", Rotary), ("window_rotary", Rotary), ("experts", Experts)):
        if isinstance(table.get(key), dict):
            refuse_unknown(table[key], [each.name for each in fields(kind)])
    given = {"width": 64, "layers": 2, "heads": 4, "tied_embeddings": True, "context": data.length}
    given |= {key: None if value is False and key in _NULLABLE else value for key, value in table.items()}
    for key in ("width", "layers", "heads", "kv_heads", "head_size", "ffn_width", "ffn_depth"):
        value, most = given.get(key, 1), _LIMITS.get(key, 2**20)
        if type(value) is not int or not 1 <= value <= most:
            raise HeadwiseError(f"{key} must be a whole number from 1 to {most:,}, not {value!r:.40}")
    width, heads = given["width"], given["heads"]
    if "head_size" not in given and width % heads:
        raise HeadwiseError(f"heads ({heads}) must divide width ({width}), unless head_size is given")
    derived = {"kv_heads": heads, "head_size": width // heads, "ffn_width": 4 * width}
    if isinstance(given.get("latent"), dict):
        given["latent"] = _latent(given["latent"], (derived | given)["head_size"])
    from_data = {"vocab_size": data.vocab_size, "bos_token": data.bos, "eos_tokens": (data.eos,)}
    return with_parts(validate_config(derived | given | from_data), parts)


def _latent(table: dict[str, Any], head_size: int) -> dict[str, Any]:
    """Half of each key is shared, by default. `as_kv_heads` asks for the cache size of so many KV heads."""
    refuse_unknown(table, [*(each.name for each in fields(Latent)), "as_kv_heads"])
    table = {"shared_key_size": head_size // 4 * 2, **table}
    if (kv_heads := table.pop("as_kv_heads", None)) is None:
        return table
    if "kv_rank" in table or {type(kv_heads), type(table["shared_key_size"])} != {int} or kv_heads < 1:
        raise HeadwiseError("latent takes either kv_rank or as_kv_heads; its sizes are whole numbers from 1")
    return table | {"kv_rank": 2 * kv_heads * head_size - table["shared_key_size"]}


def _own_parts(table: Mapping[str, Any]) -> dict[str, Own]:
    """An arm turns off a part that `[model]` has with `false`."""
    if not isinstance(edits := table.get("edits") or {}, dict):
        raise HeadwiseError(f"edits must be a table of sites and functions, not {edits!r:.40}")
    given = {key: table.get(key) for key in MODULES} | {EDITS + site: each for site, each in edits.items()}
    parts = {place: each for place, each in given.items() if each is not None and each is not False}
    for place, each in parts.items():
        if not isinstance(each, Own):
            raise HeadwiseError(f"{place:.60} must be a function or a class, or its name, not {each!r:.40}")
    return parts


def trained_weights(start: Subject, mesh: Mesh | None, *, over_data: bool = False) -> Decoder:
    return jax.tree.map(lambda each: each.astype(jnp.float32), start.load_on(mesh, over_data=over_data))


def teacher_of(start: Subject | None, mesh: Mesh | None, settings: TrainingSettings) -> Teacher | None:
    """Returns the MODEL as it was before any merge, if the settings distil."""
    if start is None or not settings.distil:
        return None
    return Teacher(
        start.config, lambda: parameter_values(trained_weights(start, mesh, over_data=settings.shard_state))
    )


def first_weights(
    config: ModelConfig, start: Subject | None, seed: int, mesh: Mesh | None, settings: TrainingSettings
) -> Decoder:
    """Returns the initial weights, in float32 and sharded."""
    if start is None:
        require_causal(model := fresh_model(config, settings, seed, mesh))
        return model
    over_data = settings.shard_state
    model = trained_weights(start, mesh, over_data=over_data)
    model = model if model.config.kv_heads == config.kv_heads else with_kv_heads(model, config.kv_heads)
    return placed(model, mesh, over_data=over_data)
