"""A study's definition, from a packaged preset, the user's TOML file, or the one on top of the other."""

from importlib.resources import as_file, files
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, StringConstraints, model_validator

from ...metrics.statistics.settling import FIRST_STAGE, MOST_SEEDS
from ...models.errors import HeadwiseError
from ..inputs.configs import ConfigSource, Section, merged, read_config
from ..inputs.lists import parse_choice
from ..training.settings import Count, Fraction, Rate, SectionOfTables, Seed, Strings, TrainConfig

STUDIES = ("kv-sharing", "experts", "shape", "gating")
PRESETS = ("quick", "cpu", "full")
# These have one more preset, with enough seeds for precise comparisons.
SETTLED_STUDIES, SETTLED = ("kv-sharing", "experts", "shape"), "verdict"
_ALTERNATIVES = {
    "task": ("files", "tokens", "held_out", "test_share", "vocab_size"),
    "files": ("task", "tokens"),
    "tokens": ("task", "files", "vocab_size"),
    "tokenizer": ("vocab_size",),
}

Name = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.+=-]{0,39}$")]  # of a folder too
Rates = Annotated[list[Rate], Field(max_length=100)]
Seeds = Annotated[int, Field(ge=1, le=MOST_SEEDS)]  # as many as a verdict may advise


class Level(SectionOfTables):
    model: dict[str, Any] = Field(default_factory=dict)
    data: dict[str, Any] = Field(default_factory=dict)
    training: dict[str, Any] = Field(default_factory=dict)
    learning_rates: Rates = Field(default_factory=list)
    adjust: str | None = None
    draws: Seed = 0  # another number gives other first weights and another order of the data


class ArmSettings(Level):
    against: Strings | None = None
    group: str = ""
    kv_ratio: Count | None = None  # the study is refused if the arm has another
    same_loss_as: str | None = None  # the arm whose loss this control gets from noise in the baseline


class ClassifierSettings(Section):
    seeds: Annotated[int, Field(ge=2, le=MOST_SEEDS)] = 10
    steps: Count = 800
    batch: Annotated[int, Field(ge=1, le=2**16)] = 64
    width: Annotated[int, Field(ge=4, le=4096, multiple_of=4)] = 64
    strengths: list[Fraction] = Field(default=[0.25, 0.5, 0.75])  # beside 0 and 1
    depths: Annotated[list[Annotated[int, Field(ge=1, le=64)]], Field(min_length=1)] = Field(
        default=[1, 2, 4]
    )
    learning_rates: Annotated[list[Rate], Field(min_length=1)] = Field(default=[0.003, 0.01, 0.03])


class StudyConfig(TrainConfig):
    seeds: Seeds = 3
    learning_rates: Rates = Field(default_factory=list)
    extend_search: Annotated[int, Field(ge=0, le=20)] = 4
    target_loss: Rate | None = None
    budget: str = "weights"
    primary: str = "loss"
    margin: Rate | dict[str, Rate] | None = None
    half_width: Rate | None = None
    max_seeds: Seeds = 40
    classifiers: ClassifierSettings | None = None
    arms: dict[Name, ArmSettings] = Field(default_factory=dict)
    factors: dict[Name, Annotated[dict[Name, Level], Field(min_length=2)]] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _first_stage(cls, given: Any) -> Any:
        return (
            {"seeds": FIRST_STAGE} | given if isinstance(given, dict) and given.get("half_width") else given
        )

    @model_validator(mode="after")
    def _stages_fit(self) -> Self:
        if self.half_width and self.seeds < FIRST_STAGE:
            raise HeadwiseError(
                f"with half_width, seeds is the first stage, which needs {FIRST_STAGE} or more, "
                f"not {self.seeds}"
            )
        return self

    def margins(self, primary: str) -> dict[str, float]:
        """By measure. A single number is the `primary` measure's."""
        if isinstance(self.margin, dict):
            return self.margin
        return {primary: self.margin} if self.margin else {}


def overlaid(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Merges `changes` in. Arms and factors are replaced whole, and a choice removes its alternatives."""
    base = {key: value for key, value in base.items() if key not in {"arms", "factors"} & changes.keys()}
    data, training = (
        changes[key] if isinstance(changes.get(key), dict) else {} for key in ("data", "training")
    )
    dropped = [each for key in data for each in _ALTERNATIVES.get(key, ())]
    if "data" in base:
        base["data"] = {key: value for key, value in base["data"].items() if key not in dropped}
    if "learning_rate" in training:
        base.pop("learning_rates", None)
    return merged(base, changes)


def packaged(name: str, preset: str, *, has_texts: bool = False) -> dict[str, Any]:
    """A preset's table `on_task` holds what suits only its own task, and not the user's text."""
    with as_file(files("headwise.experiments") / "data" / "studies" / f"{name}.toml") as path:
        content = read_config(path)[1]
    chosen = content.pop("presets")[preset]
    on_task = chosen.pop("on_task", {})
    return overlaid(overlaid(content, chosen), {} if has_texts else on_task)


def read_definition(
    name: str | None, preset: str | None, config: ConfigSource | None, *, pooled: bool, has_texts: bool
) -> tuple[str, dict[str, Any], Path]:
    """Returns the study's title, its content, and the folder from which its paths count."""
    if pooled and name != "kv-sharing":
        raise HeadwiseError("--pool belongs to the study kv-sharing")
    if name is None:
        if config is None or preset is not None:
            raise HeadwiseError(
                f"name a study ({', '.join(STUDIES)}), or give --config FILE without --preset"
            )
        return read_config(config)
    if str(name).endswith(".toml"):
        raise HeadwiseError(f"a study in a file is given with --config, as in --config {name}")
    parse_choice(name, "study", STUDIES)
    offered = (*PRESETS, SETTLED) if name in SETTLED_STUDIES else PRESETS
    preset = parse_choice(preset or PRESETS[0], "preset", offered)
    title, changes, base = (f"{name} {preset}", {}, Path()) if config is None else read_config(config)
    data = changes.get("data")
    has_texts |= isinstance(data, dict) and bool(data.keys() & {"files", "tokens"})
    content = packaged("kv-pooling" if pooled else name, preset, has_texts=has_texts)
    return title, overlaid(content, changes), base
