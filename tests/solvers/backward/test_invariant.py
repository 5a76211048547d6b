"""Steep layers and hidden jumps are resolved or refused, and smooth fields are left alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from adjoint.solvers import SolveError, Status, solve

from ..derivatives import differentiate, ways
from ..hunt import expressions

slow = pytest.mark.slow


def ball(sign, way="default"):
    def field(t, y, _):
        return jnp.stack([y[1], -sign(y[0])])

    return differentiate(field, lambda x: ([x, 0], [0, 2], None), 0.5, way)


@pytest.mark.parametrize("way", ways("forward", "stiff"))
def test_the_ball_on_a_steep_step(way):
    assert_allclose(ball(lambda x: jnp.tanh(x / 1e-8), way), (-0.5, -1, 0), atol=1e-3)


@slow
def test_the_ball_in_single_precision():
    with jax.enable_x64(False):
        assert_allclose(ball(lambda x: jnp.tanh(x / 1e-4)), (-0.5, -1, 0), atol=2e-2)


@pytest.mark.parametrize("way", ways("forward"))
def test_friction_that_is_rounded_off(way):
    def field(t, v, mu):
        return -1 - mu * v / (abs(v) + 1e-8)

    _, slope, _ = differentiate(field, lambda mu: (1, [0, 2], mu), 0.3, way)
    assert_allclose(slope, 2 - 2 / 1.3**2, rtol=1e-4)


@pytest.mark.parametrize("way", ways("forward"))
def test_a_steep_step_in_time_in_single_precision(way):
    def field(t, y, s):
        return -(1 - 0.7 * jax.nn.sigmoid((t - s) / 1e-4)) * y

    with jax.enable_x64(False):
        _, slope, _ = differentiate(field, lambda s: (1, [0, 2], s), 0.9, way)
    assert_allclose(slope, -0.7 * np.exp(-0.9 - 0.3 * 1.1), rtol=5e-3)


@jax.custom_jvp
def sign_on_the_host(x):
    return jax.pure_callback(
        np.sign, jax.ShapeDtypeStruct((), x.dtype), x, vmap_method="sequential"
    )


sign_on_the_host.defjvp(lambda primals, tangents: (sign_on_the_host(*primals), 0 * tangents[0]))


@pytest.mark.parametrize("way", ways("forward", "batch"))
def test_a_jump_inside_a_callback_is_refused(way):
    _, slope, status = ball(sign_on_the_host, way)
    assert np.isnan(slope)
    assert way == "forward" or status == Status.HIDDEN_JUMP


@slow
@pytest.mark.parametrize("case", [(41, 32), (59, 3), (68, 1), (77, 3)])
def test_stiff_layers_near_the_limit_of_the_precision(case):
    assert "WRONG" not in expressions.trial(*case).outcome


def on_the_host(fn, t):
    return jax.pure_callback(fn, jax.typeof(t), t, vmap_method="sequential")


@slow
@pytest.mark.parametrize("way", ["default", "forward"])
def test_a_field_with_no_derivative_in_time_is_checked_too(way):
    def field(t, y, p):
        forcing = on_the_host(lambda t: np.sin(t) + (t > 0.5), t)
        return jnp.stack([y[1], -jnp.tanh(y[0] / 1e-8), p[1] * forcing - y[2]])

    def problem(p):
        return jnp.array([1.0, 0, 0]) * p[0], [0, 2], p

    _, slope, _ = differentiate(field, problem, [0.5, 1], way, lambda ys: ys[-1, ::2].sum())
    response = (np.sin(2) - np.cos(2) + np.exp(-2)) / 2 + 1 - np.exp(-1.5)
    assert_allclose(slope, [-1, response], rtol=1e-4)


@slow
def test_the_refusal_says_where_and_what_to_do():
    def end(x):
        def field(t, y, _):
            return jnp.stack([y[1], -sign_on_the_host(y[0])])

        return solve(field, jnp.stack([x, 0]), [0.0, 2.0]).ys[-1, 0]

    with pytest.raises(SolveError, match=r"at t=(1|0\.9999)\b.*jumps there.*jnp\.where"):
        jax.grad(end)(0.5)


@pytest.mark.parametrize("way", ways("forward"))
def test_a_derivative_that_is_meant_to_differ_is_kept(way):
    def field(t, y, k):
        return -k * jax.lax.stop_gradient(y)

    # With y held, the derivative is minus its integral.
    found = differentiate(field, lambda k: (1, [0, 2], k), 1, way)
    assert_allclose(found, (np.exp(-2), np.exp(-2) - 1, 0), rtol=1e-5)


@slow
def test_a_hill_function_from_zero():
    def field(t, y, p):
        return jnp.stack([p[0], y[0] ** p[1] / (1 + y[0] ** p[1])])

    def exact(p):
        nodes, weights = np.polynomial.legendre.leggauss(200)
        return weights @ jax.vmap(lambda t: field(t, p[:1] * t, p)[1])(nodes + 1)

    found = jax.jit(jax.grad(lambda p: solve(field, jnp.zeros(2), [0, 2.0], p).ys[-1, 1]))
    for p in jnp.array([[1, 2.5], [0.37, 2.5], [2.9, 2.5]]):
        assert_allclose(found(p), jax.grad(exact)(p), rtol=1e-4)


@slow
@pytest.mark.parametrize(("x64", "k"), [(False, 1e5), (True, 1e8)])
def test_a_stiff_field_that_follows_a_smooth_input_has_no_jump(x64, k):
    def field(t, y, a):
        return -k * (y - a * jnp.exp(-t / 5))

    with jax.enable_x64(x64):
        found = differentiate(field, lambda a: (1, [0, 10], a), 1, "stiff")
    assert_allclose(found, (np.exp(-2), np.exp(-2), 0), rtol=1e-3)
