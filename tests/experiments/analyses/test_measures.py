"""A measure on a plain model, as studies call it, gives the tables of its command."""

import pandas as pd
import pytest
from tiny import TEXTS, byte_level_tokenizer, random_model

from headwise.experiments import cooperation, curvature, redundancy, routing
from headwise.experiments.analyses.cooperation.measure import CooperationPlan, measure_cooperation
from headwise.experiments.analyses.corpus import Corpus
from headwise.experiments.analyses.curvature.measure import measure_curvature
from headwise.experiments.analyses.redundancy.measure import Sweep, measure_redundancy
from headwise.experiments.analyses.routing.measure import measure_routing
from headwise.metrics import each_unit_and_all
from headwise.weights import Tokenizer

pytestmark = pytest.mark.slow

CASES = {
    "cooperation": (
        lambda model, corpus: measure_cooperation(
            model, corpus, CooperationPlan([0], ["head"], ["mean"]), seed=0
        ),
        lambda *given, **options: cooperation(*given, lengths="1-4", replace="mean", **options),
    ),
    "redundancy": (
        lambda model, corpus: measure_redundancy(
            model, corpus, Sweep([0], each_unit_and_all(model.config, "head")), seed=0
        ),
        lambda *given, **options: redundancy(*given, lengths="1-4", site="head", **options),
    ),
    "routing": (
        lambda model, corpus: measure_routing(model, corpus, seed=0),
        lambda *given, **options: routing(*given, lengths="1-4", **options),
    ),
    "curvature": (
        lambda model, corpus: measure_curvature(model, corpus, layers=[0], planes=1, seed=0),
        lambda *given, **options: curvature(*given, layers=0, planes=1, max_length=4, **options),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_measure_needs_only_a_model_and_tokens(name):
    (measure, command), model = CASES[name], random_model("olmoe")
    tokenizer = Tokenizer(byte_level_tokenizer(), model.config)
    texts = sorted(TEXTS[:6], key=lambda text: tokenizer.encode(text)[:5])
    tokens = [list(tokenizer.encode(text, bos=False)[:4]) for text in texts]
    tables = measure(model, Corpus(tokenizer, tokens, [4] * 6, tokenizer.bos, [1, 2, 3, 4], list(range(6))))
    result = command(model, texts, tokenizer=tokenizer)
    assert [*tables, "texts"] == list(result.tables)
    for table in tables:
        pd.testing.assert_frame_equal(tables[table], result[table])
