"""Tunes the whole process's memory management, which the command may do and the library may not."""

import atexit
import ctypes
import gc
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def keep_freed_memory() -> None:
    """Stops glibc from returning each compiled call's scratch memory and faulting it in anew."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_ARENA_MAX, 1)  # other arenas map every buffer above 64 MB, whatever the threshold
        libc.mallopt(_M_MMAP_THRESHOLD, 2**30)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30)


def return_large_buffers() -> None:
    """Gives back buffers of 256 MB and more, such as a long text's attention scores, when they are freed.

    Kept, one is soon split by a small allocation, and the next layer takes as much again beside it.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**28)


def collect_garbage_rarely() -> None:
    """Importing and tracing make many objects that last, and Python's default walks them again and again."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)  # the last collection would walk them all, just before the process ends
