import gc
import shutil
import weakref

import numpy as np
import pandas as pd
import pytest
from browser import assert_displays_well
from command_line import in_this_process
from planted import planted_model
from scipy import stats
from tiny import TEXTS, byte_level_tokenizer, checkpoint_folder, variant

from headwise.experiments import compare
from headwise.experiments.papers.processing_modes.claims import verdict
from headwise.experiments.papers.processing_modes.entries import Entry
from headwise.experiments.papers.processing_modes.evidence import EVERY, Evidence, pruning
from headwise.experiments.papers.processing_modes.report import model_styles
from headwise.experiments.runs.report_files import write_report
from headwise.models import HeadwiseError
from headwise.weights import Tokenizer, save_model
from headwise.weights.checkpoint import Checkpoint

pytestmark = pytest.mark.slow

# Claims about length need 16 texts that differ by their second token. Of the first 16, only 15 do.
DISTINCT = [*TEXTS[:16], TEXTS[21]]
PAIRS = pd.DataFrame(
    {
        "garden_path": [f"As we ate the {n} *fell*." for n in "abcdef"],
        "control": [f"As we ate, the {n} *fell*." for n in "abcdef"],
    }
)


@pytest.fixture(scope="module", autouse=True)
def _quick_collections():
    """`compare` collects garbage after each model, and would walk all that earlier tests have left."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compare")
    PAIRS.to_csv(folder / "pairs.csv", index=False)
    models = [checkpoint_folder(folder / case, case, tokenizer=True) for case in ("olmoe", "gpt2")]
    return {
        "models": [models[0], folder / "no such model", models[1]],
        "texts": DISTINCT,
        "stimuli": folder / "pairs.csv",
        "lengths": "1-9",
        "out": folder / "out",
    }


@pytest.fixture(scope="module")
def result(options):
    def only_the_comparisons(result, *rest):
        if result.run["command"] == "compare":
            write_report(result, *rest)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("headwise.experiments.runs.job.write_report", only_the_comparisons)
        return compare(**options)


def test_one_models_failure_is_reported_and_the_others_finish(result):
    models = result["models"]
    assert models.architecture.tolist() == ["MHA", "MoE, GQA 3:1", ""]
    assert models.analyses.tolist() == [
        "redundancy, cooperation, garden-path",
        "redundancy, cooperation, routing, garden-path",
        "",
    ]
    assert "no such model failed: unknown model" in result.notes[0]
    assert (result.folder / models.folder[1] / "routing" / "routing.csv").exists()


def test_differences_are_paired_on_the_models_own_tables(result):
    folders = [result.folder / each for each in result["models"].folder[:2]]
    dense, sparse = (pd.read_csv(each / "garden-path/items.csv").cost for each in folders)
    row = result["differences"].iloc[0]
    assert (row.difference, row.p) == pytest.approx(
        ((sparse - dense).mean(), stats.ttest_rel(sparse, dense).pvalue)
    )
    logs = [
        np.log(
            pd.read_csv(each / "redundancy/redundancy.csv")
            .query("site == 'channels' and effect == 'kl'")
            .score.to_numpy()
        )
        for each in folders
    ]
    expected = [each[7:].mean() - each[:3].mean() for each in logs]
    found = result["contrasts"].query("site == 'channels' and effect == 'kl'").contrast
    np.testing.assert_allclose(found, [*expected, expected[1] - expected[0]], atol=1e-6)


def test_claims_that_these_models_cannot_test_say_so(result):
    verdicts = result["claims"].drop_duplicates("claim").set_index("claim")
    assert len(verdicts) == 9
    assert verdicts.loc["kv-sharing", ["verdict", "reason"]].tolist() == [
        "not testable with these models",
        "it needs a dense model at 8:1 and one at 4:1; a model that failed does not count",
    ]


def test_tiny_models_judge_no_claim_and_their_figures_only_illustrate(result):
    assert set(result.table.verdict) == {"not testable with these models"}
    rows = result["claims"].query("claim == 'moe-cost'")
    assert rows.measured.notna().all()
    assert set(rows.illustration) == {"a tiny model"}
    assert "the figures of a tiny model only illustrate it" in rows.reason.iloc[0]


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ([(1.1e9, 1.1e9), (1.2e9, 1.2e9)], "not supported"),
        ([(6.9e9, 1.3e9), (1e9, 1e9)], "not supported"),  # alike in the parameters that a token uses
        ([(6.9e9, 1.3e9), (1.2e8, 1.2e8)], "not testable with these models"),
        ([(2e6, 2e6), (2e6, 2e6)], "not testable with these models"),
    ],
)
def test_architectures_are_compared_only_at_like_size(sizes, expected):
    models = [Entry("", "", None, *each) for each in sizes]
    assert verdict([Evidence("a", models, "", holds=False)], "more")[0] == expected


@pytest.mark.parametrize(("late", "holds"), [("any two", True), ("all needed", False), ("add", False)])
def test_the_transition_claim_holds_by_the_ratio_only_for_a_step_to_compensating(
    late, holds, options, tmp_path, monkeypatch
):
    monkeypatch.setattr("headwise.experiments.papers.processing_modes.entries.TINY", 0)
    model = planted_model("add", late)
    folder = save_model(model, tmp_path / "model", tokenizer=Tokenizer(byte_level_tokenizer(), model.config))
    claims = compare([folder], stimuli=options["stimuli"], lengths="1-9")["claims"]
    claims = claims.set_index(["claim", "protocol"]).sort_index()
    row = claims.loc["mha-transition", "cooperation, zero"]
    assert row.holds == holds
    assert row.illustration == ""
    assert (
        row.detail.partition(", by a factor")[0]
        == {
            "any two": "step up at 4 tokens, from independent to compensating",
            "all needed": "step down at 4 tokens, from independent to interdependent",
            "add": "little or no change",
        }[late]
    )


def test_pruning_is_judged_by_the_rise_in_loss_at_short_lengths_against_long_ones(result):
    entry = Entry("model", "", parameters=10**8, tokens=[[text] * 9 for text in range(20)])
    noise = np.random.default_rng(0).normal(size=(20, 9))
    index = pd.MultiIndex.from_product([range(20), range(1, 10)], names=["text", "length"])
    for short, long, holds in ((0.01, 1, True), (0.5, 1, False), (0, 0, None)):
        rises = np.array([short] * 3 + [7] * 4 + [long] * 2) + 0.01 * (noise - noise.mean(0))
        effects = pd.DataFrame(
            {"site": "head", "layer": 0, "unit": "all", "token_loss": rises.ravel()}, index
        )
        entry.results = {"redundancy": {"effects": effects.reset_index()}}
        (evidence,) = pruning([entry], 0)
        assert evidence.holds == holds
        assert holds is None or evidence.measured == pytest.approx(short / long)
    assert set(result["claims"].query("claim == 'pruning'").protocol) == {
        "head, zero",
        "channels, zero",
        "head, mean",
    }


def test_the_table_that_opens_the_report_has_each_protocols_figure_and_interval(result):
    opening = (result.folder / "report.html").read_text("utf-8").partition("</table>")[0]
    for row in result["claims"].query("claim == 'moe-cost'").itertuples():
        assert f"{row.protocol}: {row.measured:.3g} [{row.ci_low:.3g}, {row.ci_high:.3g}]" in opening
    assert "+4.42 bits against +3.03" in opening


@pytest.fixture
def loaded(monkeypatch):
    """A list that grows by one with each model whose weights load. Every earlier one must be gone by then."""
    weights, load = [], Checkpoint.model

    def watched(self, *arguments, **options):
        assert all(each() is None for each in weights)
        model = load(self, *arguments, **options)
        weights.append(weakref.ref(model.unembedding))
        return model

    monkeypatch.setattr(Checkpoint, "model", watched)
    monkeypatch.setattr("headwise.experiments.runs.job.write_report", lambda *_: None)
    return weights


def test_it_loads_each_model_once_and_holds_one_at_a_time(options, result, loaded):
    again = compare(**options | {"out": None})
    pd.testing.assert_frame_equal(again["models"], result["models"])
    assert len(loaded) == 2


def test_it_resumes_and_loads_no_model_that_is_finished(options, result, loaded, tmp_path, monkeypatch):
    monkeypatch.setattr("headwise.metrics.engine.sweep.run_compared_block", None)
    out = shutil.copytree(result.folder, tmp_path / "out")
    again = compare(**options | {"out": out})
    for name, table in result.tables.items():
        pd.testing.assert_frame_equal(again[name], table, check_exact=True)
    assert len(loaded) == 0

    shutil.rmtree(out / result["models"].folder[1] / "routing/.headwise-parts")
    pd.testing.assert_frame_equal(compare(**options | {"out": out})["claims"], result["claims"])
    assert len(loaded) == 1


def test_weights_that_are_loaded_already_do_not_count_against_free_memory_again(options, monkeypatch):
    asked = []
    monkeypatch.setattr(
        "headwise.experiments.runs.subject.require_memory",
        lambda weights, *_, **__: asked.append(weights.size),
    )
    compare(**options | {"models": options["models"][2:], "out": None})
    assert asked[0] > 0 == asked[1]


def test_a_folder_takes_another_list_of_models_and_redoes_none(options, result, tmp_path, monkeypatch):
    monkeypatch.setattr("headwise.metrics.engine.sweep.run_compared_block", None)
    monkeypatch.setattr("headwise.experiments.runs.job.write_report", lambda *_: None)
    out, dense = shutil.copytree(result.folder, tmp_path / "out"), options["models"][2]
    fewer = compare(**options | {"models": [dense, f"{dense}/"], "out": out})
    assert fewer["models"].analyses.tolist() == ["redundancy, cooperation, garden-path"]
    assert not (out / "routing.csv").exists()
    assert not (out / "figures/routing.png").exists()
    assert (out / result["models"].folder[1] / "routing/routing.csv").exists()

    (out / "models/notes.txt").write_text("mine")
    with pytest.raises(HeadwiseError, match="no model could be analysed"):
        compare(**options | {"models": ["no such model"], "out": out, "overwrite": True})
    assert [path.name for path in (out / "models").iterdir()] == ["notes.txt"]


def test_kv_sharing_is_judged_by_the_paired_contrast_and_only_on_enough_texts(options, tmp_path):
    folders = []
    for kv_heads in (1, 2):
        model = variant("llama", layers=1, heads=8, kv_heads=kv_heads)
        tokenizer = Tokenizer(byte_level_tokenizer(), model.config)
        folders.append(save_model(model, tmp_path / str(kv_heads), tokenizer=tokenizer, format="safetensors"))
    few, alike, enough = (
        compare(folders, DISTINCT[:count], options["stimuli"], lengths="1-9") for count in (8, 16, 17)
    )
    assert few["claims"].query("claim == 'kv-sharing'").holds.isna().all()
    assert alike["claims"].query("claim == 'kv-sharing'").holds.isna().all()
    rows = enough["claims"].query("claim == 'kv-sharing'")
    assert rows.holds.tolist() == (rows.ci_low > 0).tolist()
    logs = np.log(
        enough["redundancy"]
        .query("site == 'head' and effect == 'kl'")
        .pivot(index="length", columns="model", values="score")
    )
    eight, four = (logs.loc[8:].mean() - logs.loc[:3].mean()).abs()
    assert rows.measured.iloc[0] == pytest.approx(eight - four, abs=1e-6)


@pytest.mark.parametrize(
    ("checks", "expected"),
    [
        ([("a", True), ("a", True), ("b", True), ("c", None)], "supported"),
        ([("a", True), ("b", True), ("b", False)], "depends on the protocol"),
        ([("a", True), ("a", False), ("b", False)], "not supported"),
        ([("a", True), ("b", True), (EVERY, False)], "not supported"),
        ([("a", None)], "not testable with these models"),
    ],
)
def test_the_rule_for_a_verdict(checks, expected):
    assert (
        verdict([Evidence(protocol, [], "", holds=holds) for protocol, holds in checks], "more")[0]
        == expected
    )


def test_a_failure_that_nothing_foresaw_stops_only_its_analysis(options, monkeypatch):
    monkeypatch.setattr(
        "headwise.experiments.papers.processing_modes.battery.redundancy", lambda *_, **__: {}["x"]
    )
    models = compare(options["models"][2:], stimuli=options["stimuli"])["models"]
    assert (models.analyses[0], models.error[0]) == ("cooperation, garden-path", "KeyError: 'x'")


def test_texts_that_allow_no_mean_are_compared_by_zeroing(options):
    result = compare(options["models"][2:], [TEXTS[0], "a"], options["stimuli"], lengths="4-8")
    assert (result["models"].error[0], set(result["cooperation"]["replace"])) == ("", {"zero"})


@pytest.mark.parametrize("small", [0, 1])
def test_garden_paths_are_ablated_only_in_the_models_that_can_judge_that_claim(
    options, result, small, tmp_path, monkeypatch
):
    by_size = result["models"].dropna(subset="parameters").sort_values("parameters")
    monkeypatch.setattr(
        "headwise.experiments.papers.processing_modes.entries.SMALL", by_size.parameters.iloc[small]
    )
    monkeypatch.setattr("headwise.experiments.runs.job.write_report", lambda *_: None)
    out = shutil.copytree(result.folder, tmp_path / "out")
    for folder in by_size.folder[small:]:
        shutil.rmtree(out / folder / "garden-path")
    again = compare(**options | {"models": by_size.model.tolist(), "out": out})
    assert not again["models"].error.any()
    assert set(again["claims"].query("claim == 'layer-0'").model) - {""} == set(by_size.model[:small])
    assert [(out / each / "garden-path/ablation.csv").exists() for each in by_size.folder] == [small, False]
    assert (out / "ablation.csv").exists() == bool(small)
    np.testing.assert_allclose(again["costs"].cost, result["costs"].cost, atol=1e-4)


def test_if_every_model_fails_the_command_refuses(tmp_path):
    process = in_this_process("compare", "no such model", cwd=tmp_path)
    assert (process.returncode, "no model could be analysed" in process.stderr) == (2, True)


def test_the_report_displays_well(result):
    assert_displays_well(result)


def test_models_of_one_architecture_have_colours_of_their_own():
    models = pd.DataFrame({"model": list("abcdefgh"), "architecture": "MHA", "analyses": "redundancy"})
    assert len({style["color"] for style in model_styles({"models": models}).values()}) == 8
