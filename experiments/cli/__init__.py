"""The `headwise` command. Nothing here imports JAX until a command runs."""

import io
import logging
import os
import sys
import traceback
from typing import NoReturn

from ...models.errors import HeadwiseError
from .allocator import collect_garbage_rarely, keep_freed_memory
from .commands import app
from .devices import is_distributed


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
    collect_garbage_rarely()
    try:
        app(prog_name="headwise")
    except (HeadwiseError, OSError, MemoryError) as error:
        _stop(" ".join(str(error).splitlines()) or "out of memory")
    except Exception as error:
        cause = (str(error).splitlines() or [""])[0][:300]
        if "RESOURCE_EXHAUSTED" in cause:
            _stop(
                f"a device ran out of memory; use a larger model axis in --mesh, or a smaller job ({cause})"
            )
        if not is_distributed():
            raise
        traceback.print_exc()
        _stop(f"this process or another has failed; the same command resumes the run ({cause})")


def _stop(message: str) -> NoReturn:
    print(f"headwise: {message}", file=sys.stderr, flush=True)
    if is_distributed():
        os._exit(2)  # an orderly exit would wait for the other processes
    sys.exit(2)
