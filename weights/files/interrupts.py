"""Puts off Ctrl-C and SIGTERM until work that must not be cut short is done."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType

from .hosts import highest_of_all

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@dataclass
class HeldSignal:
    number: int = 0  # 0 until one arrives

    def has_reached_any_process(self) -> bool:
        """All processes must call this together. If one has had a signal, all then act on it."""
        shared = highest_of_all(self.number)
        self.number = self.number or shared
        return bool(shared)


@contextmanager
def held_signals() -> Iterator[HeldSignal]:
    """A stop signal that arrives in the body takes effect, in its usual way, when the body ends."""
    held, handlers = HeldSignal(), {}

    def hold(number: int, _: FrameType | None) -> None:
        held.number = number

    if threading.current_thread() is threading.main_thread():  # no other may set a handler
        for number in STOP_SIGNALS:
            if signal.getsignal(number) not in (None, signal.SIG_IGN):
                handlers[number] = signal.signal(number, hold)
    try:
        yield held
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if held.number:
            signal.raise_signal(held.number)
