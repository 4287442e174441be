"""Training on token ids that the user gives."""

import json

import numpy as np
import pandas as pd
import pytest

from headwise.experiments import train
from headwise.models import HeadwiseError

CONFIG = {"model": {"width": 16, "layers": 1, "heads": 2}, "training": {"steps": 4}}
STREAM = np.random.default_rng(0).integers(1, 300, 8 * 100)


@pytest.mark.slow
def test_stored_tokens_give_the_same_run_in_every_form(tmp_path, unreported):
    np.save(tmp_path / "rows.npy", STREAM.reshape(-1, 8))
    STREAM.astype("<u2").tofile(tmp_path / "stream.bin")
    forms = [STREAM, tmp_path / "rows.npy", str(tmp_path / "stream.bin"), [STREAM[:80], STREAM[80:]]]
    results = [
        train(CONFIG | {"data": {"tokens": form, "length": 8}}, out=tmp_path / f"{number}")
        for number, form in enumerate(forms)
    ]
    for result in results[1:]:
        pd.testing.assert_frame_equal(result["metrics"], results[0]["metrics"])
    held_out = (tmp_path / "0/model/held-out-texts.txt").read_text().split()
    assert held_out == [f"t{token}" for token in STREAM[-40:]]  # the last twentieth
    assert json.loads((tmp_path / "0/model/headwise.json").read_text())["config"]["vocab_size"] == 300
    assert any("has not learned its task" in note for note in results[0].notes)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"tokens": STREAM / 2}, "must hold integer ids"),
        ({"tokens": STREAM - 5}, "negative id"),
        ({"tokens": STREAM, "vocab_size": 100}, "outside the vocabulary"),
        ({"tokens": STREAM, "held_out": STREAM.astype("i2")}, "both trained on and held out"),
        ({"tokens": STREAM.reshape(-1, 8), "length": 16}, "not 8 and 16"),
        ({"tokens": STREAM[:70]}, "too little"),
        ({"tokens": "absent.npy"}, "No such file"),
        ({"tokens": __file__}, "give text as data.files"),
    ],
)
def test_wrong_tokens_are_refused(data, message, tmp_path):
    with pytest.raises(HeadwiseError, match=message):
        train(CONFIG | {"data": data}, out=tmp_path)
