"""What every analysis does around its computation: the record, resuming, progress and the files."""

import hashlib
import json
import os
import platform
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from importlib.metadata import version
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import jax
import pandas as pd
from jax.sharding import Mesh

from ...metrics.batching import Progress
from ...metrics.caching import Cache
from ...models.errors import HeadwiseError
from ...weights.hosts import is_first, on_first
from ...weights.saving import refuse_url
from ...weights.tokenizer import Tokenizer
from ..inputs.lists import parse_choice
from ..report.page import Section, write_report
from .files import write_csv
from .folder import RunFolder, open_run_folder
from .memory import mesh_sizes
from .progress import progress_bar
from .record import FORMAT_VERSION, FROM_SCRATCH, IDENTITY
from .result import Result

PRECISIONS = ("highest", "high", "default")
_PACKAGES = ("headwise", "jax", "jaxlib", "flax", "optax", "numpy", "scipy", "pandas", "tokenizers")
_RESUMES = "the same command, without --overwrite, resumes the run"

Out = str | os.PathLike[str] | bool | None


class Named(Protocol):
    """What a run is about."""

    @property
    def name(self) -> str: ...
    @property
    def mesh(self) -> Mesh | None: ...
    def revision(self) -> str: ...
    def files(self) -> list[Path]: ...


class Configured(NamedTuple):
    """A run on models that a config describes, which may start from a MODEL."""

    name: str
    start: Named | None
    mesh: Mesh | None

    def revision(self) -> str:
        return FROM_SCRATCH if self.start is None else self.start.revision()

    def files(self) -> list[Path]:
        return [] if self.start is None else self.start.files()


@dataclass(frozen=True)
class RunOptions:
    """The options that mean the same in every analysis."""

    seed: int
    precision: str
    out: Out
    overwrite: bool
    progress: bool

    def __post_init__(self) -> None:
        parse_choice(self.precision, "precision", PRECISIONS)
        if isinstance(self.out, str | os.PathLike):
            refuse_url(self.out)
        if not isinstance(self.seed, Integral) or not 0 <= self.seed < 2**32:
            raise HeadwiseError(f"the seed must be a whole number from 0 to {2**32 - 1}, not {self.seed!r}")


@dataclass(frozen=True)
class Job:
    record: dict[str, Any]
    folder: RunFolder | None
    show_progress: bool
    notes: list[str] = field(default_factory=list)  # on how the model was read

    def describe_tokenizer(self, tokenizer: Tokenizer, *, bos: bool = True) -> None:
        """Names the BOS token in the record and the report, and passes on the tokenizer's notes."""
        self.record["bos_token"] = tokenizer.describe(tokenizer.bos) if bos else "none"
        self.notes.extend(tokenizer.notes(bos=bos))

    def storage(self) -> RunFolder:
        """For jobs that always have a folder."""
        assert self.folder is not None
        return self.folder

    @contextmanager
    def stage(self, name: str) -> Iterator[tuple[Cache | None, Progress | None]]:
        """A resumable computation with a progress bar."""
        cache = self.folder.parts(re.sub(r"\W+", "-", name)) if self.folder else None
        with ExitStack() as stack:
            yield cache, stack.enter_context(progress_bar(name)) if self.show_progress else None

    def finish(
        self,
        *,
        finding: str,
        tables: dict[str, pd.DataFrame],
        overview: pd.DataFrame,
        notes: list[str],
        sections: Callable[[Result], Sequence[Section]],
    ) -> Result:
        notes = self.notes + notes
        result = Result(
            finding, tables, overview, notes, self.record, self.folder.path if self.folder else None
        )
        if self.folder and is_first():
            for name, table in tables.items():
                with self.folder.create(f"{name}.csv") as stream:
                    write_csv(table, stream)
            write_report(result, sections, self.folder)
        self.record["complete"] = True
        if self.folder:
            self.folder.save_record()
        return result


def slug(name: str) -> str:
    """A model's or a file's name, fit to be part of a folder's."""
    return re.sub(r"[^\w.]+", "-", Path(name).name or "model")[:60]


def digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


@contextmanager
def start_job(
    command: str,
    subject: Named,
    run: RunOptions,
    *,
    options: Mapping[str, Any],
    inputs: Mapping[str, tuple[str, object]],
    tables: Sequence[str],
    reads: Sequence[object],
    inner_runs: Sequence[str] = (),
) -> Iterator[Job]:
    """Takes the run's folder, if it has one, and sets the precision.

    `inputs` gives each input's name and its content as read, so that a file saved anew still resumes.
    `reads` are the inputs as the user gave them; those that are paths are never cleared away.
    """
    device = jax.devices()[0]
    record = {
        "headwise_run_format": FORMAT_VERSION,
        "command": command,
        "complete": False,
        "model": subject.name,
        "model_revision": subject.revision(),
        "options": json.loads(json.dumps({**options, "precision": run.precision})),
        "inputs": {kind: name for kind, (name, _) in inputs.items()},
        "input_hashes": {kind: f"sha256:{digest(content)}" for kind, (_, content) in inputs.items()},
        "seed": int(run.seed),
        "device": {
            "platform": device.platform,
            "kind": device.device_kind,
            "mesh": mesh_sizes(subject.mesh),
            "processes": jax.process_count(),
        },
        "versions": {"python": platform.python_version(), **{name: version(name) for name in _PACKAGES}},
    }
    identity = digest([record[key] for key in (*IDENTITY, "device", "versions")])
    if on_first(lambda: identity) != identity:
        raise HeadwiseError(
            "this process differs from process 0 in its options, input, model or package versions"
        )
    with ExitStack() as stack:
        folder = None
        if run.out:
            default = Path(
                "runs", f"{command}-{slug(subject.name)}-{digest([record[key] for key in IDENTITY])[:8]}"
            )
            path = default if run.out is True else Path(run.out).expanduser()
            names = [*(f"{name}.csv" for name in tables), "report.html"]
            given = [Path(each).expanduser() for each in reads if isinstance(each, str | os.PathLike)]
            folder = stack.enter_context(
                open_run_folder(
                    path, record, names, run.overwrite, reads=given + subject.files(), inner_runs=inner_runs
                )
            )
        stack.enter_context(jax.default_matmul_precision(run.precision))
        try:
            yield Job(record, folder, run.progress and is_first())
        except BaseException as error:
            is_interrupt, notes = not isinstance(error, Exception), getattr(error, "__notes__", ())
            if folder and is_interrupt and _RESUMES not in notes:  # an inner run may have said so
                error.add_note(_RESUMES)
            raise
