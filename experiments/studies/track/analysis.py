"""`headwise track`: checks the checkpoints, and measures one after another in a job."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import jax
import numpy as np
import pandas as pd

from ....models.decoder import Decoder
from ....models.devices.placement import fetch
from ....models.errors import HeadwiseError, naming
from ....models.own_code import Own
from ....weights.checkpoint import ModelName
from ....weights.files.checksums import digest
from ....weights.files.supplied_code import Definitions, read_code
from ...analyses.catalogue import MEASURES, chosen_measures
from ...analyses.corpus import (
    MINIMAL_PAIRS_FILE,
    PAIRS_FILE,
    SCORED_FILE,
    STIMULI_FILE,
    load_texts,
    own_samples,
    texts_input,
    tokenise,
)
from ...analyses.measure import Material, Measure, Reading
from ...analyses.options import TextOptions
from ...analyses.readings import read_measures
from ...inputs.lists import Numbers, format_numbers
from ...inputs.minimal_pairs import MinimalPairSource, read_minimal_pairs
from ...inputs.prompt_pairs import read_pairs
from ...inputs.stimuli import read_stimuli
from ...runs.job import Job, describe_run, openings, start_job
from ...runs.options import LoadingOptions, RunOptions
from ...runs.result import Result, stacked_by_name
from ...runs.subject import Origin, Subject
from ...training.own_code import name_or_code
from . import report
from .command import USUAL_MEASURES
from .measure import CHOICES, LOSS, saturation_table, scored_loss
from .steps import Step, find_steps


def analyse(
    models: ModelName | Sequence[ModelName],
    loading: LoadingOptions,
    texts: TextOptions,
    run: RunOptions,
    measures: str | Sequence[Any],
    lengths: Numbers | None,
    ablate_layer: int,
    minimal_pairs: MinimalPairSource,
) -> Result:
    definitions = read_code(loading.code)
    entries, loading = _entries(measures, definitions), replace(loading, code=definitions)
    steps, notes = find_steps(models)
    subjects = [Subject(step.model, step.revision, loading) for step in steps]
    last = subjects[-1]
    for step, subject in zip(steps, subjects, strict=True):
        _require_alike(step, subject, last)
    given = load_texts(texts, steps[-1].model)
    corpus, _ = tokenise(given, last, lengths, True)
    last.require_memory(corpus.lengths[-1], rows=len(steps) * last.config.layers * last.config.heads)
    shortest = min(map(len, corpus.tokens))
    stimuli = partial(read_stimuli, own_samples(steps[-1].model, STIMULI_FILE))
    sequences = np.array([text[:shortest] for text in corpus.tokens])
    own_pairs = partial(read_minimal_pairs, own_samples(steps[-1].model, MINIMAL_PAIRS_FILE))
    prompt_pairs = partial(read_pairs, own_samples(steps[-1].model, PAIRS_FILE))
    material = Material(corpus, sequences, stimuli, ablate_layer, run.seed, own_pairs, prompt_pairs)
    pairs = None if minimal_pairs is None else read_minimal_pairs(minimal_pairs)
    chosen = chosen_measures(entries, ablate_layer, pairs)
    for measure in list(chosen):
        try:
            measure.check(last.config, material)
        except HeadwiseError as error:
            if measures != USUAL_MEASURES:
                raise
            chosen.remove(measure)
            notes.append(f"The measure {measure.key} is left out: {error}.")
    experts = last.config.experts if "routing" in entries and last.config.sparse_layers else None
    if texts.texts is None and (file := own_samples(steps[-1].model, SCORED_FILE)):
        loss = scored_loss(file)
        notes.append("As in training, the loss is on the task's scored tokens alone.")
    else:
        loss, extent = LOSS, f"the first {corpus.lengths[-1]} tokens at most of {len(corpus.tokens)} texts"
        notes.append(f"The loss is on {extent}: {given.source}.")

    name = report.common_name(steps)
    revision = "sha256:" + digest(
        [[step.number, each.origin.revision] for step, each in zip(steps, subjects, strict=True)]
    )
    origin = Origin(name, revision, last.mesh, [file for each in subjects for file in each.origin.files])
    options = {"measures": entries, "lengths": format_numbers(corpus.lengths), "ablate_layer": ablate_layer}
    inputs = texts_input(given, corpus.tokens, corpus.bos)
    if pairs:
        inputs["minimal pairs"] = (pairs.source, pairs.content())
        notes += pairs.notes
    record = describe_run("track", origin, run, options, inputs) | {"bos_token": openings(last.tokenizer)}
    with start_job(record, run, tables=["track"], reads=origin.files) as job:
        job.notes.extend(last.tokenizer.notes())
        every = [loss, *chosen, *([CHOICES] if experts else [])]
        readings, by_weights = {}, {}
        with job.stage("checkpoints") as advance:
            for step, subject in zip(steps, subjects, strict=True):
                with naming(step.name):
                    weights, readings[step] = _read(job, step, subject, every, material)
                if (twin := by_weights.setdefault(weights, step)) != step:
                    raise HeadwiseError(
                        f"{twin.name} and {step.name} hold the same weights, so one of them is not the "
                        "checkpoint that its name says; list the checkpoints without it"
                    )
                advance(len(readings) / len(steps))
        rows = [{"step": step.number, "model": step.name} | each.numbers for step, each in readings.items()]
        by_step = {step.number: each.tables for step, each in readings.items()}
        tables = {"track": pd.DataFrame(rows)} | stacked_by_name(by_step, ["step"])
        if experts:
            tables["saturation"] = by_layer = saturation_table(tables.pop("choices"), experts.count)
            means = by_layer.groupby("step")[["saturation_top1", "saturation_topk"]].mean()
            tables["track"] = tables["track"].join(means, on="step")
        return job.finish(report, name, tables, notes + given.notes)


def _entries(measures: str | Sequence[Any], code: Definitions) -> list[str | Own]:
    given = [each.strip() for each in measures.split(",")] if isinstance(measures, str) else measures
    entries = [
        name_or_code(each, "measures", list(MEASURES), code)
        for each in ([given] if callable(given) else given)
        if each not in ("", "loss")
    ]
    if wrong := [each for each in entries if not isinstance(each, str | Own)]:
        raise HeadwiseError(f"measures: {wrong[0]!r:.40} is neither a name nor a function")
    return entries


def _require_alike(step: Step, subject: Subject, last: Subject) -> None:
    for size in ("vocab_size", "width", "layers", "heads", "sparse_layers", "experts"):
        if getattr(subject.config, size) != getattr(last.config, size):
            raise HeadwiseError(
                f"{step.name} differs from the last checkpoint in its {size}, so they are not of one "
                "training run; `headwise compare` takes different models"
            )
    if subject.tokenizer.backend.get_vocab() != last.tokenizer.backend.get_vocab():
        raise HeadwiseError(f"{step.name} has another tokenizer than the last checkpoint")


def _read(
    job: Job, step: Step, subject: Subject, measures: Sequence[Measure], material: Material
) -> tuple[str, Reading]:
    """Returns what identifies the weights, and the readings. They load only if something is not stored."""
    model, parts, key = cache(subject.load), job.parts("track", subject.config), str(step.number)
    reading = read_measures(measures, model, material, parts, key)
    if step.is_in_place:
        return step.name, reading
    return parts.remember(f"{key}-weights", lambda: _digest(model())) if parts else _digest(model()), reading


def _digest(model: Decoder) -> str:
    """Of the weights' values alone: two copies may be stored in different types or files."""
    values = (np.ascontiguousarray(fetch(leaf), np.float32).data for leaf in jax.tree.leaves(model))
    return digest([hashlib.sha256(each).hexdigest() for each in values])
