"""Between a Hugging Face `config.json` and a `ModelConfig`."""

import re
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

import pydantic

from ...models.config import ModelConfig, Rotary
from ...models.errors import HeadwiseError
from ...models.own_parts import own_parts
from . import FAMILIES
from .family import Family
from .hybrid import resolved_sizes
from .keys import KEYS, Settings
from .unsupported import unsupported_architecture

# Far beyond any trained model; a config past it would take minutes merely to describe.
MAX_LAYERS = 4096

_CONFIG = pydantic.TypeAdapter(ModelConfig)


def validate_config(fields: Settings) -> ModelConfig:
    """Builds a config from plain values, checking their types and names."""
    try:
        return _CONFIG.validate_python(fields, extra="forbid")
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        # A setting that takes one value or a list has the type that was tried among its place's parts.
        where = ".".join(str(part) for part in first["loc"] if not re.search(r"^(int|bool)$|\[", str(part)))
        cause = first["msg"].removeprefix("Value error, ")
        raise HeadwiseError(f"{where}: {cause}" if where else cause) from None


def family_of(published: Settings) -> Family:
    for family in FAMILIES.values():
        if published.get("model_type") in (family.model_type, *(family.part_of or ())[:1]):
            return family
    raise HeadwiseError(unsupported_architecture(published))


def loading_obstacle(published: Settings, format: str | None) -> str | None:
    """Why the weights of a supported architecture cannot be loaded, if they are quantised in `format`."""
    if format in (None, family_of(published).quantisation):
        return None
    return f"the weights are quantised in {format}, which headwise cannot load; use a 16- or 32-bit release"


def read_config(published: Settings) -> ModelConfig:
    """The architecture, whether or not its weights can be loaded."""
    family = family_of(published)
    if family.part_of and published["model_type"] != family.model_type:
        if not isinstance(published.get("text_config") or {}, dict):
            raise HeadwiseError("text_config must be a table of settings")
        published = family.part_of[1](published)
    is_bidirectional = published.get("use_bidirectional_attention") not in (None, False, "vision")
    if published.get("is_causal") is False or is_bidirectional:
        setting = "is_causal is false" if published.get("is_causal") is False else "it is bidirectional"
        raise HeadwiseError(f"{setting}, so tokens attend to later ones; headwise runs causal models only")
    given = {key: published[alias] for alias, key in family.aliases if alias in published} | dict(published)
    settings = {
        key: _checked(key, given.get(key, default), default) for key, default in family.defaults.items()
    }
    try:
        config = family.read(settings)
    except KeyError as error:
        raise HeadwiseError(f"the setting {error} is missing") from None
    except (TypeError, AttributeError, ArithmeticError) as error:
        nulls = [key for key, value in settings.items() if value is None and family.defaults[key] is not None]
        cause = f"these are null: {', '.join(nulls)}" if nulls else str(error).splitlines()[0]
        raise HeadwiseError(f"a setting has an impossible value ({cause})") from None
    bos, eos = published.get("bos_token_id"), published.get("eos_token_id")
    tokens = {
        "bos_token": config.bos_token if bos is None else bos,
        "eos_tokens": () if eos is None else eos if isinstance(eos, list) else (eos,),
    }
    return validate_config(asdict(config) | tokens)


def _checked(key: str, value: Any, default: Any) -> Any:
    """A value must be of its default's type. Null has a meaning for some keys, so it passes."""
    if value is None or default is None:
        return value
    allowed = (int, float) if isinstance(default, float) else (type(default),)
    if type(value) not in allowed:
        raise HeadwiseError(f"{key} must be of type {type(default).__name__}, not {value!r:.40}")
    if key in KEYS["layers"] and value > MAX_LAYERS:
        raise HeadwiseError(f"{key} is {value}; the limit is {MAX_LAYERS}")
    return value


def write_config(config: ModelConfig, family: str | None = None) -> dict[str, Any]:
    """The `config.json` of the given family, or of the first that reads back as the same model."""
    if own_parts(config):
        raise HeadwiseError("no Hugging Face family has this model's own code; save it in the orbax format")
    eos = config.eos_tokens[0] if len(config.eos_tokens) == 1 else list(config.eos_tokens) or None
    for each in FAMILIES.values() if family is None else [family_of({"model_type": family})]:
        published = {
            "model_type": each.model_type,
            "architectures": [each.architecture],
            **{
                key: value
                for key, value in each.write(config).items()
                if key in each.defaults and (value, each.defaults[key]) != (None, None)
            },
            "bos_token_id": config.bos_token,
            "eos_token_id": eos,
            "pad_token_id": None,
        }
        if each.heads_divide_width and config.width % config.heads:
            continue
        with suppress(HeadwiseError):
            if _arithmetic(read_config(published)) == _arithmetic(config):
                return published
    which = "no Hugging Face family can" if family is None else f"the {family} family cannot"
    raise HeadwiseError(f"{which} express this architecture; save it in the orbax format")


def _arithmetic(config: ModelConfig) -> ModelConfig:
    """With one spelling for what can be said in several ways, and for what is never used."""
    experts, first = config.experts, config.first_attention
    if experts and experts.top_groups == experts.groups:
        experts = replace(experts, groups=1, top_groups=1, group_top_k=1)
    return replace(
        config,
        attention_scale=float(f"{first.score_scale:.10g}"),  # some families store a root of it
        recurrent=resolved_sizes(config),
        rotary=Rotary(fraction=0.0) if config.rotary and not config.rotary.fraction else config.rotary,
        experts=experts,
        latent=config.latent and replace(config.latent, value_size=first.value_size),
        window_rotary=None if config.window_rotary == config.rotary else config.window_rotary,
        ffn_width=config.ffn_width if len(config.sparse_layers) < config.layers else 1,
        full_attention_layers=config.full_attention_layers if config.window else (),
    )
