"""The accelerators' paths, lowered for them and run here."""

import re
from functools import partial

import jax
import numpy as np
import pytest
from tiny import TOKENS, variant

from headwise.experiments.training.settings import TrainingSettings
from headwise.experiments.training.step import first_state, language_step
from headwise.metrics import ablation_sweep, each_unit_and_all
from headwise.metrics.ablations import distinct_masks, run_ablated_block
from headwise.metrics.engine import batching
from headwise.metrics.engine.packing import Packing
from headwise.metrics.engine.passes import embed, read_out, run_block
from headwise.metrics.engine.vocabulary import compare, summarise
from headwise.models.backend import compiling_for
from headwise.models.decoder import parameter_values

TEXTS = [TOKENS[0, :6].tolist(), TOKENS[0, 6:9].tolist()]
BATCH = TOKENS[:, :14].reshape(1, 2, 7).astype(np.int32)


@pytest.fixture(scope="module")
def model():
    return variant("qwen2-moe-mixed-fused", layers=2, attention_gate="head")


def sweep(model):
    """The compiled calls of a sweep, as one function."""
    pack, (masks, _) = (
        Packing(TEXTS, 0)[0],
        distinct_masks(model.config, each_unit_and_all(model.config, "head")),
    )
    x, layout = embed(model, [pack])
    streams = (
        run_block(model.blocks[0], x, layout)[0],
        run_ablated_block(model.blocks[0], x, layout, masks, None),
    )
    intact, ablated = (
        read_out(model.readout, run_block(model.blocks[1], each, layout)[0]) for each in streams
    )
    return compare(
        summarise(intact, model.unembedding), ablated, model.unembedding, pack.tokens, pack.previous
    )


def train_step(model, **options):
    settings = TrainingSettings(**options)
    return language_step(model.config, settings, 0)(
        first_state(jax.tree.map(jax.numpy.copy, parameter_values(model)), settings), BATCH, np.float32(0)
    )[1]


@pytest.mark.parametrize(("platform", "backend"), [("tpu", "tpu"), ("cuda", "gpu")])
@pytest.mark.parametrize(
    "work", [lambda model: model(TOKENS).logits, sweep, train_step], ids=["forward", "sweep", "training"]
)
def test_it_lowers_with_the_highest_precision_on_every_dot(model, work, platform, backend):
    with compiling_for(backend):
        text = jax.export.export(jax.jit(work), platforms=[platform])(model).mlir_module()
    dots = [
        line
        for line in text.splitlines()
        if re.search(r'stablehlo.dot_general|composite "chlo.ragged_dot|= "?chlo.ragged_dot', line)
    ]
    assert len(dots) > 10
    assert [line for line in dots if line.count("HIGHEST") != 2] == []
    assert any("ragged_dot" in line for line in dots) == (platform == "tpu" and work in (sweep, train_step))


def test_grouped_experts_and_large_chunks_give_the_same_effects_and_gradients(model):
    run = partial(ablation_sweep, model, TEXTS, each_unit_and_all(model.config, "head"), layers=[0], bos=0)
    plain = run(), train_step(model)
    with compiling_for("tpu"):
        np.testing.assert_allclose(run(), plain[0], atol=1e-5)
        np.testing.assert_allclose(train_step(model), plain[1], rtol=1e-5)


def test_fused_attention_is_used_only_at_low_precision_and_is_close():
    model = variant("qwen3-layer-types", window=3)
    x, layout = embed(model, [Packing(TEXTS, 0)[0]])
    plain, _ = run_block(model.blocks[0], x, layout)
    with compiling_for("tpu"):
        np.testing.assert_array_equal(run_block(model.blocks[0], x, layout)[0], plain)
        with jax.default_matmul_precision("default"):
            assert 1e-5 < np.abs(run_block(model.blocks[0], x, layout)[0] - plain).max() < 0.05


def test_the_next_call_starts_before_a_result_is_fetched():
    events = []
    calls = ((n, str(n), lambda n=n: events.append(f"start {n}") or np.array(n)) for n in range(3))
    for label, _ in batching.collect(calls, None):
        events.append(f"fetch {label}")
    assert events == ["start 0", "start 1", "fetch 0", "start 2", "fetch 1", "fetch 2"]


def test_calls_follow_the_devices_memory(model, monkeypatch):
    sizes = []
    for memory in (10**9, 4 * 10**9):
        monkeypatch.setattr(batching, "device_bytes", lambda memory=memory: memory)
        sizes.append(batching.tokens_per_call(model.config, 1024))
    assert sizes[1] == pytest.approx(4 * sizes[0], abs=4)
