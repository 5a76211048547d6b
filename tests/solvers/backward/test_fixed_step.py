"""With `fixed_step`, a gradient is the derivative of the value that is returned."""

import diffrax
import jax
import jax.numpy as jnp
import pytest
from numpy.testing import assert_allclose

from adjoint.solvers import Options, solve

from ..derivatives import differentiate, ways
from ..systems import decay, lotka_volterra


@pytest.mark.parametrize("way", ways("forward"))
def test_four_euler_steps(way):
    given = {"method": diffrax.Euler(), "options": {"fixed_step": 0.25}}
    found = differentiate(decay, lambda k: (1, [0, 1], k), 1, way, **given)
    assert_allclose(found, (0.75**4, -(0.75**3), 0), rtol=1e-12)


@pytest.mark.parametrize(
    "method",
    ["dopri5", *(pytest.param(x, marks=pytest.mark.slow) for x in ("stiff", diffrax.Heun()))],
    ids=str,
)
def test_long_steps_and_saves_between_them(method):
    def loss(x):
        options = Options(fixed_step=0.4)
        ts = jnp.array([0, 0.5, 1.9, 3])
        return solve(lotka_volterra, x[:2], ts, x[2:], method=method, options=options).ys.sum()

    x, direction = jnp.array([1, 2, 1.5, 1, 3, 1.0]), jnp.linspace(-1, 1, 6)
    both = jax.jit(jax.value_and_grad(loss))
    difference = (both(x + 1e-6 * direction)[0] - both(x - 1e-6 * direction)[0]) / 2e-6
    assert_allclose(both(x)[1] @ direction, difference, rtol=1e-7)
