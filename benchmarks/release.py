"""The sweep, `patch` and `surprisal` in this checkout and in an earlier commit, in turns.

Usage: python -m benchmarks.release [COMMIT], by default the last release.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from .measure import GPT2, Process, describe_machine, run, run_module, target

RELEASE = "e391030"
ROUNDS = 4
# Each command, with the table and column that must agree.
COMMANDS = {"patch": ("patching.csv", "effect"), "surprisal": ("texts.csv", "surprisal")}


def lay_out(scratch: Path, commit: str) -> None:
    """Makes `scratch/COMMIT` and `scratch/checkout`, either of which can be put on PYTHONPATH."""
    (scratch / commit).mkdir()
    archive = subprocess.run(
        ["git", "archive", "--prefix=headwise/", commit], check=True, capture_output=True
    )
    subprocess.run(["tar", "-x", "-C", scratch / commit], input=archive.stdout, check=True)
    (scratch / "checkout").mkdir()
    (scratch / "checkout" / "headwise").symlink_to(Path(__file__).resolve().parents[1])


def run_command(source: Path, *arguments: object) -> Process:
    """Runs `headwise` from one of the folders that `lay_out` made."""
    code = "from headwise.experiments.cli import main; main()"
    return run([sys.executable, "-P", "-c", code, *arguments], {"PYTHONPATH": os.fspath(source)})


def in_turns(commit: str) -> list[str]:
    return [commit, "checkout", "checkout", commit] * (ROUNDS // 2)


def time_a_command(scratch: Path, commit: str, command: str) -> None:
    table, column = COMMANDS[command]
    seconds, answers = {commit: [], "checkout": []}, {}
    for turn, name in enumerate(in_turns(commit)):
        out = scratch / f"{command}-{turn}"
        seconds[name].append(run_command(scratch / name, command, GPT2, "--out", out).seconds)
        answers[name] = pd.read_csv(out / table)[column]
    np.testing.assert_allclose(*answers.values(), atol=1e-4, rtol=1e-3)
    for name, rounds in seconds.items():
        print(f"{name:<10}{command} {', '.join(f'{each:.1f}' for each in rounds)} s")
    target(
        f"The answers agree. Times as fast as {commit}", min(seconds[commit]) / min(seconds["checkout"]), 1
    )


def time_the_sweep(scratch: Path, commit: str) -> None:
    seconds = {commit: [], "checkout": []}
    for name in in_turns(commit):
        path = {"PYTHONPATH": os.fspath(scratch / name)}
        process = run_module("sweep_workers", "headwise", 2, scratch / f"{name}.npy", environment=path)
        seconds[name].append(json.loads(process.output.splitlines()[-1]))
    np.testing.assert_allclose(*(np.load(scratch / f"{name}.npy") for name in seconds), atol=1e-4, rtol=1e-3)
    for name, rounds in seconds.items():
        first, compiled = (", ".join(f"{each:.1f}" for each in times) for times in zip(*rounds, strict=True))
        print(f"{name:<10}first sweep {first} s; compiled {compiled} s")
    earlier, present = (min(compiled for _, compiled in rounds) for rounds in seconds.values())
    target(f"The answers agree. Times as fast as {commit}, once compiled", earlier / present, 1)


def main(scratch: Path, commit: str) -> None:
    print(describe_machine("jax"))
    lay_out(scratch, commit)
    time_the_sweep(scratch, commit)
    for command in COMMANDS:
        time_a_command(scratch, commit, command)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder), sys.argv[1] if sys.argv[1:] else RELEASE)
