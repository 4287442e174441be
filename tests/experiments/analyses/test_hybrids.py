"""The commands on a model whose layers differ in kind and in size."""

import json

import numpy as np
import pytest
from browser import assert_displays_well, opened
from copying import FILLER, copying_model, copying_tokenizer
from merging import with_rotated_copies
from plain_patching import PlainPair
from spending import spending
from tiny import TEXTS, byte_level_tokenizer, distributions, variant

from headwise.experiments import (
    convert,
    cooperation,
    generate,
    heads,
    inspect_model,
    kv_profile,
    lens,
    patch,
    redundancy,
    retrieval,
)
from headwise.metrics import PromptPair
from headwise.models import HeadwiseError, count_budget
from headwise.weights import Tokenizer, fit_kv_heads, load_model, save_model, with_kv_heads

pytestmark = pytest.mark.slow
FEW = [text[:40] for text in TEXTS[:6]]


def saved(model, folder):
    save_model(model, folder, tokenizer=Tokenizer(byte_level_tokenizer(), model.config))
    return folder


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    """Four recurrent heads, a convolution, and six heads of attention."""
    mixers, sizes = ("delta", "convolution", "attention"), spending("delta").config.recurrent
    return saved(
        variant("llama", layers=3, mixers=mixers, recurrent=sizes), tmp_path_factory.mktemp("hybrid") / "m"
    )


def test_heads_scores_what_has_a_meaning_and_its_viewer_follows_each_layers_heads(hybrid, tmp_path):
    result = heads(hybrid, FEW, out=tmp_path)
    table = result["heads"]
    assert table.layer.tolist() == [0] * 4 + [2] * 6
    assert table.induction.notna().all()
    assert table.sink.isna().tolist() == table.entropy.isna().tolist() == [True] * 4 + [False] * 6
    assert "Layer 1 has no heads with a pattern, and is left out." in result.notes
    assert "10 heads, of which 4 are recurrent" in result.finding
    with opened(result) as page:
        for layer, count in ((2, 6), (0, 4)):
            page.select_option("#attention-layer", str(layer))
            assert page.locator("#attention-heads button").count() == count


@pytest.mark.parametrize(("command", "table"), [(redundancy, "units"), (cooperation, "shapley")])
def test_a_sweep_of_all_layers_has_the_rows_of_each_layer_alone(command, table, hybrid, tmp_path):
    options = {"lengths": "1-4", "site": "head", "replace": "zero"}
    result = command(hybrid, FEW, layers="all", out=tmp_path, **options)
    alone = command(hybrid, FEW, layers=2, **options)[table].select_dtypes("number")
    assert "Layer 1 has no heads, and is left out." in result.notes
    assert result[table].groupby("layer").unit.nunique().diff().tolist()[1:] == [2]
    np.testing.assert_allclose(result[table].query("layer == 2")[alone.columns], alone, atol=1e-5)
    assert_displays_well(result)
    with pytest.raises(HeadwiseError, match="layer 1 has no heads; choose others with --layers"):
        command(hybrid, FEW, layers=1, **options)


@pytest.mark.parametrize("method", ["exact", "attribution"])
def test_patch_has_a_row_for_each_head_that_exists(method, hybrid, tmp_path):
    pair = ("1 the", "7 the", "a", "e")
    result = patch(hybrid, [pair], site="head,k", method=method, answer_space=False, out=tmp_path)
    table = result["patching"]
    assert table.groupby(["site", "layer"]).size().tolist() == [4, 1, 6, 2, 2]
    assert "Layer 1 has no site k, and is left out." in result.notes
    plain = PlainPair(
        load_model(hybrid), PromptPair(*(byte_level_tokenizer().encode(each).ids for each in pair))
    )
    exact = table.query("site == 'head'")["effect" if method == "exact" else "exact_effect"]
    wanted = [
        plain.effect("head", layer, head) for layer, count in enumerate((4, 1, 6)) for head in range(count)
    ]
    np.testing.assert_allclose(exact, wanted, atol=5e-5)


def test_the_other_commands_say_what_they_leave_out(hybrid, tmp_path):
    result = retrieval(hybrid, lengths=32, samples=2, tasks="copy", out=tmp_path / "retrieval")
    assert len(result["heads"]) == 10
    assert any(note.startswith("Layer 0 is recurrent.") for note in result.notes)
    result = kv_profile(hybrid, FEW, max_tokens=200, out=tmp_path / "profile")
    assert result["profile"].layer.tolist() == [2] * 3
    assert "Layers 0-1 have no KV heads that merge to 1, and are left out." in result.notes
    parts = lens(hybrid, FEW, out=tmp_path / "lens")["attribution"]
    assert parts.query("part == 'head'").groupby("layer").size().tolist() == [4, 1, 6]
    with pytest.raises(HeadwiseError, match=r"no head 0.5.* with heads 0-3 in that one"):
        generate(hybrid, "The", zero_heads="0.5")
    described = str(inspect_model(hybrid))
    assert "delta (but convolution in layer 1; attention in layer 2)" in described
    assert f"state         {4 * 6 * 4 + 3 * (12 + 12 + 16) + 2 * 24 + 128 * 32:,} numbers" in described


def test_a_model_with_no_attention_has_a_report_without_sinks(tmp_path):
    model = saved(variant("llama", layers=1, mixers=("mamba2",)), tmp_path / "model")
    result = heads(model, FEW, out=tmp_path / "run")
    assert "6 recurrent heads" in result.finding
    assert "sink" not in result.finding
    assert_displays_well(result)


def test_convert_gives_each_layer_its_own_kv_heads_and_leaves_other_mixers_alone(hybrid, tmp_path):
    model = with_rotated_copies(variant("llama", kv_heads=6).config, [0, 1, 0, 1, 0, 1])
    merged = load_model(convert(saved(model, tmp_path / "a"), tmp_path / "b", kv_heads="6,2", max_tokens=600))
    assert [block.attention.k.weight.shape[0] for block in merged.blocks] == [48, 16]
    np.testing.assert_allclose(distributions(merged, range(40)), distributions(model, range(40)), atol=1e-5)

    repeated = with_kv_heads(load_model(hybrid), 6)
    again = fit_kv_heads(repeated, 2, [list(range(1, 120))] * 4, bos=0).model
    assert [own.kv_heads for own in again.config.each_layer] == [2, 1, 2]
    np.testing.assert_allclose(distributions(again, range(40)), distributions(repeated, range(40)), atol=1e-4)


def test_a_budget_spends_its_heads_on_the_layer_that_needs_them(tmp_path):
    sharable = with_rotated_copies(variant("llama", kv_heads=6).config, [0] * 6)
    model = variant("llama", kv_heads=6)
    model.blocks[0] = sharable.blocks[0]
    folder = convert(saved(model, tmp_path / "a"), tmp_path / "b", kv_budget=7 / 12, max_tokens=600)
    record = json.loads((folder / "kv-merge.json").read_text())
    assert record["kv_heads"] == [1, 6]
    assert [(row["layer"], row["kv_heads"]) for row in record["profile"]] == [
        (at, n) for at in (0, 1) for n in (1, 2, 3)
    ]
    assert count_budget(load_model(folder).config).kv_cache == 7 * 2 * 8


def test_the_profile_has_the_loss_in_copying(tmp_path):
    model = copying_model(doubled=True)
    save_model(model, tmp_path / "copier", tokenizer=copying_tokenizer(model))
    result = kv_profile(tmp_path / "copier", FILLER, kv_method="mean")
    both = (
        result["profile"]
        .query("merged == 'both'")
        .merge(result["retrieval"].query("task == 'copy'"), on=["layer", "merged"])
    )
    assert (both.accuracy < 0.5).any()
    assert (both.added_copy_loss > 1).tolist() == (both.accuracy < 0.5).tolist()


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("canon", {"kv_heads": "2,2,2"}, "one for each of 2 layers; not 3"),
        ("canon", {"kv_heads": "2,4"}, "cannot be 4: layer 1 with 6 query and 2 KV heads allows 1, 2, 6"),
        ("canon", {"kv_heads": "1-2"}, "cannot read '1-2' as KV heads"),
        ("canon", {"kv_budget": 0.4}, "too small.* the least is 0.5"),
        ("canon", {"kv_budget": 4}, "a share of the model's KV cache"),
        ("canon", {"kv_budget": 0.5, "kv_heads": 1}, "cannot go with --kv-heads"),
        ("across layers", {"kv_heads": 1}, "shares keys between layers.* the KV method mean"),
    ],
)
def test_a_merge_that_cannot_be_is_refused(kind, options, message, tmp_path):
    with pytest.raises(HeadwiseError, match=message):
        convert(saved(spending(kind), tmp_path / "a"), tmp_path / "b", **options)
    assert not (tmp_path / "b").exists()
