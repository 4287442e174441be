"""Computes the trials that a study's folder lacks, on a schedule, and shows how far they are."""

import errno
import pickle
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Self

import jax

from ...metrics.engine.batching import even_split
from ...models.errors import HeadwiseError
from ...models.own_code import blaming
from ..runs.folder import RunFolder
from ..runs.job import Job
from .scheduling import Schedule
from .trials import Outcome, Trial, Watcher, Work
from .workers import Pool, Send, pickled

MakeWork = Callable[[RunFolder], Work]
Log = Callable[[Trial, dict[str, float]], None]


def _attempt(work: Work, trials: Sequence[Trial], watcher: Watcher, measured: bool) -> str:
    """Computes trials of one arm. Returns any error that need not stop the other arms."""
    try:
        with blaming(f"arm {trials[0].arm}"):
            work.compute(trials, watcher, measured=measured)
    except HeadwiseError as error:
        cause = error.__cause__
        if jax.process_count() > 1 or (isinstance(cause, OSError) and cause.errno == errno.ENOSPC):
            raise cause or error from None
        return f"arm {trials[0].arm}: {cause}" if isinstance(cause, HeadwiseError) else str(error)
    return ""


def _in_a_worker(make: MakeWork, folder: RunFolder, task: tuple[Trial, bool], send: Send) -> None:
    """Sends the share that is done, a trial with a row of its curve, or the text of an error."""
    folder.catch_up()
    watcher = Watcher(send, lambda trial, row: send((trial, row)))
    if crash := _attempt(make(folder), [task[0]], watcher, task[1]):
        send(crash)
    send(1.0)


@dataclass
class Executor:
    """The runner's `Execute`. An arm that crashes stops no other."""

    make: MakeWork
    schedule: Schedule
    job: Job
    size: int  # the runs to expect, for the progress bar
    log: Log = lambda *_: None
    modules: Collection[str] = ()  # those that hold the user's code

    def __post_init__(self) -> None:
        self._work = self.make(self.job.storage())
        self._shares: dict[Trial, float] = {}
        self._last_arm: dict[int, str] = {}  # by worker
        self._crashes: dict[str, str] = {}  # by arm
        self._workers: Pool | None = None

    @contextmanager
    def running(self, label: str) -> Iterator[Self]:
        """Shows a progress bar with that `label`, and in the end stops any workers."""
        with self.job.stage(label) as self._advance:
            try:
                yield self
            finally:
                if self._workers:
                    self._workers.close()
                    self.job.storage().catch_up()
            self._advance(1)

    def __call__(self, trials: Sequence[Trial], *, measured: bool) -> dict[Trial, Outcome]:
        outcomes = self._work.stored(trials, measured=measured)
        self._shares |= dict.fromkeys(trials, 0) | self._shares | dict.fromkeys(outcomes, 1)
        if missing := [trial for trial in trials if trial not in outcomes and not self._crash(trial)]:
            try:
                if self.schedule.processes > 1:
                    self._in_workers(self._pool(), missing, measured)
            except pickle.PickleError as error:
                self.schedule = Schedule()
                self.job.notes.append(
                    "The runs trained one at a time, since your code cannot be sent to other processes "
                    f"({error})."
                )
            if self.schedule.processes == 1:
                self._here(missing, measured)
            outcomes |= self._work.stored(missing, measured=measured)
        return {trial: outcomes.get(trial) or Outcome(crash=self._crash(trial)) for trial in trials}

    def _crash(self, trial: Trial) -> str:
        """Returns the error that has stopped the trial's arm, or one that it is made from."""
        return next(filter(None, (self._crashes.get(each.arm) for each in (trial, *trial.sources))), "")

    def _show(self, trials: Sequence[Trial], share: float) -> None:
        self._shares |= {trial: max(share, self._shares[trial]) for trial in trials}
        self._advance(0.99 * sum(self._shares.values()) / max(self.size, len(self._shares)))

    def _here(self, trials: Sequence[Trial], measured: bool) -> None:
        for _, grouped in groupby(trials, lambda trial: trial.arm):
            of_arm = list(grouped)
            size = even_split(len(of_arm), self.schedule.together)
            for start in range(0, len(of_arm), size):
                group = of_arm[start : start + size]
                watcher = Watcher(partial(self._show, group), self.log)
                if crash := _attempt(self._work, group, watcher, measured):
                    self._crashes[group[0].arm] = crash
                    break
                self._show(group, 1)

    def _pool(self) -> Pool:
        """Starts the workers when they are first needed."""
        if self._workers is None:
            folder = self.job.storage()
            shared = RunFolder(folder.path.absolute(), folder.record, is_shared=True)
            function = pickled(partial(_in_a_worker, self.make, shared), self.modules)
            settings = {
                name: value
                for name, value in jax.config.values.items()
                if isinstance(value, bool | int | float | str)
            }
            self._workers = Pool(self.schedule.processes, function, settings)
        return self._workers

    def _in_workers(self, pool: Pool, trials: Sequence[Trial], measured: bool) -> None:
        waiting, running = list(trials), {}

        def next_task(worker: int) -> tuple[Trial, bool] | None:
            """A worker keeps to the arm that it has compiled, and then takes one that few others are on."""
            waiting[:] = [trial for trial in waiting if not self._crash(trial)]
            if not waiting:
                return None
            others = Counter(arm for other, arm in self._last_arm.items() if other != worker)
            trial = min(waiting, key=lambda each: (each.arm != self._last_arm.get(worker), others[each.arm]))
            waiting.remove(trial)
            running[worker], self._last_arm[worker] = trial, trial.arm
            return trial, measured

        for worker, message in pool.run(next_task):
            if isinstance(message, tuple):
                self.log(*message)
            elif isinstance(message, str):
                self._crashes[running[worker].arm] = message
            else:
                self._show([running[worker]], message)
        self.job.storage().catch_up()
