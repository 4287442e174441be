"""The keys of a study's config, and how changes are laid over one. docs/studies.md explains each key."""

from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from ...metrics.statistics.settling import FIRST_STAGE, MOST_SEEDS
from ...models.budget import Budget
from ...models.errors import HeadwiseError, parse_choice
from ..inputs.configs import Section, merged
from ..training.settings import DIFFICULTIES, Count, Name, Rate, SectionOfTables, Seed, Strings, TrainConfig

_ALTERNATIVES = {
    "task": ("files", "tokens", "held_out", "test_share", "vocab_size"),
    "files": ("task", "tokens", "tests", *DIFFICULTIES),
    "tokens": ("task", "files", "vocab_size", "tests", *DIFFICULTIES),
    "tokenizer": ("vocab_size",),
}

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


Cost = Annotated[str, AfterValidator(lambda name: parse_choice(name, "cost", Budget._fields))]


class LadderSettings(Section):
    factor: str  # whose levels are the sizes
    against: Cost = "parameters"


class FrontierSettings(Section):
    measure: str | None = None
    against: Cost | None = None


def _short_for(key: str) -> BeforeValidator:
    """Lets a name stand for a table with that one key, and `false` for none."""
    return BeforeValidator(
        lambda given: {key: given} if isinstance(given, str) else None if given is False else given
    )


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
    arms: dict[Name, ArmSettings] = Field(default_factory=dict)
    factors: dict[Name, Annotated[dict[Name, Level], Field(min_length=2)]] = Field(default_factory=dict)
    ladder: Annotated[LadderSettings | None, _short_for("factor")] = None
    frontier: Annotated[FrontierSettings | None, _short_for("against")] = None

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

    @model_validator(mode="after")
    def _ladder_fits(self) -> Self:
        if self.ladder is None:
            return self
        if (factor := self.ladder.factor) not in self.factors:
            raise HeadwiseError(
                f"ladder: {factor!r:.60} is no factor; give its sizes under [factors.{factor:.40}]"
            )
        if any(level.adjust for level in self.factors[factor].values()):
            raise HeadwiseError(
                f"factors.{factor}: a ladder's size cannot be adjusted; set adjust in the arms"
            )
        return self


def overlaid(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Merges `changes` in. Arms and factors are replaced whole, and a choice removes its alternatives."""
    base = {key: value for key, value in base.items() if key not in {"arms", "factors"} & changes.keys()}
    data, training = (
        changes[key] if isinstance(changes.get(key), dict) else {} for key in ("data", "training")
    )
    dropped = [each for key in data for each in _ALTERNATIVES.get(key, ())]
    if "data" in base:
        dropped += (
            DIFFICULTIES if data.get("task", base["data"].get("task")) != base["data"].get("task") else []
        )
        base["data"] = {key: value for key, value in base["data"].items() if key not in dropped}
    if "learning_rate" in training:
        base.pop("learning_rates", None)
    return merged(base, changes)
