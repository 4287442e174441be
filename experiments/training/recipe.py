"""A checked config: the recipe of each model that it trains, and what those share."""

from abc import ABC, abstractmethod
from contextlib import nullcontext
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

from jax.sharding import Mesh

from ...models.config import ModelConfig
from ...models.decoder import Decoder, placed
from ...models.devices.mesh import MeshSpec
from ...models.errors import HeadwiseError
from ...weights.files.supplied_code import Code, read_code
from ...weights.merging.pooling import with_kv_heads
from ..analyses.calibration import AVERAGING_NOTE
from ..analyses.catalogue import chosen_measures
from ..analyses.measure import Material
from ..inputs.configs import naming, validated
from ..runs.folder import RunFolder
from ..runs.identity import UNUSED, with_stored_defaults
from ..runs.job import Job, describe_run
from ..runs.options import RunOptions
from ..runs.record import Record
from ..runs.subject import Subject, config_origin
from .architecture import TrainedModel, open_start
from .command import TrainingOptions
from .competence import Competence
from .data.base import Data, checked_material
from .data.sources import open_data
from .fitted_start import fitted_start, is_merged
from .initialisation import fresh_model, trained_weights
from .memory import require_training_memory, training_mesh
from .own_checks import check_own_code, require_causal
from .own_code import with_own_code
from .parametrisation import parametrised
from .settings import TrainConfig
from .unused import unused_keys

Config = TypeVar("Config", bound=TrainConfig)


class Recipe:
    """How one kind of model is trained. Its runs differ only in their seeds and their rates.

    `plan` holds its own tables `model`, `data` and `training`. `start` is the MODEL that `from` names.
    """

    def __init__(self, plan: TrainConfig, config: ModelConfig, data: Data, start: Subject | None) -> None:
        self.plan, self.settings, self.data, self.start = plan, plan.training, data, start
        if start and self.settings.parametrisation != "standard":
            raise HeadwiseError(
                "a trained model keeps its parametrisation; leave training.parametrisation out"
            )
        if self.settings.distil and not start:
            raise HeadwiseError(
                "training.distil learns from the model that model.from names, so it needs one"
            )
        check_own_code(config, self.settings, data.length)
        self.config = parametrised(config, self.settings)
        self.fitted = fitted_start(plan.model, self.config, data, start)
        self.unused = unused_keys(plan, self.config, start)  # the keys that would do nothing, with reasons

    @property
    def teacher(self) -> Subject | None:
        """The MODEL as it was before any merge, if the settings distil."""
        return self.start if self.settings.distil else None

    def competence(self) -> Competence:
        return Competence.of(self.data, self.plan.data.target_accuracy)

    def merge_heads(self, job: Job) -> list[str]:
        """Makes any fit that its runs start from. Returns notes on how heads are merged."""
        if self.fitted:
            return self.fitted.prepare(job)
        return [AVERAGING_NOTE] if is_merged(self.config, self.start) else []

    def first_weights(self, seed: int, folder: RunFolder, mesh: Mesh | None) -> Decoder:
        """Returns the initial weights, in float32 and sharded."""
        if self.fitted:
            return self.fitted.load(folder, self.settings, mesh)
        if self.start is None:
            require_causal(model := fresh_model(self.config, self.settings, seed, mesh))
            return model
        model = trained_weights(self.start, mesh, over_data=self.settings.shard_state)
        if is_merged(self.config, self.start):
            model = with_kv_heads(model, self.config.kv_heads)
        return placed(model, mesh, over_data=self.settings.shard_state)


class Setup(ABC, Generic[Config]):
    """The constructor checks the config `name`, whose paths count from `base`, and does no long work."""

    command: ClassVar[str]

    def __init__(
        self, name: str, plan: Config, base: Path, seed: int, mesh: MeshSpec = None, code: Code = None
    ) -> None:
        self.name, self.plan, self.base, self.seed = name, plan, base, seed
        with naming(name):
            self.start = open_start(plan.model, base, code)
            self.data = open_data(plan.data, base, self.start, plan.training.steps)
            self.data_identity = self.data.identity()
            self.recipes = self.read_recipes()
            self.pairs = plan.read_minimal_pairs(base)
            self.measures = chosen_measures(plan.measures, plan.ablate_layer, self.pairs)
            for arm, recipe in self.recipes.items():
                if recipe.data.is_ready:
                    self.material(arm)
        self.mesh = training_mesh(mesh, [each.config for each in self.recipes.values()])

    @classmethod
    def open(
        cls, keys: type[Config], name: str, content: dict[str, Any], base: Path, options: TrainingOptions
    ) -> tuple[Self, Record, RunOptions]:
        """Checks a config as it was read, under the defaults of any stored run that it continues."""
        code = read_code(options.code)
        with naming(name):
            content = with_own_code(content, code)
        run = options.run(validated(keys, content, name).seed)

        def prepare(content: dict[str, Any]) -> tuple[Self, Record]:
            setup = cls(name, validated(keys, content, name), base, run.seed, options.mesh, code)
            return setup, setup.record(run)

        return *with_stored_defaults(prepare, content, run.out, run.overwrite), run

    @abstractmethod
    def read_recipes(self) -> dict[str, Recipe]:
        """Returns the recipes by arm. A config without arms has one, whose name is empty."""

    def material(self, arm: str = "") -> Material:
        """Returns what the arm's models are measured on, or refuses a measure that cannot run on them."""
        recipe = self.recipes[arm]
        with naming(f"arm {arm}") if arm else nullcontext():
            return checked_material(
                self.measures, recipe.data, recipe.config, self.plan.ablate_layer, self.seed
            )

    @property
    def all_data(self) -> list[Data]:
        """The recipes' data, each once."""
        return list(dict.fromkeys(each.data for each in self.recipes.values()))

    def files(self) -> list[Path]:
        """Returns the user's files of data and weights that are read."""
        weights = self.start.origin.files if self.start else []
        return [file for each in self.all_data for file in each.files()] + weights

    def require_memory(self) -> None:
        for recipe in self.recipes.values():
            require_training_memory(recipe.config, recipe.settings, recipe.data.length, self.mesh)
            if recipe.fitted:
                recipe.fitted.require_memory()

    @abstractmethod
    def recorded(self) -> tuple[dict[str, Any], dict[str, tuple[str, object]]]:
        """Returns the options of the run's record, and any inputs beside the data."""

    def recorded_model(self) -> dict[str, Any]:
        """Returns the keys that the config gives, and the way in which a trained model's heads merge."""
        table = {key: value for key, value in self.plan.model.items() if key != "from"}
        return {"kv_method": TrainedModel().kv_method} | table if self.start else table

    def record(self, run: RunOptions) -> Record:
        """Checks the memory, and describes the run. It fetches the weights of any starting model."""
        self.require_memory()
        if has_own_head := bool(self.start and self.start.keep_stored_head()):  # another architecture
            self.recipes = self.read_recipes()
            self.require_memory()
        options, inputs = self.recorded()
        options |= {"output_head": "as stored" if has_own_head else None}
        inputs = {"text": (self.data.name, self.data_identity)} | inputs
        origin = config_origin(self.name, self.start, self.mesh)
        unused = set.intersection(*(set(each.unused) for each in self.recipes.values()))
        return describe_run(self.command, origin, run, options, inputs) | {UNUSED: sorted(unused)}

    def prepare(self, job: Job) -> list[str]:
        """Makes the data ready, and any fits that the runs start from. Returns notes on how heads merge."""
        # Backwards, so that the baseline's tokenizer is the one in the record.
        for recipe in {each.data: each for each in reversed(self.recipes.values())}.values():
            recipe.data.prepare(job, recipe.config)
        job.notes[:] = dict.fromkeys(job.notes)
        return list(dict.fromkeys(note for each in self.recipes.values() for note in each.merge_heads(job)))

    def head_notes(self) -> list[str]:
        if not (self.start and self.start.has_own_head):
            return []
        name = self.start.name
        return [f"{name} is marked as tied, but its stored output head differs; the head is kept, untied."]
