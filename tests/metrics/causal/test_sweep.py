from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.special import log_softmax
from tiny import random_model

from headwise.experiments import inspect_model, redundancy
from headwise.metrics import Ablation, Intervention, ablation_sweep, each_unit_and_all, intervention_sweep
from headwise.metrics.engine import stage, vocabulary
from headwise.metrics.engine.batching import tokens_per_call
from headwise.models import HeadwiseError
from headwise.models.devices.backend import backend
from headwise.models.ends import Unembed

REFERENCE = Path(__file__).parents[2] / "reference"
SITES = ("head", "kv-group", "channels")


def random_texts(lengths, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.integers(1, 320, length).tolist() for length in lengths]


def all_ablations(model):
    return [each for site in SITES for each in each_unit_and_all(model.config, site)]


@partial(jax.jit, static_argnums=(2, 3))
def run_one(model, tokens, layer, name, cut, stand_in):
    site = f"{layer}.{name}"
    output = model(tokens[None], capture=site, edit={site: lambda x: jnp.where(cut[None], stand_in[None], x)})
    return output.logits[0], output.captured[site][0]


def slow_effects(model, texts, layer, ablation, bos, stand_in):
    """One text and one ablation at a time, through the public edits, reduced in float64."""
    config = model.config
    name = "attention_output" if ablation.site == "channels" else "head_output"
    shape = (config.width,) if ablation.site == "channels" else (config.heads, config.head_size)
    units = np.array_split(
        np.arange(shape[0]), config.kv_heads if ablation.site == "kv-group" else config.heads
    )
    front, longest = [] if bos is None else [bos], max(map(len, texts))
    cut = np.zeros((len(front) + longest, *shape), bool)
    cut[:, slice(None) if ablation.unit == "all" else units[ablation.unit]] = True
    # Padding after a text cannot reach it, and gives all texts one compiled shape.
    rows = [np.array(front + text + [0] * (longest - len(text))) for text in texts]
    intact = [run_one(model, row, layer, name, cut & False, np.zeros(cut.shape, "f")) for row in rows]
    values = np.ma.masked_all((len(texts), *cut.shape))
    for index, text in enumerate(texts):
        values[index, : len(front + text)] = intact[index][1][: len(front + text)]

    effects = np.full((3, len(texts), longest), np.nan)
    for index, (text, row) in enumerate(zip(texts, rows, strict=True)):
        ablated, _ = run_one(
            model, row, layer, name, cut, np.ma.filled(stand_in(values, index), 0).astype("f")
        )
        p, q = (log_softmax(np.asarray(each, float), -1) / np.log(2) for each in (intact[index][0], ablated))
        losses = []
        for length, token in enumerate(text, 1):
            at = len(front) + length - 1
            effects[0, index, length - 1] = np.sum(2 ** p[at] * (p[at] - q[at]))
            if at:
                losses.append(p[at - 1, token] - q[at - 1, token])
                effects[1:, index, length - 1] = np.mean(losses), losses[-1]
    return effects


STAND_INS = {
    "zero": lambda values, _: np.zeros(values.shape[1:]),
    "mean": lambda values, _: values.mean(0),
    "resample": lambda values, text: values[1 - text],  # two texts have one derangement
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "bos", "replace"),
    [
        ("llama", 0, "zero"),
        ("llama", None, "mean"),
        ("gpt2", None, "zero"),
        ("gpt2", 0, "mean"),
        ("neox", 0, "resample"),
        ("qwen2-moe", 0, "zero"),
        ("opt-350m", 0, "resample"),
        ("qwen2-window", 0, "zero"),
        ("llama", None, "resample"),
    ],
)
def test_the_sweep_equals_a_loop_over_texts_and_ablations(case, bos, replace):
    model = random_model(case)
    # Several packs, so that a mean must span them.
    texts = random_texts([7, 5] if replace == "resample" else [60, 1, 50, 58, 9])
    ablations = all_ablations(model)
    effects = np.array(ablation_sweep(model, texts, ablations, layers=[1, 0], bos=bos, replace=replace))
    for column, layer in enumerate([1, 0]):
        for index, ablation in enumerate(ablations):
            slow = slow_effects(model, texts, layer, ablation, bos, STAND_INS[replace])
            if replace != "zero":
                slow[..., sorted(map(len, texts))[-2] :] = np.nan  # one text alone has no stand-in
            np.testing.assert_allclose(effects[:, :, column, index], slow, atol=1e-5, rtol=1e-4)


def test_channels_that_do_not_divide_are_cut_as_array_split_cuts_them():
    model, texts = random_model("llama", hidden_size=22), random_texts([4])
    effects = ablation_sweep(model, texts, [Ablation("channels", 4)], layers=[0], bos=0)
    slow = slow_effects(model, texts, 0, Ablation("channels", 4), 0, STAND_INS["zero"])
    np.testing.assert_allclose(np.array(effects)[:, :, 0, 0], slow, atol=1e-5)


def test_resampling_takes_another_text_at_every_position_and_follows_its_seed():
    model, texts = random_model("llama"), random_texts([3, 9, 9, 5, 7, 2])
    first, again, other = (
        ablation_sweep(model, texts, [Ablation("head")], layers=[0], bos=0, replace="resample", seed=seed).kl
        for seed in (0, 0, 1)
    )
    for text, row in zip(texts, first[:, 0, 0], strict=True):
        assert (row[: len(text)] > 1e-3).all()  # its own value would have no effect
    np.testing.assert_array_equal(first, again)
    assert np.nanmax(np.abs(first - other)) > 1e-2


@pytest.mark.slow
def test_results_do_not_depend_on_batching():
    model, texts = random_model("gpt2"), random_texts([30, 4, 17, 9, 22])
    together = np.array(ablation_sweep(model, texts, all_ablations(model), layers=[0], bos=0))
    for index, text in enumerate(texts):
        alone = np.array(ablation_sweep(model, [text], all_ablations(model)[3:4], layers=[0], bos=0))
        np.testing.assert_allclose(alone[:, 0], together[:, index, :, 3:4, : len(text)], atol=1e-5)


@pytest.mark.slow
def test_a_text_of_1000_tokens_runs_and_a_vocabulary_of_several_chunks_is_counted_once():
    model = random_model(
        "llama", max_position_embeddings=1024, vocab_size=2 * backend().vocabulary_chunk + 37
    )
    texts = random_texts([1000])
    effects = ablation_sweep(model, texts, each_unit_and_all(model.config, "kv-group"), layers=[0], bos=0)
    slow = slow_effects(model, texts, 0, Ablation("kv-group", 1), 0, STAND_INS["zero"])
    np.testing.assert_allclose(np.array(effects)[:, :, 0, 1], slow, atol=2e-5)


def test_a_kl_too_large_for_exp_in_float32_is_still_right():
    model, texts = random_model("llama"), random_texts([8])
    model.head[...] *= 300
    effects = ablation_sweep(model, texts, [Ablation("head")], layers=[0], bos=0)
    assert effects.kl.max() > 200
    slow = slow_effects(model, texts, 0, Ablation("head"), 0, STAND_INS["zero"])
    np.testing.assert_allclose(np.array(effects)[:, :, 0, 0], slow, atol=1e-2, rtol=1e-4)


def test_weights_that_give_nan_are_reported():
    model = random_model("llama")
    model.blocks[1].ffn.up.weight[...] *= np.nan
    with pytest.raises(HeadwiseError, match="NaN or infinity"):
        ablation_sweep(model, [[1, 2]], [Ablation("head")], layers=[0], bos=0)


@pytest.mark.slow
def test_compilations_do_not_grow_with_texts_lengths_layers_or_heads(compilations):
    def count(lengths, **changes):
        model = random_model("llama", **changes)
        jax.clear_caches()
        compilations.clear()
        ablation_sweep(
            model, random_texts(lengths), all_ablations(model), layers=range(model.config.layers), bos=0
        )
        return len(compilations)

    few = count([5])
    assert 0 < few <= 8
    assert count(range(5, 41, 3), num_hidden_layers=3, num_attention_heads=12) == few


@pytest.mark.slow
def test_other_heads_and_other_texts_of_the_same_size_compile_nothing(compilations):
    model = random_model("llama")
    for head in range(3):
        compilations.clear()
        ablation_sweep(model, random_texts([9, 5], head), [Ablation("head", head)], layers=[0], bos=0)
        assert bool(compilations) == (head == 0)


def test_no_compiled_call_grows_with_the_job(monkeypatch):
    model, sizes, run_block = random_model("llama"), [], stage.run_compared_block

    def spy(*arguments, **options):
        x, captured = run_block(*arguments, **options)
        sizes.append(x.shape[0] * x.shape[1])
        return x, captured

    monkeypatch.setattr("headwise.metrics.engine.sweep.run_compared_block", spy)
    ablation_sweep(model, random_texts([32] * 40), all_ablations(model), layers=[0], bos=0)
    assert 500 < max(sizes) <= tokens_per_call(model.config, 257)


def test_a_bfloat16_unembedding_is_never_widened_whole():
    final, unembedding = (
        jax.ShapeDtypeStruct((1, 17, 512), "f"),
        jax.ShapeDtypeStruct((50_000, 512), "bfloat16"),
    )
    memory = vocabulary.summarise.lower(final, Unembed(unembedding)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < unembedding.size // 2


@pytest.mark.hub
@pytest.mark.parametrize(
    "name", ["openai-community/gpt2", "EleutherAI/pythia-160m", "HuggingFaceTB/SmolLM2-135M-Instruct"]
)
def test_published_models_give_the_reference_effects(name, from_hub):
    reference = pd.read_csv(REFERENCE / f"effects-{name.split('/')[1].lower()}.csv", dtype={"unit": str})
    options = {"layers": reference.layer, "lengths": "1,2,4,8,16"}
    bos = inspect_model(from_hub(name)).config.bos_token  # as in the tables
    result = redundancy(name, REFERENCE / "texts.txt", bos_token=bos, **options)
    both = reference.merge(
        result["effects"], on=["site", "text", "layer", "length", "unit"], suffixes=("_ref", "")
    )
    assert len(both) == len(reference) == len(result["effects"])
    np.testing.assert_allclose(both.kl, both.kl_ref, atol=1e-4, rtol=1e-3)
    np.testing.assert_allclose(both.loss, both.loss_ref, atol=1e-3, rtol=1e-3)


def test_a_users_metric_of_the_final_states_equals_an_edit_of_the_plain_pass():
    model, texts = random_model("llama"), [[5, 9, 2, 7], [3, 1]]
    cut = Intervention("head_output", layers=1, units=4)
    run = partial(intervention_sweep, model, texts, [cut], bos=0, reads="final")
    found = run(metric=lambda intact, changed, _: (changed - intact) @ model.unembedding[11])
    edit = {"1.head_output": lambda heads: heads.at[:, :, 4].set(0)}
    change = jax.jit(lambda tokens: model(tokens, edit=edit).logits - model(tokens).logits)(
        np.array([[0, *texts[0]]])
    )
    np.testing.assert_allclose(found[0, 0], change[0, :, 11], atol=1e-5)
    assert np.isnan(found[1, 0]).tolist() == [False, False, False, True, True]
    with pytest.raises(HeadwiseError, match="one number for its two final states"):
        run(metric=lambda intact, changed, _: changed)
    with pytest.raises(HeadwiseError, match="reads 'logits' or 'final', not 'states'"):
        run(reads="states")
