import numpy as np
import pandas as pd
import pytest
from browser import assert_displays_well
from tiny import TEXTS, byte_level_tokenizer, variant

from headwise.experiments import curvature
from headwise.weights import Tokenizer


def run(model, texts=TEXTS[:6], **options):
    return curvature(
        model,
        texts,
        tokenizer=Tokenizer(byte_level_tokenizer(), model.config),
        max_length=6,
        planes=2,
        **options,
    )


@pytest.mark.slow
def test_the_scale_free_figure_ignores_scale_and_the_order_of_the_texts():
    model = variant("llama")
    first = run(model)
    pd.testing.assert_frame_equal(run(model, TEXTS[5::-1])["summary"], first["summary"])
    model.blocks[0].attention.output.weight[...] *= 10
    before, after = (
        each["curvature"].query("layer == 0 and site == 'attention_output'") for each in (first, run(model))
    )
    for column, factor in {"curvature": 0.01, "scale_free": 1, "proxy": 10}.items():
        np.testing.assert_allclose(after[column], factor * before[column], rtol=1e-3)


@pytest.mark.slow
def test_singular_points_are_counted_and_left_empty(tmp_path):
    model = variant("llama")
    model.blocks[1].attention.output.weight[...] *= 0
    result = run(model, out=tmp_path)
    table = pd.read_csv(tmp_path / "curvature.csv")
    assert " ".join(table.columns) == "text plane layer site curvature scale_free proxy"
    assert (table.curvature.isna() == ((table.layer == 1) & (table.site == "attention_output"))).all()
    assert result["summary"].query("measure == 'curvature'").singular.tolist() == [0, 0, 12, 0]
    assert "12 of 48 points are singular" in " ".join(result.notes)
    assert_displays_well(result)
