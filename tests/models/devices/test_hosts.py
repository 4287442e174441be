"""Two real processes on loopback, with four CPU devices each."""

import os
import shutil
import signal
import socket
import subprocess
from contextlib import ExitStack, contextmanager

import pandas as pd
import pytest
from command_line import COMMAND, wait_for
from tiny import TEXTS

from headwise.experiments import redundancy, train
from headwise.weights import load_model

pytestmark = pytest.mark.slow

CONFIG = """
[model]
width = 16
layers = 1
kv_heads = 1
[data]
files = "texts.txt"
vocab_size = 300
length = 8
samples = 8
[training]
steps = 60
batch = 6
learning_rate = 0.001
checkpoint_every = 20
shard_state = true
"""


@contextmanager
def two_processes(folder, *arguments):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    environment = os.environ | {
        "JAX_NUM_CPU_DEVICES": "4",
        "JAX_PLATFORMS": "cpu",
        "JAX_COORDINATOR_BIND_ADDRESS": address,
    }
    with ExitStack() as stack:
        processes = []
        for number in "01":
            command = [
                COMMAND,
                "--coordinator",
                address,
                "--processes",
                "2",
                "--process-id",
                number,
                *map(str, arguments),
            ]
            log = stack.enter_context((folder / f"log-{number}").open("w"))
            processes.append(
                stack.enter_context(
                    subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
                )
            )
            stack.callback(processes[-1].kill)
        yield processes


def finish(folder, *arguments):
    with two_processes(folder, *arguments) as processes:
        assert [each.wait(300) for each in processes] == [0, 0], [
            (folder / f"log-{n}").read_text() for n in "01"
        ]


def test_a_sweep_gives_the_single_process_tables(tiny_folder, tmp_path):
    (tmp_path / "texts.txt").write_text("\n".join(TEXTS[:3]), "utf-8")
    finish(
        tmp_path,
        "redundancy",
        tiny_folder,
        "--texts",
        "texts.txt",
        "--lengths",
        "1-5",
        "--mesh",
        "data=4,model=2",
        "--out",
        "out",
    )
    alone, measures = redundancy(tiny_folder, TEXTS[:3], lengths="1-5")["effects"], ["kl", "loss"]
    pd.testing.assert_frame_equal(
        pd.read_csv(tmp_path / "out/effects.csv")[measures], alone[measures], atol=1e-4, check_dtype=False
    )


def test_when_one_is_killed_the_other_stops_and_training_resumes_on_two_processes_or_on_one_device(tmp_path):
    (tmp_path / "texts.txt").write_text("\n".join(TEXTS), "utf-8")
    (tmp_path / "a.toml").write_text(CONFIG)
    job = ["train", "a.toml", "--mesh", "data=4,model=2", "--out", "out"]
    with two_processes(tmp_path, *job) as (first, second):
        wait_for("out/checkpoints/step-20", tmp_path, first)
        second.kill()
        assert first.wait(200) != 0
    assert not (tmp_path / "out/model").exists()
    shutil.copytree(tmp_path / "out", tmp_path / "moved")
    finish(tmp_path, *job)
    alone, moved = (train(tmp_path / "a.toml", out=tmp_path / name)["metrics"] for name in ("alone", "moved"))
    for resumed in (pd.read_csv(tmp_path / "out/metrics.csv"), moved):
        pd.testing.assert_frame_equal(resumed, alone, atol=1e-4, rtol=0)


def test_sigterm_to_one_process_makes_both_save_a_checkpoint_and_stop(tmp_path):
    (tmp_path / "texts.txt").write_text("\n".join(TEXTS), "utf-8")
    (tmp_path / "a.toml").write_text(CONFIG.replace("steps = 60", "steps = 100000"))
    with two_processes(tmp_path, "train", "a.toml", "--out", "out") as (first, second):
        wait_for("out/checkpoints/step-20", tmp_path, first)
        second.terminate()
        assert [each.wait(200) for each in (first, second)] == [-signal.SIGTERM] * 2
    (checkpoint,) = (tmp_path / "out/checkpoints").iterdir()
    assert load_model(checkpoint).config.width == 16
