"""Fields with switches that nobody declared, against closed forms."""

import functools

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from adjoint import circuits as qc
from adjoint.solvers import BackwardProbe, Event, Jumps, Options, SolveError, Status, solve

where, exp, slow = jnp.where, jnp.exp, pytest.mark.slow
OTHERS = [pytest.param(name, marks=slow) for name in ("discrete", "forward")]
GRADIENTS = ["continuous", *OTHERS]


def jacobian(fn, gradient):
    transform = jax.jacfwd if gradient == "forward" else jax.jacrev
    given = {"gradient": gradient, "throw": False}
    return jax.jit(transform(lambda x: (fn(x, **given),) * 2, has_aux=True))


def check(fn, exact, x, gradient, rtol=1e-5):
    found, value = jacobian(fn, gradient)(jnp.asarray(x))
    assert_allclose(value, exact(jnp.asarray(x)), rtol=rtol, atol=1e-9)
    assert_allclose(found, jax.jacfwd(exact)(jnp.asarray(x)), rtol=rtol, atol=1e-8)
    return found


def in_time(p, **given):
    """Independent entries, each with a switch of its own kind."""

    def field(t, y, p):
        return jnp.stack(
            [
                where(t < p[0], 1, 0) - y[0],
                where((t > p[1]) & (t < p[1] + p[2]), 30, 0),
                where(t % p[3] < p[4], 1, 0),
                jnp.maximum(t - p[5], 0),
                jax.lax.cond(t <= p[6], lambda: where(t > p[6] / 2, 2.0, 0), lambda: 5.0),
                # One infusion ends as the next begins.
                (t < p[7]) + 3 * (t >= p[8]),
            ]
        )

    return solve(field, jnp.zeros(6), jnp.stack([0, p[9]]), p, **given).ys[-1]


def exactly_in_time(p):
    end = p[9]
    return jnp.stack(
        [
            (exp(p[0]) - 1) * exp(-end),
            30 * p[2],
            6 * p[4] + end - 6 * p[3],
            (end - p[5]) ** 2 / 2,
            p[6] + 5 * (end - p[6]),
            p[7] + 3 * (end - p[8]),
        ]
    )


TIMES = [1.0, 1.3, 1e-9, 0.32, 0.1, 0.7, 1.1, 0.9, 0.9, 2.0]


@pytest.mark.parametrize("gradient", [pytest.param("continuous", marks=pytest.mark.quick), *OTHERS])
def test_switches_in_time(gradient):
    assert_allclose(check(in_time, exactly_in_time, TIMES, gradient)[0, 0], 0.367879, atol=1e-6)


@slow
@pytest.mark.parametrize(
    "given",
    [{"options": Options(anchors=0)}, {"options": Options(anchors=3)}, {"method": diffrax.Tsit5()}],
    ids=["bare", "replayed", "Tsit5"],
)
def test_switches_in_time_by_each_backward_route(given):
    check(functools.partial(in_time, **given), exactly_in_time, TIMES, "continuous")


@slow
def test_narrow_windows_however_they_are_written():
    def field(t, y, _):
        inside = [
            (t > 100) & (t < 100.1),
            abs(t - 70) < 0.05,
            exp(-(((t - 30) / 0.05) ** 2)) > np.exp(-1),
            (t - 150) * (t - 150.1) < 0,
            jnp.cos(np.pi * (t - 50) / 100) > np.cos(np.pi / 2000),
        ]
        return where(jnp.stack(inside), 30, 0)

    for ts, sign in ([0, 200.0], 1), ([200.0, 0], -1):
        assert_allclose(solve(field, jnp.zeros(5), ts).ys[-1], 3 * sign, rtol=1e-6)


def _hat_integrals(knots, end):
    """Of each hat function times exp(-0.1 (end - t))."""
    weight, width = exp(-0.1 * (end - knots)), jnp.diff(knots)
    mean = jnp.diff(weight) / (0.1 * width)
    return (jnp.pad(mean - weight[:-1], (0, 1)) + jnp.pad(weight[1:] - mean, (1, 0))) / 0.1


@pytest.mark.slow
@pytest.mark.parametrize("gradient", ["continuous", "forward"])
def test_a_table_of_measured_inputs(gradient):
    def final(x, **given):
        def field(t, y, x):
            return jnp.interp(t, x[0], 2 * x[1]) / 2 - 0.1 * y

        return solve(field, 0.0, [0, 10.0], x, **given).ys[-1]

    knots, found = np.linspace(0, 10, 200), jacobian(final, gradient)
    for inputs in np.ones(200), np.random.default_rng(0).normal(size=200):
        x = jnp.stack([knots, inputs])
        exact = jax.grad(lambda x: _hat_integrals(x[0], 10) @ x[1])(x)
        assert_allclose(found(x)[0][1, 90], 0.0290581, atol=1e-7)
        assert_allclose(found(x)[0][:, 1:-1], exact[:, 1:-1], rtol=1e-5, atol=1e-8)


@slow
def test_ten_thousand_knots_take_a_step_each():
    knots = np.linspace(0, 10, 10_000)

    def final(u, probe):
        def field(t, y, u):
            return jnp.interp(t, knots, u) - 0.1 * y

        return solve(field, 0.0, [0, 10.0], u, options=Options(probe=probe)).ys[-1]

    inputs = np.random.default_rng(0).normal(size=len(knots))
    found, report = jax.jit(jax.grad(final, (0, 1)))(inputs, BackwardProbe())
    assert_allclose(found, _hat_integrals(knots, 10), rtol=1e-5)
    assert report.steps < 1.2 * len(knots)


def in_state(p, **given):
    def field(t, y, p):
        return jnp.stack(
            [
                where(y[0] < 1, 1, 3),
                y[2],
                -jnp.sign(y[1]),
                where(y[3] > 0, -p[2], 0),
                # With only one of these two flipped, the state would stand still.
                (y[4] < p[3]) * 1.0 + (y[4] / 3 >= p[3] / 3) * 2.0,
                # This branch has no values beyond its threshold.
                where(y[5] > 0, -1 - 0 * jnp.sqrt(jax.lax.stop_gradient(y[5])), -2),
            ]
        )

    y0 = jnp.stack([p[0], p[1], 0, 1.1, 0, p[4]])
    return solve(field, y0, [0, 2.0], p, **given).ys[-1]


def exactly_in_state(p):
    crossing = jnp.sqrt(2 * p[1])
    late = 2 - crossing
    return jnp.stack(
        [4 + 3 * p[0], late**2 / 2 - crossing * late, late - crossing, 0, 4 - p[3], 2 * p[4] - 4]
    )


STATES = [0.0, 0.5, 1.0, 0.7, 0.3]


def _defined_beyond(p, **given):
    return in_state(p.at[4].set(5), **given)[:5]


@pytest.mark.parametrize("gradient", GRADIENTS)
def test_switches_in_the_state(gradient):
    found = check(_defined_beyond, lambda p: exactly_in_state(p)[:5], STATES, gradient)
    assert_allclose([found[0, 0], found[1, 1], found[3, 2]], [3, -1, 0], atol=1e-6)


@slow
def test_a_branch_that_is_undefined_beyond_its_threshold_still_has_a_value():
    assert_allclose(in_state(jnp.array(STATES)), exactly_in_state(STATES), atol=1e-6)


def relay(x, end=2.0, **given):
    def field(t, y, _):
        return jnp.stack([y[1], -jnp.sign(y[0])])

    return solve(field, jnp.stack([x, 0 * x], -1), [0, end], **given).ys[..., -1, 0]


def exact_relay(x, end=2.0):
    half_periods = jnp.round(end / (2 * jnp.sqrt(2 * x)))
    late = end - half_periods * 2 * jnp.sqrt(2 * x)
    return (1 - 2 * (half_periods % 2)) * (x - late**2 / 2)


@slow
@pytest.mark.parametrize("gradient", ["continuous", "discrete"])
def test_more_crossings_than_any_record_holds(gradient):
    given = {"end": 2001.3, "options": Options(anchors=16, max_events=1)}
    check(
        functools.partial(relay, **given), functools.partial(exact_relay, end=2001.3), 0.5, gradient
    )


@slow
@pytest.mark.parametrize("gradient", ["continuous", "discrete"])
def test_a_batch_with_a_table_and_a_threshold(gradient):
    knots, starts = np.linspace(0, 4, 129), jnp.array([0.1, 0.5, -9.0])

    def final(p, **given):
        def field(t, y, p):
            rates = jnp.full(128, p[0])
            return rates[jnp.searchsorted(knots, t, side="right") - 1] * where(y < p[1], 1, p[2])

        ts = jnp.array([[0, 2.0], [0.3, 3.1], [1, 1.5]])
        return solve(field, starts, ts, p, batch=True, **given).ys[:, -1]

    def exact(p):
        free = starts + p[0] * jnp.array([2, 2.8, 0.5])
        return where(free < p[1], free, p[1] + (free - p[1]) * p[2])

    check(final, exact, [1.5, 1.0, 3.0], gradient)


@slow
@pytest.mark.parametrize("outer", [jax.jacrev, jax.jacfwd])
def test_second_derivatives_across_switches_and_kinks(outer):
    def final(p):
        def field(t, y, p):
            return jnp.stack(
                [where(t < p[0], p[1], 0) - y[0], where(y[1] < p[2], y[1], 3), jnp.maximum(y[2], 1)]
            )

        gradient = "forward" if outer is jax.jacfwd else "continuous"
        return solve(field, jnp.stack([0, p[3], p[4]]), [0, 2.0], p, gradient=gradient).ys[-1].sum()

    def exact(p):
        lag = p[1] * (exp(p[0]) - 1) * exp(-2)
        return lag + p[2] + 3 * (2 - jnp.log(p[2] / p[3])) + exp(1 + p[4])

    p = jnp.array([0.7, 1.2, 1.5, 0.6, 0.2])
    assert_allclose(
        jax.jit(jax.jacfwd(outer(final)))(p), jax.hessian(exact)(p), rtol=1e-5, atol=1e-6
    )


def test_second_derivatives_of_a_large_network_are_refused():
    def final(w):
        return solve(lambda t, y, w: jax.nn.relu(w * y), jnp.ones(300), [0, 1.0], w).ys.sum()

    with pytest.raises(ValueError, match=r"300 kinks.*smooth activation"):
        jax.jit(jax.hessian(final)).lower(1.0)


def friction(force, **given):
    return solve(
        lambda t, v, a: a[0] - jnp.sign(v), force[1], [0, 2.0], force, rtol=1e-3, atol=1e-3, **given
    )


@pytest.mark.slow
@pytest.mark.parametrize("gradient", ["continuous", "forward"])
def test_sliding_has_a_value_and_no_gradient(gradient):
    found = jacobian(lambda x, **given: friction(x, **given).ys[-1], gradient)
    for sticking in [0.5, 0.3], [0.0, 0.0]:
        derivative, value = found(jnp.array(sticking))
        assert abs(value) < 0.02
        assert np.isnan(derivative).all()
    # Pushed hard enough, it turns round and slips on.
    assert_allclose(found(jnp.array([2.0, -0.6]))[0], [1.8 + 0.2 / 3, 1 / 3], rtol=1e-3)


@slow
def test_each_refusal_names_its_cause():
    with pytest.raises(SolveError, match=r"at t=0.6 of .* stays on a switch.*tanh"):
        jax.grad(lambda x: friction(x).ys[-1])(jnp.array([0.5, 0.3]))

    def staircase(rate):
        return solve(
            lambda t, y, k: jnp.floor(k * t) / k, 0.0, [0, 1.0], rate, rtol=1e-3, max_steps=50
        ).ys[-1]

    assert_allclose(staircase(1e6), 0.5, rtol=1e-3)
    with pytest.raises(SolveError, match="switched more than max_steps times"):
        jax.grad(staircase)(1e6)

    def hidden(t, y, _):
        return jax.lax.while_loop(lambda c: c[0] < 1, lambda c: (1, jnp.sign(c[1])), (0, y))[1]

    with pytest.raises(SolveError, match="inside a while_loop"):
        jax.jvp(lambda y: solve(hidden, y, [0, 1.0], gradient="forward").ys, (1.0,), (1.0,))


@slow
def test_switches_can_be_left_alone():
    def final(s):
        options = Options(switches=False)
        return solve(lambda t, y, s: (t < s) - y, 0.0, [0, 2.0], s, options=options).ys[-1]

    assert jax.grad(final)(1.0) == 0


def _unchanged(t, y, _):
    return y


@pytest.mark.slow
@pytest.mark.parametrize("gradient", GRADIENTS)
@pytest.mark.optimised
def test_an_event_on_the_threshold_of_a_switch(gradient):
    def final(p, **given):
        def field(t, y, p):
            return where(jnp.stack([y[0] <= 1, y[1] < 1, t <= p[2]]), 1, 3)

        conditions = lambda t, y, p: y[0] - 1, lambda t, y, p: y[1] - 1, lambda t, y, p: t - p[2]
        events = [Event(condition, _unchanged) for condition in conditions]
        return solve(field, p.at[2].set(0), [0, 2.0], p, events=events, **given).ys[-1]

    found = jacobian(final, gradient)
    for start in np.random.default_rng(0).uniform(0, 1, (200, 3)):
        assert_allclose(found(start)[0], np.diag([3, 3, -2]), atol=1e-6)


@slow
@pytest.mark.parametrize("gradient", ["continuous", "forward"])
def test_a_save_and_a_jump_at_the_time_of_a_switch(gradient):
    def saved(p, **given):
        def field(t, y, p):
            return where(t <= p[0], 1, 3) + where(y > 5, 10, 0)

        jumps = Jumps(p[1:], lambda t, y, p, i: y + 6)
        return solve(field, 0.0, jnp.stack([0, p[0], 2]), p, jumps=jumps, **given).ys[1:]

    def exact(p):
        return jnp.stack([p[0], p[0] + 3 * (2 - p[0]) + 6 + 10 * (2 - p[1])])

    check(saved, exact, [0.7, 1.3], gradient)


@slow
@pytest.mark.parametrize("wave", [False, True])
def test_a_pulse_whose_coefficient_switches(wave):
    def coefficient(t, s):
        return where(
            jnp.sin(np.pi * t / (2 * s)) * jnp.cos(np.pi * t / (2 * s)) > 0 if wave else t < s,
            1,
            0.2,
        )

    def expectation(s):
        pulse = qc.Evolve([(coefficient, qc.PauliSum([1.0], ["X0"]))], 0.0, 0.9 if wave else 1.0, s)
        return qc.expval(qc.Circuit(1, [pulse]), qc.PauliSum([1.0], ["Z0"]))

    expected = -1.6 * np.sin(1.16) if wave else -1.491263
    assert_allclose(jax.jit(jax.grad(expectation))(0.5), expected, atol=2e-6)


def _grazing(amplitude, condition, **given):
    def field(t, y, _):
        return jnp.stack([y[1], -y[0]])

    event = Event(lambda t, y, _: condition(y[0] - 1))
    return solve(field, jnp.stack([0, amplitude]), [0, 3.0], events=event, **given).event_times[0]


@slow
@pytest.mark.parametrize("gradient", ["continuous", "forward"])
def test_an_event_that_grazes_is_solved_more_tightly(gradient):
    found = jacobian(functools.partial(_grazing, condition=lambda x: x), gradient)
    for excess in 1e-1, 1e-3, 1e-5, 1e-7:
        amplitude = 1 + excess
        assert_allclose(
            found(amplitude)[0], -1 / (amplitude * np.sqrt(amplitude**2 - 1)), rtol=1e-5
        )


@slow
@pytest.mark.parametrize("condition", [jnp.sign, lambda x: where(x > 0, x + 1, x - 1)])
def test_a_condition_that_jumps_across_zero_has_a_time_and_no_gradient(condition):
    def time(amplitude, probe):
        return _grazing(amplitude, condition, throw=False, options=Options(probe=probe))

    value, (found, report) = jax.jit(jax.value_and_grad(time, (0, 1)))(2.0, BackwardProbe())
    assert_allclose(value, np.pi / 6, rtol=1e-6)
    assert np.isnan(found)
    assert report.status == Status.GRAZING
