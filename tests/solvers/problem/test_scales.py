"""The default tolerances mean the same in any units."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from adjoint.solvers import Status, solve

from ..derivatives import differentiate, ways
from ..systems import decay


def spring(t, y, w):
    return w * jnp.stack([y[1], -y[0]])


@pytest.mark.parametrize("way", ways("forward", "stiff", "batch"))
def test_picometres(way):
    found = differentiate(spring, lambda w: ([1e-12, 0], [0, 20], w), 1, way)
    assert_allclose(found, (1e-12 * np.cos(20), -20e-12 * np.sin(20), 0), rtol=1e-4)


@jax.jit
def driven(unit):
    """Both leaves start at zero, and each has units of its own."""

    def field(t, y, _):
        return unit * jnp.cos(t) - y[0], jnp.cos(t) / unit - y[1]

    sol = solve(field, (0.0, 0.0), [0.0, 20.0])
    return sol.ys[0][-1] / unit, sol.ys[1][-1] * unit


@pytest.mark.parametrize("unit", [1.0, 1e-5, 1e-15, 1e30])
def test_a_state_that_starts_at_zero(unit):
    assert_allclose(driven(unit), (np.cos(20) + np.sin(20) - np.exp(-20)) / 2, rtol=1e-5)


def test_a_state_that_falls_from_a_large_start():
    found = differentiate(decay, lambda k: (1e12, [0, 27], k), 1, loss=lambda ys: jnp.log(ys[-1]))
    assert_allclose(found, (np.log(1e12) - 27, -27, 0), rtol=1e-5)


@pytest.mark.slow
def test_a_stiff_state_in_mixed_units():
    units = np.float32([4e-9, 2e12])

    def field(t, y, _):
        x, z = y / units
        return jnp.stack([1, x - z]) * units

    with jax.enable_x64(False):
        end = solve(field, units, [0.0, 2.0], method="stiff").ys[-1]
    assert_allclose(end / units, (3, 2 + np.exp(-2)), rtol=1e-3)


def test_a_state_that_stays_at_zero():
    assert differentiate(decay, lambda y0: (y0, [0, 1], 1.0), 0)[0] == 0


def test_a_given_atol_is_absolute():
    steps = [
        solve(spring, jnp.array([size, 0]), [0.0, 20.0], 1.0, atol=1e-9).stats.steps
        for size in (1e-12, 1.0)
    ]
    assert 5 * steps[0] < steps[1]


def test_times_that_round_to_one_are_refused():
    with jax.enable_x64(False):
        run = jax.jit(lambda ts: solve(decay, 1.0, ts, 0.1, throw=False))
        sol = run(1.7e9 + np.array([0.0, 30.0]))
    assert sol.status == Status.BAD_TIMES
    assert np.isnan(sol.ys[-1])
