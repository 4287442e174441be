"""Between a Hugging Face `config.json` and a `ModelConfig`."""

from dataclasses import asdict, replace
from typing import Any

import pydantic

from ..models.config import ModelConfig
from ..models.errors import HeadwiseError
from .families import FAMILIES
from .families.family import Family, Settings

# Far beyond any trained model; a config past it would take minutes merely to describe.
MAX_LAYERS = 4096

_CONFIG = pydantic.TypeAdapter(ModelConfig)


def validate_config(fields: Settings) -> ModelConfig:
    """Builds a config from plain values, checking their types and names."""
    try:
        return _CONFIG.validate_python(fields, extra="forbid")
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        cause = first["msg"].removeprefix("Value error, ")
        raise HeadwiseError(f"{where}: {cause}" if where else cause) from None


def family_of(published: Settings) -> Family:
    model_type = published.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise HeadwiseError(
            f"the architecture {model_type!r} is not supported; these are: {', '.join(FAMILIES)}"
        )
    return FAMILIES[model_type]


def read_config(published: Settings) -> ModelConfig:
    family = family_of(published)
    if published.get("quantization_config"):
        raise HeadwiseError("quantised checkpoints are not supported; use the model's 16- or 32-bit release")
    renamed = {key: published[alias] for alias, key in family.aliases if alias in published}
    given = {**published, **renamed}
    settings = {
        key: _checked(key, given.get(key, default), default) for key, default in family.defaults.items()
    }
    eos = published.get("eos_token_id")
    try:
        config = replace(
            family.read(settings),
            bos_token=published.get("bos_token_id"),
            eos_tokens=() if eos is None else tuple(eos) if isinstance(eos, list) else (eos,),
        )
    except KeyError as error:
        raise HeadwiseError(f"the setting {error} is missing") from None
    except (TypeError, AttributeError, ArithmeticError) as error:
        raise HeadwiseError(f"a setting has an impossible value ({error})") from None
    return validate_config(asdict(config))


def _checked(key: str, value: Any, default: Any) -> Any:
    """A value must be of its default's type. Null has a meaning for some keys, so it passes."""
    if value is None or default is None:
        return value
    allowed = (int, float) if isinstance(default, float) else (type(default),)
    if type(value) not in allowed:
        raise HeadwiseError(f"{key} must be of type {type(default).__name__}, not {value!r:.40}")
    if key in ("num_hidden_layers", "n_layer") and value > MAX_LAYERS:
        raise HeadwiseError(f"{key} is {value}; the limit is {MAX_LAYERS}")
    return value
