from dataclasses import replace
from itertools import permutations

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import CASES, VOCAB
from merging import with_rotated_copies
from scipy.optimize import minimize
from tiny import TOKENS, random_model

from headwise.models import HeadwiseError
from headwise.models.decoder import parameter_values, with_parameters
from headwise.weights import fit_kv_heads, with_kv_heads
from headwise.weights.families.translation import read_config
from headwise.weights.merging.grouping import cheapest_groups
from headwise.weights.merging.solver import shared_head
from headwise.weights.merging.windows import cut_windows

CALIBRATION = np.random.default_rng(1).integers(1, VOCAB, (30, 50)).tolist()
logits = jax.jit(lambda model: model(TOKENS).logits)


def architecture(case, **changes):
    return replace(read_config(CASES[case]), **{"layers": 2, "heads": 6, "kv_heads": 6} | changes)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "changes", "limit"),
    [
        pytest.param("gpt2", {}, None, id="learned positions"),
        pytest.param("llama", {}, None, id="rotary"),
        pytest.param("neox", {}, None, id="partly rotary, parallel residual"),
        pytest.param("opt-350m", {}, None, id="post-norm"),
        pytest.param("mixtral", {"window": 5}, None, id="experts and a window"),
        pytest.param("llama", {"attention_gate": "head"}, None, id="gate by head"),
        pytest.param("llama", {"attention_gate": "element"}, "channel by channel", id="gate by channel"),
        pytest.param("qwen3", {}, "QK-norm", id="norm by head"),
        pytest.param("olmo2", {}, "QK-norm", id="norm of the projection"),
        pytest.param("llama", {"clip_qkv": 0.8}, "clips", id="clipping"),
    ],
)
def test_merging_rotated_copies_changes_no_logit(case, changes, limit):
    sources = np.array([0, 1, 1, 0, 1, 0])
    model = with_rotated_copies(architecture(case, **changes), sources)
    fitted = fit_kv_heads(model, 2, CALIBRATION[:6], bos=0)
    assert fitted.model.config == replace(model.config, kv_heads=2)
    assert fitted.former_heads.tolist() == [[0, 3, 5, 1, 2, 4]] * 2
    np.testing.assert_allclose(logits(fitted.model), logits(model), atol=1e-4)
    assert np.abs(logits(with_kv_heads(model, 2)) - logits(model)).max() > 0.1
    assert [limit in note for note in fitted.notes if note.startswith("This model")] == [True] * bool(limit)


@pytest.mark.slow
def test_a_head_keeps_its_attention_under_its_new_number_in_a_model_that_already_shares():
    copies = with_rotated_copies(architecture("llama", heads=4, kv_heads=4), [0, 1, 0, 1])
    config, values = replace(copies.config, heads=8), parameter_values(copies)
    queries = parameter_values(random_model("llama", num_attention_heads=8, num_key_value_heads=4))
    model = with_parameters(
        config, queries | {name: values[name] for name in values if name[-9:] in (".k.weight", ".v.weight")}
    )
    fitted = fit_kv_heads(model, 2, CALIBRATION[:6], bos=0)
    assert fitted.former_heads[1].tolist() == [0, 1, 4, 5, 2, 3, 6, 7]
    before, after = (
        each(TOKENS[:, :9], capture="1.pattern").captured["1.pattern"] for each in (model, fitted.model)
    )
    np.testing.assert_allclose(after, before[:, fitted.former_heads[1]], atol=1e-5)


@pytest.mark.parametrize("count", [2, 6])
def test_the_same_count_or_more_changes_no_logit(count):
    model = random_model("llama")
    fitted = fit_kv_heads(model, count, CALIBRATION, bos=0)
    assert (fitted.model.config.kv_heads, fitted.tokens) == (count, 0)
    np.testing.assert_allclose(logits(fitted.model), logits(model), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["gpt2", "llama", "neox"])
def test_fitting_does_less_damage_than_averaging_and_changes_only_attention(case):
    model = random_model(case)
    fitted = fit_kv_heads(model, 1, CALIBRATION, bos=0).model
    fit_error, mean_error = (
        np.square(logits(each) - logits(model)).mean() for each in (fitted, with_kv_heads(model, 1))
    )
    assert fit_error < 0.7 * mean_error
    before, after = parameter_values(model), parameter_values(fitted)
    assert all(np.array_equal(before[name], after[name]) for name in before if ".attention." not in name)


@pytest.mark.slow
def test_padding_changes_nothing(monkeypatch):
    model = random_model("gpt2")
    texts = [*CALIBRATION, CALIBRATION[0][:3]]
    plain = logits(fit_kv_heads(model, 2, texts, bos=0).model)

    def with_other_padding(*arguments):
        return [each._replace(tokens=np.where(each.mask, each.tokens, 7)) for each in cut_windows(*arguments)]

    monkeypatch.setattr("headwise.weights.merging.model.cut_windows", with_other_padding)
    np.testing.assert_allclose(logits(fit_kv_heads(model, 2, texts, bos=0).model), plain, atol=1e-4)


@pytest.mark.slow
def test_16_bit_weights_dead_heads_and_a_single_token_give_a_finite_model():
    model = jax.tree.map(lambda each: each.astype(jnp.bfloat16), random_model("llama"))
    for projection in (
        model.blocks[0].attention.k,
        model.blocks[0].attention.v,
        model.blocks[1].attention.output,
    ):
        projection.weight[...] *= 0
    fitted = fit_kv_heads(model, 1, [[5]], bos=0)
    assert {each.dtype for each in jax.tree.leaves(fitted.model)} == {jnp.dtype(jnp.bfloat16)}
    assert np.isfinite(logits(fitted.model)).all()
    assert "little text" in fitted.notes[0]


@pytest.mark.parametrize("is_complex", [False, True])
def test_the_shared_head_converges_to_what_a_general_optimiser_finds(is_complex, monkeypatch):
    monkeypatch.setattr("headwise.weights.merging.solver._ROUNDS", 200)
    rng = np.random.default_rng(0)

    def draw(*shape):
        return rng.normal(size=shape) + (1j * rng.normal(size=shape) if is_complex else 0)

    roots, readers, wanted = draw(3, 6, 12), draw(3, 4, 2), np.eye(6).reshape(3, 2, 6)

    def error(shared, own):
        return np.square(np.abs(readers @ (wanted - own @ shared.conj().swapaxes(-1, -2)) @ roots)).sum()

    def from_vector(numbers):
        numbers = numbers[:24] + 1j * numbers[24:] if is_complex else numbers
        return error(numbers[:12].reshape(6, 2), numbers[12:].reshape(3, 2, 2))

    best = min(minimize(from_vector, rng.normal(size=24 * (1 + is_complex))).fun for _ in range(3))
    spread, reading = roots @ roots.conj().swapaxes(1, 2), readers.conj().swapaxes(1, 2) @ readers
    assert error(*shared_head(wanted, spread, reading)) == pytest.approx(best, rel=1e-5)


@pytest.mark.parametrize("seed", range(5))
def test_groups_are_the_best_of_all_on_small_tables(seed):
    points = np.random.default_rng(seed).normal(size=(6, 2))
    costs = np.linalg.norm(points[:, None] - points, axis=-1)

    def total(groups):
        return sum(costs[np.ix_(group, group)].sum() for group in groups)

    for count in (2, 3):
        best = min(total(np.reshape(order, (count, -1))) for order in permutations(range(6)))
        assert total(cheapest_groups(costs, count)) == pytest.approx(best)


def test_long_texts_are_cut_and_the_cap_takes_windows_from_all_over():
    config = architecture("llama", context=11)
    (every,) = cut_windows([range(1, 26), [30, 31], range(40, 48)], config, 0, 1000)
    assert [row[mask].tolist() for row, mask in zip(*every, strict=True)] == [
        [0, *range(1, 11)],
        [0, *range(11, 21)],
        [0, *range(21, 26), 30, 31],
        [0, *range(40, 48)],
    ]
    (capped,) = cut_windows([range(1, 301)], config, 0, 35)
    assert capped.tokens[:, 1].tolist() == [1, 101, 201]


@pytest.mark.parametrize(("length", "cap"), [(129, 1024), (66, 1024), (5000, 250)])
def test_texts_that_fill_windows_badly_still_use_the_cap(length, cap):
    batches = cut_windows([[7] * length] * 40, architecture("llama", context=128), 0, cap)
    assert 0.9 * cap < sum(each.mask.sum() for each in batches) <= cap


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        ([], {}, "no calibration texts"),
        ([1, 2, 3], {}, "list of lists"),
        (["words"], {}, "integer ids"),
        ([[VOCAB]], {}, "outside the vocabulary"),
        ([[1]], {"max_tokens": 0}, "at least 2 tokens"),
    ],
)
def test_bad_calibration_is_refused(texts, options, message):
    with pytest.raises(HeadwiseError, match=message):
        fit_kv_heads(random_model("llama"), 1, texts, bos=0, **options)
