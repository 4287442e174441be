import json
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest
from cases import CASES
from command_line import assert_refused, headwise, in_this_process, on_devices
from flax import nnx
from safetensors.numpy import load_file
from tiny import TEXTS, case_tensors, checkpoint_folder, random_model

from headwise.experiments import convert, inspect_model, redundancy
from headwise.models import Decoder, HeadwiseError
from headwise.weights import load_model, save_model

FORMATS = ["orbax", "safetensors"]


def assert_same_bits(first, second):
    assert first.config == second.config
    for a, b in zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True):
        assert (a.dtype, np.asarray(a).tobytes()) == (b.dtype, np.asarray(b).tobytes())


@pytest.mark.parametrize("case", CASES)
def test_an_export_holds_the_tensors_that_transformers_wrote(case, tmp_path):
    source = checkpoint_folder(tmp_path / "source", case)
    export = convert(source, tmp_path / "export", format="safetensors")
    assert_same_bits(load_model(export), load_model(source))
    if not case.endswith(("fused", "olmo-hybrid")):  # whose convolution is exported whole, and not in thirds
        np.testing.assert_equal(load_file(export / "model.safetensors"), case_tensors(case))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("case", "dtype"), [("gpt2", "float32"), ("qwen2-moe-mixed-fused", "bfloat16"), ("llama-yarn", "float16")]
)
def test_saving_and_loading_is_bit_exact(case, dtype, format, tmp_path):
    model = jax.tree.map(lambda leaf: leaf.astype(dtype), random_model(case))
    assert_same_bits(load_model(save_model(model, tmp_path / "saved", format=format)), model)
    assert inspect_model(tmp_path / "saved").dtype == dtype
    assert os.listdir(tmp_path) == ["saved"]


def test_a_large_export_is_sharded(tmp_path, monkeypatch):
    monkeypatch.setattr("headwise.weights.files.export.SHARD_BYTES", 40_000)
    model = random_model("olmoe")
    assert_same_bits(load_model(save_model(model, tmp_path, format="safetensors")), model)
    assert len(list(tmp_path.glob("model-*-of-*.safetensors"))) > 3


def test_a_large_orbax_folder_is_written_in_parts(tmp_path, monkeypatch):
    monkeypatch.setattr("headwise.weights.files.orbax_store.PART_BYTES", 40_000)
    model = random_model("llama")
    assert_same_bits(load_model(save_model(model, tmp_path)), model)
    assert len(list(tmp_path.glob("weights/*"))) > 2


@pytest.mark.slow
def test_a_converted_folder_serves_as_a_model(tiny_folder, tmp_path):
    assert headwise("convert", tiny_folder, tmp_path / "saved").returncode == 0
    first, second = (redundancy(each, TEXTS[:2], lengths="1-3") for each in (tiny_folder, tmp_path / "saved"))
    assert first["effects"].equals(second["effects"])
    assert_refused(
        in_this_process("convert", tiny_folder, tmp_path / "saved", cwd=tmp_path), "already exists"
    )


def test_a_model_that_no_family_can_express_is_refused_for_export_only(tmp_path):
    model = Decoder(replace(random_model("llama").config, parallel_residual=True), rngs=nnx.Rngs(0))
    with pytest.raises(HeadwiseError, match="no Hugging Face family can express"):
        save_model(model, tmp_path / "saved", format="safetensors")
    assert not os.listdir(tmp_path)
    assert_same_bits(load_model(save_model(model, tmp_path / "saved")), model)


@pytest.mark.slow
def test_a_model_saved_from_4_devices_loads_on_1(tiny_folder, tmp_path):
    code = """
import sys, jax
from headwise.weights import load_model, save_model
mesh = jax.sharding.Mesh(jax.devices(), "model")
assert mesh.size == 4
save_model(jax.device_put(load_model(sys.argv[1]), jax.NamedSharding(mesh, jax.P("model"))), sys.argv[2])
"""
    on_devices(4, code, tiny_folder, tmp_path)
    assert_same_bits(load_model(tmp_path), load_model(tiny_folder))


@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS)
def test_a_killed_convert_leaves_no_model_and_the_next_one_succeeds(tiny_folder, tmp_path, format):
    code = """
import os, pathlib, signal, sys
from headwise.experiments import convert
write_text = pathlib.Path.write_text
def die_before_the_config(path, *rest, **options):
    if path.name in ("config.json", "headwise.json"):
        os.kill(os.getpid(), signal.SIGKILL)
    return write_text(path, *rest, **options)
pathlib.Path.write_text = die_before_the_config
convert(sys.argv[1], sys.argv[2], format=sys.argv[3])
"""
    (tmp_path / "mine.txt").write_text("mine")
    killed = subprocess.run([sys.executable, "-c", code, tiny_folder, tmp_path / "saved", format])
    assert killed.returncode == -signal.SIGKILL
    assert not (tmp_path / "saved").exists()
    assert not [path for path in tmp_path.rglob("*") if path.name in ("config.json", "headwise.json")]
    assert_same_bits(
        load_model(convert(tiny_folder, tmp_path / "saved", format=format)), load_model(tiny_folder)
    )
    assert sorted(os.listdir(tmp_path)) == ["mine.txt", "saved"]


def test_a_full_disk_gets_a_clear_error_and_leaves_nothing(tmp_path, monkeypatch):
    def full(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("headwise.weights.files.export.save_file", full)
    with pytest.raises(HeadwiseError, match=r"cannot save to .* the disk is full"):
        save_model(random_model("gpt2"), tmp_path / "saved", format="safetensors")
    assert not os.listdir(tmp_path)


def flip_a_bit(folder):
    largest = max(filter(Path.is_file, (folder / "weights").rglob("*")), key=lambda path: path.stat().st_size)
    content = bytearray(largest.read_bytes())
    content[len(content) // 2] ^= 1
    largest.write_bytes(content)


def change_record(change):
    def apply(folder):
        record = json.loads((folder / "headwise.json").read_text())
        change(record)
        (folder / "headwise.json").write_text(json.dumps(record))

    return apply


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (flip_a_bit, "truncated or damaged"),
        (lambda folder: shutil.rmtree(folder / "weights"), "missing"),
        (change_record(lambda record: record.update(headwise_model_format=5)), "format 5.*upgrade"),
        (
            change_record(lambda record: record["config"].update(layers=3)),
            "blocks.2.* is absent in the weights",
        ),
        (change_record(lambda record: record["config"].update(widht=3)), "widht"),
    ],
)
def test_a_damaged_folder_is_refused(damage, message, tmp_path):
    damage(save_model(random_model("llama"), tmp_path))
    with pytest.raises(HeadwiseError, match=message):
        load_model(tmp_path)
