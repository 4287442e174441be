"""Sets of answers, `prob-diff` and the user's own metric, against the logits of plain calls."""

import json

import jax
import numpy as np
import pandas as pd
import pytest
from command_line import in_this_process
from plain_patching import PlainPair
from scipy.special import softmax
from tiny import random_model

from headwise.experiments import lens, patch
from headwise.experiments.inputs.prompt_pairs import read_pairs
from headwise.metrics import Patch, PromptPair, estimated_patches, exact_patches
from headwise.models import HeadwiseError
from headwise.weights import load_model, load_tokenizer

SETS = [
    PromptPair([5, 9, 200, 7], [5, 9, 44, 7], {11, 40, 41}, {12, 3}),
    PromptPair([8, 60], [90, 60], {300}, [2]),
]
ROWS = [
    {
        "clean": "the a of the",
        "corrupted": "the b of the",
        "answer": ["a", "of"],
        "foil": ["the", "b"],
        "weight": 2,
    },
    {
        "clean": "the c of the",
        "corrupted": "the s of the",
        "answer": ["c", "a"],
        "foil": ["s"],
        "weight": -0.5,
    },
]
OF_MASSES = {
    "prob-diff": lambda answer, foil: answer - foil,
    "logit-diff": lambda answer, foil: np.log(answer / foil),
    "log-prob": lambda answer, _: np.log2(answer),
}


class PlainSets(PlainPair):
    def __init__(self, model, pair, of_masses):
        super().__init__(model, pair._replace(answer=[0]))
        self.sets, self.of_masses = pair[2:], of_masses

    def score(self, logits, tokens):
        return self.of_masses(*(softmax(logits[len(tokens) - 1])[list(ids)].sum() for ids in self.sets))


@pytest.mark.parametrize(
    "metric",
    ["prob-diff", *(pytest.param(each, marks=pytest.mark.slow) for each in ("logit-diff", "log-prob"))],
)
def test_a_set_counts_by_its_total_probability(metric):
    model = random_model("llama")
    plain = [PlainSets(model, pair, OF_MASSES[metric]) for pair in SETS]
    found = exact_patches(model, SETS, "head", [Patch(0, 1), Patch(1, 4)], bos=0, metric=metric)
    expected = [[each.effect("head", 0, 1), each.effect("head", 1, 4)] for each in plain]
    np.testing.assert_allclose(
        found.effects, expected, rtol=1e-3, atol=1e-7 if metric == "prob-diff" else 1e-5
    )
    np.testing.assert_allclose(found.clean, [each.intact(each.donor) for each in plain], rtol=1e-4)
    slopes = [
        np.subtract(*(each.effect("head", 0, 1, share=step) for step in (0.02, -0.02))) / 0.04
        for each in plain
    ]
    estimated = estimated_patches(model, SETS, "head", [0], bos=0, metric=metric).effects[:, 0, 1, 0]
    np.testing.assert_allclose(estimated, slopes, rtol=2e-2)


@pytest.mark.slow
def test_a_function_is_traced_anew_and_cached_apart_when_what_it_reads_has_changed():
    model, factor, kept = random_model("llama"), [1.0], {}

    def scaled(logits, pair):
        return factor[0] * logits[pair["token"]]

    def clean(tokens):
        options = {"metric": scaled, "data": {"token": tokens}, "cache": kept}
        return exact_patches(model, [pair[:2] for pair in SETS], "head", [Patch(0)], bos=0, **options).clean

    first, second = (np.asarray(model([[0, *pair.clean]]).logits[0, -1]) for pair in SETS)
    np.testing.assert_allclose(clean([3, 4]), [first[3], second[4]], atol=1e-5)
    np.testing.assert_allclose(clean([5, 4]), [first[5], second[4]], atol=1e-5)
    factor[0] = 3.0
    np.testing.assert_allclose(clean([5, 4]), [3 * first[5], 3 * second[4]], atol=1e-5)


def test_sets_are_read_alike_from_python_json_csv_and_parquet(tmp_path):
    table = pd.DataFrame(ROWS)
    table.to_csv(tmp_path / "pairs.csv", index=False)
    table.to_parquet(tmp_path / "pairs.parquet")
    (tmp_path / "pairs.json").write_text(json.dumps(ROWS))
    for source in (ROWS, table, pd.read_parquet(tmp_path / "pairs.parquet"), *tmp_path.iterdir()):
        assert [pair[2:4] for pair in read_pairs(source).pairs] == [
            (("a", "of"), ("the", "b")),
            (("c", "a"), ("s",)),
        ]


@pytest.mark.slow
def test_the_users_metric_gets_the_pairs_sets_and_numbers_from_python_and_from_a_file(tiny_folder, tmp_path):
    def weighted(logits, pair):
        return pair["weight"] * (jax.nn.softmax(logits) @ pair["is_answer"])

    model, tokenizer = load_model(tiny_folder), load_tokenizer(tiny_folder)
    expected = []
    for row in ROWS:
        probs = softmax(np.asarray(model([tokenizer.encode(row["clean"])]).logits[0, -1]))
        expected.append(
            row["weight"]
            * sum(probs[tokenizer.encode(f" {word}", bos=False)].item() for word in row["answer"])
        )
    np.testing.assert_allclose(
        patch(tiny_folder, ROWS, metric=weighted)["pairs"].clean_metric, expected, rtol=1e-4
    )
    (tmp_path / "pairs.json").write_text(json.dumps(ROWS))
    (tmp_path / "mine.py").write_text(
        "import jax\nmine = lambda x, pair: pair['weight'] * (jax.nn.softmax(x) @ pair['is_answer'])"
    )
    options = "--pairs pairs.json --code mine.py --metric mine --sizes all --test-share 0 --check 0 --out run"
    finished = in_this_process("circuit", tiny_folder, *options.split(), cwd=tmp_path)
    assert "your metric mine" in finished.stdout, finished.stderr
    np.testing.assert_allclose(
        pd.read_csv(tmp_path / "run" / "pairs.csv").circuit_metric, expected, rtol=1e-4
    )


@pytest.mark.parametrize(
    ("changes", "options", "cause"),
    [
        (
            {"answer": ["a", "zyzzyva"]},
            {},
            "row 1: each member of a set must be one token, and 'zyzzyva' has",
        ),
        (
            {"foil": ["b", "of"]},
            {"metric": "prob-diff"},
            "row 1: the answer and the foil have the same token",
        ),
        ({"answer": []}, {}, "a list of texts"),
        ({}, {"metric": lambda logits, pair: logits[0] / 0}, "your metric, or its gradient, is NaN"),
        ({}, {"site": "ffn-output", "into": "ffn:0"}, "a sender in a layer below"),
        ({}, {"metric": lambda logits, pair: logits}, "must return one number"),
        (
            {},
            {"metric": lambda logits, pair: pair["year"]},
            r"failed \(test_pair_metrics.py, line \d+\): KeyError",
        ),
    ],
)
def test_what_cannot_be_scored_is_refused(changes, options, cause, tiny_folder):
    with pytest.raises(HeadwiseError, match=cause):
        patch(tiny_folder, [ROWS[0] | changes], **options)


@pytest.mark.parametrize("cell", ["[53, 54]", "['x' 'y']", "['x']", "[53 54]"])
def test_a_cell_that_may_be_a_list_or_a_text_is_refused_but_in_a_list_of_one(cell, tmp_path):
    pd.DataFrame([{"clean": "a", "answer": cell}]).to_csv(tmp_path / "pairs.csv")
    with pytest.raises(HeadwiseError, match="row 2: cannot tell whether"):
        read_pairs(tmp_path / "pairs.csv")
    assert read_pairs([("a", "b", [cell])]).pairs[0].answer == cell


def test_the_lens_refuses_sets(tiny_folder):
    with pytest.raises(HeadwiseError, match="sets of answers"):
        lens(tiny_folder, pairs=ROWS)
