import numpy as np
import pandas as pd
import pytest
from browser import assert_displays_well
from command_line import assert_refused, in_this_process
from tiny import TEXTS, checkpoint_folder, each_prefix_once

from headwise.experiments import routing

RAGGED = [*TEXTS[:17], "Short.", "$x$ <script>"]


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return checkpoint_folder(tmp_path_factory.mktemp("moe"), "qwen2-moe-mixed-fused", tokenizer=True)


@pytest.fixture(scope="module")
def result(mixture):
    return routing(mixture, RAGGED, lengths="1-12")


@pytest.mark.slow
def test_only_layers_with_experts_and_lengths_that_a_text_reaches_have_rows(result):
    table = result["routing"]
    assert (
        " ".join(table.columns)
        == "text layer length active_top1 active_topk entropy entropy_topk persistence"
    )
    assert set(table.layer) == {0, 2}
    assert table.groupby("text")["length"].max().tolist() == result["texts"].tokens.clip(upper=12).tolist()
    assert result["transitions"].verdict.notna().all()


def test_the_tables_agree_with_each_other(result):
    choices, table = result["choices"], result["routing"]
    distinct = choices.query("position < 5").groupby(["text", "layer"]).expert_1.nunique()
    at_five = table.query("length == 5").set_index(["text", "layer"]).active_top1
    assert at_five.tolist() == distinct[at_five.index].tolist()

    summary = result["summary"].query("measure == 'entropy'")
    means = each_prefix_once(table, RAGGED).groupby(["layer", "length"]).entropy.mean()
    np.testing.assert_allclose(summary["mean"], means, atol=1e-6)
    assert (summary.ci_low <= summary["mean"]).all()
    assert summary[["uniform", "shuffled"]].notna().all(axis=None)
    choices = each_prefix_once(choices.assign(length=choices.position + 1), RAGGED)
    shares = (
        choices.query("layer == 2").expert_1.value_counts(normalize=True).reindex(range(12), fill_value=0)
    )
    np.testing.assert_allclose(result["load"].query("layer == 2").share_top1, shares)


def test_the_order_of_the_texts_changes_nothing(mixture, result):
    pd.testing.assert_frame_equal(
        routing(mixture, RAGGED[::-1], lengths="1-12")["summary"], result["summary"]
    )


@pytest.mark.slow
def test_the_command_reports_on_one_awkward_text(mixture, tmp_path):
    (tmp_path / "texts.txt").write_text("=1+1 $\\x$ <script> 日本", "utf-8")
    process = in_this_process("routing", mixture, "--texts", "texts.txt", "--out", "out", cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    assert "A change with length cannot be judged" in process.stdout
    assert "<script" not in (tmp_path / "out" / "report.html").read_text("utf-8")
    assert (tmp_path / "out" / "figures" / "routing-map.pdf").exists()


def test_a_dense_model_is_refused(tiny_folder, tmp_path):
    assert_refused(
        in_this_process("routing", tiny_folder, cwd=tmp_path), "is a dense model: it has no experts"
    )


@pytest.mark.slow
def test_the_report_displays_well(mixture, tmp_path):
    assert_displays_well(routing(mixture, RAGGED, lengths="1-12", out=tmp_path))
