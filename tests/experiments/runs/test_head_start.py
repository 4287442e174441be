"""A model that the command line reads ahead is the one that it would have read in its turn."""

import shutil

import jax
import numpy as np
import pytest

from headwise.experiments.runs import head_start
from headwise.experiments.runs.options import ModelOptions
from headwise.models import HeadwiseError
from headwise.weights import checkpoint, load_model


def test_the_weights_are_read_once(tiny_folder, monkeypatch):
    expected, assemble, calls = load_model(tiny_folder), checkpoint.assemble, []
    monkeypatch.setattr(
        checkpoint, "assemble", lambda *each, **named: calls.append(1) or assemble(*each, **named)
    )
    with head_start.head_start(str(tiny_folder), None):
        subject = ModelOptions(str(tiny_folder)).open()
        assert calls == [1]
        jax.tree.map(np.testing.assert_array_equal, subject.load(), expected)
    assert calls == [1]


def test_a_large_model_waits_for_the_checks(tiny_folder, monkeypatch):
    monkeypatch.setattr(head_start, "_MOST_BYTES", 1000)
    with head_start.head_start(str(tiny_folder), None):
        assert head_start.opened(str(tiny_folder), None, None).decoder is None


def test_damaged_weights_are_refused_when_the_command_needs_them(tiny_folder, tmp_path):
    file = shutil.copytree(tiny_folder, tmp_path / "model") / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with head_start.head_start(str(file.parent), None):
        subject = ModelOptions(str(file.parent)).open()
        with pytest.raises(HeadwiseError, match="truncated or damaged"):
            subject.load()
