"""Carries out `train`: a config in, a MODEL and its learning curve out."""

from contextlib import closing
from functools import partial

import numpy as np
import pandas as pd

from ...metrics.statistics.intervals import mean_with_interval
from ...models.budget import count_budget
from ...models.decoder import Decoder
from ...weights.files.hosts import on_first
from ..analyses.measure import Material
from ..analyses.readings import read_measures
from ..inputs.configs import ConfigSource, read_config
from ..runs.job import start_job
from ..runs.result import Result
from . import report
from .checkpoints import read_trained
from .command import TrainingOptions
from .curves import Row, curve_table
from .data.base import Data
from .evaluation import evaluate_model
from .logs import Logs
from .loop import naming_the_checkpoint, train_runs
from .recipe import Recipe, Setup
from .run import TrainingRun
from .settings import TrainConfig
from .task_tests import CAPACITY, capacity


def train_one(config: ConfigSource, options: TrainingOptions) -> Result:
    name, content, base = read_config(config)
    logs = Logs(options.tensorboard, options.callback)
    setup, record, run = Setup.open(TrainConfig, name, content, base, options)
    (recipe,) = setup.recipes.values()
    setup.refuse_unused_keys(["model", "data", "training"])
    measures = [*recipe.test_measures, *setup.measures]
    names = (
        ["metrics", "summary"] + ["load"] * bool(recipe.config.sparse_layers) + ["tests"] * bool(recipe.tests)
    )
    with start_job(record, run, tables=names, reads=[config, *setup.files()]) as job, closing(logs):
        folder, settings, seed = job.storage(), recipe.settings, run.seed
        folder.reserve("model")
        merging, saved, log = setup.prepare(job), folder.path / "model", folder.path.resolve().name
        runs_of = partial(TrainingRun, recipe, folder, setup.mesh, measures, setup.material())
        training = runs_of(seed, settings.learning_rate, partial(logs.add, log, {}))

        def fit() -> list[Row]:
            with job.stage("training") as advance:
                train_runs([training], advance)
            if training.diverged:
                with naming_the_checkpoint(training.checkpoints):
                    raise training.diverged
            return training.log["rows"]

        rows = folder.parts("training").remember("log", fit, stale=not on_first(saved.exists))
        model = training.model or read_trained(saved, recipe.config, settings, setup.mesh)
        curve = curve_table(rows, measures)
        logs.finish(log, curve.to_dict("records"))
        tables = {"metrics": curve} | _final_tables(model, recipe.data, settings.batch, seed)
        if recipe.tests:
            tables |= _with_tests(tables["summary"], model, recipe, setup.material())
        notes = [f"The trained model is {saved}.", *setup.head_notes(), *merging, *report.notes(tables)]
        notes += setup.pairs.notes if setup.pairs else []
        last = curve.iloc[-1]
        if settings.steps and setup.start is None and not recipe.has_learned(last.to_dict()):
            notes.append(f"The model has not learned its task, which takes {recipe.what_learning_takes()}.")
        return job.finish(report, recipe.data.name, tables, notes)


def _with_tests(
    summary: pd.DataFrame, model: Decoder, recipe: Recipe, material: Material
) -> dict[str, pd.DataFrame]:
    reading = read_measures(recipe.test_measures, lambda: model, material)
    numbers, most = reading.numbers, capacity(recipe.tests, reading.numbers, recipe.plan.data.target_accuracy)
    return reading.tables | {
        "summary": summary.assign(**numbers, **({} if most is None else {CAPACITY: most}))
    }


def _final_tables(model: Decoder, data: Data, batch: int, seed: int) -> dict[str, pd.DataFrame]:
    config, held_out = model.config, evaluate_model(model, data, data.held_out("test"), batch)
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
