"""`headwise train`: a config in, a MODEL and its learning curve out."""

from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from jax.sharding import Mesh

from ...metrics.statistics.intervals import mean_with_interval
from ...models.budget import count_budget
from ...models.config import ModelConfig
from ...models.decoder import Decoder, parameter_values
from ...models.devices.mesh import MeshSpec
from ...models.errors import HeadwiseError
from ...weights.files.hosts import on_first
from ...weights.files.supplied_code import Code, read_code
from ..analyses.calibration import AVERAGING_NOTE
from ..inputs.configs import ConfigSource, naming, read_config, validated
from ..inputs.minimal_pairs import MinimalPairs
from ..measures.built_in import chosen_measures
from ..runs.identity import CORRECTIONS, UNUSED, with_stored_defaults
from ..runs.job import Out, RunOptions, describe_run, start_job
from ..runs.record import Record
from ..runs.result import Result
from ..runs.subject import Subject, config_origin
from . import report
from .architecture import (
    first_weights,
    head_notes,
    head_option,
    open_start,
    read_architecture,
    ready_to_train,
    teacher_of,
)
from .checkpoints import KEPT, Checkpoints, read_trained
from .competence import Competence
from .curves import Row, curve_table
from .data.base import Data, checked_material
from .data.sources import open_data
from .evaluation import evaluate
from .fitted_start import fitted_start, is_merged
from .logs import Callback, LogFolder, Logs
from .loop import Training, Watch
from .memory import require_training_memory, training_mesh
from .own_code import with_own_code
from .settings import TrainConfig
from .unused import refuse_unused, unused_keys


def train(
    config: ConfigSource,
    *,
    code: Code = None,
    tensorboard: LogFolder = None,
    callback: Callback | None = None,
    seed: int | None = None,
    precision: str = "highest",
    mesh: MeshSpec = None,
    out: Out = True,
    overwrite: bool = False,
    progress: bool = False,
) -> Result:
    """Trains the model in `config`, a TOML file or a dict, and saves it as `result.folder / "model"`.

    `code` defines the functions and classes that the config names. Each row of the learning curve goes to
    the folder `tensorboard` and to `callback`, as a dict. The tables are `metrics`, `summary` and, for a
    mixture of experts, `load`.
    """
    name, content, base = read_config(config)
    definitions, logs = read_code(code), Logs(tensorboard, callback)
    with naming(name):
        content = with_own_code(content, definitions)
    seed = validated(TrainConfig, content, name).seed if seed is None else seed
    run = RunOptions(seed, precision, out or True, overwrite, progress)

    (plan, start, data, architecture, devices, pairs), record = with_stored_defaults(
        partial(_prepare, name, base, run, mesh, definitions), content, run.out, overwrite
    )
    with naming(name):
        refuse_unused(content, unused_keys(plan, architecture, start))
    settings, measures = plan.training, chosen_measures(plan.measures, plan.ablate_layer, pairs)
    names = ["metrics", "summary", "load"] if architecture.sparse_layers else ["metrics", "summary"]
    reads = [config, code, *data.files(), *(start.origin.files if start else ())]
    with start_job(record, run, tables=names, reads=reads) as job, closing(logs):
        folder = job.storage()
        folder.reserve("model")
        data.prepare(job, architecture)
        material = checked_material(measures, data, architecture, plan.ablate_layer, seed)
        watch = Watch(measures, material, KEPT, partial(logs.add, folder.path.resolve().name, {}))
        checkpoints, saved = Checkpoints(folder, "checkpoints"), folder.path / "model"
        teacher = teacher_of(start, devices, settings)
        training = Training(
            architecture, settings, data, seed, settings.learning_rate, checkpoints, devices, watch, teacher
        )
        first = partial(first_weights, architecture, start, seed, devices, settings)
        merging = [AVERAGING_NOTE] if is_merged(architecture, start) else []
        if fitted := fitted_start(plan.model, architecture, data, start):
            first, merging = partial(fitted.load, folder, settings, devices), fitted.prepare(job)

        def fit() -> list[Row]:
            with job.stage("training") as advance:
                return training.run(first, "model", advance).rows

        rows = folder.parts("training").remember("log", fit, stale=not on_first(saved.exists))
        model, curve = read_trained(saved, architecture, settings, devices), curve_table(rows, measures)
        logs.finish(folder.path.resolve().name, curve.to_dict("records"))
        tables = {"metrics": curve} | _final_tables(model, data, settings.batch, seed)
        notes = [f"The trained model is {saved}.", *head_notes(start), *merging, *report.notes(tables)]
        notes += pairs.notes if pairs else []
        if settings.steps and start is None:
            competence, last = Competence.of(data, plan.data.target_accuracy), curve.iloc[-1]
            if not competence.is_met(last.loss, last.accuracy):
                notes.append(f"The model has not learned its task, which takes {competence}.")
        return job.finish(report, data.name, tables, notes)


def _prepare(
    name: str, base: Path, run: RunOptions, mesh: MeshSpec, code: Code, content: dict[str, Any]
) -> tuple[tuple[TrainConfig, Subject | None, Data, ModelConfig, Mesh | None, MinimalPairs | None], Record]:
    """Checks the config and the memory, and describes the run."""
    plan = validated(TrainConfig, content, name)
    settings = plan.training
    with naming(name):
        if "speed" in plan.measures:
            raise HeadwiseError("measures: speed compares architectures, so only a study has it")
        start = open_start(plan.model, base, code)
        data = open_data(plan.data, base, start, settings.steps)
        architecture = ready_to_train(
            read_architecture(plan.model, data, start), settings, data.length, start
        )
        pairs = plan.read_minimal_pairs(base)
        measures = chosen_measures(plan.measures, plan.ablate_layer, pairs)
        if data.is_ready:
            checked_material(measures, data, architecture, plan.ablate_layer, run.seed)
    devices = training_mesh(mesh, [architecture])
    require_training_memory(architecture, settings, data.length, devices)
    if start and start.keep_stored_head():
        architecture = read_architecture(plan.model, data, start)
        require_training_memory(architecture, settings, data.length, devices)
    with naming(name):
        if fitted := fitted_start(plan.model, architecture, data, start):
            fitted.require_memory()
    options = {
        "architecture": {key: value for key, value in plan.model.items() if key != "from"},
        "data": plan.data.recorded(),
        "training": settings.recorded(),
        "measures": plan.measures,
        "ablate_layer": plan.ablate_layer,
    } | head_option(start)
    origin, inputs = config_origin(name, start, devices), {"text": (data.name, data.identity())}
    if pairs:
        inputs["minimal pairs"] = (pairs.source, pairs.content())
    record = describe_run("train", origin, run, options, inputs) | {CORRECTIONS: list(data.corrections)}
    record[UNUSED] = sorted(unused_keys(plan, architecture, start))
    return (plan, start, data, architecture, devices, pairs), record


def _final_tables(model: Decoder, data: Data, batch: int, seed: int) -> dict[str, pd.DataFrame]:
    config, samples = model.config, data.held_out("test")
    held_out = evaluate(config, parameter_values(model), data, samples, batch)
    count, loss, low, high = (each.item() for each in mean_with_interval(held_out.losses[:, None], seed))
    summary = {
        "sequences": count,
        "loss": loss,
        "ci_low": low,
        "ci_high": high,
        "optimal_loss": data.optimal_loss(),
        "perplexity": 2**loss,
        "accuracy": held_out.accuracy,
    }
    tables = {"summary": pd.DataFrame([summary | count_budget(config, data.length)._asdict()])}
    if config.sparse_layers:
        layer, expert = np.indices(held_out.load.shape).reshape(2, -1)
        columns = {"layer": np.array(config.sparse_layers)[layer], "expert": expert}
        tables["load"] = pd.DataFrame(columns | {"share_topk": held_out.load.ravel()})
    return tables
