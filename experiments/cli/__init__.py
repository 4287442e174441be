"""The `headwise` command. Nothing here imports JAX until a command runs."""

import io
import logging
import os
import sys

from ...models.errors import HeadwiseError
from .allocator import keep_freed_memory
from .commands import app


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # a user's text in an ASCII locale
    # A refusal is one line, without the hub client's retries or matplotlib's notices before it.
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    logging.getLogger("matplotlib").setLevel(logging.ERROR)
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    keep_freed_memory()
    try:
        app(prog_name="headwise")
    except (HeadwiseError, OSError, MemoryError) as error:
        message = " ".join(str(error).splitlines()) or "out of memory"
        print(f"headwise: {message}", file=sys.stderr)
        sys.exit(2)
