import jax
import jax.numpy as jnp
import numpy as np
import pytest
from tiny import TOKENS, variant

from headwise.experiments.papers.gating import constructions
from headwise.metrics import (
    curvature_proxy,
    fisher_rao_metric,
    gaussian_curvature,
    sectional_curvature,
    slice_curvature,
)
from headwise.metrics.reading.curvature import random_planes
from headwise.models import HeadwiseError

POINTS = np.random.default_rng(0).uniform(0.2, 1.3, (5, 2))


@pytest.fixture(autouse=True)
def _float64():
    with jax.enable_x64():
        yield


def sphere(point):
    u, v = point
    return jnp.stack([jnp.cos(u) * jnp.cos(v), jnp.cos(u) * jnp.sin(v), jnp.sin(u)])


def cylinder(point):
    return jnp.stack([2 * jnp.cos(point[0] / 2), 2 * jnp.sin(point[0] / 2), point[1]])


def torus(point):
    u, v = point
    return jnp.stack([(3 + jnp.cos(u)) * jnp.cos(v), (3 + jnp.cos(u)) * jnp.sin(v), jnp.sin(u)])


def saddle(point):
    return jnp.append(point, point[0] * point[1])


SURFACES = {
    "ungated attention": (constructions.flat, lambda u, v: 0),
    "a gated plane": (constructions.sphere, lambda u, v: 1),
    "a categorical": (lambda: lambda x: 2 * jnp.sqrt(jax.nn.softmax(jnp.append(x, 0))), lambda u, v: 1 / 4),
    **{
        f"radius {r}": (lambda r=r: lambda x: r * sphere(x), lambda u, v, r=r: 1 / r**2) for r in (0.1, 3, 50)
    },
    "a cylinder": (lambda: cylinder, lambda u, v: 0),
    "a torus": (lambda: torus, lambda u, v: np.cos(u) / (3 + np.cos(u))),
    "a saddle": (lambda: saddle, lambda u, v: -1 / (1 + u**2 + v**2) ** 2),
}


@pytest.mark.parametrize("name", SURFACES)
def test_curvature_equals_its_closed_form(name):
    build, exact = SURFACES[name]
    np.testing.assert_allclose(gaussian_curvature(build(), POINTS), exact(*POINTS.T), atol=1e-6, rtol=0)


@pytest.mark.parametrize("depth", [1, 2, 7])
def test_gated_residual_layers_have_the_square_of_their_number(depth):
    assert gaussian_curvature(constructions.stack(depth), (0, 0)) == pytest.approx(depth**2, abs=1e-6)


def test_ungated_attention_over_four_values_can_be_curved():
    # Weights (p q, p (1 − q), (1 − p) q, (1 − p)(1 − q)) on these values trace the saddle (p, q, p q).
    values = np.array([[1.0, 1, 1], [1, 0, 0], [0, 1, 0], [0, 0, 0]])
    surface = constructions.mixture(values, lambda x: jnp.stack([x[0] ** 3 + x[1], x[0] ** 3, x[1], 0]))
    p, q = 1 / (1 + np.exp(-(POINTS ** [3, 1]))).T
    np.testing.assert_allclose(gaussian_curvature(surface, POINTS), -1 / (1 + p**2 + q**2) ** 2, atol=1e-6)


def test_a_function_whose_weights_change_is_measured_afresh():
    radius = np.ones(())

    def surface(x):
        return radius.item() * sphere(x)

    assert gaussian_curvature(surface, POINTS[0]) == pytest.approx(1)
    radius *= 2
    assert gaussian_curvature(surface, POINTS[0]) == pytest.approx(1 / 4)


def test_reparametrising_the_domain_changes_nothing():
    def change(x):
        return jnp.stack([x[0] + 0.3 * jnp.sin(x[1]), 1e-3 * jnp.exp(x[1]) + x[0] ** 2])

    moved = gaussian_curvature(lambda x: torus(change(x)), POINTS)
    np.testing.assert_allclose(moved, gaussian_curvature(torus, jax.vmap(change)(POINTS)), atol=1e-6)


@pytest.mark.slow
def test_the_precision_rescales_and_reshapes_the_surface():
    mixing = np.random.default_rng(1).normal(size=(3, 3))
    assert gaussian_curvature(sphere, POINTS[0], 4 * np.eye(3)) == pytest.approx(1 / 4)
    assert gaussian_curvature(sphere, POINTS[0], precision=4) == pytest.approx(1 / 4)
    assert gaussian_curvature(saddle, [0, 0], [1, 1, 9]) == pytest.approx(-9)
    assert gaussian_curvature(
        lambda x: np.linalg.inv(mixing) @ sphere(x), POINTS[0], mixing.T @ mixing
    ) == pytest.approx(1)
    np.testing.assert_allclose(
        fisher_rao_metric(sphere, POINTS[0], 4), np.diag([4, 4 * np.cos(POINTS[0, 0]) ** 2]), atol=1e-12
    )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_singular_point_has_no_curvature(dtype):
    points = np.array([[np.pi / 2, 0.3], [0.1, 0.3]], dtype)
    np.testing.assert_allclose(gaussian_curvature(sphere, points), [np.nan, 1], atol=1e-4)
    assert np.isnan(gaussian_curvature(lambda x: sphere(jnp.stack([x.sum(), 2 * x.sum()])), points)).all()
    constant = constructions.mixture(np.full((4, 3), 0.7), lambda x: jnp.append(x, x * x))
    assert np.isnan(gaussian_curvature(constant, POINTS)).all()


@pytest.mark.slow
def test_sectional_curvature_is_that_of_the_manifold_and_not_of_a_slice():
    def three_sphere(x):
        return 2 * jnp.append(2 * x, x @ x - 1) / (x @ x + 1)

    points = np.random.default_rng(0).normal(size=(4, 3))
    np.testing.assert_allclose(
        sectional_curvature(three_sphere, points, random_planes(3, 5)), np.full((4, 5), 1 / 4), atol=1e-6
    )
    planes = np.array([[[1, 0, 0], [1, 2, 0]], [[1, 0, 0], [0, 0, 1]]])
    np.testing.assert_allclose(
        sectional_curvature(lambda x: jnp.append(sphere(x[:2]), x[2]), [0.3, 0.2, 5], planes),
        [1, 0],
        atol=1e-6,
    )


def test_a_cylinder_is_flat_and_has_a_proxy_that_forms_no_hessian():
    assert curvature_proxy(cylinder, POINTS[0]) == pytest.approx(1 / 2 / 2)  # the mean of cos² / radius
    assert curvature_proxy(lambda x: x @ x, np.zeros(200_000), planes=2) == pytest.approx(2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, 2, 3],), "2 coordinates"),
        (([1, 2], np.eye(2)), r"shape \(3, 3\)"),
        (([1, 2], -np.eye(3)), "positive definite"),
    ],
)
def test_a_wrong_point_or_precision_is_refused(arguments, message):
    with pytest.raises(HeadwiseError, match=message):
        gaussian_curvature(sphere, *arguments)


@pytest.mark.slow
@pytest.mark.parametrize(("case", "changes"), [("opt-350m", {}), ("olmoe", {"attention_gate": "element"})])
def test_a_models_slices_equal_finite_differences_of_the_whole_pass(case, changes):
    model = jax.tree.map(lambda each: each.astype("float64"), variant(case, **changes))
    texts, sites = (
        sorted([TOKENS[0, :3].tolist(), TOKENS[0, 3:8].tolist()]),
        ["1.attention_output", "1.residual_post"],
    )
    found = slice_curvature(model, texts, bos=0, planes=2, layers=[1])

    @jax.jit
    def run(shifts, tokens, last):
        captured = model(
            jnp.tile(tokens[None], (9, 1)),
            capture=sites,
            edit={"embedding": lambda x: x.at[:, last].add(shifts)},
        ).captured
        return jnp.stack([captured[site] for site in sites])

    step, centres = 1e-4, []
    for place, text in enumerate(texts):
        plane = random_planes(model.unembedding.shape[1], 2, seed=place)[1]
        shifts = step * (np.indices((3, 3)).reshape(2, 9).T - 1) @ plane
        values = np.asarray(run(shifts, np.pad([0, *text], (0, 5 - len(text))), len(text)))
        grids = values[:, :, len(text)].reshape(2, 3, 3, -1)
        centres.extend(values[:, 4, 1 : len(text) + 1].swapaxes(0, 1))
        for site, f in enumerate(grids):
            jacobian = np.stack([f[2, 1] - f[0, 1], f[1, 2] - f[1, 0]], axis=1) / (2 * step)
            second = (
                np.stack(
                    [
                        f[2, 1] - 2 * f[1, 1] + f[0, 1],
                        (f[2, 2] - f[2, 0] - f[0, 2] + f[0, 0]) / 4,
                        f[1, 2] - 2 * f[1, 1] + f[1, 0],
                    ]
                )
                / step**2
            )
            uu, uv, vv = second - second @ jacobian @ np.linalg.pinv(jacobian)
            assert found.curvature[place, 1, 0, site] == pytest.approx(
                (uu @ vv - uv @ uv) / np.linalg.det(jacobian.T @ jacobian), rel=1e-4
            )
    np.testing.assert_allclose(
        (found.scale_free / found.curvature)[0, 0, 0], np.var(centres, axis=0).sum(-1), rtol=1e-6
    )
