"""In every command, copies and shared openings count once."""

import numpy as np
import pytest
from tiny import TEXTS, byte_level_tokenizer, checkpoint_folder

from headwise.experiments import compare, curvature, garden_path, redundancy, routing, surprisal

OPENING = "It was said in town"
SHARED = len(byte_level_tokenizer().encode(OPENING).ids)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return checkpoint_folder(tmp_path_factory.mktemp("moe"), "olmoe", tokenizer=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("analysis", "options", "table", "column"),
    [
        (redundancy, {"lengths": "1-8", "site": "head"}, "redundancy", "score"),
        (routing, {"lengths": "1-8"}, "summary", "mean"),
        (surprisal, {}, "positions", "surprisal"),
    ],
)
def test_copies_change_no_mean_and_no_interval(mixture, analysis, options, table, column):
    once, copied = (analysis(mixture, texts, **options) for texts in (TEXTS[:20], TEXTS[:20] + TEXTS[:3] * 9))
    columns = [column, "ci_low", "ci_high"]
    np.testing.assert_allclose(copied[table][columns], once[table][columns], rtol=2e-3)
    assert any("count once" in note for note in copied.notes)
    for name, mean in {"units": "mean_size", "load": "share_topk"}.items():
        if name in once.tables:
            np.testing.assert_allclose(copied[name][mean], once[name][mean], rtol=2e-3)


@pytest.mark.slow
def test_copies_of_one_text_give_no_interval_of_curvature(mixture):
    assert curvature(mixture, ["The ferry left."] * 8, layers=0, planes=1)["summary"].ci_low.isna().all()


@pytest.mark.slow
@pytest.mark.parametrize("analysis", [redundancy, routing])
def test_a_verdict_leaves_out_the_shared_opening_and_says_so(mixture, analysis):
    result = analysis(mixture, [f"{OPENING} {text}" for text in TEXTS[:40]], lengths=f"1-{SHARED + 12}")
    assert (result["transitions"].from_length > SHARED).all()
    assert not (result["transitions"]["length"] <= SHARED + 1).any()
    assert any("leaves out the lengths below" in note for note in result.notes)


@pytest.mark.slow
def test_a_claim_about_short_lengths_is_not_judged_on_texts_that_open_alike(tmp_path):
    (tmp_path / "pairs.csv").write_text("garden_path,control\na dog *ran*,the dog *ran*")
    model = checkpoint_folder(tmp_path / "dense", "gpt2", tokenizer=True)
    texts = [f"{OPENING} {text}" for text in TEXTS[:20]]
    result = compare([model], texts=texts, stimuli=tmp_path / "pairs.csv", lengths=f"1-{SHARED + 8}")
    assert result["transitions"].verdict.notna().all()
    assert result["claims"].query("claim == 'mha-transition'").verdict.str.startswith("not testable").all()
    for phrase in ("leaves out the lengths below", "these texts have 1 at 1 token"):
        assert any(phrase in note for note in result.notes)


@pytest.mark.slow
def test_copies_of_one_text_get_no_verdict(mixture):
    transitions = redundancy(mixture, TEXTS[:1] * 20, lengths="1-6", site="head")["transitions"]
    assert transitions.verdict.isna().all()
    assert "not 1" in transitions.reason[0]


@pytest.mark.slow
def test_a_pair_that_repeats_another_counts_once(mixture, tmp_path):
    rows = [f"a {word} *ran*,the {word} *ran*" for word in ("dog", "cat", "fox", "fox", "fox")]
    (tmp_path / "pairs.csv").write_text("\n".join(["garden_path,control", *rows]))
    (tmp_path / "human.csv").write_text("item,effect\n1,5\n2,9\n3,2\n4,2\n5,2")
    result = garden_path(mixture, tmp_path / "pairs.csv", human=tmp_path / "human.csv", ablate_layers=None)
    assert set(result["human"].n) == {3}
    pooled = result["summary"].iloc[-1]
    assert (pooled.n, pooled.cost) == (3, pytest.approx(result["items"].cost[:3].mean()))
    assert "“a dog *ran*”" in result.notes[0]


def test_a_headline_over_several_layers_does_not_pass_their_range_off_as_growth(mixture):
    result = redundancy(mixture, TEXTS[:4], layers="all", lengths="1-3", site="head")
    assert "Ranges are across layers." in result.finding
    assert "grow longer" not in result.finding
