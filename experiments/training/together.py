"""Trains several runs of one architecture in one compiled step, which is what fills an accelerator."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from ...metrics.engine.batching import Progress
from ...models.decoder import Decoder
from ...weights.files.interrupts import HeldSignal, held_signals
from .loop import CheckpointClock, Diverged, Log, Trained, Training
from .step import State


class Member(NamedTuple):
    """The arguments of `Training.run`. Members differ only in their seeds and their rates."""

    training: Training
    start: Callable[[], Decoder]
    name: str


def train_together(members: Sequence[Member], progress: Progress | None) -> list[Trained | None]:
    """Returns what each member's own `run` would, but for rounding; or None for one that diverged."""
    runs = {place: member.training.begin(member.start) for place, member in enumerate(members)}
    finished: dict[int, Trained] = {}
    while runs:
        step = min(log["step"] for _, log in runs.values())  # after a kill, checkpoints may differ
        group = {place: runs.pop(place) for place in list(runs) if runs[place][1]["step"] == step}
        with held_signals() as signal:
            trainings = [members[place].training for place in group]
            first, logs = zip(*group.values(), strict=True)
            states = _take_steps(trainings, first, logs, signal, progress)
            for (place, (_, log)), state in zip(group.items(), states, strict=True):
                if state is None:
                    continue
                if trained := members[place].training.end(state, log, members[place].name, signal):
                    finished[place] = trained
                else:
                    runs[place] = state, log
    return [finished.get(place) for place in range(len(members))]


@jax.jit
def _stacked(states: Sequence[State]) -> State:
    return jax.tree.map(lambda *each: jnp.stack(each), *states)


@jax.jit
def _sliced(states: State, place: int) -> State:
    return jax.tree.map(lambda each: each[place], states)


def _state_of(states: State, place: int) -> State:
    return jax.device_put(_sliced(states, place), jax.local_devices()[0])


def _mesh_of_runs(count: int) -> Mesh:
    """Gives each device an equal share of the runs, using as many devices as divide them."""
    devices = jax.local_devices()
    used = max(size for size in range(1, len(devices) + 1) if count % size == 0)
    return Mesh(np.array(devices[:used]), ("run",))


def _over_devices(states: State, mesh: Mesh) -> State:
    return jax.device_put(states, jax.NamedSharding(mesh, jax.P("run")))


def _take_steps(
    trainings: Sequence[Training],
    first: Sequence[State],
    logs: Sequence[Log],
    signal: HeldSignal,
    progress: Progress | None,
) -> list[State | None]:
    """A run that diverges stays in the step, where its NaNs reach no other, and is no longer looked at."""
    lead, living = trainings[0], set(range(len(trainings)))
    mesh, (advance, fixed) = _mesh_of_runs(len(trainings)), lead.compiled_step(together=True)
    states = _over_devices(_stacked(first), mesh)
    fixed = jax.device_put(fixed, jax.NamedSharding(mesh, jax.P()))
    waiting: list[Any] = []
    clock = CheckpointClock(lead.settings)
    for step in range(logs[0]["step"] + 1, lead.settings.steps + 1):
        inputs = jax.tree.map(lambda *each: np.stack(each), *(each.inputs(step) for each in trainings))
        states, figures = advance(states, *inputs, *fixed)
        waiting.append(figures)
        if not lead.pauses_at(step, signal):
            continue
        saves, stops = clock.is_due(step), signal.has_reached_any_process()
        by_run = np.array(jax.device_get(waiting)).swapaxes(0, 1)
        waiting.clear()
        for place in sorted(living):
            state = cache(partial(_state_of, states, place))
            try:
                trainings[place].review(step, by_run[place], state, logs[place], saves=saves, stops=stops)
            except Diverged:
                living.remove(place)
        if stops or not living:
            break
        if saves:
            clock.restart()
        if progress is not None:
            progress(step / lead.settings.steps)
    return [_state_of(states, place) if place in living else None for place in range(len(trainings))]
