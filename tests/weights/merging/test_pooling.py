import jax
import numpy as np
import pytest
from tiny import TOKENS, random_model

from headwise.experiments import convert
from headwise.models import HeadwiseError
from headwise.weights import load_model, with_kv_heads

run = jax.jit(lambda model: model(TOKENS[:, :12], capture="0.v"))


@pytest.mark.parametrize("case", ["qwen2", "qwen3", "olmo2"])
def test_repeating_kv_heads_changes_no_logit(case):
    model = random_model({"qwen2": "qwen2-window-off"}.get(case, case))
    repeated = with_kv_heads(model, 6)
    assert repeated.config.kv_ratio == 1
    np.testing.assert_allclose(run(repeated).logits, run(model).logits, atol=1e-5)


def test_pooling_averages_neighbours():
    model = random_model("gpt2")
    values = np.asarray(run(model).captured["0.v"])
    np.testing.assert_allclose(
        run(with_kv_heads(model, 2)).captured["0.v"], (values[:, :, ::2] + values[:, :, 1::2]) / 2, atol=1e-6
    )


def test_convert_pools_and_refuses_a_count_that_the_model_does_not_allow(tiny_folder, tmp_path):
    assert (
        load_model(
            convert(tiny_folder, tmp_path / "a", format="safetensors", kv_heads=1, kv_method="mean")
        ).config.kv_ratio
        == 6
    )
    with pytest.raises(HeadwiseError, match=r"kv_heads cannot be 3: .* allows 1, 2, 6"):
        convert(tiny_folder, tmp_path / "b", kv_heads=3)
