import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from adjoint.solvers import Event, Jumps, Options, SolveError, Status, solve
from tests.solvers.systems import TIGHT, decay, fall

ONE_STEP = Options(first_step=100.0)


def rise(t, y, _):
    return 1.0


def _levels(levels, update=None):
    events = [Event(lambda t, y, levels, i=i: y - levels[i], update) for i in range(2)]
    return solve(rise, 0.0, [0, 2.0, 10.0], jnp.array(levels), events=events, options=ONE_STEP)


@pytest.mark.quick
def test_the_earlier_of_two_events_in_one_step_fires_and_stops():
    sol = _levels([5.1, 5.0])
    assert (sol.ok, sol.stats.steps, sol.stats.events, sol.event_indices[0]) == (True, 1, 1, 1)
    assert_allclose([sol.event_times[0], sol.state.t], 5.0, rtol=1e-14)
    assert_allclose(sol.ys, [0, 2, 5], rtol=1e-14)
    assert_array_equal(sol.reached, [True, True, False])


def test_no_event_fires():
    sol = _levels([11.0, -1.0])
    assert np.isnan(sol.event_times).all()
    assert (sol.event_indices[0], sol.stats.events, sol.reached.all()) == (-1, 0, True)


@pytest.mark.parametrize(
    ("levels", "order"), [([5.1, 5.0], [1, 0]), ([5.0, 5.0], [0, 1]), ([5 + 2e-15, 5.0], [1, 0])]
)
def test_events_at_almost_or_exactly_one_instant_all_fire(levels, order):
    sol = _levels(levels, lambda t, y, _: y)
    assert_array_equal(sol.event_indices[:3], [*order, -1])


def _throw(height, speed, direction=0, options=ONE_STEP):
    event = Event(lambda t, y, g: y[0], direction=direction)
    return solve(fall, jnp.array([height, speed]), [0, 30.0], 9.81, events=event, options=options)


@pytest.mark.slow
@pytest.mark.parametrize("speed", [5.0, 4.43, np.sqrt(2 * 9.81) + 1e-9])
@pytest.mark.parametrize("direction", [0, -1])
def test_two_crossings_in_one_step(speed, direction):
    root = np.sqrt(speed**2 - 2 * 9.81) * (1 if direction else -1)
    assert_allclose(_throw(-1.0, speed, direction).event_times[0], (speed + root) / 9.81, rtol=1e-8)


def test_a_near_miss_is_no_event():
    assert _throw(-1.0, np.sqrt(2 * 9.81) - 1e-6).stats.events == 0


@pytest.mark.parametrize("height", [0.0, -1e-16, 1e-16])
@pytest.mark.parametrize("first_step", [100.0, 1e-6])
def test_leaving_the_floor_is_no_event(height, first_step):
    sol = _throw(height, 5.0, options=Options(first_step=jnp.array(first_step)))
    assert_allclose(sol.event_times[0], 1.01937, atol=1e-5)


def test_a_condition_that_varies_faster_than_the_state():
    event = Event(lambda t, y, _: jnp.sin(20 * t), lambda t, y, _: y + 1)
    sol = solve(lambda t, y, _: 0.0, 0.0, [0, 10.0], events=event, options=ONE_STEP)
    assert sol.ys[-1] == 63
    assert_allclose(sol.event_times[:63], np.pi / 20 * np.arange(1, 64), rtol=1e-12)


def _bounce(p, ts, floor=0.0, direction=0, **options):
    event = Event(
        lambda t, y, p: y[0] - p[3], lambda t, y, p: y.at[1].multiply(-p[1]), direction=direction
    )
    p = jnp.append(p, floor)
    y0 = jnp.stack([p[2] + p[3], 0.0])
    return solve(lambda t, y, p: fall(t, y, p[0]), y0, ts, p, events=event, **options)


BALL = jnp.array([9.81, 0.8, 1.0])


def _after_three_bounces(p, t):
    g, e, height = p
    first = jnp.sqrt(2 * height / g)
    times = first * jnp.stack([1, 1 + 2 * e, 1 + 2 * e + 2 * e * e])
    flight = t - times[-1]
    return jnp.append(times, e**3 * g * first * flight - g * flight**2 / 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gradient", "transform"),
    [("continuous", jax.jacrev), ("discrete", jax.jacrev), ("forward", jax.jacfwd)],
)
def test_bounce_times_and_final_height_are_differentiable(gradient, transform):
    def outputs(x):
        sol = _bounce(x[:3], jnp.stack([0, x[3]]), gradient=gradient)
        return jnp.append(sol.event_times[:3], sol.ys[-1, 0])

    x = jnp.append(BALL, 1.9)
    expected = jax.jacfwd(lambda x: _after_three_bounces(x[:3], x[3]))(x)
    assert_allclose(jax.jit(transform(outputs))(x), expected, atol=1e-10)


@pytest.mark.slow
def test_hessian_through_bounces():
    def loss(outputs):
        return outputs[1] * outputs[-1]

    def solved(p):
        sol = _bounce(p, [0, 1.9], options=Options(max_events=4))
        return loss(jnp.append(sol.event_times[:3], sol.ys[-1, 0]))

    expected = jax.hessian(lambda p: loss(_after_three_bounces(p, 1.9)))(BALL)
    assert_allclose(jax.jit(jax.hessian(solved))(BALL), expected, atol=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("direction", [0, -1])
@pytest.mark.parametrize("floor", [0.0, 1.0, -37.3])
@pytest.mark.parametrize("restitution", [0.1, 0.5, 0.8])
@pytest.mark.optimised
def test_bounces_that_pile_up_stop_and_say_so(restitution, floor, direction):
    rest = np.sqrt(2 / 9.81) * (1 + restitution) / (1 - restitution)
    with pytest.raises(SolveError, match=r"event limit.*max_events=256|max_events=256.*") as error:
        _bounce(BALL.at[1].set(restitution), [0, 10.0], floor, direction)
    assert f"t={rest:.4f}"[:6] in str(error.value)


def test_the_event_limit_is_exact():
    for t, status in (1.9, Status.OK), (2.3, Status.MAX_EVENTS):
        sol = _bounce(BALL, [0, t], options=Options(max_events=3), throw=False)
        assert (sol.status, sol.stats.events) == (status, 3)


@pytest.mark.slow
def test_an_event_on_time_itself_is_a_jump():
    def update(t, y, p, i=None):
        return y * p[2] + t

    def saved(p, as_event):
        event, jumps = Event(lambda t, y, p: t - p[1], update), Jumps([p[1]], update)
        given = {"events": [event]} if as_event else {"jumps": jumps}
        ys = solve(lambda t, y, p: -p[0] * y, 1.0, [0.25, 1.0, 2.0], p, **given, **TIGHT).ys
        return ys, ys

    for time in 0.7, 1.0, 2.0:
        p = jnp.array([0.6, time, 1.5])
        event, jump = (jax.jacrev(saved, has_aux=True)(p, flag) for flag in (True, False))
        assert_allclose(event[1], jump[1], rtol=1e-9)
        assert_allclose(event[0], jump[0], rtol=1e-8, atol=1e-12)


def test_at_one_instant_the_event_comes_first_then_the_jumps_then_the_save():
    event = Event(lambda t, y, _: t - 1, lambda t, y, _: 10 * y + 1)
    jumps = Jumps([1.0, 1.0], lambda t, y, _, i: 10 * y + 2 + i)
    sol = solve(lambda t, y, _: 0.0, 0.0, [0, 1.0, 2.0], events=event, jumps=jumps)
    assert_array_equal(sol.ys, [0, 123, 123])


@pytest.mark.slow
@pytest.mark.parametrize("sign", [1.0, -1.0])
def test_gradient_of_a_stop_in_either_direction_of_time(sign):
    def outputs(p):
        event = Event(lambda t, y, p: y - p[1], direction=-1)
        ts = jnp.array([0, 0.1, 5, 6]) * sign
        sol = solve(lambda t, y, p: decay(t, y, p[0]), p[2], ts, p, events=event, **TIGHT)
        return jnp.append(sol.ys, sol.state.t)

    def expected(p):
        k, level, y0 = p
        return jnp.stack([y0, y0 * jnp.exp(-0.1 * sign * k), level, level, jnp.log(y0 / level) / k])

    p = jnp.array([sign * 1.3, 0.5, 2.0])
    assert_allclose(jax.jacrev(outputs)(p), jax.jacrev(expected)(p), atol=1e-8)
    # An event that did not fire has no time, and no derivative.
    assert np.isnan(jax.grad(lambda k: _levels([k, 12.0]).event_times[0])(11.0))


@pytest.mark.slow
def test_a_field_that_switches_at_the_event():
    def final(p):
        event = Event(lambda t, y, p: y - 1, lambda t, y, p: y)
        field = lambda t, y, p: jnp.where(y < 1, p[0], p[1])  # noqa: E731
        return solve(field, 0.0, [0, 2.0], p, events=event).ys[-1]

    p = jnp.array([2.0, 0.5])
    assert_allclose(jax.grad(final)(p), jax.grad(lambda p: p[1] * (2 - 1 / p[0]))(p), rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "given", [{"method": diffrax.Tsit5()}, {"options": Options(anchors=0)}], ids=["Tsit5", "bare"]
)
def test_an_event_with_another_method_or_no_anchors(given):
    """A decay from 1 is doubled as it reaches 0.4, once, and tripled at a later time."""

    def loss(k):
        event = Event(lambda t, y, k: y - 0.4, lambda t, y, k: 2 * y)
        jumps = Jumps([0.9], lambda t, y, k, i: 3 * y)
        sol = solve(decay, 1.0, [0, 1.0], k, events=event, jumps=jumps, **TIGHT, **given)
        return sol.ys[-1] + sol.event_times[0]

    expected = jax.grad(lambda k: 6 * jnp.exp(-k) - jnp.log(0.4) / k)(1.3)
    assert_allclose(jax.jit(jax.grad(loss))(1.3), expected, rtol=1e-7)


def test_a_resumed_solve_fires_the_event_that_a_stop_came_before():
    def at_one(t, y, _):
        return t - 1

    events = [Event(at_one), Event(at_one, lambda t, y, _: y + 5)]
    first = solve(decay, 0.0, [0, 2.0], 0.0, events=events).state
    options = Options(resume=first)
    second = solve(decay, first.y, [first.t, 2.0], 0.0, events=events, options=options)
    assert (first.y, second.ys[-1], second.state.t) == (0, 5, 2)
