"""Progress on stderr: a bar on a terminal, and an occasional line in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress

_SECONDS_BETWEEN_LINES = 15


@contextmanager
def progress_bar(name: str, is_shown: bool) -> Iterator[Callable[[float], None]]:
    """Yields a function that takes the share of the work that is done."""
    console = Console(stderr=True, quiet=not is_shown)
    if is_shown and console.is_terminal:
        with Progress(console=console) as bar:
            task = bar.add_task(name, total=1)
            yield lambda share: bar.update(task, completed=max(share, bar.tasks[0].completed))
        return
    last = time.monotonic()

    def log(share: float) -> None:
        nonlocal last
        if share >= 1 or time.monotonic() - last > _SECONDS_BETWEEN_LINES:
            last = time.monotonic()
            console.print(f"{name}: {share:.0%}", highlight=False)

    yield log
