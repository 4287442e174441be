"""`headwise curvature` on every layer of GPT-2, 8 texts and 4 planes, and its error against float64."""

import tempfile
from pathlib import Path

import jax
import numpy as np
import pandas as pd

from headwise.experiments import curvature
from headwise.weights import load_model, load_tokenizer

from .measure import GPT2, HEADWISE, describe_machine, run, target
from .sweep_workers import TEXTS


def main(scratch: Path) -> None:
    print(describe_machine("jax"))
    process = run([HEADWISE, "curvature", GPT2, "--texts", TEXTS, "--out", scratch])
    target("Seconds", process.seconds, 120, at_most=True)
    target("Peak GB", process.gigabytes, 4, at_most=True)
    with jax.enable_x64():
        model = jax.tree.map(lambda each: each.astype("float64"), load_model(GPT2))
        exact = curvature(model, TEXTS, tokenizer=load_tokenizer(GPT2))["curvature"]
    found = pd.read_csv(scratch / "curvature.csv")
    for column in ("curvature", "scale_free", "proxy"):
        errors = np.percentile((found[column] / exact[column] - 1).abs(), [50, 99, 100])
        print(
            f"Relative error of {column}: median {errors[0]:.1g}, 99th percentile {errors[1]:.1g}, largest "
            f"{errors[2]:.1g}"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
