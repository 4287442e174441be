"""A later release is simulated by adding a setting, or changing a default, once a run is stored."""

import json
import shutil
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import Mock

import pandas as pd
import pytest
from pydantic import create_model

from headwise.experiments import redundancy, study, train
from headwise.experiments.runs import identity, stages
from headwise.experiments.runs.job import Job
from headwise.experiments.studies.definition import StudyConfig
from headwise.experiments.training import command
from headwise.experiments.training.settings import TrainConfig, TrainingSettings
from headwise.models import HeadwiseError

STORED = Path(__file__).parents[2] / "stored"
CONFIG = {
    "model": {"width": 8, "layers": 1, "heads": 2},
    "data": {"task": "recall", "vocab_size": 9, "length": 8, "samples": 8},
    "training": {"steps": 2, "batch": 4},
}
ARMS = {"seeds": 1, "arms": {"a": {}, "b": {"model": {"ffn_width": 8}}}}


@pytest.fixture(autouse=True)
def _in_an_empty_folder_without_reports(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("headwise.experiments.runs.job.write_report", lambda *_: None)


@pytest.fixture(params=["train", "study"])
def run(request):
    """Runs the command with some keys added under [training]."""

    def call(out=True, overwrite=False, **training):
        config = CONFIG | {"training": CONFIG["training"] | training}
        if request.param == "train":
            return train(config, out=out, overwrite=overwrite)
        return study(config=config | ARMS, out=out, overwrite=overwrite)

    return call


@pytest.fixture
def later_release(monkeypatch):
    """Gives [training] a key with that default, and lists the value that reproduces release 0.1.0."""

    def change(name, *, default, released):
        settings = create_model("Later", __base__=TrainingSettings, **{name: (float, default)})
        users = {
            "training.command": TrainConfig,
            "studies.designs": TrainConfig,
            "studies.study": StudyConfig,
        }
        for module, kind in users.items():
            later = create_model("Later", __base__=kind, training=(settings, settings()))
            monkeypatch.setattr(f"headwise.experiments.{module}.{kind.__name__}", later)
        monkeypatch.setitem(identity.RELEASE_VALUES, f"*.training.{name}", released)

    return change


def as_release_wrote_it(result):
    record = {key: value for key, value in result.run.items() if key != "config_keys"}
    record["options"] = {key: value for key, value in record["options"].items() if key != "output_head"}
    (result.folder / "run.json").write_text(json.dumps(record))
    return result


@pytest.mark.slow
def test_a_new_setting_makes_another_run_only_when_it_leaves_its_release_value(run, later_release):
    first = run()
    later_release("dropout", default=0.0, released=0.0)
    assert run(out=first.folder).run["options"]["training"]["dropout"] == 0
    with pytest.raises(HeadwiseError, match=r"dropout was 0\.0, now 0\.5"):
        run(out=first.folder, dropout=0.5)
    assert run(dropout=0.5).folder != first.folder
    shutil.rmtree("runs")
    assert run().folder == first.folder


@pytest.mark.slow
@pytest.mark.parametrize(("name", "released"), [("dropout", 0.0), ("learning_rate", 0.003)])
def test_a_stored_run_keeps_the_defaults_with_which_it_began(run, later_release, name, released):
    first = as_release_wrote_it(run())
    later_release(name, default=0.01, released=released)
    for out in (True, first.folder, True):
        again = run(out=out)
        assert (again.folder, again.run["options"]["training"][name]) == (first.folder, released)
        pd.testing.assert_frame_equal(again["summary"], first["summary"])
    with pytest.raises(HeadwiseError, match=f"{name} was {released}, now 0.01"):
        run(out=first.folder, **{name: 0.01})
    for new in (run(steps=3), run(out=first.folder, overwrite=True)):
        assert new.run["options"]["training"][name] == 0.01


@pytest.mark.slow
def test_a_value_that_the_stored_config_chose_fills_nothing(run, later_release):
    of_the_release = as_release_wrote_it(run(learning_rate=0.005))
    later_release("learning_rate", default=0.01, released=0.003)
    for stored in (of_the_release, run(learning_rate=0.003)):
        with pytest.raises(HeadwiseError, match="holds a different run"):
            run(out=stored.folder)
    assert run().run["options"]["training"]["learning_rate"] == 0.01


def test_a_run_with_todays_default_comes_before_one_with_an_earlier_default(run, later_release):
    earlier = run()
    later_release("learning_rate", default=0.01, released=0.003)
    todays = run(overwrite=True)
    assert run().folder == todays.folder != earlier.folder


@pytest.mark.slow
def test_an_analysis_with_a_new_option_keeps_the_folder_and_the_name_of_the_release(monkeypatch):
    def run(out, **added):
        monkeypatch.setattr(
            stages,
            "describe_run",
            lambda command, origin, run, options, inputs: describe(
                command, origin, run, options | added, inputs
            ),
        )
        texts = ["A text.", "Another one."]
        return redundancy(STORED / "model-format-1", texts, lengths="1-2", site="head", out=out)

    describe, stored = stages.describe_run, shutil.copytree(STORED / "run-format-1", "stored")
    monkeypatch.setitem(identity.RELEASE_VALUES, "redundancy.positions", "all")
    assert (
        run(True, positions="all").folder.name == "redundancy-model-format-1-a6b1d0e4"
    )  # from release 0.1.0
    assert run(True, positions="last").folder.name != "redundancy-model-format-1-a6b1d0e4"
    monkeypatch.setattr("headwise.metrics.engine.sweep.run_ablated_block", None)
    assert run(stored, positions="all").run["complete"]
    with pytest.raises(HeadwiseError, match="positions was all, now last"):
        run(stored, positions="last")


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
def test_a_run_of_release_0_2_is_another_only_if_its_tokens_differ_and_is_told_why(
    data, released, reason, monkeypatch
):
    """`released` starts the hash that release 0.2.0 recorded for these inputs."""
    lines = [f"Line {n} says {n**3}." for n in range(200)]
    for name, part in {"a": lines[:150], "b": lines[150:], "marked": ["<s>", *lines[150:]]}.items():
        Path(f"{name}.txt").write_text("\n".join(part))
    with monkeypatch.context() as patch:
        patch.setattr("headwise.experiments.training.command.start_job", Mock(side_effect=InterruptedError))
        with pytest.raises(InterruptedError):
            train(CONFIG | {"data": data | {"length": 8}})
        record = command.start_job.call_args.args[0]
    record["input_hashes"] = {"text": record["input_hashes"]["text"].removeprefix("sha256:")[:16]}
    earlier = {key: record[key] for key in identity.IDENTITY} | {"input_hashes": {"text": released}}
    with pytest.raises(HeadwiseError, match=reason) if reason else nullcontext():
        identity.refuse_different(Path("run"), earlier, record, holds_weights=True)


@pytest.mark.slow
@pytest.mark.parametrize("data", [{"task": "grammar"}, {"files": "a.txt", "vocab_size": 300}])
def test_a_run_that_began_without_a_strict_split_goes_on_so_and_says_it(data):
    Path("a.txt").write_text("\n".join(f"Line {n} says {n**3}." for n in range(200)))
    config = CONFIG | {"data": data | {"length": 8, "samples": 8}}
    begun = train(config | {"data": config["data"] | {"strict_split": False}}, out="run")
    del begun.run["options"]["data"]["strict_split"], begun.run["corrections"]
    begun.run["config_keys"].remove("data.strict_split")
    Path("run/run.json").write_text(json.dumps(begun.run))
    with pytest.raises(HeadwiseError, match="steps was 2, now 3"):
        train(config | {"training": {"steps": 3, "batch": 4}}, out="run")
    resumed, fresh = train(config, out="run"), train(config, out="fresh")
    pd.testing.assert_frame_equal(resumed["summary"], begun["summary"])
    assert ["strict_split is false" in " ".join(each.notes) for each in (resumed, fresh)] == [True, False]
