"""Runs the installed command."""

import contextlib
import io
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from headwise.experiments import cli

COMMAND = str(Path(sys.executable).with_name("headwise"))


def headwise(*arguments, cwd=None, env=None):
    return subprocess.run(
        [COMMAND, *map(str, arguments)],
        capture_output=True,
        text=True,
        cwd=cwd,
        env=os.environ | (env or {}),
        timeout=600,
    )


def in_this_process(*arguments, cwd="."):
    """As `headwise`, without a process of its own, which saves importing JAX and shares compilations."""
    with (
        pytest.MonkeyPatch.context() as patch,
        contextlib.redirect_stdout(io.StringIO()) as stdout,
        contextlib.redirect_stderr(io.StringIO()) as stderr,
    ):
        patch.chdir(cwd)
        patch.setattr(sys, "argv", ["headwise", *map(str, arguments)])
        patch.setattr(cli, "keep_freed_memory", lambda: None)
        patch.setattr(cli.commands, "return_large_buffers", lambda: None)
        patch.setattr(cli.commands, "keep_compilations", lambda: None)
        with pytest.raises(SystemExit) as stopped:
            cli.main()
    return subprocess.CompletedProcess(
        arguments, stopped.value.code or 0, stdout.getvalue(), stderr.getvalue()
    )


def wait_for(pattern, folder, process):
    """Returns as soon as a file appears. A process that ends or hangs before that fails the test."""
    deadline = time.monotonic() + 300
    while not any(folder.glob(pattern)):
        if process.poll() is not None or time.monotonic() > deadline:
            process.kill()
            pytest.fail(f"{pattern} never appeared in {folder}")
        time.sleep(0.002)


def on_devices(count, code, *arguments):
    """Runs Python with that many virtual CPU devices, and the tests' modules on its path."""
    path = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(count), "JAX_PLATFORMS": "cpu", "PYTHONPATH": path}
    process = subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)],
        env=environment,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert process.returncode == 0, process.stderr[-4000:]
    return process.stdout


def assert_refused(process, message):
    assert process.returncode == 2, process.stderr
    assert len(process.stderr.splitlines()) == 1, process.stderr
    assert message in process.stderr
