"""Published solutions and gradients. `references.json` gives the source of each."""

import json
from pathlib import Path

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from adjoint.solvers import Event, solve

from .systems import TIGHT, fall, lotka_volterra

PROBLEMS = json.loads((Path(__file__).parent / "references.json").read_text())


def load(name):
    problem = PROBLEMS[name]
    start, span = jnp.array(problem["y0"], float), jnp.array(problem["t_span"], float)
    return start, span, problem["published"]


def arenstorf(t, y, mu):
    near, far = y[:2] + jnp.array([mu, 0]), y[:2] + jnp.array([mu - 1, 0])
    pull = (1 - mu) * near / jnp.linalg.norm(near) ** 3 + mu * far / jnp.linalg.norm(far) ** 3
    return jnp.concatenate([y[2:], y[:2] + 2 * jnp.stack([y[3], -y[2]]) - pull])


def pleiades(t, y, _):
    q = y[:14].reshape(2, 7)
    gaps = q[:, None, :] - q[:, :, None]
    weights = jnp.arange(1, 8)[None] / (jnp.sum(gaps**2, axis=0) + jnp.eye(7)) ** 1.5
    return jnp.concatenate([y[14:], jnp.sum(gaps * weights[None], axis=2).ravel()])


def hires(t, y, _):
    r = 280 * y[5] * y[7]
    return jnp.stack(
        [
            -1.71 * y[0] + 0.43 * y[1] + 8.32 * y[2] + 0.0007,
            1.71 * y[0] - 8.75 * y[1],
            -10.03 * y[2] + 0.43 * y[3] + 0.035 * y[4],
            8.32 * y[1] + 1.71 * y[2] - 1.12 * y[3],
            -1.745 * y[4] + 0.43 * (y[5] + y[6]),
            -r + 0.69 * y[3] + 1.71 * y[4] - 0.43 * y[5] + 0.69 * y[6],
            r - 1.81 * y[6],
            1.81 * y[6] - r,
        ]
    )


def robertson(t, y, p):
    slow, fast = p[0] * y[0] - p[1] * y[1] * y[2], p[2] * y[1] ** 2
    return jnp.stack([-slow, slow - fast, fast])


def van_der_pol(t, y, mu):
    return jnp.stack([y[1], mu * (1 - y[0] ** 2) * y[1] - y[0]])


def oregonator(t, y, _):
    first = 77.27 * (y[1] + y[0] * (1 - y[1] - 8.375e-6 * y[0]))
    return jnp.stack([first, (y[2] - (1 + y[0]) * y[1]) / 77.27, 0.161 * (y[0] - y[2])])


RATES = jnp.array([0.04, 1e4, 3e7])


@pytest.mark.parametrize(
    ("name", "field", "args", "bound"),
    [
        ("arenstorf", arenstorf, 0.012277471, 1e-7),
        ("plei", pleiades, None, 1e-8),
        ("hires", hires, None, 1e-12),
    ],
)
def test_final_state(name, field, args, bound):
    y0, ts, published = load(name)
    sol = solve(field, y0, ts, args, rtol=1e-12, atol=1e-14)
    assert_allclose(sol.ys[-1], published["y_end"], atol=bound, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "field", "args", "method"),
    [
        ("rober", robertson, RATES, "stiff"),
        ("vdpol", van_der_pol, 1000.0, "stiff"),
        ("orego", oregonator, None, "stiff"),
        ("vdpol", van_der_pol, 1000.0, diffrax.Kvaerno5()),
    ],
)
def test_final_state_of_a_stiff_problem(name, field, args, method):
    y0, ts, published = load(name)
    sol = solve(field, y0, ts, args, rtol=1e-8, atol=1e-18, method=method)
    assert_allclose(sol.ys[-1], published["y_end"], rtol=1e-6)


def test_lotka_volterra_gradient():
    y0, ts, published = load("lotka_volterra_adjoint")

    def loss(y0, p):
        return jnp.sum((1 - solve(lotka_volterra, y0, ts, p, **TIGHT).ys[-1]) ** 2) / 2

    y0_bar, p_bar = jax.grad(loss, (0, 1))(y0, jnp.array([1.5, 1, 3, 1]))
    # The published figures are themselves good to 3.3e-7.
    assert_allclose(y0_bar, published["dL_dy0"], rtol=5e-7)
    assert_allclose(p_bar, published["dL_dp"], rtol=5e-7)


@pytest.mark.slow
def test_hessian_of_ozyurt_and_barton():
    y0, ts, published = load("ozyurt_barton_hessian")

    def field(t, state, p):
        y = state[0]
        return jnp.stack([-p[0] * y[0] ** 2 - y[2], -y[1], -(p[1] ** 2) * y[1] * y[2]]), y @ y / 2

    def with_gradient(p):
        value, gradient = jax.value_and_grad(lambda p: solve(field, (y0, 0.0), ts, p).ys[1][-1])(p)
        return gradient, (value, gradient)

    hessian, (value, gradient) = jax.jit(jax.jacfwd(with_gradient, has_aux=True))(
        jnp.array([1.0, 2])
    )
    for found, name in (value, "G"), (gradient, "dG_dp"), (hessian, "hessian"):
        assert [float(f"{x:.4e}") for x in np.ravel(found)] == list(np.ravel(published[name]))


@pytest.mark.slow
def test_threshold_event_gradient():
    y0, ts, published = load("threshold_injection_event")
    event = Event(lambda t, u, p: u - 0.75 * p[0], lambda t, u, p: u + p[1], direction=1)

    def final(p):
        return solve(
            lambda t, u, p: p[0] - u, y0, ts, p, events=[event], rtol=1e-13, atol=1e-13
        ).ys[-1, 0]

    assert_allclose(jax.grad(final)(jnp.array([100.0, 50])), published["dL_dp"], rtol=1e-9)


def test_first_impact_of_the_bouncing_ball():
    y0, ts, published = load("bouncing_ball")
    sol = solve(fall, y0, ts, 9.8, events=[Event(lambda t, y, g: y[0])])
    assert_allclose(sol.event_times[0], published["t_first_impact"], rtol=1e-13)
    assert_allclose(sol.ys[-1, 1], published["v_before"], rtol=1e-13)


def test_falling_mass_with_an_unused_parameter():
    y0, ts, published = load("falling_mass")

    def loss(p):
        return solve(lambda t, y, p: fall(t, y, p[0]), y0, jnp.linspace(*ts, 41), p).ys[:, 0].sum()

    assert_allclose(jax.grad(loss)(jnp.array([9.81, 1])), published["dL_dp"], rtol=1e-12, atol=0)


def assert_as_published(name, quantity, found):
    """These five-digit figures come from loose runs, and are off by up to 1e-4 themselves."""
    assert_allclose(found, PROBLEMS[name]["published"][quantity], rtol=1e-4)
    assert_allclose(found, PROBLEMS[name]["recomputed_with_scipy"][quantity], rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["robertson_forward_T0.4", "robertson_forward_T4"])
def test_robertson_sensitivities_with_the_default_method(name):
    y0, ts, _ = load(name)
    found = jax.jacrev(lambda p: solve(robertson, y0, ts, p, rtol=1e-9, atol=1e-14).ys[-1])(RATES)
    assert_as_published(name, "dy_end_dp", found.T)


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("robertson_adjoint_T4e+07", "stiff"),
        pytest.param("robertson_adjoint_T50", "stiff", marks=pytest.mark.slow),
        pytest.param("robertson_adjoint_T4e+07", diffrax.Kvaerno5(), marks=pytest.mark.slow),
    ],
)
def test_robertson_adjoint_with_an_implicit_method(name, method):
    y0, ts, _ = load(name)

    def area(y0, p):
        def field(t, state, p):
            return robertson(t, state[0], p), state[0][2]

        sol = solve(field, (y0, 0.0), ts, p, rtol=1e-8, atol=1e-14, method=method)
        return sol.ys[1][-1]

    y0_bar, p_bar = jax.grad(area, (0, 1))(y0, RATES)
    assert_as_published(name, "dG_dy0", y0_bar)
    assert_as_published(name, "dG_dp", p_bar)
