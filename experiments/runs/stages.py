"""How a measure reaches a model's weights: at once, or within a job that stores what is finished."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from ...models.config import ModelConfig
from ...models.decoder import Decoder
from .job import Job
from .subject import Subject


@dataclass(frozen=True)
class StagedModel:
    """A model within a job. Its weights load when a stage first needs them."""

    job: Job
    config: ModelConfig
    load: Callable[[], Decoder]
    # Also store each stage's whole result, so that a finished stage needs no weights.
    stores_results: bool = False

    @classmethod
    def of(cls, subject: Subject, job: Job, *, bos: bool) -> Self:
        """Also describes the subject's tokenizer in the job's record."""
        job.describe_tokenizer(subject.tokenizer, bos=bos)
        return cls(job, subject.config, subject.load, stores_results=subject.is_shared)

    @cached_property
    def decoder(self) -> Decoder:
        return self.load()


Measured = Decoder | StagedModel


def run_metric(
    model: Measured, stage: str, metric: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> np.ndarray:
    """Returns `metric(decoder, *args, **kwargs)` as one array; a tuple of arrays is stacked.

    Within a job the metric also gets `cache` and `progress`. `stage` names its bar and its stored parts.
    """
    if isinstance(model, Decoder):
        return np.asarray(metric(model, *args, **kwargs))
    results = model.job.parts(stage) if model.stores_results else None
    if results and (stored := results.get("result")) is not None:
        return stored
    decoder = model.decoder
    with model.job.stage(stage) as advance:
        result = np.asarray(metric(decoder, *args, **kwargs, cache=model.job.parts(stage), progress=advance))
    if results:
        results["result"] = result
    return result
