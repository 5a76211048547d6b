"""The discrete gradient, forward mode and second order."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from adjoint.solvers import Options, solve
from tests.solvers.systems import (
    TIGHT,
    TOLERANCES,
    concentration,
    decay,
    lotka_volterra,
    oral_dose,
    oscillator,
)


@pytest.mark.parametrize("anchors", [None, 3])
def test_discrete_is_the_exact_derivative_of_coarse_steps(anchors):
    """Steps of 0.25 leave a visible error, and diffrax differentiates the same steps."""
    p, ts = jnp.array([1.5, 1, 3, 1]), jnp.array([0, 0.1, 0.5, 0.6, 0.7, 2.3, 4])

    def ours(p, y0):
        options = Options(fixed_step=0.25, anchors=anchors)
        return jnp.sum(
            solve(lotka_volterra, y0, ts, p, gradient="discrete", options=options).ys ** 2
        )

    y0, step = jnp.ones(2), 1e-6
    found = np.hstack(jax.grad(ours, (0, 1))(p, y0))
    shifted = [[ours(p + s * e[:4], y0 + s * e[4:]) for s in (step, -step)] for e in np.eye(6)]
    assert_allclose(found, [(a - b) / (2 * step) for a, b in shifted], rtol=1e-7)


@pytest.mark.slow
def test_discrete_has_a_blind_spot_at_rest():
    def final(x):
        y0 = jnp.stack([x, 0.0])
        return solve(oscillator, y0, [0, 20.0], 1.0, gradient="discrete", **TOLERANCES).ys[-1, 0]

    assert_allclose(jax.grad(final)(1.0), np.cos(20), rtol=1e-6)
    assert abs(jax.grad(final)(0.0)) > 100


def _at_rest(x):
    y0 = jnp.stack([x, 0.0])
    return solve(oscillator, y0, [0, 20.0], 1.0, gradient="forward", **TOLERANCES).ys[-1, 0]


@pytest.mark.quick
@pytest.mark.parametrize("size", [1.0, 1e-30, 1e30, 0.0])
def test_forward_mode_controls_the_error_of_any_size_of_tangent(size):
    assert_allclose(jax.jvp(_at_rest, (0.0,), (size,))[1], size * np.cos(20), rtol=1e-6)


@pytest.mark.slow
def test_forward_mode_twice():
    def final(k):
        y0 = jnp.array([100.0, 0])
        return solve(oral_dose, y0, [0, 24.0], k, gradient="forward", **TIGHT).ys[-1, 1]

    found = jax.jit(jax.jacfwd(jax.jacfwd(final)))(2.0)
    assert_allclose(found, jax.hessian(concentration)(2.0), rtol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("method", [None, diffrax.Kvaerno5()], ids=["default", "Kvaerno5"])
def test_hessian_of_a_dissipative_system_in_its_rate_and_final_time(method):
    def final(x):
        y0 = jnp.array([100.0, 0])
        return solve(oral_dose, y0, [0, x[1]], x[0], method=method, **TOLERANCES).ys[-1, 1]

    x = jnp.array([2.0, 24.0])
    expected = jax.hessian(lambda x: concentration(*x))(x)
    assert_allclose(jax.jit(jax.hessian(final))(x), expected, rtol=1e-5)


def _final(k, **given):
    return solve(decay, 1.0, [0, 1.0], k, **given).ys[-1]


@pytest.mark.parametrize(
    ("derivative", "message"),
    [
        (jax.hessian(lambda k: _final(k, gradient="discrete")), "no second derivative"),
        (jax.jacfwd(_final), r"forward-mode autodiff|gradient='forward'"),
    ],
)
def test_unsupported_derivatives_raise_and_name_the_remedy(derivative, message):
    with pytest.raises((NotImplementedError, TypeError), match=message):
        jax.jit(derivative).lower(1.0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("outer", "inner", "gradient"),
    [
        (jax.grad, jax.jacfwd, "forward"),
        (jax.jacfwd, jax.grad, "forward"),
    ],
)
def test_the_modes_compose(outer, inner, gradient):
    found = jax.jit(outer(inner(lambda k: _final(k, gradient=gradient) ** 2)))(0.7)
    assert_allclose(found, 4 * np.exp(-1.4), rtol=1e-6)


def test_a_failed_tangent_is_nan():
    def final(x):
        given = {"gradient": "forward", "max_steps": 20, "throw": False}
        return solve(oscillator, jnp.stack([x, 0.0]), [0, 20.0], 1.0, **given).ys[-1, 0]

    value, tangent = jax.jvp(final, (0.0,), (1.0,))
    assert value == 0
    assert np.isnan(tangent)
