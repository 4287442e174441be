"""From a config's `[data]` table to its data."""

from pathlib import Path

from ....models.errors import HeadwiseError
from ....models.own_code import Own
from ...runs.subject import Subject
from ..architecture import beside
from ..settings import DataSettings
from .base import Data
from .grammar import Grammar
from .labelled_tasks import MQAR, Parity, Permutations, SelectiveCopying
from .own_task import OwnTask
from .tasks import Copying, Induction, Recall
from .text import Text, given_tokenizer
from .tokens import Tokens

TASK_CLASSES = {
    "induction": Induction,
    "copying": Copying,
    "recall": Recall,
    "grammar": Grammar,
    "mqar": MQAR,
    "selective-copying": SelectiveCopying,
    "parity": Parity,
    "permutations": Permutations,
}


def open_data(settings: DataSettings, base: Path, start: Subject | None, steps: int) -> Data:
    """Checks the data, and does no long work. `start` is the MODEL from which training starts."""
    if settings.task is not None:
        task = OwnTask(settings) if isinstance(settings.task, Own) else TASK_CLASSES[settings.task](settings)
        if start is not None and start.tokenizer.backend.get_vocab() != task.backend().get_vocab():
            raise HeadwiseError(
                f"{start.name} does not have the vocabulary of {task.name}; train it on files"
            )
        return task
    if not (settings.files or settings.tokens) and (steps or start is None):
        raise HeadwiseError("data: there is held-out text, but no files to train on")
    if start is None:
        tokenizer = given_tokenizer(beside(base, settings.tokenizer)) if settings.tokenizer else None
    elif settings.tokenizer or settings.vocab_size:
        raise HeadwiseError(f"data: {start.name} keeps its own tokenizer; leave tokenizer and vocab_size out")
    else:
        tokenizer = start.tokenizer
    return (Tokens if settings.tokens else Text)(settings, base, tokenizer)
