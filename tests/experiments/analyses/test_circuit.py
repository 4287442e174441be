"""`circuit` as a user calls it. The arithmetic is tested in `tests/metrics`."""

import json

import numpy as np
import pandas as pd
import pytest
from browser import assert_displays_well, opened
from command_line import assert_refused, in_this_process
from plain_circuits import plain_circuit
from plain_patching import PlainPair
from tiny import byte_level_tokenizer, checkpoint_folder, variant

from headwise.experiments import circuit, study
from headwise.experiments.inputs.prompt_pairs import read_pairs
from headwise.experiments.training.data.labelled_tasks import MQAR
from headwise.experiments.training.data.own_task import OwnTask
from headwise.experiments.training.settings import DataSettings
from headwise.metrics import PromptPair
from headwise.models import HeadwiseError
from headwise.models.own_code import Own
from headwise.weights import Tokenizer, load_model, load_tokenizer

PAIRS = [
    (f"{start} a of the", f"{start} b of the", "a", "the")
    for start in ("a", "b", "c", "s", "w", "o", "f", "t", "of", "the", "in", "to")
]
QUICK = {"check": 0, "random": 0}


def encoded(folder, pair):
    texts = (*pair[:2], *(f" {word}" for word in pair[2:]))
    return PromptPair(*(load_tokenizer(folder).encode(text, bos=False) for text in texts))


def kept_edges(result):
    rows = result["edges"].query("in_circuit")
    return set(rows.sender + "->" + rows.receiver)


@pytest.fixture(scope="module")
def found(tiny_folder, tmp_path_factory):
    return circuit(tiny_folder, PAIRS, check=3, out=tmp_path_factory.mktemp("circuit"))


@pytest.mark.slow
def test_faithfulness_is_that_of_the_smallest_circuit_to_reach_the_target_on_other_pairs(found, tiny_folder):
    model, curve, pairs = load_model(tiny_folder), found["faithfulness"], found["pairs"]
    assert list(curve)[:7] == ["size", "edges", "nodes", "metric", "faithfulness", "ci_low", "ci_high"]
    assert (pairs.tests.sum(), (pairs.tests == pairs.chooses).sum()) == (6, 0)
    [row] = curve[curve.chosen].itertuples()
    assert row.size == curve["size"][curve.faithfulness >= 0.8].min()
    assert row.edges == len(kept_edges(found)) <= row.random_edges
    tokens = [encoded(tiny_folder, PAIRS[at]) for at in pairs.pair[pairs.tests]]
    plain = [PlainPair(model, pair, "corrupt") for pair in tokens]
    clean, corrupted = np.mean([[each.intact(each.own), each.intact(each.donor)] for each in plain], axis=0)
    metric = np.mean([plain_circuit(model, pair, kept_edges(found)) for pair in tokens])
    assert (row.metric, row.faithfulness) == pytest.approx(
        (metric, (metric - corrupted) / (clean - corrupted)), abs=1e-3
    )
    assert curve.iloc[-1][["faithfulness", "random_faithfulness"]].tolist() == pytest.approx([1, 1], abs=1e-4)


@pytest.mark.slow
def test_scores_come_from_the_pairs_that_choose_and_the_largest_is_checked_exactly(found, tiny_folder):
    choosing = [PAIRS[at] for at in found["pairs"].query("chooses").pair]
    alone = circuit(tiny_folder, choosing, test_share=0, sizes=20, **QUICK)
    pd.testing.assert_frame_equal(alone["edges"].iloc[:20, :3], found["edges"].iloc[:20, :3], atol=1e-5)
    assert "6 pairs that chose it" in alone.finding
    model, check = load_model(tiny_folder), found["checks"].iloc[0]
    every = set(found["edges"].sender + "->" + found["edges"].receiver)
    tokens = [encoded(tiny_folder, pair) for pair in choosing]
    without = np.mean(
        [plain_circuit(model, pair, every - {f"{check.sender}->{check.receiver}"}) for pair in tokens]
    )
    assert check.score == found["edges"].score[0]
    assert check.exact == pytest.approx(alone["pairs"].clean_metric.mean() - without, abs=1e-4)


@pytest.mark.slow
def test_the_areas_are_trapezoids_over_mibs_shares(found):
    shares, curve = np.array([0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1]), found["faithfulness"]
    values = curve.set_index("size").faithfulness.reindex(
        (shares * len(found["edges"])).astype(int), fill_value=0
    )
    distances = (1 - values).abs().to_numpy()
    assert found["areas"].cmd.item() == pytest.approx(
        np.diff(shares) @ (distances[1:] + distances[:-1]) / 2, abs=1e-4
    )


@pytest.mark.slow
def test_a_saved_circuit_is_read_back_and_run(found, tiny_folder, tmp_path):
    saved = json.loads((path := found.folder / "circuit.json").read_text())
    assert saved["cfg"] == {
        "n_layers": 2,
        "n_heads": 6,
        "parallel_attn_mlp": False,
        "d_model": load_model(tiny_folder).config.width,
    }
    assert {name for name, edge in saved["edges"].items() if edge["in_graph"]} == kept_edges(found)
    testing = [PAIRS[at] for at in found["pairs"].query("tests").pair]
    again = circuit(tiny_folder, testing, circuit=path, out=tmp_path / "again")
    columns = ["edges", "nodes", "metric", "faithfulness", "ci_low", "ci_high"]
    np.testing.assert_allclose(
        again["faithfulness"][columns], found["faithfulness"].query("chosen")[columns], atol=1e-4
    )
    sizes = found["faithfulness"]["size"].tolist()
    by_size = circuit(tiny_folder, testing, circuit=path, sizes=sizes, random=0)
    np.testing.assert_allclose(by_size["faithfulness"][columns], found["faithfulness"][columns], atol=1e-4)


@pytest.mark.slow
def test_split_keys_and_values_have_mibs_names_and_sum_to_the_kv_heads_score(found, tiny_folder, tmp_path):
    split = circuit(tiny_folder, PAIRS, split_kv=True, sizes=60, out=tmp_path / "split", **QUICK)
    scores, shared = (each["edges"].set_index(["sender", "receiver"]).score for each in (split, found))
    assert len(scores) == 18 * (1 + 8) + 7 + 14 + 15
    assert sum(scores["m0", f"a1.h{head}<k>"] for head in (3, 4, 5)) == pytest.approx(
        shared["m0", "a1.kv1<k>"], abs=1e-5
    )
    assert kept_edges(
        circuit(tiny_folder, PAIRS, circuit=tmp_path / "split" / "circuit.json", random=0)
    ) == kept_edges(split)


@pytest.mark.slow
def test_a_pairs_copies_and_its_reverse_stay_on_its_side_and_are_one_item(tiny_folder):
    reverses = [(corrupted, clean, foil, answer) for clean, corrupted, answer, foil in PAIRS[:4]]
    result = circuit(tiny_folder, PAIRS[:4] * 2 + reverses, sizes="all", **QUICK)
    tests = result["pairs"].tests.to_numpy().reshape(3, 4)
    assert tests.sum(1).tolist() == [2, 2, 2]
    assert (tests == tests[0]).all()
    assert result["faithfulness"].ci_low.isna().all()


@pytest.mark.slow
def test_picking_a_node_of_a_mixture_shows_its_edges(tmp_path):
    folder = checkpoint_folder(tmp_path / "moe", "qwen2-moe", tokenizer=True)
    result = circuit(folder, PAIRS, sizes=200, check=2, random=1, out=tmp_path / "run")
    assert_displays_well(result)
    rows = result["edges"].query("in_circuit")
    head = next(name for name in rows.sender if name.startswith("a1."))
    readers = (f"{head}<q>", *(f"a1.kv{int(head[-1]) // 3}<{kind}>" for kind in "kv"))
    expected = rows[(rows.sender == head) | rows.receiver.isin(readers)]
    with opened(result) as page:
        page.click(f"[id='node-{head}']")
        shown = [row.split("\t")[:2] for row in page.locator("#circuit-edges tbody tr").all_inner_texts()]
        assert shown == expected[["sender", "receiver"]].to_numpy().tolist()
        assert page.locator("[id^=edge-].faint").count() >= len(rows) - len(expected) > 0
        page.select_option("#circuit-node", "")
        assert page.locator(".faint").count() == 0


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"test_share": 1}, "--test-share must be"),
        ({"target": 80}, "--target must be"),
        ({"sizes": "ten"}, "cannot read 'ten' as sizes"),
        ({"method": "exact"}, "unknown method"),
        ({"pairs": PAIRS[:1]}, "give --test-share 0"),
        ({"pairs": [("a of", "a b of", "a", "the")]}, "row 1: .* circuits need equal lengths"),
        ({"circuit": []}, "a circuit is a JSON object"),
        ({"circuit": {"edges": {"m1->m0": {"in_graph": True}}}}, "no edge 'm1->m0'"),
        ({"circuit": {"edges": {"m0->m1": {"in_graph": "yes"}}}}, "the edge 'm0->m1' must be"),
        ({"circuit": {"edges": {"m0->m1": {"score": 1}}}}, "no edge has in_graph true"),
        ({"circuit": {"cfg": {"n_layers": 12}, "edges": {}}}, "its n_layers is 12"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(options, cause, tiny_folder, tmp_path):
    if "circuit" in options:
        (tmp_path / "circuit.json").write_text(json.dumps(options["circuit"]))
        options = {"circuit": tmp_path / "circuit.json"}
    with pytest.raises(HeadwiseError, match=cause):
        circuit(tiny_folder, out=tmp_path / "run", **{"pairs": PAIRS} | options)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_keys_that_layers_share_are_split_by_head_read_back_and_counted_for_each_reader(tmp_path):
    model = variant("llama", kv_from=(0, 0))
    options = {"tokenizer": Tokenizer(byte_level_tokenizer(), model.config), "random": 0}
    saved = circuit(model, PAIRS, split_kv=True, sizes=["all"], check=0, out=tmp_path, **options)
    [row] = saved["faithfulness"].itertuples()
    assert (row.edges, row.edges_by_head) == (18 + 7 + 6 * 8 + 14 + 15, 18 + 12 + 7 + 6 * 8 + 14 + 15)
    assert any("cannot be split" in note for note in saved.notes)
    assert kept_edges(circuit(model, PAIRS, circuit=tmp_path / "circuit.json", **options)) == kept_edges(
        saved
    )


@pytest.mark.slow
def test_a_metric_in_small_units_has_a_gap_and_one_with_no_gradient_is_refused(found, tiny_folder):
    def scaled(logits, pair):
        return 1e-6 * (logits[pair["answer"]] - logits[pair["foil"]])

    small = circuit(tiny_folder, PAIRS, metric=scaled, sizes=found["faithfulness"]["size"], **QUICK)
    np.testing.assert_allclose(
        small["faithfulness"].faithfulness, found["faithfulness"].faithfulness, atol=1e-3
    )
    with pytest.raises(HeadwiseError, match="gradient is 0 everywhere"):
        circuit(tiny_folder, PAIRS, metric=lambda logits, pair: (logits < logits[pair["answer"]]).mean())


def test_a_task_whose_ids_include_0_has_pairs_but_no_file_of_them():
    def first_bit(rng, count):
        bits = rng.integers(2, size=(count, 4))
        return {"tokens": bits, "labels": np.where(np.arange(4)[None] == 3, bits[:, :1], -1)}

    task = OwnTask(DataSettings(task=Own(first_bit)))
    assert {(each.clean[0], *each.answer, *each.foil) for each in task.prompt_pairs()} == {
        (0, 0, 1),
        (1, 1, 0),
    }
    assert "held-out-pairs.csv" not in task.samples()


def test_the_command_refuses_a_post_norm_model(tmp_path):
    folder = checkpoint_folder(tmp_path / "opt", "opt-350m", tokenizer=True)
    assert_refused(in_this_process("circuit", folder, cwd=tmp_path), "post-norm")


def test_a_tasks_pairs_end_at_a_query_whose_value_is_the_answer(tmp_path):
    task = MQAR(DataSettings(task="mqar", length=16, pairs=2, vocab_size=16))
    (tmp_path / "pairs.csv").write_text(task.samples()["held-out-pairs.csv"])
    pairs = read_pairs(tmp_path / "pairs.csv").pairs
    assert [task.words[each.answer[0]] for each in task.prompt_pairs()] == [each.answer for each in pairs]
    assert len(pairs) > 50
    for pair in pairs:
        assert pair.answer != pair.foil
        for words, answer in ((pair.clean.split(), pair.answer), (pair.corrupted.split(), pair.foil)):
            assert {words[0]: words[1], words[2]: words[3]}[words[-1]] == answer


@pytest.mark.slow
def test_a_study_measures_the_circuit_that_the_command_finds_and_none_without_a_gap(tmp_path):
    config = {
        "seeds": 1,
        "measures": ["circuit"],
        "learning_rates": [0.01],
        "model": {"width": 32, "layers": 2, "heads": 4, "kv_heads": 1},
        "data": {"task": "mqar", "length": 8, "pairs": 2, "vocab_size": 16},
        "arms": {"trained": {"training": {"steps": 200}}, "untrained": {"training": {"steps": 1}}},
    }
    runs = study(config=config, out=tmp_path / "study")["runs"].set_index("arm")
    assert np.isnan(runs.circuit_edges["untrained"])
    model = tmp_path / "study" / runs.model["trained"]
    for split_kv, column in ((True, "circuit_edges"), (False, "circuit_edges_by_kv_head")):
        curve = circuit(model, split_kv=split_kv, sizes=range(1, 60), **QUICK)["faithfulness"]
        assert runs[column]["trained"] in curve.edges[curve.faithfulness >= 0.8].tolist()
