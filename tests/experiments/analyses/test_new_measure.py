"""A measure that is added as docs/architecture.md says: a folder, and its name in one list."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from headwise.weights import load_model

MEASURE = """
import numpy as np

from ..measure import POSITIVE, Label, Measure, Reading


def _read(model, material):
    return Reading({"largest_weight": np.abs(model.unembedding).max()})


MEASURE = Measure("toy", _read, labels={"largest_weight": Label("largest output weight", "size", POSITIVE)})
"""
# The folder lies outside the checkout, and the list is changed before anything reads it.
PROGRAM = """
from headwise.experiments import analyses

analyses.__path__.append("added")
analyses.MEASURE_NAMES += ("toy",)

from headwise.experiments import study, track, train

config = {
    "model": {"width": 16, "layers": 1},
    "data": {"task": "grammar", "length": 12, "samples": 16},
    "training": {"steps": 2, "keep_every": 2, "measure_every": 2},
    "measures": ["toy"],
}
train(config, out="train")
track("train", measures="toy", lengths="1-4", out="track")
arms = {"first": {}, "faster": {"training": {"learning_rate": 0.1}}}
study(config=config | {"seeds": 1, "arms": arms}, parallel=1, out="study")
"""


@pytest.mark.slow
def test_a_folder_and_one_line_give_a_measure_to_train_study_and_track(tmp_path):
    (folder := tmp_path / "added/toy").mkdir(parents=True)
    (folder / "__init__.py").touch()
    (folder / "measure.py").write_text(MEASURE)
    process = subprocess.run([sys.executable, "-c", PROGRAM], cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-4000:]

    last = {
        command: pd.read_csv(tmp_path / command / f"{table}.csv").iloc[-1]
        for command, table in {"train": "metrics", "track": "track", "study": "runs"}.items()
    }
    for command, row in last.items():
        model = load_model(tmp_path / (f"study/{row.model}" if command == "study" else "train/model"))
        assert row.largest_weight == pytest.approx(np.abs(model.unembedding).max())
        page = (tmp_path / command / "report.html").read_text("utf-8")
        assert "largest output weight" in page.lower()
        assert "(size)" in page
    assert (tmp_path / "study/figures/largest_weight.png").exists()
