import pytest
from browser import assert_displays_well
from fake_trainer import FakeTrainer

from headwise.experiments.papers.command import Pooling, StudyChoice
from headwise.experiments.papers.packaged import read_study
from headwise.experiments.studies.study import run_study
from headwise.experiments.training.command import TrainingOptions


@pytest.mark.slow
def test_the_gating_study_finds_one_ungated_head_flat(tmp_path):
    """Its classifiers really train. Its language models are a study like any other."""
    config = {"model": {"width": 16}, "classifiers": {"steps": 60, "width": 8, "depths": [1]}}
    chosen = read_study(StudyChoice("gating", config=config), Pooling(), TrainingOptions(out=tmp_path))
    result = run_study(*chosen, 1, FakeTrainer)
    runs = result["runs"].query("part == 'classifiers'").groupby("arm").mean(numeric_only=True)
    assert runs.scale_free["curved/alpha-0"] < 1e-6 < 1e-4 < runs.scale_free["curved/alpha-1"]
    assert runs.parameters["curved/ungated-wider"] == runs.parameters["curved/alpha-1"]
    assert runs.accuracy["linear/alpha-0"] > 0.9
    assert result["depth"].exponent[0] == pytest.approx(2)
    assert_displays_well(result)
