"""GPT-2 against figures that were published for it, or computed with transformers."""

import pandas as pd
import pytest

from headwise.experiments import garden_path, surprisal

pytestmark = [pytest.mark.hub, pytest.mark.published]


@pytest.fixture(scope="module")
def gpt2(from_hub):
    return from_hub("openai-community/gpt2")


def test_every_word_of_the_sap_benchmark_has_the_authors_surprisal(gpt2, test_data):
    published = pd.read_csv(test_data / "sap" / "items_ClassicGP.gpt2.csv")
    words = surprisal(gpt2, published[published.word_pos == 0].Sentence.tolist(), prefix_space=True)["words"]
    assert len(words) == len(published) == 1923
    assert (words.surprisal - published.sum_surprisal_base2).abs().max(skipna=False) < 0.005


@pytest.mark.parametrize("file", ["items_ClassicGP.csv", "items_ClassicGP.pivot.csv"])
def test_both_sap_files_give_the_authors_costs(gpt2, test_data, file):
    summary = garden_path(gpt2, test_data / "sap" / file, prefix_space=True, ablate_layers=None)["summary"]
    assert summary.cost[:3].tolist() == pytest.approx([2.828, 2.352, 6.910], abs=5e-4)
    assert summary.d[3] == pytest.approx(2.7, abs=0.05)


def test_the_site_decides_how_much_layer_0_removes(gpt2, test_data):
    table = garden_path(gpt2, test_data / "sap" / "items_ClassicGP.csv")["ablation"].query(
        "replace == 'zero'"
    )
    assert dict(zip(table.site, table.removed, strict=True)) == pytest.approx(
        {"head": 0.09, "channels": 0.95, "bias": 0.90}, abs=0.005
    )


def test_the_published_mvrr_accuracy_is_that_of_the_first_two_clauses(gpt2, test_data):
    suite = test_data / "syntaxgym" / "mvrr.json"
    judgements = garden_path(gpt2, suite, prefix_space=True, ablate_layers=None)["judgements"]
    by_item = judgements.correct.to_numpy(bool).reshape(28, 4)
    assert by_item[:, :2].all(1).sum() == 22
    assert (by_item[:, :3].all(1) == by_item[:, 3]).all()


@pytest.mark.parametrize(("prefix_space", "bits"), [(True, 7.2228), (False, 7.3702)])  # from transformers
def test_saps_agreement_items_are_scored_at_the_verb(gpt2, test_data, prefix_space, bits):
    items = test_data / "sap" / "items_Agreement.pivot.csv"
    result = garden_path(
        gpt2, items, contrast="condition=UNAGREE-AGREE", prefix_space=prefix_space, ablate_layers=None
    )
    assert result["summary"].cost.iloc[-1] == pytest.approx(bits, abs=0.001)
