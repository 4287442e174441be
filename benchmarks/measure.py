"""Timing and memory of whole processes, and the machine's matmul ceiling."""

import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import version
from importlib.resources import files
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

HEADWISE = str(Path(sys.executable).with_name("headwise"))
GPT2 = "openai-community/gpt2"
_COLD = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}  # whole processes include their compilation


class Process(NamedTuple):
    seconds: float
    gigabytes: float  # peak resident memory
    output: str


def run(command: Sequence[object], environment: Mapping[str, str] | None = None) -> Process:
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        with subprocess.Popen(
            [str(part) for part in command],
            stdout=output,
            stderr=errors,
            env={**_COLD, **(environment or {})},
        ) as process:
            _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        output.seek(0)
        errors.seek(0)
        if status:
            sys.exit(f"{command} failed:\n{errors.read()}")
        return Process(
            seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9, output.read()
        )


def run_module(module: str, *arguments: object, environment: Mapping[str, str] | None = None) -> Process:
    return run([sys.executable, "-m", f"benchmarks.{module}", *arguments], environment)


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def long_sentences(count: int) -> list[str]:
    """Those of `corpus/long_sentences.txt` under HEADWISE_TEST_DATA, or else the packaged texts."""
    public = Path(os.environ.get("HEADWISE_TEST_DATA", ""), "corpus", "long_sentences.txt")
    source = public if public.exists() else files("headwise.experiments") / "data" / "texts.txt"
    print(f"The texts are those of {source.name}.")
    lines = list(islice(cycle(source.read_text("utf-8").splitlines()), count))
    # Copies would be scored only once.
    return lines if public.exists() else [f"{number}. {line}" for number, line in enumerate(lines)]


def describe_machine(*packages: str) -> str:
    cpu = platform.processor() or platform.machine()
    if (info := Path("/proc/cpuinfo")).exists():
        names = [line.split(":")[1].strip() for line in info.read_text().splitlines() if "model name" in line]
        cpu = names[0] if names else cpu
    return f"{os.cpu_count()} cores of {cpu}; " + ", ".join(f"{name} {version(name)}" for name in packages)


def target(name: str, value: float, limit: float, *, at_most: bool = False) -> None:
    met = value <= limit if at_most else value >= limit
    bound = "at most" if at_most else "at least"
    print(f"{name}: {value:.2f} (target {bound} {limit:g}: {'met' if met else 'MISSED'})")


def matmul_ceiling() -> dict[str, float]:
    """Float32 GFLOP/s of each library at its best size."""
    return json.loads(run_module("measure").output)


def _measure_ceiling() -> dict[str, float]:
    import jax
    import numpy as np
    import torch

    from headwise.experiments.runs.allocator import keep_freed_memory

    keep_freed_memory()
    dot = jax.jit(lambda a: jax.numpy.dot(a, a, precision="highest"))
    libraries = {
        "jax": (jax.device_put, lambda a: dot(a).block_until_ready()),
        "numpy": (np.asarray, lambda a: a @ a),
        "torch": (torch.from_numpy, lambda a: a @ a),
    }
    best = dict.fromkeys(libraries, 0.0)
    for name, (convert, square) in libraries.items():
        for size in (1024, 2048, 3072):
            matrix = convert(np.random.default_rng(0).random((size, size), np.float32))
            seconds = min(timed(lambda: square(matrix)) for _ in range(8))  # noqa: B023  (called at once)
            best[name] = max(best[name], 2 * size**3 / seconds / 1e9)
    return best


if __name__ == "__main__":
    print(json.dumps(_measure_ceiling()))
