"""How a measure reaches a model's weights: at once, or within a job that stores what is finished."""

import io
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np
import pandas as pd

from ...models.config import ModelConfig
from ...models.decoder import Decoder
from .job import Job, Report, describe_run, openings, start_job
from .options import RunOptions
from .result import Result
from .subject import Subject


@dataclass(frozen=True)
class StagedModel:
    """A model within a job. Its weights load when a stage first needs them."""

    job: Job
    config: ModelConfig
    load: Callable[[], Decoder]
    # Also store each stage's whole result, so that a finished stage needs no weights.
    stores_results: bool = False

    @cached_property
    def decoder(self) -> Decoder:
        return self.load()

    def finish(
        self,
        report: Report,
        tables: dict[str, pd.DataFrame],
        notes: list[str],
        files: Mapping[str, bytes] | None = None,
    ) -> Result:
        return self.job.finish(report, self.job.record["model"], tables, notes, files)


Measured = Decoder | StagedModel


@contextmanager
def start_analysis(
    command: str,
    subject: Subject,
    run: RunOptions,
    options: Mapping[str, Any],
    inputs: Mapping[str, tuple[str, object]],
    tables: Sequence[str],
) -> Iterator[StagedModel]:
    """Starts the job of an analysis of one model, with the arguments of `describe_run` and `start_job`."""
    bos = options.get("bos", True)
    record = describe_run(command, subject.origin, run, options, inputs)
    record["bos_token"] = openings(subject.tokenizer, bos)
    with start_job(record, run, tables=tables, reads=subject.origin.files) as job:
        job.notes.extend(subject.tokenizer.notes(bos=bos))

        def load() -> Decoder:
            decoder = subject.load()
            job.notes.extend(subject.notes)
            return decoder

        yield StagedModel(job, subject.config, load, stores_results=subject.is_shared)


def run_metric(model: Measured, stage: str, metric: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Returns `metric(decoder, *args, **kwargs)`: arrays, whose tuples may come back as lists.

    Within a job the metric also gets `cache` and `progress`. `stage` names its bar and its stored parts,
    whose keys leave out the arguments; so each call within a job needs a name of its own.
    """
    if isinstance(model, Decoder):
        return metric(model, *args, **kwargs)
    if stage in model.job.measured:
        raise ValueError(f"the stage {stage!r} has already run in this job; give each call its own name")
    model.job.measured.add(stage)
    parts = model.job.parts(stage, model.config)
    results = parts if model.stores_results else None
    if results and (stored := results.get("result")) is not None:
        arrays = np.load(io.BytesIO(stored.tobytes()))
        return jax.tree.map(lambda at: arrays[f"arr_{at}"], json.loads(str(arrays["nesting"])))
    decoder = model.decoder
    with model.job.stage(stage) as advance:
        result = metric(decoder, *args, **kwargs, cache=parts, progress=advance)
    if results:
        leaves, nesting = jax.tree.flatten(result)
        np.savez(content := io.BytesIO(), *leaves, nesting=json.dumps(nesting.unflatten(range(len(leaves)))))
        results["result"] = np.frombuffer(content.getvalue(), np.uint8)
    return result
