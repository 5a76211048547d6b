"""Ordinary problems on which the usual adjoints return a wrong number with no warning."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from adjoint.solvers import Jumps, Options, solve
from tests.solvers.systems import TOLERANCES, concentration, decay, oral_dose, oscillator


@pytest.mark.quick
def test_oral_dose_does_not_drift():
    def final(k):
        return solve(oral_dose, jnp.array([100.0, 0.0]), [0, 24.0], k, **TOLERANCES).ys[-1, 1]

    assert_allclose(jax.grad(final)(2.0), -0.251296, atol=1e-6)
    for k in 0.3, 20.0, 300.0:
        assert_allclose(jax.grad(final)(k), jax.grad(concentration)(k), rtol=1e-6, atol=1e-9)


def test_logistic_area():
    def field(t, y, k):
        return jnp.stack([k * y[0] * (1 - y[0]), y[0]])

    def area(k):
        return solve(field, jnp.array([0.01, 0.0]), [0, 40.0], k, **TOLERANCES).ys[-1, 1]

    assert_allclose(jax.grad(area)(1.0), 4.60517, atol=1e-5)


def _response(w):
    return (jnp.sin(10 * w) - w * jnp.cos(10 * w) + w * jnp.exp(-10.0)) / (1 + w * w)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [jnp.float64, jnp.float32])
def test_zero_control_at_any_scale(dtype):
    tolerances, bound = (TOLERANCES, 1e-6) if dtype == jnp.float64 else ({}, 1e-2)

    @jax.jit
    @jax.grad
    def gradient(u, scale, w):
        def field(t, y, u):
            return scale * u * jnp.sin(w * t) - y

        return solve(field, dtype(0), jnp.array([0, 10], dtype), u, **tolerances).ys[-1]

    assert_allclose(_response(5.0), -0.195653, atol=1e-6)
    for scale, w in (1, 5), (1e-12, 5), (1e12, 5), (1e-12, 40):
        found = gradient(dtype(0), dtype(scale), dtype(w))
        assert found.dtype == dtype
        assert_allclose(found, scale * _response(w), rtol=bound)


@pytest.mark.parametrize("weight", [1.0, 1e-9, 1e-200, 1e100])
def test_at_rest_with_any_size_of_loss(weight):
    def loss(y0):
        return weight * solve(oscillator, y0, [0, 20.0], 1.0, **TOLERANCES).ys[-1, 0]

    assert_allclose(jax.grad(loss)(jnp.zeros(2))[0], 0.408082 * weight, rtol=2e-6)


@pytest.mark.slow
def test_a_small_part_of_the_loss_is_as_accurate_as_the_rest():
    def field(t, y, _):
        return jnp.concatenate([oscillator(t, y[:2], 0.1), oscillator(t, y[2:], 3.0)])

    def loss(y0):
        end = solve(field, y0, [0, 20.0], **TOLERANCES).ys[-1]
        return end[0] + 1e-12 * end[2]

    assert_allclose(jax.grad(loss)(jnp.zeros(4))[::2], [np.cos(2), 1e-12 * np.cos(60)], rtol=1e-6)


@pytest.mark.slow
def test_a_gradient_that_cancels_to_noise_does_not_stall():
    def field(t, y, k):
        return jnp.stack([-k * y[0], k * y[0] / 3, k * y[0] * (2 / 3)])

    def mass(k):
        return 0.7 * solve(field, jnp.array([100.0, 0, 0]), [0, 5.0], k).ys[-1].sum()

    assert abs(jax.grad(mass)(1.3)) < 1e-10


@pytest.mark.parametrize("gradient", ["continuous", "discrete"])
def test_a_rejected_step_leaks_no_nan(gradient):
    def final(k):
        options = Options(first_step=1.9)
        sol = solve(
            lambda t, y, k: -k * jnp.sqrt(y), 1.0, [0, 1.9], k,
            options=options, gradient=gradient, **TOLERANCES,
        )  # fmt: skip
        return sol.ys[-1], sol.stats.rejected

    found, rejected = jax.grad(final, has_aux=True)(1.0)
    assert rejected > 0
    assert_allclose(found, -0.095, atol=1e-6)


@pytest.mark.slow
def test_at_rest_second_order():
    def loss(x):
        return solve(oscillator, jnp.stack([x, 0.0]), [0, 20.0], 1.0, **TOLERANCES).ys[-1, 0] ** 2

    assert_allclose(jax.jit(jax.hessian(loss))(0.0), 0.333062, atol=1e-6)


def _saved_sum(k, ts):
    return solve(decay, 1.0, ts, k, **TOLERANCES).ys.sum()


def test_empty_interval():
    found = jax.grad(lambda t1: solve(decay, 1.0, [0.0, t1], 1.0, **TOLERANCES).ys[-1])(0.0)
    assert_allclose(found, -1.0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "ts", [[0, 0.5, 0.5, 1], [1, 0.25, 0.25, -1], [2, 2, 2, 2], [0, 0, 1, 1], [-3, -2, -1.5, -1]]
)
def test_gradients_in_repeated_decreasing_and_equal_times(ts):
    ts = jnp.array(ts, float)
    found = jax.grad(_saved_sum, (0, 1))(1.0, ts)
    expected = jax.grad(lambda k, ts: jnp.exp(-k * (ts - ts[0])).sum(), (0, 1))(1.0, ts)
    assert_allclose(np.hstack(found), np.hstack(expected), rtol=1e-6, atol=1e-12)


def test_switch_time():
    def final(s):
        sol = solve(lambda t, y, s: (t < s) - y, 0.0, [0, 2.0], s, jumps=Jumps([s]), **TOLERANCES)
        return sol.ys[-1]

    assert_allclose(jax.grad(final)(1.0), 0.367879, atol=1e-6)


@pytest.mark.quick
@pytest.mark.parametrize("dtype", [jnp.complex128, jnp.complex64])
def test_real_drive_of_a_complex_state(dtype):
    def excited(drive):
        y0 = jnp.array([1, 0], dtype)
        sol = solve(lambda t, y, a: -1j * a * y[::-1], y0, jnp.array([0, 1.0], drive.dtype), drive)
        assert sol.ys.dtype == dtype
        return jnp.abs(sol.ys[-1, 1]) ** 2

    real = jnp.finfo(dtype).dtype
    found = jax.grad(excited)(jnp.array(0.4, real))
    assert found.dtype == real
    assert_allclose(found, np.sin(0.8), rtol=1e-6 if real == jnp.float64 else 1e-3)


@pytest.mark.slow
@pytest.mark.optimised
def test_late_float32():
    ts = jnp.array([599.9, 600], jnp.float32)

    def final(w):
        return solve(oscillator, jnp.array([1, 0], jnp.float32), ts, w, rtol=1e-4, atol=1e-4).ys[
            -1, 0
        ]

    w = jnp.linspace(100, 1000, 37, dtype=jnp.float32)
    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(final)))(w)
    span = float(ts[1]) - float(ts[0])
    assert_allclose(values, np.cos(span * w), atol=5e-3)
    assert_allclose(gradients, -span * np.sin(span * w), atol=5e-3 * span)
