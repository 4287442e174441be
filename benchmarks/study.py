"""A whole study of short runs: this checkout, the last release, and the same runs in transformers."""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd

from headwise.experiments.training.data.grammar import Grammar
from headwise.experiments.training.settings import DataSettings

from .measure import describe_machine, run_module, target, timed
from .release import RELEASE, lay_out, run_command

KV_HEADS, SEEDS, STEPS, BATCH, LENGTH = (4, 2, 1), 8, 400, 16, 32
STUDY = f"""
seeds = {SEEDS}
model = {{ width = 64, layers = 2, heads = 4 }}
data = {{ task = "grammar", length = {LENGTH} }}
[arms]
{"".join(f"kv-{count} = {{ model.kv_heads = {count} }}{os.linesep}" for count in KV_HEADS)}
[training]
steps = {STEPS}
batch = {BATCH}
"""


def in_headwise(scratch: Path, name: str) -> np.ndarray:
    (config := scratch / "study.toml").write_text(STUDY)
    out = scratch / f"run-{name}"
    run_command(scratch / name, "study", "--config", config, "--out", out)
    return pd.read_csv(out / "runs.csv").loss.to_numpy()


def in_transformers(scratch: Path, processes: int) -> np.ndarray:
    with ThreadPoolExecutor(processes) as threads:
        shares = threads.map(
            lambda each: run_module("study_peer", scratch, each, processes), range(processes)
        )
        return np.array([float(line) for share in shares for line in share.output.split()])


def main(scratch: Path) -> None:
    print(describe_machine("jax", "torch", "transformers"))
    lay_out(scratch, RELEASE)
    task = Grammar(DataSettings(task="grammar", length=LENGTH))
    np.savez(  # the peer gets its batches ready made
        scratch / "data.npz",
        training=[[task.batch(seed, step, BATCH) for step in range(STEPS)] for seed in range(SEEDS)],
        test=task.held_out("test").tokens,
        kv_heads=KV_HEADS,
        vocab_size=task.vocab_size,
    )
    cores = len(os.sched_getaffinity(0))
    sides = {
        "checkout": lambda: in_headwise(scratch, "checkout"),
        RELEASE: lambda: in_headwise(scratch, RELEASE),
        "transformers": lambda: in_transformers(scratch, 1),
        "transformers, a process a core": lambda: in_transformers(scratch, cores),
    }
    seconds, losses = {}, {}
    for name, side in sides.items():
        seconds[name] = timed(lambda name=name, side=side: losses.update({name: side()}))
        print(
            f"{name}: {len(losses[name])} runs in {seconds[name]:.1f} s, mean loss "
            f"{losses[name].mean():.4f} bits"
        )
    for name in list(sides)[1:]:  # each side draws its own first weights
        np.testing.assert_allclose(losses[name].mean(), losses["checkout"].mean(), atol=0.01, err_msg=name)
        target(f"Times as fast as {name}", seconds[name] / seconds["checkout"], 1)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
