"""Which stored run a command continues, and with which defaults."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from fake_trainer import fake_study

from headwise.experiments import redundancy, train
from headwise.experiments.inputs.configs import FORMAT_DEFAULTS
from headwise.experiments.runs import stages
from headwise.experiments.runs.job import Job
from headwise.experiments.runs.migrations import EARLIER_VALUES
from headwise.models import HeadwiseError

STORED = Path(__file__).parents[2] / "stored"
CONFIG = {
    "model": {"width": 8, "layers": 1, "heads": 2},
    "data": {"task": "recall", "vocab_size": 9, "length": 8, "samples": 8},
    "training": {"steps": 2, "batch": 4},
}
ARMS = {"seeds": 1, "arms": {"a": {}, "b": {"model": {"ffn_width": 8}}}}


@pytest.fixture(autouse=True)
def _in_an_empty_folder_without_reports(tmp_path, monkeypatch, unreported):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["train", "study"])
def run(request):
    """Runs the command with some keys added under [training]."""

    def call(out=True, overwrite=False, seed=0, **training):
        config = CONFIG | {"seed": seed, "training": CONFIG["training"] | training}
        if request.param == "train":
            return train(config, out=out, overwrite=overwrite)
        return fake_study(config | ARMS, out=out, overwrite=overwrite)

    return call


@pytest.fixture
def earlier_default(monkeypatch):
    """Declares that the learning rate's default was once 0.01. Today it is 0.003."""
    for values in EARLIER_VALUES.values():
        monkeypatch.setitem(values, "training.learning_rate", 0.01)


def rewritten(result, *, release="0.3.0", unset=(), unrecorded=()):
    """Stores the record as `release` wrote it, where the config left out the keys `unset` of [training]."""
    record = json.loads(json.dumps(result.run))
    record["config_keys"] = [
        key for key in record["config_keys"] if key.removeprefix("training.") not in unset
    ]
    record["versions"]["headwise"] = release
    for name in unrecorded:
        del record["options"]["training"][name]
    if release != "0.3.0":
        record["headwise_run_format"] = 1
    if release == "0.1.0":
        del record["config_keys"]
    (result.folder / "run.json").write_text(json.dumps(record))
    return result


@pytest.mark.slow
def test_a_new_setting_makes_another_run_only_when_it_leaves_its_earlier_value(run):
    first = rewritten(run(), unrecorded=["choice_bias_rate"])
    assert run(out=first.folder).run["options"]["training"]["choice_bias_rate"] == 0.001
    rewritten(first, unrecorded=["choice_bias_rate"])
    with pytest.raises(HeadwiseError, match=r"choice_bias_rate was 0\.001, now 0\.5"):
        run(out=first.folder, choice_bias_rate=0.5)
    assert run(choice_bias_rate=0.5).folder != first.folder
    renamed = first.folder.rename(f"{first.folder}"[:-8] + "0123abcd")  # as its options then gave
    assert run().folder == renamed


@pytest.mark.slow
@pytest.mark.usefixtures("earlier_default")
@pytest.mark.parametrize(
    ("name", "earlier", "todays"), [("initialisation", "fixed", "scaled"), ("learning_rate", 0.01, 0.003)]
)
def test_a_stored_run_keeps_the_defaults_with_which_it_began(run, name, earlier, todays):
    as_released = {"initialisation": "fixed", name: earlier}
    first = rewritten(run(**as_released), release="0.1.0", unrecorded=["initialisation"])
    for out in (True, first.folder, True):
        again = run(out=out)
        assert (again.folder, again.run["options"]["training"][name]) == (first.folder, earlier)
        pd.testing.assert_frame_equal(again["summary"], first["summary"])
    with pytest.raises(HeadwiseError, match=f"{name} was {earlier}, now {todays}"):
        run(out=first.folder, **{name: todays})
    for new in (run(seed=1), run(out=first.folder, overwrite=True)):
        assert new.run["options"]["training"][name] == todays


@pytest.mark.slow
@pytest.mark.usefixtures("earlier_default")
def test_a_value_that_the_stored_config_chose_fills_nothing(run):
    for stored in (rewritten(run(learning_rate=0.005), release="0.1.0"), run(learning_rate=0.01)):
        with pytest.raises(HeadwiseError, match="holds a different run"):
            run(out=stored.folder)
    assert run().run["options"]["training"]["learning_rate"] == 0.003


@pytest.mark.slow
@pytest.mark.usefixtures("earlier_default")
def test_a_run_with_todays_default_comes_before_one_with_an_earlier_default(run):
    earlier = rewritten(run(learning_rate=0.01), unset=["learning_rate"])
    todays = run(overwrite=True)
    assert run().folder == todays.folder != earlier.folder


def test_a_config_that_states_its_format_keeps_that_formats_defaults_where_they_apply(monkeypatch):
    monkeypatch.setitem(FORMAT_DEFAULTS, 0, {"training.learning_rate": 0.01, "model.kv_method": "mean"})
    chosen = {"training": CONFIG["training"] | {"learning_rate": 0.005}}
    runs = [train(CONFIG | each).run for each in ({"format": 0}, {}, {"format": 0} | chosen)]
    assert [each["options"]["training"]["learning_rate"] for each in runs] == [0.01, 0.003, 0.005]


@pytest.mark.slow
def test_an_analysis_keeps_the_folder_of_the_release_also_with_a_new_option(monkeypatch):
    def run(out):
        texts = ["A text.", "Another one."]
        return redundancy(STORED / "model-format-1", texts, lengths="1-2", site="head", out=out)

    def stored_without_bos(name):
        folder = shutil.copytree(STORED / "run-format-1", name)
        record = json.loads((folder / "run.json").read_text())
        del record["options"]["bos"]
        (folder / "run.json").write_text(json.dumps(record))
        return folder

    assert run(True).folder.name == "redundancy-model-format-1-a6b1d0e4"  # from release 0.1.0
    shutil.rmtree("runs")
    monkeypatch.setitem(EARLIER_VALUES, "redundancy", {"bos": False})
    stored = stored_without_bos(Path("runs/redundancy-model-format-1-0123abcd"))
    with pytest.raises(HeadwiseError, match="bos was False, now True"):
        run(stored)
    assert run(True).folder != stored
    shutil.rmtree("runs/redundancy-model-format-1-a6b1d0e4")
    monkeypatch.setitem(EARLIER_VALUES, "redundancy", {"bos": True})
    assert run(True).folder == stored


def test_turning_off_a_default_with_none_is_another_run():
    rotary = train(CONFIG)
    learned = CONFIG | {"model": CONFIG["model"] | {"rotary": None}}
    assert train(learned).folder != rotary.folder
    with pytest.raises(HeadwiseError, match="rotary was not set, now None"):
        train(learned, out=rotary.folder)


def test_a_stage_name_cannot_serve_two_calls_whose_parts_would_be_confused():
    model = stages.StagedModel(Job({}, None, show_progress=False), None, lambda: None)
    assert stages.run_metric(model, "norms", lambda *_, **__: 1) == 1
    with pytest.raises(ValueError, match="has already run"):
        stages.run_metric(model, "norms", lambda *_, **__: 2)


@pytest.mark.parametrize(
    ("data", "released", "reason"),
    [
        ({"task": "grammar"}, "a33e43d9d8b88d7e", None),
        ({"files": "a.txt"}, "b26a2b6ba3e9846f", None),
        ({"files": "a.txt", "held_out": "b.txt"}, "39b36770c696db07", None),
        ({"files": "a.txt", "held_out": "marked.txt"}, "70c2979461a8c228", "special tokens in the text"),
    ],
)
def test_a_run_of_release_0_2_is_another_only_if_its_tokens_differ_and_is_told_why(data, released, reason):
    """`released` starts the hash that release 0.2.0 recorded for these inputs."""
    lines = [f"Line {n} says {n**3}." for n in range(200)]
    for name, part in {"a": lines[:150], "b": lines[150:], "marked": ["<s>", *lines[150:]]}.items():
        Path(f"{name}.txt").write_text("\n".join(part))
    Path("run/model").mkdir(
        parents=True
    )  # a folder of the user's, which stops the run once it has its record
    config = CONFIG | {"data": data | {"length": 8}}
    with pytest.raises(HeadwiseError, match="was not written by headwise"):
        train(config, out="run")
    record = json.loads(Path("run/run.json").read_text())
    if not record["input_hashes"]["text"].startswith(f"sha256:{released}"):
        record["input_hashes"]["text"] = f"sha256:{released}"
    record["versions"]["headwise"] = "0.2.0"
    Path("run/metrics.csv").touch()
    Path("run/run.json").write_text(json.dumps(record | {"headwise_run_format": 1, "files": ["metrics.csv"]}))
    with pytest.raises(HeadwiseError, match=reason or "was not written by headwise"):
        train(config, out="run")


@pytest.mark.slow
@pytest.mark.parametrize("data", [{"task": "grammar"}, {"files": "a.txt", "vocab_size": 300}])
def test_a_run_that_began_without_a_strict_split_goes_on_so_and_says_it(data):
    Path("a.txt").write_text("\n".join(f"Line {n} says {n**3}." for n in range(200)))
    config = CONFIG | {"data": data | {"length": 8, "samples": 8}}
    begun = train(config | {"data": config["data"] | {"strict_split": False}}, out="run")
    del begun.run["options"]["data"]["strict_split"]
    begun.run["config_keys"].remove("data.strict_split")
    Path("run/run.json").write_text(json.dumps(begun.run))
    with pytest.raises(HeadwiseError, match="steps was 2, now 3"):
        train(config | {"training": {"steps": 3, "batch": 4}}, out="run")
    resumed, fresh = train(config, out="run"), train(config, out="fresh")
    pd.testing.assert_frame_equal(resumed["summary"], begun["summary"])
    assert ["strict_split is false" in " ".join(each.notes) for each in (resumed, fresh)] == [True, False]
