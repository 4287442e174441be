"""Interventions whose value is a function, and standing edits, against the same edits in plain calls."""

import copy
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from plain_circuits import plain_circuit
from plain_interventions import PlainRuns
from plain_patching import PlainPair
from spending import spending
from tiny import TOKENS, random_model, variant

from headwise.metrics import (
    Intervention,
    Patch,
    PromptPair,
    circuit_graph,
    exact_patches,
    intervention_sweep,
    run_circuits,
    token_surprisals,
    with_edits,
)
from headwise.models import HeadwiseError
from headwise.models.custom import model_digest
from headwise.weights import save_model, with_kv_heads

TEXTS = [[5, 9, 2, 7, 40, 6, 6, 1], [3, 1, 8], [11, 12, 13, 14, 15]]
PAIR = PromptPair([5, 9, 20, 31, 7], [5, 9, 4, 31, 7], [11], [12])
RNG = np.random.default_rng(0)
ENCODER, DECODER = RNG.standard_normal((2, 24, 40), np.float32) / 4
UNIT = ENCODER[:, 0] / np.linalg.norm(ENCODER[:, 0])


def without_direction(x):
    return x - jnp.einsum("...w,w,v->...v", x, UNIT, UNIT)


def dictionary(x):
    return jax.nn.relu(x @ ENCODER) @ DECODER.T


def squashed(x):
    return jnp.tanh(3 * x)


def sharpened(pattern):
    return pattern**2 / (pattern**2).sum(-1, keepdims=True)


MODELS = {
    "dense": partial(random_model, "llama"),
    "experts": partial(random_model, "olmoe"),
    "delta": partial(spending, "delta"),
}
VARIANTS = {
    "dense": [
        [Intervention("residual_post", value=without_direction)],
        [Intervention("residual_mid", layers=[1], positions=slice(1, None), value=dictionary)],
        [Intervention("head_output", layers=[0], units=[1, 4], positions=[2], value=squashed, add=True)],
        [Intervention("embedding", value=squashed), Intervention("final", units=[3], value=squashed)],
        [  # in turn at one site, and at an earlier site of the same layer
            Intervention("ffn_output", layers=[0], value=0.5, add=True),
            Intervention("ffn_output", layers=[0], value=squashed),
            Intervention("ffn_output", layers=[0], units=[0, 1]),
            Intervention("ffn_output", layers=[0], value=without_direction),
            Intervention("v", layers=[0], units=[0], value=squashed),
        ],
        [Intervention("ffn_output", layers=[0], units=[2], value=1.0)],
    ],
    "experts": [
        [Intervention("expert_output", units=[1, 2], value=squashed)],
        [Intervention("expert_output", units=[0])],
    ],
    "delta": [[Intervention("write", positions=[1, 3], value=squashed)]],
}
ONLY_IN_SWEEPS = {
    "dense": [[Intervention("pattern", layers=[1], units=[0, 2], value=sharpened)]],
    "experts": [[Intervention("ffn_input", positions=[-1], value=squashed)]],
    "delta": [[Intervention("state", positions=[2], value=lambda state: state.at[:, :, 0].multiply(0.1))]],
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", MODELS)
def test_a_sweep_applies_each_variants_functions_to_its_own_changed_values(kind):
    model, variants = MODELS[kind](), VARIANTS[kind] + ONLY_IN_SWEEPS[kind]
    plain = PlainRuns(model, TEXTS, 0)
    got = intervention_sweep(model, TEXTS, variants, bos=0, metric=lambda _, logits, data: logits[3])
    for at, each in enumerate(variants):
        expected = np.where(plain.real, plain.logits(each)[..., 3], np.nan)
        np.testing.assert_allclose(got[:, at], expected, atol=1e-4, err_msg=str(each))
        assert np.nanmax(np.abs(expected - plain.intact.logits[..., 3])) > 1e-3


@pytest.mark.slow
def test_late_functions_run_on_the_last_tokens_alone_and_more_of_them_compile_nothing(compilations):
    model, texts = random_model("llama"), TOKENS[0].reshape(4, 24).tolist()

    def scaled(factors):
        return [
            [Intervention("ffn_output", layers=[0], positions=[-2], value=partial(jnp.multiply, each))]
            for each in factors
        ]

    run = partial(
        intervention_sweep,
        model,
        texts,
        bos=0,
        metric="logit-diff",
        at=-1,
        data={"answer": [3] * 4, "foil": [4] * 4},
    )
    run(scaled([1.0, 2.0]))
    before, got = len(compilations), run(variants := scaled([-4.0, 9.0]))
    assert len(compilations) == before
    expected = [PlainRuns(model, texts, 0).logits(each)[:, -1, 3:5] @ [1, -1] for each in variants]
    np.testing.assert_allclose(got.T, expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", MODELS)
def test_a_standing_edit_is_that_edit_in_a_call_and_under_a_sweep(kind):
    model, cut = MODELS[kind](), [Intervention("attention_output", layers=[1], positions=[-1])]
    plain = PlainRuns(model, TEXTS, 0)
    for each in VARIANTS[kind]:
        got = with_edits(model, each)(plain.tokens).logits
        np.testing.assert_allclose(
            got[plain.real], plain.logits(each)[plain.real], atol=1e-4, err_msg=str(each)
        )
    edited = with_edits(model, each := VARIANTS[kind][kind == "dense"])
    got = intervention_sweep(
        edited, TEXTS, [cut], bos=0, metric=lambda before, after, _: (after - before)[3], at=-1
    )
    expected = (plain.logits(each + cut) - plain.logits(each))[range(3), plain.lengths - 1, 3]
    np.testing.assert_allclose(got[:, 0], expected, atol=1e-4)
    np.testing.assert_allclose(model(plain.tokens).logits, plain.intact.logits, atol=1e-5)


@pytest.mark.slow
def test_patches_and_surprisals_are_those_of_the_edited_model(compilations):
    model, patches = random_model("llama"), [Patch(0, 1), Patch(1, 3, -1)]

    def spliced(strength):
        later = Intervention(
            "residual_mid", layers=1, positions=slice(4, None), value=lambda x: strength * dictionary(x)
        )
        return with_edits(with_edits(model, {"0.ffn_output": squashed}), later)

    exact_patches(spliced(1.0), [PAIR], "head", patches, bos=0)
    edited, longer = spliced(0.4), PAIR._replace(clean=[8, *PAIR.clean, 2], corrupted=[8, *PAIR.corrupted, 2])
    before = len(compilations)
    got = exact_patches(edited, [longer], "head", patches, bos=0)
    assert len(compilations) == before
    plain = PlainPair(edited, longer)
    np.testing.assert_allclose(got.effects[0], [plain.effect("head", *each) for each in patches], atol=1e-4)
    logits = jax.nn.log_softmax(edited([[0, *TEXTS[0]]]).logits)[0]
    expected = -logits[np.arange(8), np.array(TEXTS[0])] / np.log(2)
    np.testing.assert_allclose(token_surprisals(edited, TEXTS, bos=0)[0].tokens, expected, atol=1e-4)


@pytest.mark.slow
def test_a_circuit_takes_an_edit_inside_a_sender_and_refuses_one_on_the_stream():
    model = variant("llama", layers=2)
    edited, graph = (
        with_edits(model, {"0.ffn_output": dictionary, "1.head_output": squashed}),
        circuit_graph(model.config),
    )
    chosen = np.random.default_rng(0).random(graph.size) < 0.7
    got = run_circuits(edited, [PAIR], np.stack([chosen, np.ones_like(chosen)]), bos=0).circuits[0]
    whole = edited([[0, *PAIR.clean]]).logits[0, -1]
    assert got[1] == pytest.approx(float(whole[11] - whole[12]), abs=1e-4)
    in_ffn = with_edits(model, {"0.ffn_output": dictionary})
    got = run_circuits(in_ffn, [PAIR], chosen[None], bos=0).circuits[0, 0]
    assert got == pytest.approx(plain_circuit(in_ffn, PAIR, set(np.array(graph.names())[chosen])), abs=1e-4)
    with pytest.raises(HeadwiseError, match=r"edits 0\.residual_post, which several nodes share"):
        run_circuits(with_edits(model, {"0.residual_post": dictionary}), [PAIR], chosen[None], bos=0)


def test_what_a_function_reads_is_fixed_and_names_the_model():
    model, shift = variant("llama", layers=1), np.zeros(24, np.float32)

    def shifted(shift):
        return {"0.residual_post": jax.jit(lambda x: x + jnp.asarray(shift)[None, None])}

    first, digests = with_edits(model, {"0.residual_post": lambda x: x + shift[None, None]}), set()
    shift += 1
    np.testing.assert_allclose(first(TOKENS).logits, model(TOKENS).logits, atol=1e-5)
    for edit in [
        shifted(shift),
        shifted(2 * shift),
        {"0.residual_pre": squashed},
        {"0.residual_post": squashed},
    ]:
        edited = with_edits(model, edit)
        np.testing.assert_allclose(edited(TOKENS).logits, model(TOKENS, edit=edit).logits, atol=1e-5)
        digests.add(model_digest(edited))
    assert len(digests | {model_digest(model), model_digest(first)}) == 6


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"0.ffn_output": lambda x: x - x.mean(1, keepdims=True)}, "reads other tokens"),
        ({"0.ffn_output": lambda x: x.at[:, 10:].set(0)}, "goes by their places"),
        ({"0.ffn_output": lambda x: x.at[..., 0].add(300).at[:, -1].add(0.003)}, "goes by their places"),
        ({"0.ffn_output": lambda x: x / x.shape[1]}, "reads other tokens"),
        ({"0.ffn_output": lambda x: x.at[0].set(0)}, "must treat each token alone"),
        (
            {"0.ffn_output": lambda x: np.tanh(x)},
            r"failed \(test_function_edits.py, line \d+\): Tracer.*jax.numpy",
        ),
        ({"0.ffn_output": lambda x: x[..., :2]}, "must return shape"),
        ({"0.pattern": sharpened}, "spans several tokens"),
        ({"7.q": squashed}, "unknown site"),
        (Intervention("q", positions=-1), "none can be negative"),
        (Intervention("q", positions=slice(-2, None)), "none can be negative"),
        (Intervention("q", value="mean"), "no other texts"),
        (Intervention("ffn_output", value=np.ones(5)), r"must broadcast to \(24,\)"),
        (Intervention("final", positions=3), "final takes no positions"),
        ("q", "an Intervention or a list"),
    ],
)
def test_an_edit_that_cannot_stand_is_refused(edit, message):
    with pytest.raises(HeadwiseError, match=message):
        with_edits(variant("llama", layers=1), edit)


def test_a_mean_over_tokens_is_refused_in_short_texts_too():
    mean = Intervention("residual_post", value=lambda x: jnp.broadcast_to(x.mean((0, 1)), x.shape))
    with pytest.raises(HeadwiseError, match="reads other tokens"):
        intervention_sweep(variant("llama", layers=1), [[1, 2, 3, 4, 5]], [mean], bos=0)


def test_edits_that_differ_only_in_a_callback_are_told_apart():
    model = variant("llama", layers=1)
    for shift in ENCODER.T[:2]:

        def through_python(x, shift=shift):
            shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
            return jax.pure_callback(lambda y: np.asarray(y) + shift, shape, x, vmap_method="broadcast_all")

        edit = {"0.residual_post": through_python}
        np.testing.assert_allclose(
            with_edits(model, edit)(TOKENS).logits, model(TOKENS, edit=edit).logits, atol=1e-4
        )


def test_an_edited_model_shows_its_edits_and_has_a_gradient_in_their_values():
    model, shift = variant("llama", layers=1), jnp.asarray(UNIT)
    assert repr(copy.deepcopy(with_edits(model, {"q": squashed}))).endswith("standing edits: 0.q")
    got = jax.grad(
        lambda v: with_edits(model, Intervention("ffn_output", value=v, add=True))(TOKENS).logits[0, -1, 3]
    )(shift)
    expected = jax.grad(
        lambda v: model(TOKENS, edit={"ffn_output": lambda x: x + v[None, None]}).logits[0, -1, 3]
    )(shift)
    np.testing.assert_allclose(got, expected, atol=1e-5)


def test_what_would_lose_a_standing_edit_is_refused(tmp_path):
    edited = with_edits(variant("llama", layers=1), Intervention("q", units=0))
    for lose in (lambda: save_model(edited, tmp_path / "model"), lambda: with_kv_heads(edited, 1)):
        with pytest.raises(HeadwiseError, match=r"a standing edit of 0\.q"):
            lose()
