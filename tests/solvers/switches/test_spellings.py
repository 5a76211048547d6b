"""A switch is followed however it is written. Every value here has a closed form."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from adjoint.solvers import Options, Status, solve

from ..derivatives import differentiate, ways

where, stack, slow = jnp.where, jnp.stack, pytest.mark.slow


def check(found, value, slope, tolerance=1e-5):
    assert found[2] == Status.OK
    assert_allclose(found[:2], (value, slope), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("way", ways("forward", "batch"))
def test_a_tank_stays_empty(way):
    def field(t, h, a):
        return where(jnp.maximum(h, 0) > 0, -a, 0)

    check(differentiate(field, lambda a: (1, [0, 3], a), 1, way), 0, 0)


@slow
def test_a_tank_stays_full():
    def field(t, q, rate):
        return where(jnp.clip(q, 0, 1) < 1, rate, 0)

    check(differentiate(field, lambda rate: (0.2, [0, 4], rate), 0.5), 1, 0)


@pytest.mark.parametrize("leads", [jnp.greater_equal, pytest.param(jnp.equal, marks=slow)])
def test_the_leader_runs_faster(leads):
    def field(t, y, _):
        return jnp.array([1, 0]) * (1 + 2 * leads(y, y.max()))

    check(differentiate(field, lambda x: ([x, 1], [0, 2], None), 0.2), 4.6, 3)


def _interpolated(x):
    return jnp.interp(x, jnp.array([-9.0, 0, 9]), jnp.array([9.0, 0, 9]))


@pytest.mark.parametrize(
    "sign",
    [
        lambda x: x / abs(x),
        pytest.param(lambda x: x / jnp.linalg.norm(x[None]), marks=slow),
        pytest.param(jax.grad(_interpolated), marks=slow),
    ],
    ids=["abs", "norm", "grad of interp"],
)
def test_the_ball(sign):
    def field(t, y, _):
        return stack([y[1], -sign(y[0])])

    check(differentiate(field, lambda x: ([x, 0], [0, 2], None), 0.5), -0.5, -1)


@slow
@pytest.mark.parametrize(
    "step",
    [
        jax.grad(lambda x: jnp.max(stack([x, 0]))),
        jax.grad(lambda x: jnp.maximum(x, 0)),
        jax.grad(jax.nn.relu),
        jax.checkpoint(lambda x: where(x > 0, 1.0, 0)),
    ],
    ids=["max", "maximum", "relu", "checkpoint"],
)
def test_a_step_in_time(step):
    found = differentiate(lambda t, y, s: step(s - t) - y, lambda s: (0, [0, 2], s), 1)
    check(found, (np.e - 1) * np.exp(-2), np.exp(-1))


@pytest.mark.skipif("jax_remat3" not in jax.config.values, reason="this JAX has no such flag")
def test_a_step_under_the_newer_checkpoint():
    before = jax.config.values["jax_remat3"]
    jax.config.update("jax_remat3", True)
    try:
        test_a_step_in_time(jax.checkpoint(lambda x: where(x > 0, 1.0, 0)))
    finally:
        jax.config.update("jax_remat3", before)


@slow
def test_a_normalising_flow_with_its_exact_trace():
    inner, outer, bias = np.random.default_rng(1).normal(size=(3, 2, 2))

    def log_density(scale):
        def velocity(z):
            x = scale * inner @ z + bias[0]
            return outer @ (jax.nn.hard_tanh(x) + jax.nn.leaky_relu(x - 0.2)) / 2

        def field(t, y, _):
            return velocity(y[0]), -jnp.trace(jax.jacfwd(velocity)(y[0]))

        start = jnp.array([0.9, -0.8]), 0.0
        return solve(field, start, [0.0, 2.0], rtol=1e-10, atol=1e-12).ys[1][-1]

    both = jax.jit(jax.value_and_grad(log_density))
    assert_allclose(both(1.0)[1], (both(1 + 1e-5)[0] - both(1 - 1e-5)[0]) / 2e-5, rtol=1e-4)


@slow
def test_a_window_inside_a_custom_rule():
    window = jax.custom_jvp(lambda t: where((t > 100) & (t < 100.1), 30.0, 0))
    window.defjvp(lambda primals, tangents: (window(*primals), 0 * tangents[0]))
    found = differentiate(lambda t, y, a: a * window(t), lambda a: (0, [0, 200], a), 1)
    check(found, 3, 3)


@slow
def test_a_second_derivative_across_a_maximum_a_sort_and_a_pooling():
    def field(t, y, _):
        a, b, c = (stack([x, 1]) for x in y)
        pooled = jax.lax.reduce_window(c, -np.inf, jax.lax.max, (2,), (1,), "VALID")
        return stack([jnp.max(a), jnp.sort(b)[1], pooled[0]])

    # Each entry crosses at a time of its own.
    y0, gradient = (
        np.array([0.2, 0.5, 0.7]),
        jax.grad(lambda y0: solve(field, y0, [0.0, 2.0]).ys[-1].sum()),
    )
    found = jax.jit(lambda y0: jax.jvp(gradient, [y0], [np.ones(3)])[1])(y0)
    assert_allclose(found, np.exp(1 + y0), rtol=1e-5)


@slow
def test_an_index_from_each_kind_of_ranking():
    def field(t, y, v):
        top, last = (
            jax.lax.top_k(stack([1 - y[0], 0]), 1)[1][0],
            jnp.argsort(stack([2 - y[0], 0]))[1],
        )
        return stack([v, jnp.array([1.0, 3.0])[stack([top, last])].sum()])

    found = differentiate(field, lambda v: ([0, 0], [0, 1], v), 4, loss=lambda ys: ys[-1, 1])
    check(found, 2.5 + 2, 0.125 + 0.25)


def test_a_tank_that_drains_by_the_root_of_its_level():
    def field(t, y, k):
        return -k * jnp.sqrt(jnp.maximum(y, 0))

    found = differentiate(field, lambda k: (1, [0, 1, 3], k), 1, loss=lambda ys: ys[1:].sum())
    # Near empty, the gradient goes as the root of the state's error.
    check(found, 0.25, -0.5, 3e-4)


@slow
def test_the_sign_of_a_ramp():
    def field(t, y, a):
        return a + jnp.sign(jnp.maximum(y - 1, 0))

    check(differentiate(field, lambda a: (0, [0, 2], a), 1), 3, 3)


@slow
def test_minmod_advection_of_a_square_wave():
    def field(t, u, speed):
        left, right = u - jnp.roll(u, 1), jnp.roll(u, -1) - u
        slope = (jnp.sign(left) + jnp.sign(right)) / 2 * jnp.minimum(abs(left), abs(right))
        face = u + slope / 2
        return -speed * (face - jnp.roll(face, 1))

    wave, weights = 1.0 * (abs(np.arange(16) - 5) < 3), np.sin(np.arange(16) * 0.4)

    def total(speed):
        return solve(field, wave, [0.0, 2.0], speed).ys[-1] @ weights

    # The speed only rescales the time.
    end = solve(field, wave, [0.0, 2.0], 1.0, options=Options(switches=False)).ys[-1]
    assert_allclose(jax.jit(jax.grad(total))(1.0), 2 * field(2, end, 1.0) @ weights, rtol=1e-4)


@slow
def test_a_coin_whose_bias_grows():
    key = jax.random.key(0)

    def field(t, y, a):
        return 1.0 * jax.random.bernoulli(key, a * t)

    drawn = float(jax.random.uniform(key))
    check(differentiate(field, lambda a: (0, [0, 2], a), 0.5), 2 - 2 * drawn, 4 * drawn)


@slow
def test_two_solves_that_meet_on_a_switch():
    def end(s):
        def field(t, y, s):
            return where(t < s, 1, 0) - y

        return solve(field, solve(field, 0.0, [0.0, 1.0], s).ys[-1], [1.0, 2.0], s).ys[-1]

    assert_allclose(jax.jit(jax.grad(end))(1.0), np.exp(-1), rtol=1e-5)


@slow
def test_saves_do_not_use_up_the_steps():
    ts = np.linspace(0, 1, 2000)
    given = {"loss": jnp.mean, "max_steps": 1000}
    found = differentiate(lambda t, y, k: -k * abs(y), lambda k: (1, ts, k), 1, **given)
    check(found, np.mean(np.exp(-ts)), np.mean(-ts * np.exp(-ts)))
