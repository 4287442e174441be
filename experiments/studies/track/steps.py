"""Finds the checkpoints to measure, and the training step of each."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ....models.errors import HeadwiseError
from ....weights.checkpoint import STEP_NAME, ModelName
from ...runs.record import read_record
from ...training.checkpoints import KEPT


class Step(NamedTuple):
    number: int
    model: str
    revision: str | None = None
    is_in_place: bool = False  # where its trainer wrote it, so that it is known to be of that step

    @property
    def name(self) -> str:
        return self.model if self.revision is None else f"{self.model}@{self.revision}"


def find_steps(models: ModelName | Sequence[ModelName]) -> tuple[list[Step], list[str]]:
    """Returns the checkpoints in the order of training, and notes on them."""
    names = [os.fspath(each) for each in ([models] if isinstance(models, str | os.PathLike) else models)]
    is_folder = len(names) == 1 and os.path.isdir(os.path.expanduser(names[0]))
    steps, notes = (_of_a_run(Path(names[0]).expanduser()), []) if is_folder else _listed(names)
    if len(steps) < 2:
        found = f"has {len(steps) or 'no'} checkpoint" if is_folder else "is not the folder of a run"
        raise HeadwiseError(
            f"{', '.join(names):.200} {found}, and track needs two checkpoints or more; "
            "train with training.keep_every, or list them, as in MODEL@step1000 MODEL@step2000"
        )
    return sorted(steps, key=lambda step: step.number), notes


def _number(name: str) -> int | None:
    match = STEP_NAME.search(name)
    return int(match[1]) * (1000 if match[2] else 1) if match else None


def _within(folder: Path) -> dict[int, Step]:
    numbered = ((_number(path.name), path) for path in sorted(folder.glob("[!.]*/")))
    return {number: Step(number, str(path)) for number, path in numbered if number is not None}


def _of_a_run(folder: Path) -> list[Step]:
    """`folder` is a run of `train`, or holds models with their steps in their names."""
    record = read_record(folder)
    if record is None or record["command"] not in ("train", "study"):
        steps = _within(folder).values()  # transformers' Trainer names its own so
        return [step._replace(is_in_place=Path(step.model).name.startswith("checkpoint-")) for step in steps]
    if record["command"] == "study":
        example = next((folder / KEPT).glob("**/seed-*"), None)
        advice = (
            f"name one, such as {example}"
            if example
            else "with training.keep_every, it keeps their checkpoints"
        )
        raise HeadwiseError(f"{folder} is a study, which holds many runs; {advice}")
    last = record["options"]["training"]["steps"]
    final = {last: Step(last, str(folder / "model"))} if (folder / "model").is_dir() else {}
    steps = _within(folder / "checkpoints") | _within(folder / KEPT) | final
    return [step._replace(is_in_place=True) for step in steps.values()]


def _listed(names: Sequence[str]) -> tuple[list[Step], list[str]]:
    """A name that starts with @ is another revision of the model before it."""
    located: list[tuple[str, str | None]] = []
    for name in names:
        model, _, revision = (
            (name, "", "") if os.path.exists(os.path.expanduser(name)) else name.partition("@")
        )
        located.append((model or (located[-1][0] if located else name), revision or None))
    located = list(dict.fromkeys(located))
    numbers = [_number(revision or Path(model).name) for model, revision in located]
    if None in numbers or len(set(numbers)) < len(numbers):
        note = "The names do not each give a step of their own, so `step` counts them, in the order given."
        return [Step(place, *each) for place, each in enumerate(located)], [note]
    return [Step(number or 0, *each) for number, each in zip(numbers, located, strict=True)], []
