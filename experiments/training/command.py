"""`headwise train`: a config in, a MODEL and its learning curve out."""

from functools import partial

import numpy as np
import pandas as pd

from ...metrics.statistics import mean_with_interval
from ...models.budget import count_budget
from ...models.decoder import Decoder, parameter_values
from ...models.errors import HeadwiseError
from ...models.mesh import MeshSpec
from ...weights.checkpoint import open_checkpoint
from ...weights.hosts import on_first
from ..inputs.configs import ConfigSource, read_config, validated
from ..runs.job import Configured, Out, RunOptions, start_job
from ..runs.result import Result
from . import report
from .architecture import first_weights, head_notes, head_option, open_start, read_architecture
from .checkpoints import Checkpoints
from .data import Data
from .evaluation import evaluate
from .loop import Training, require_training_memory, training_mesh
from .settings import TrainConfig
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
    """`config` is a TOML file, or its content as a dict. The model is saved as `result.folder / "model"`.

    The tables are `metrics`, `summary` and, for a mixture of experts, `load`.
    """
    name, content, base = read_config(config)
    plan = validated(TrainConfig, content, name)
    run = RunOptions(plan.seed if seed is None else seed, precision, out or True, overwrite, progress)
    settings = plan.training
    try:
        start = open_start(plan.model, base)
        data = open_data(plan.data, base, start, settings.steps)
        architecture = read_architecture(plan.model, data, start)
    except HeadwiseError as error:
        raise HeadwiseError(f"{name}: {error}") from None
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
    tables = ["metrics", "summary", *["load"] * bool(architecture.sparse_layers)]
    inputs = {"text": (data.name, data.identity())}
    with start_job(
        "train",
        Configured(name, start, devices),
        run,
        options=options,
        inputs=inputs,
        tables=tables,
        reads=[config, *data.files()],
    ) as job:
        folder = job.storage()
        folder.reserve("model")
        data.prepare(job)
        data.describe(job, architecture)
        training = Training(
            architecture,
            settings,
            data,
            run.seed,
            settings.learning_rate,
            Checkpoints(folder, "checkpoints"),
            devices,
        )

        def fit() -> list[dict[str, float]]:
            with job.stage("training") as (_, advance):
                first = partial(
                    first_weights, architecture, start, run.seed, devices, over_data=settings.shard_state
                )
                return training.run(first, "model", advance)[1]

        rows = folder.parts("training").remember(
            "log", fit, stale=not on_first((folder.path / "model").exists)
        )
        found = {
            "metrics": pd.DataFrame(rows),
            **_final_tables(
                open_checkpoint(folder.path / "model").model(devices, over_data=settings.shard_state),
                data,
                settings.batch,
                run.seed,
            ),
        }
        return job.finish(
            finding=report.finding(data.name, found),
            tables=found,
            overview=report.overview(found),
            notes=[
                f"The trained model is {folder.path / 'model'}.",
                *head_notes(start),
                *report.notes(found),
            ],
            sections=report.sections,
        )


def _final_tables(model: Decoder, data: Data, batch: int, seed: int) -> dict[str, pd.DataFrame]:
    config, samples = model.config, data.held_out("test")
    found = evaluate(config, parameter_values(model), data, samples, batch)
    count, loss, low, high = (each.item() for each in mean_with_interval(found.losses[:, None], seed))
    summary = {
        "sequences": count,
        "loss": loss,
        "ci_low": low,
        "ci_high": high,
        "optimal_loss": np.nan if samples.optimal is None else samples.optimal.mean(),
        "perplexity": 2**loss,
        "accuracy": found.accuracy,
    }
    tables = {"summary": pd.DataFrame([summary | count_budget(config, data.length)._asdict()])}
    if config.sparse_layers:
        layer, expert = np.indices(found.load.shape).reshape(2, -1)
        tables["load"] = pd.DataFrame(
            {
                "layer": np.array(config.sparse_layers)[layer],
                "expert": expert,
                "share_topk": found.load.ravel(),
            }
        )
    return tables
