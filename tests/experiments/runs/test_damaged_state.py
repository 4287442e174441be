"""What a run reads back is made again or refused if it has changed."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from tiny import TEXTS

from headwise.experiments import surprisal, train
from headwise.experiments.runs.parts import Parts
from headwise.models import HeadwiseError
from headwise.weights import load_model, load_tokenizer

pytestmark = pytest.mark.usefixtures("unreported")

STORED = Path(__file__).parents[2] / "stored"


def flip(path, place):
    content = bytearray(path.read_bytes())
    content[place] ^= 1
    path.write_bytes(content)


def flip_after(path, text):
    flip(path, path.read_bytes().index(text) + len(text))


@pytest.mark.slow
def test_a_part_with_a_flipped_bit_is_computed_again(tiny_folder, tmp_path):
    first = surprisal(tiny_folder, TEXTS[:2], out=tmp_path)
    (part,) = tmp_path.glob(".headwise-parts/*")
    flip(part, 128 + 12 * 3 + 3)  # past the header, in the exponent of the fourth slot's surprisal
    pd.testing.assert_frame_equal(surprisal(tiny_folder, TEXTS[:2], out=tmp_path)["words"], first["words"])


def test_no_flipped_bit_and_no_cut_gives_another_value(tmp_path):
    Parts(tmp_path, "sweep").remember("0", lambda: [1.5, 25])
    (path,) = tmp_path.iterdir()
    whole = path.read_bytes()
    for place in range(len(whole)):
        for damaged in (whole[:place], whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :]):
            path.write_bytes(damaged)
            kept = Parts(tmp_path, "sweep").get("0")
            assert kept is None or kept.tobytes() == b"[1.5, 25]"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("training")
    (folder / "a.txt").write_text("\n".join(TEXTS), "utf-8")
    config = {
        "model": {"width": 16, "layers": 1, "heads": 2},
        "data": {"files": str(folder / "a.txt"), "vocab_size": 300, "length": 16},
        "training": {"steps": 6, "checkpoint_every": 4},
    }
    return config, train(config, out=folder / "run")


@pytest.fixture
def stopped(original, tmp_path):
    """The run as it was just after its checkpoint."""
    ignored = shutil.ignore_patterns("model", ".headwise-parts", "*.csv")
    return shutil.copytree(original[1].folder, tmp_path / "run", ignore=ignored)


@pytest.mark.slow
@pytest.mark.parametrize(
    "damage",
    [
        lambda data: (data / "training.tokens").write_bytes((data / "training.tokens").read_bytes()[:-641]),
        lambda data: flip(data / "training.tokens", -40),
        lambda data: flip_after(data / "tokenizer.json", b'"!":'),
    ],
    ids=["cut tokens", "changed tokens", "changed tokenizer"],
)
def test_damaged_data_is_made_again(original, stopped, damage):
    damage(stopped / "data")
    resumed = train(original[0], out=stopped)
    for table in ("metrics", "summary"):
        pd.testing.assert_frame_equal(resumed[table], original[1][table])


@pytest.mark.parametrize("before", [b'"log": {"step": ', b'"loss": ', b'"ro'])
def test_a_damaged_training_record_is_refused_and_training_can_start_again(original, stopped, before):
    flip_after(stopped / "checkpoints/step-4/training.json", before)
    with pytest.raises(HeadwiseError, match=r"step-4: training\.json is damaged; restore it, or delete"):
        train(original[0], out=stopped)
    shutil.rmtree(stopped / "checkpoints/step-4")
    pd.testing.assert_frame_equal(train(original[0], out=stopped)["metrics"], original[1]["metrics"])


def test_a_checkpoint_that_has_lost_its_record_is_refused_and_kept(original, stopped):
    (stopped / "checkpoints/step-4/training.json").unlink()
    with pytest.raises(HeadwiseError, match=r"step-4: training\.json is missing"):
        train(original[0], out=stopped)
    assert load_model(stopped / "checkpoints/step-4").config.width == 16


def test_a_changed_step_is_noticed_in_a_checkpoint_of_format_1_without_a_checksum(tmp_path):
    folder = shutil.copytree(STORED / "training-format-1", tmp_path / "copy")
    flip_after(folder / "run/checkpoints/step-4/training.json", b'"log": {"step": ')
    with pytest.raises(HeadwiseError, match=r"training\.json is damaged"):
        train(folder / "config.toml", out=folder / "run")


def test_a_saved_models_config_and_tokenizer_are_checked_unless_the_checksum_is_deleted(original, tmp_path):
    model = shutil.copytree(original[1].folder / "model", tmp_path / "model")
    flip_after(model / "headwise.json", b'"theta": 1')
    flip_after(model / "tokenizer.json", b'"!":')
    for load, name in ((load_model, "headwise.json"), (load_tokenizer, "tokenizer.json")):
        with pytest.raises(HeadwiseError, match=f"{name} is damaged.*delete the entry 'checksum'"):
            load(model)
    record = json.loads((model / "headwise.json").read_text())
    del record["checksum"]
    (model / "headwise.json").write_text(json.dumps(record))
    assert load_model(model).config.rotary.theta == 11000
