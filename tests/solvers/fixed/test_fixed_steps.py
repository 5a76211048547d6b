"""Euler's method, the midpoint rule and RK4: their values, and the exact derivative of those."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from adjoint._tracing.jaxpr_key import ComparableJaxpr
from adjoint.solvers import Event, Jumps, Options, PerSample, SolveError, Status, solve

from ..systems import decay, lotka_volterra

X = jnp.array([1, 2, 1.5, 1, 3, 1.0, 0.05, 2.93, 0.77])
DIRECTION = jnp.sin(jnp.arange(1.0, 10))


def fixed(f, y0, ts, args=None, method="rk4", step=0.1, options=(), **given):
    options = Options(fixed_step=step, **dict(options))
    return solve(f, y0, ts, args, method=method, options=options, **given)


def assert_is_derivative(loss, rtol=2e-7):
    both = jax.jit(jax.value_and_grad(loss))
    difference = (both(X + 1e-6 * DIRECTION)[0] - both(X - 1e-6 * DIRECTION)[0]) / 2e-6
    assert_allclose(both(X)[1] @ DIRECTION, difference, rtol=rtol)


@pytest.mark.parametrize(("method", "order"), [("euler", 1), ("midpoint", 2), ("rk4", 4)])
def test_a_step_of_decay_is_the_taylor_polynomial(method, order):
    def exact(k):
        return sum((-k / 4) ** n / np.prod(np.arange(1.0, n + 1)) for n in range(order + 1)) ** 8

    found = jax.jit(jax.value_and_grad(lambda k: fixed(decay, 1.0, [0, 2], k, method, 0.25).ys[-1]))
    assert_allclose(found(0.7), jax.value_and_grad(exact)(0.7), rtol=1e-13)


@pytest.mark.quick
@pytest.mark.parametrize("method", ["euler", "midpoint", "rk4"])
def test_without_a_step_it_says_so(method):
    with pytest.raises(ValueError, match=rf"method='{method}' has no error.*fixed_step"):
        solve(decay, 1.0, [0, 1], 1.0, method=method)


def uneven_saves(x):
    ts = np.array([0, 0, 0.03, 0.04, 0.3, 0.3, 1.91, 2.95])
    return fixed(lotka_volterra, x[:2], ts, x[2:6], options={"anchors": 3}).ys.sum()


def traced_times_backward(x):
    ts = jnp.concatenate([x[7:8], jnp.linspace(2, 1.99, 7), x[8:], x[6:7]])
    return fixed(lotka_volterra, x[:2], ts, x[2:6], "midpoint", options={"anchors": 4}).ys.sum()


def observed_batch(x):
    ts = np.array([[0, 0.55, 1], [0.2, 0.3, 2.33]])
    rates = PerSample(jnp.stack([x[2:6], x[3:7]]))
    given = {"batch": True, "observe": lambda t, y, k: k[0] * t * y[0] * y[1]}
    sol = fixed(lotka_volterra, x[:4].reshape(2, 2), ts, rates, **given)
    return sol.ys.sum() + sol.state.y.sum()


def jump_and_event(x):
    jumps = Jumps(x[8:], lambda t, y, k, i: y * k[0] / 2)
    event = Event(lambda t, y, k: y[0] - 1.2 * k[0], lambda t, y, k: 0.8 * y, 1)
    sol = fixed(lotka_volterra, x[:2], [0, 1.23, 2.96], x[2:6], jumps=jumps, events=event)
    return sol.ys.sum() + sol.event_times[0]


def switches(x):
    def field(t, y, x):
        return lotka_volterra(t, y, x[2:6]) + jnp.where(y > x[2], -0.3, 0.1) + (t > x[8])

    return fixed(field, x[:2], [0, 1.23, 2.96], x, "midpoint").ys.sum()


def dense(x):
    sol = fixed(lotka_volterra, x[:2], [0, 2.96], x[2:6], options={"dense": 64})
    return sol.evaluate(x[7:]).sum()


SLOW = traced_times_backward, observed_batch, jump_and_event, switches, dense


@pytest.mark.parametrize(
    "loss", [uneven_saves, *(pytest.param(x, marks=pytest.mark.slow) for x in SLOW)]
)
def test_the_gradient_is_that_of_the_value(loss):
    assert_is_derivative(loss)


@pytest.mark.slow
def test_forward_mode_and_second_derivatives_are_exact_too():
    def loss(x):
        return fixed(lotka_volterra, x[:2], [0, 0.42, 1.5], x[2:6], gradient="forward").ys.sum()

    assert_is_derivative(lambda x: jax.jvp(loss, (x,), (X,))[1])


def test_it_agrees_with_the_adaptive_solve_between_its_steps():
    ts = np.linspace(0, 2, 301)
    expected = solve(lotka_volterra, X[:2], ts, X[2:6]).ys
    assert_allclose(fixed(lotka_volterra, X[:2], ts, X[2:6], step=0.013).ys, expected, rtol=3e-6)


def gradient_of(steps):
    def loss(y0):
        given = {"step": 1 / steps, "max_steps": steps}
        return fixed(lambda t, y, _: jnp.sin(y), y0, np.linspace(0, 1, 5), **given).ys.sum()

    return jax.jit(jax.grad(loss)).trace(jnp.ones(4096))


def test_memory_is_bounded_and_a_known_count_leaves_no_decision():
    few, many = gradient_of(10**3), gradient_of(10**7)
    assert "cond" not in {x.primitive.name for x in ComparableJaxpr(few.jaxpr.jaxpr).equations()}
    compiled = [x.lower().compile() for x in (few, many)]
    sizes = [x.memory_analysis().temp_size_in_bytes / (8 * 4096) for x in compiled]
    assert max(sizes) < 350
    for text in (x.as_text() for x in compiled):
        loops = [line for line in text.splitlines() if " while(" in line]
        assert loops
        assert all("known_trip_count" in line for line in loops)


def test_a_failed_sample_leaves_the_others_their_gradient():
    def solved(k, y0, throw=False):
        return fixed(lambda t, y, k: k * y**2, y0, [0, 1], k, step=0.01, batch=True, throw=throw)

    y0 = jnp.array([0.5, 50.0])
    slope = jax.jit(jax.grad(lambda k: solved(k, y0).ys[0, -1]))(1.0)
    assert_allclose(slope, 1, rtol=1e-7)
    assert solved(1.0, y0).status.tolist() == [0, Status.FIXED_STEP_FAILED]
    with pytest.raises(SolveError, match=r"sample 1 stopped, at t=0\.0[2-5]"):
        solved(1.0, y0, throw=True)
