"""`headwise train`: a config in, a MODEL and its learning curve out."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from jax.sharding import Mesh

from ...metrics.statistics import mean_with_interval
from ...models.budget import count_budget
from ...models.config import ModelConfig
from ...models.decoder import Decoder, parameter_values
from ...models.mesh import MeshSpec
from ...weights.checkpoint import open_checkpoint
from ...weights.hosts import on_first
from ..inputs.configs import ConfigSource, naming, read_config, validated
from ..runs.identity import with_stored_defaults
from ..runs.job import Out, RunOptions, describe_run, start_job
from ..runs.record import Record
from ..runs.result import Result
from ..runs.subject import Subject, config_origin
from . import report
from .architecture import first_weights, head_notes, head_option, open_start, read_architecture
from .checkpoints import Checkpoints
from .data import Data
from .evaluation import evaluate
from .loop import Training, require_training_memory, training_mesh
from .settings import TrainConfig, TrainingSettings
from .sources import open_data


def train(
    config: ConfigSource,
    *,
    seed: int | None = None,
    precision: str = "highest",
    mesh: MeshSpec = None,
    out: Out = True,
    overwrite: bool = False,
    progress: bool = False,
) -> Result:
    """Trains the model in `config`, a TOML file or a dict, and saves it as `result.folder / "model"`.

    The tables are `metrics`, `summary` and, for a mixture of experts, `load`.
    """
    name, content, base = read_config(config)
    seed = validated(TrainConfig, content, name).seed if seed is None else seed
    run = RunOptions(seed, precision, out or True, overwrite, progress)

    (settings, start, data, architecture, devices), record = with_stored_defaults(
        partial(_prepare, name, base, run, mesh), content, run.out, overwrite
    )
    names = ["metrics", "summary", "load"] if architecture.sparse_layers else ["metrics", "summary"]
    reads = [config, *data.files(), *(start.origin.files if start else ())]
    with start_job(record, run, tables=names, reads=reads) as job:
        folder = job.storage()
        folder.reserve("model")
        data.prepare(job, architecture)
        checkpoints, saved = Checkpoints(folder, "checkpoints"), folder.path / "model"
        training = Training(architecture, settings, data, seed, settings.learning_rate, checkpoints, devices)
        first = partial(first_weights, architecture, start, seed, devices, over_data=settings.shard_state)

        def fit() -> list[dict[str, float]]:
            with job.stage("training") as advance:
                return training.run(first, "model", advance)

        rows = folder.parts("training").remember("log", fit, stale=not on_first(saved.exists))
        model = open_checkpoint(saved).model(devices, over_data=settings.shard_state)
        tables = {"metrics": pd.DataFrame(rows)} | _final_tables(model, data, settings.batch, seed)
        notes = [f"The trained model is {saved}.", *head_notes(start), *report.notes(tables)]
        return job.finish(report, data.name, tables, notes)


def _prepare(
    name: str, base: Path, run: RunOptions, mesh: MeshSpec, content: dict[str, Any]
) -> tuple[tuple[TrainingSettings, Subject | None, Data, ModelConfig, Mesh | None], Record]:
    """Checks the config and the memory, and describes the run."""
    plan = validated(TrainConfig, content, name)
    settings = plan.training
    with naming(name):
        start = open_start(plan.model, base)
        data = open_data(plan.data, base, start, settings.steps)
        architecture = read_architecture(plan.model, data, start)
    devices = training_mesh(mesh, [architecture])
    require_training_memory(architecture, settings, data.length, devices)
    if start and start.keep_stored_head():
        architecture = read_architecture(plan.model, data, start)
        require_training_memory(architecture, settings, data.length, devices)
    options = {
        "architecture": {key: value for key, value in plan.model.items() if key != "from"},
        "data": plan.data.model_dump(exclude={"files", "held_out", "tokenizer"}),
        "training": settings.model_dump(exclude={"shard_state"}),  # like the mesh, it changes no result
    } | head_option(start)
    origin, inputs = config_origin(name, start, devices), {"text": (data.name, data.identity())}
    return (settings, start, data, architecture, devices), describe_run("train", origin, run, options, inputs)


def _final_tables(model: Decoder, data: Data, batch: int, seed: int) -> dict[str, pd.DataFrame]:
    config, samples = model.config, data.held_out("test")
    held_out = evaluate(config, parameter_values(model), data, samples, batch)
    count, loss, low, high = (each.item() for each in mean_with_interval(held_out.losses[:, None], seed))
    summary = {
        "sequences": count,
        "loss": loss,
        "ci_low": low,
        "ci_high": high,
        "optimal_loss": np.nan if samples.optimal is None else samples.optimal.mean(),
        "perplexity": 2**loss,
        "accuracy": held_out.accuracy,
    }
    tables = {"summary": pd.DataFrame([summary | count_budget(config, data.length)._asdict()])}
    if config.sparse_layers:
        layer, expert = np.indices(held_out.load.shape).reshape(2, -1)
        columns = {"layer": np.array(config.sparse_layers)[layer], "expert": expert}
        tables["load"] = pd.DataFrame(columns | {"share_topk": held_out.load.ravel()})
    return tables
