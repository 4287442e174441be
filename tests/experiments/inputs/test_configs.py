"""Any config is either accepted or refused in one line. No work starts in either case."""

import json
from dataclasses import fields

import pytest
from cases import CASES
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from headwise.experiments import inspect_model, study, train
from headwise.experiments.papers.gating.settings import WithClassifiers
from headwise.experiments.training.settings import DataSettings, TrainingSettings
from headwise.models import HeadwiseError, ModelConfig

seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=150, suppress_health_check=list(HealthCheck)
)
SCALARS = st.sampled_from(
    [0, 1, 3, -1, 10**30, 0.5, 1e300, float("nan"), True, False, "", "a\nb", "head", "\0", "none"]
)
INNER = st.sampled_from(
    ["model", "adjust", "against", "count", "top_k", "width", "theta", "a", "rope_type", "factor"]
)
VALUES = st.recursive(
    SCALARS, lambda each: st.lists(each, max_size=2) | st.dictionaries(INNER, each, max_size=3), max_leaves=4
)
KEYS = [
    *(("model", each.name) for each in fields(ModelConfig)),
    *(("data", name) for name in DataSettings.model_fields if name != "tokenizer"),  # which would ask the hub
    *(("training", name) for name in TrainingSettings.model_fields),
    *((name,) for name in WithClassifiers.model_fields),
]


class Accepted(Exception):
    pass


def assert_accepted_or_one_line(run):
    with pytest.raises((Accepted, HeadwiseError)) as caught:
        run()
    assert caught.type is Accepted or len(str(caught.value).splitlines()) == 1


def test_a_good_config_gets_as_far_as_its_folder(saved):
    """The tests below rely on that: their `out` is a file, so no work starts."""
    config, out = {"model": {"layers": 1}, "data": {"task": "recall"}}, saved("taken", "")
    with pytest.raises(HeadwiseError, match="as the output folder"):
        train(config, out=out)
    with pytest.raises(HeadwiseError, match="as the output folder"):
        study(config={"arms": {"a": {}, "b": {}}} | config, out=out)


@seeded
@given(
    st.binary()
    | st.lists(st.sampled_from([*'[]{}="\n.,#', "data", "task", "model", "1", '"recall"'])).map("".join)
)
def test_any_bytes(saved, content):
    assert_accepted_or_one_line(lambda: train(saved("a.toml", content), out=saved("taken", "")))


@pytest.mark.slow
@settings(seeded, max_examples=400)
@given(st.sampled_from(KEYS), VALUES, st.booleans())
def test_any_value_of_any_key(saved, path, value, as_study):
    config = {"model": {"layers": 1}, "data": {"task": "recall"}, "training": {}}
    (config[path[0]] if len(path) == 2 else config)[path[-1]] = value
    arms, out = {"arms": {"a": {}, "b": {}}}, saved("taken", "")
    assert_accepted_or_one_line(
        lambda: study(config=arms | config, out=out) if as_study else train(config, out=out)
    )


@pytest.mark.slow
@settings(seeded, max_examples=400)
@given(st.sampled_from([(case, key) for case in CASES for key in CASES[case]]), VALUES | st.none())
def test_any_value_in_a_checkpoints_config(saved, place, value):
    def run():
        str(inspect_model(saved("config.json", json.dumps(CASES[place[0]] | {place[1]: value})).parent))
        raise Accepted

    assert_accepted_or_one_line(run)
