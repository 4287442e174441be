"""Signals, a full disk and a lost stderr, in the installed command."""

import os
import re
import signal
import subprocess
import sys

import pytest
from command_line import COMMAND, assert_refused, in_this_process

pytestmark = pytest.mark.slow

CONFIG = """
model = { width = 16, layers = 1 }
data = { task = "recall", length = 16, samples = 8 }
training = { steps = 30, evaluate_every = 10 }
"""
# Runs the command, and sends it a signal when a function is called for the n-th time.
SIGNALLED = """
import os, pkgutil, signal, sys
from headwise.experiments.cli import main
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell ignores it in a background job
number, owner, name, left = int(sys.argv[1]), pkgutil.resolve_name(sys.argv[2]), sys.argv[3], int(sys.argv[4])
original = getattr(owner, name)
def counting(*arguments, **options):
    global left
    if (left := left - 1) == 0:
        os.kill(os.getpid(), number)
    return original(*arguments, **options)
setattr(owner, name, counting)
del sys.argv[1:5]
main()
"""


def signalled(number, at, *arguments, cwd):
    command = [sys.executable, "-c", SIGNALLED, int(number), *at, *arguments]
    return subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True, timeout=600)


def messages(process):
    return [line for line in process.stderr.splitlines() if not re.fullmatch(r"training: \d+%", line)]


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    (folder / "a.toml").write_text(CONFIG)
    assert in_this_process("train", "a.toml", "--out", "run", cwd=folder).returncode == 0
    return folder


@pytest.mark.parametrize(
    ("number", "at", "step", "cause"),
    [
        (signal.SIGTERM, ("headwise.experiments.training.data.tasks:Recall", "batch", 13), 13, "SIGTERM"),
        (signal.SIGINT, ("orbax.checkpoint:Checkpointer", "save", 1), 30, "Ctrl-C"),
    ],
    ids=["SIGTERM between two evaluations", "Ctrl-C during the last save"],
)
def test_a_signal_saves_a_checkpoint_from_which_the_run_ends_the_same(
    uninterrupted, tmp_path, number, at, step, cause
):
    job = ("train", uninterrupted / "a.toml", "--out", "run")
    stopped = signalled(number, at, *job, cwd=tmp_path)
    (line,) = messages(stopped)
    assert stopped.returncode == 128 + number
    assert f"{cause}; the last checkpoint is run/checkpoints/step-{step};" in line
    assert in_this_process(*job, cwd=tmp_path).returncode == 0
    for table in ("run/metrics.csv", "run/summary.csv"):
        assert (tmp_path / table).read_bytes() == (uninterrupted / table).read_bytes()


def test_ctrl_c_during_a_save_gives_one_line_and_leaves_nothing(tiny_folder, tmp_path):
    at = ("orbax.checkpoint:PyTreeCheckpointHandler", "finalize", 1)
    stopped = signalled(signal.SIGINT, at, "convert", tiny_folder, "saved", cwd=tmp_path)
    assert stopped.stderr == f"headwise: interrupted by Ctrl-C; {tmp_path / 'saved'} was not saved\n"
    assert not os.listdir(tmp_path)


def test_a_write_that_fails_inside_orbax_gives_one_line(tiny_folder, tmp_path):
    code = "import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (30_000, 30_000))\n"
    code += "from headwise.experiments.cli import main; main()"
    command = [sys.executable, "-c", code, "convert", tiny_folder, "saved"]
    assert_refused(subprocess.run(command, cwd=tmp_path, capture_output=True, text=True), "File too large")
    assert not os.listdir(tmp_path)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="there is no device that is always full")
def test_a_full_disk_is_named_with_the_file(tiny_folder, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/.run.json.partial").symlink_to("/dev/full")
    process = in_this_process("surprisal", tiny_folder, "--out", "out", cwd=tmp_path)
    assert_refused(process, "cannot write out/run.json: the disk is full")


@pytest.mark.parametrize("closed", ["from the start", "by its reader"])
def test_a_closed_stderr_does_not_end_a_run(tiny_folder, tmp_path, closed):
    (tmp_path / "a.txt").write_text("The ferry left.")
    command = [COMMAND, "surprisal", tiny_folder, "--texts", "a.txt", "--out", "out"]
    if closed == "from the start":
        command = ["sh", "-c", 'exec "$@" 2>&-', "sh", *command]
    reader, writer = os.pipe()
    os.close(reader)
    process = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=writer, text=True)
    os.close(writer)
    assert process.returncode == 0
    assert "Report: out/report.html" in process.stdout
