"""GPT-2 on indirect objects: TransformerLens's published figures, and Wang et al.'s (2022) circuit."""

import numpy as np
import pandas as pd
import pytest

from headwise.experiments import lens, patch

pytestmark = [pytest.mark.hub, pytest.mark.published]
METHODS = {"patch": "exact", "atp": "attribution"}


@pytest.fixture
def ioi(test_data, from_hub):
    return from_hub("openai-community/gpt2"), test_data / "ioi" / "pairs.csv"


@pytest.mark.parametrize("prefix", METHODS)
def test_heads(prefix, ioi):
    columns = {"head": "z", "q": "q", "k": "k", "v": "v", "pattern": "pattern"}
    table = patch(*ioi, site=list(columns), method=METHODS[prefix], check=0)["patching"]
    published = pd.read_csv(ioi[1].with_name("heads.csv"))
    for site, column in columns.items():
        rows = table[table.site == site]
        np.testing.assert_array_equal(rows[["layer", "unit"]], published[["layer", "head"]])
        np.testing.assert_allclose(rows.restored, published[f"{prefix}_{column}"], atol=1e-3, rtol=0)


@pytest.mark.parametrize("prefix", METHODS)
def test_layers_by_position(prefix, ioi):
    columns = {"residual": "resid_pre", "attention-output": "attn_out", "ffn-output": "mlp_out"}
    table = patch(*ioi, site=list(columns), method=METHODS[prefix], by_position=True, check=0)["patching"]
    published = pd.read_csv(ioi[1].with_name("blocks.csv"))
    for site, column in columns.items():
        rows = table[table.site == site]
        np.testing.assert_array_equal(rows[["layer", "position"]], published[["layer", "position"]])
        np.testing.assert_allclose(rows.restored, published[f"{prefix}_{column}"], atol=1e-3, rtol=0)


def test_direct_attribution(ioi):
    result = lens(ioi[0], pairs=ioi[1])
    heads, published = (
        result["attribution"].query("part == 'head'"),
        pd.read_csv(ioi[1].with_name("heads.csv")),
    )
    np.testing.assert_allclose(heads.attribution, published.dla, atol=0.02, rtol=0)
    last = result["lens"].query("layer == 11 and position == 14")
    np.testing.assert_allclose(
        result["contributions"].groupby("pair").attribution.sum(), last.logit_diff, atol=1e-3
    )


def test_paths_into_the_name_movers_queries_start_at_the_s_inhibition_heads(ioi):
    table = patch(*ioi, into="q:9.6,9.9,10.0")["patching"].nlargest(4, "restored")
    assert set(zip(table.layer, table.unit, strict=True)) == {(7, 3), (7, 9), (8, 6), (8, 10)}
