import shutil
import subprocess
import sys

import pytest
from command_line import COMMAND, assert_refused, headwise, in_this_process, wait_for
from tiny import TEXTS, checkpoint_folder

from headwise.experiments import inspect_model


def test_help_does_not_import_jax():
    process = headwise("redundancy", "--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert "--layers" in process.stdout
    imported = {line.split("|")[-1].strip() for line in process.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"jax", "numpy", "pandas", "matplotlib"}


@pytest.mark.slow
def test_the_library_does_not_import_pytorch(tiny_folder):
    code = "import sys, headwise.experiments as e; e.redundancy(sys.argv[1], ['a'])"
    code += "; assert 'torch' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code, tiny_folder]).returncode == 0


@pytest.mark.slow
def test_a_command_is_as_quiet_with_cached_code_as_without(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.delenv("TF_CPP_MIN_LOG_LEVEL")
    cache = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path)}
    first, second = (headwise("generate", tiny_folder, "the", env=cache) for _ in range(2))
    assert any(tmp_path.iterdir())
    assert (second.returncode, second.stdout, second.stderr) == (0, first.stdout, first.stderr)


def test_inspect_needs_the_config_alone(tiny_folder, tmp_path):
    shutil.copy(tiny_folder / "config.json", tmp_path)
    text = str(inspect_model(tmp_path))
    layer = 2 * 24 * 48 + 2 * 24 * 16 + 3 * 24 * 40 + 2 * 24
    for part in ("GQA: 6 query and 2 KV heads", "3:1", f"{2 * 320 * 24 + 2 * layer + 24:,}", "memory need"):
        assert part in text


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (b"", [], "texts.txt"),
        (bytes(range(256)) * 4, [], "texts.txt"),
        (b"A text.", ["--layers", "2"], "layer 2 is out of range"),
        (b"A text.", ["--lengths", "1-30"], "length 30 is out of range: the longest text has"),
        (b"word " * 300, ["--lengths", "200"], "the model's context holds"),
    ],
    ids=["empty", "binary", "layer", "beyond the texts", "beyond the context"],
)
def test_bad_input_gets_one_line_and_status_2(tiny_folder, tmp_path, content, options, message):
    (tmp_path / "texts.txt").write_bytes(content)
    assert_refused(
        in_this_process("redundancy", tiny_folder, "--texts", "texts.txt", *options, cwd=tmp_path), message
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "t5"}, "'t5' is not supported"),
        ({"rope_scaling": {"type": "x"}}, "rope type"),
        ({}, "truncated"),
    ],
)
def test_a_bad_model_gets_one_line_and_status_2(tmp_path, changes, message):
    weights = checkpoint_folder(tmp_path, "llama", tokenizer=True, **changes) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    assert_refused(in_this_process("redundancy", tmp_path, cwd=tmp_path), message)


@pytest.mark.slow
def test_a_run_killed_while_computing_and_again_while_writing_resumes_to_the_same_tables(
    tiny_folder, tmp_path
):
    (tmp_path / "texts.txt").write_text("\n".join(f"{n} {text}" for n in range(4) for text in TEXTS), "utf-8")
    job = ["redundancy", str(tiny_folder), "--texts", "texts.txt", "--site", "head", "--replace", "resample"]
    whole = in_this_process(*job, cwd=tmp_path)
    (default,) = (tmp_path / "runs").iterdir()
    assert f"Report: runs/{default.name}/report.html" in whole.stdout

    for sign in (".headwise-parts/*.npy", "effects.csv"):
        with subprocess.Popen([COMMAND, *job, "--out", "killed"], cwd=tmp_path) as process:
            wait_for(f"killed/{sign}", tmp_path, process)
            process.kill()
        assert not (tmp_path / "killed" / "report.html").exists()
    kept = {path: path.stat().st_mtime_ns for path in tmp_path.glob("killed/.headwise-parts/*.npy")}
    assert in_this_process(*job, "--out", "killed", cwd=tmp_path).returncode == 0
    assert kept == {path: path.stat().st_mtime_ns for path in tmp_path.glob("killed/.headwise-parts/*.npy")}
    for table in ("effects.csv", "redundancy.csv", "transitions.csv"):
        assert (tmp_path / "killed" / table).read_bytes() == (default / table).read_bytes()
