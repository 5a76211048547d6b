"""A gradient with no correct digit is refused, and one that is only long is not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from adjoint.solvers import SolveError, Status, solve

from ..derivatives import differentiate, ways
from ..systems import decay, oscillator


def lorenz(t, y, rho):
    return jnp.stack([10 * (y[1] - y[0]), y[0] * (rho - y[2]) - y[1], y[0] * y[1] - 8 / 3 * y[2]])


@pytest.mark.parametrize("way", ways("discrete", "forward", "batch"))
def test_chaos_is_refused(way):
    # The gradient loses its last digit at about 21.
    end = 60 if way == "batch" else 25
    value, slope, status = differentiate(lorenz, lambda rho: ([1, 1, 1], [0, end], rho), 28, way)
    assert np.isfinite(value)
    assert np.isnan(slope)
    assert way == "forward" or status == Status.ILL_CONDITIONED


@pytest.mark.slow
def test_a_short_stretch_of_chaos_is_answered():
    def problem(rho):
        return [1, 1, 1], [0, 13], rho

    _, slope, _ = differentiate(lorenz, problem, 28)
    ends = jax.vmap(
        lambda rho: solve(lorenz, jnp.ones(3), [0, 13.0], rho, rtol=1e-13, atol=1e-13).ys
    )
    above, below = ends(28 + jnp.array([1e-6, -1e-6]))[:, -1, 0]
    assert_allclose(slope, (above - below) / 2e-6, rtol=1e-3)


@pytest.mark.parametrize("way", ways("forward"))
def test_a_long_solve_is_answered(way):
    found = differentiate(oscillator, lambda w: ([1, 0], [0, 3000], w), 1, way)
    assert_allclose(found, (np.cos(3000), -3000 * np.sin(3000), 0), rtol=2e-3)


@pytest.mark.slow
def test_a_long_oscillation_in_single_precision_has_a_digit_or_is_refused():
    def pendulum(t, y, _):
        return jnp.stack([y[1], -9.8 * jnp.sin(y[0])])

    def end(angle, span, **given):
        ts = span * jnp.arange(2.0)
        return solve(pendulum, jnp.stack([angle, 0]), ts, throw=False, **given).ys[-1, 0]

    cases = np.array([[1, 1, 3, 3, 3], [60, 100, 10, 60, 200]], float)
    ends = jax.jit(jax.vmap(lambda *case: end(*case, rtol=1e-13, atol=1e-13)))
    right = (ends(cases[0] + 1e-7, cases[1]) - ends(cases[0] - 1e-7, cases[1])) / 2e-7
    with jax.enable_x64(False):
        found = np.array(jax.jit(jax.vmap(jax.grad(end)))(*cases))
    assert np.isfinite(found[:3]).all()
    assert np.isnan(found[-1])
    assert_allclose(np.where(np.isnan(found), right, found), right, rtol=0.1)


def test_the_logarithm_of_a_state_below_atol_is_refused():
    def loss(k, **given):
        return jnp.log(solve(decay, 1.0, [0.0, 30.0], k, **given).ys[-1])

    for k in 0.8, 0.9, 1.0, 1.1, 2.0:
        with pytest.raises(SolveError, match=r"magnifies a state.*Pass an atol"):
            jax.grad(lambda k: jnp.log(abs(solve(decay, 1.0, [0.0, 30.0], k).ys[-1])))(k)
    assert_allclose(jax.grad(loss)(1.0, atol=1e-30), -30, rtol=1e-5)


@pytest.mark.slow
def test_a_state_that_has_simply_decayed_is_answered():
    _, slope, status = differentiate(decay, lambda k: (1, [0, 30], k), 1)
    assert status == Status.OK
    assert abs(slope) < 1e-7


@pytest.mark.parametrize("size", [20, pytest.param(2, marks=pytest.mark.slow)])
def test_one_entry_that_shrinks_and_grows_again(size):
    def field(t, y, _):
        return jnp.zeros_like(y).at[1].set(2 * (10 - t) * (y[1] - 1))

    def problem(x):
        return jnp.ones(size).at[1].set(x), [0, 20], None

    found = differentiate(field, problem, 1, loss=lambda ys: ys[-1].sum())
    assert_allclose(found, (size, 1, 0), rtol=3e-3 if size > 16 else 1e-5)
