"""The one exception for mistakes that a user can mend."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager


class HeadwiseError(ValueError):
    """Bad input, options or files. The message is one line that names the cause."""


@contextmanager
def naming(culprit: str) -> Iterator[None]:
    """Puts the name of a file, or of a part of one, in front of any refusal."""
    try:
        yield
    except HeadwiseError as error:
        raise HeadwiseError(f"{culprit}: {error}") from None


def parse_choice(value: str, noun: str, allowed: Collection[str]) -> str:
    if value not in allowed:
        raise HeadwiseError(f"unknown {noun} {value!r:.60}; choose from {', '.join(allowed)}")
    return value
