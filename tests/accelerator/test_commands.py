"""Each command gives the same tables on an accelerator as on the CPU. Nothing is downloaded."""

import os
import subprocess
import sys

import jax
import pandas as pd
import pytest
from command_line import in_this_process
from tiny import TEXTS, checkpoint_folder

pytestmark = pytest.mark.skipif(jax.default_backend() == "cpu", reason="there is no accelerator")

CONFIG = """
model = { width = 32, layers = 1, experts = { count = 4, top_k = 2, width = 32 } }
data = { task = "grammar", length = 16, samples = 16 }
training = { steps = 4, evaluate_every = 2, checkpoint_every = 2 }
"""
RECALL = """
model = { width = 32, layers = 2, mixers = ["delta", "attention"], canon = true }
data = { task = "mqar", length = 16, pairs = 2, vocab_size = 16, tests = { far = { length = 32 } } }
training = { steps = 4, evaluate_every = 2, optimiser = "muon" }
"""
STUDY = """
seeds = 3
measures = []
model = { width = 32, layers = 1 }
data = { task = "copying", length = 16, vocab_size = 20 }
training = { steps = 4, evaluate_every = 2 }
arms = { plain = {}, shared = { model.kv_heads = 1 } }
"""
COMMANDS = [
    "cooperation dense --texts texts.txt --lengths 1-4",
    "heads dense --texts texts.txt",
    "patch sparse",
    "patch dense --method attribution --check 0",
    "lens sparse --texts texts.txt",
    "redundancy sparse --texts texts.txt --lengths 1-4 --site head,expert --replace mean",
    "routing sparse --texts texts.txt --lengths 1-4",
    "collect sparse --texts texts.txt --sites 0.ffn_output --units 1",
    "surprisal dense --texts texts.txt",
    "minimal-pairs dense",
    "garden-path dense",
    "curvature dense --texts texts.txt",
    "kv-profile dense --kv-heads 1",
    "retrieval dense --lengths 64 --tasks copy",
    "train config.toml",
    "train recall.toml",
    "study --config study.toml",
]
TIMINGS = "seconds|per_second|utilisation"


@pytest.mark.parametrize("command", COMMANDS)
def test_tables_equal_those_of_the_cpu(command, tmp_path):
    checkpoint_folder(tmp_path / "dense", "llama", tokenizer=True)
    checkpoint_folder(tmp_path / "sparse", "olmoe", tokenizer=True)
    configs = {"config.toml": CONFIG, "recall.toml": RECALL, "study.toml": STUDY}
    for name, text in {"texts.txt": "\n".join(TEXTS[:8]), **configs}.items():
        (tmp_path / name).write_text(text, "utf-8")
    start = [sys.executable, "-c", "from headwise.experiments.cli import main; main()"]
    on_cpu = os.environ | {"JAX_PLATFORMS": "cpu"}
    with subprocess.Popen([*start, *command.split(), "--out", "cpu"], cwd=tmp_path, env=on_cpu) as process:
        # A TPU serves one process alone, so this one runs the accelerator's side.
        here = in_this_process(*command.split(), "--out", "accelerator", cwd=tmp_path)
    assert (here.returncode, process.returncode) == (0, 0), here.stderr

    names = sorted(path.name for path in (tmp_path / "cpu").glob("*.csv"))
    assert names
    assert names == sorted(path.name for path in (tmp_path / "accelerator").glob("*.csv"))
    for name in names:
        tables = [pd.read_csv(tmp_path / folder / name) for folder in ("accelerator", "cpu")]
        measured, expected = [table.drop(columns=table.filter(regex=TIMINGS).columns) for table in tables]
        pd.testing.assert_frame_equal(measured, expected, atol=1e-3, rtol=1e-2, obj=name)
