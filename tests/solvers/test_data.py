"""Data for each sample, observers, endless solves, dense output's derivatives and progress."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from adjoint.solvers import Event, Jumps, Options, PerSample, SolveError, solve

from .systems import TOLERANCES, decay

SLOW = pytest.mark.slow


def derivative(fn, gradient, **options):
    return jax.jit((jax.jacfwd if gradient == "forward" else jax.grad)(fn, **options))


def assert_trees_close(found, expected, rtol=1e-6):
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=rtol, atol=rtol / 10), found, expected)


@pytest.mark.parametrize("gradient", ["continuous", pytest.param("forward", marks=SLOW)])
def test_covariates_keys_and_doses_of_each_sample(gradient):
    keys = jax.random.split(jax.random.key(0), 3)
    point = {
        "shared": jnp.array(0.4),
        "weight": jnp.array([0.5, 1.0, 1.5]),
        "times": jnp.array([[0.2, 1.5], [1.1, 0.4], [0.7, 5.0]]),
        "amounts": jnp.arange(1.0, 7).reshape(3, 2),
    }

    def solved(p):
        def field(t, y, args):
            return -(args[0] * args[1]["weight"] + jax.random.uniform(args[1]["key"])) * y

        doses = Jumps(PerSample(p["times"]), lambda t, y, args, i: y + args[0] * args[2][i])
        args = p["shared"], PerSample({"weight": p["weight"], "key": keys}), PerSample(p["amounts"])
        given = {"jumps": doses, "batch": True, "gradient": gradient, **TOLERANCES}
        return jnp.sum(solve(field, jnp.ones(3), [0, 2.0], args, **given).ys[:, -1] ** 2)

    def closed_form(p):
        rates = p["shared"] * p["weight"] + jax.vmap(jax.random.uniform)(keys)
        doses = p["shared"] * p["amounts"] * jnp.exp(rates[:, None] * (p["times"] - 2))
        return jnp.sum((jnp.exp(-2 * rates) + jnp.sum(doses * (p["times"] < 2), axis=1)) ** 2)

    assert_trees_close(derivative(solved, gradient)(point), jax.jit(jax.grad(closed_form))(point))


@SLOW
@pytest.mark.parametrize("gradient", ["continuous", "discrete"])
def test_signals_with_their_own_knots_and_a_sample_that_fails(gradient):
    rng = np.random.default_rng(0)
    knots = np.sort(rng.uniform(0, 1, (3, 20)), axis=1) * np.r_[0, np.ones(19)]
    knots[:, -1], values, gains = 1, rng.normal(size=(3, 20)), rng.normal(size=300)

    def solved(gains, values):
        def field(t, y, args):
            return jnp.mean(args[0]) * jnp.interp(t, *args[1])

        args = gains, PerSample((knots, values))
        sol = solve(field, jnp.zeros(3), [0, 1.0], args, batch=True, gradient=gradient, throw=False)
        return jnp.sum(jnp.where(sol.ok, sol.ys[:, -1], 0))

    def closed_form(gains, values):
        return jnp.mean(gains) * jnp.trapezoid(values[:2], knots[:2]).sum()

    values[2, 5] = np.nan
    found = derivative(solved, gradient, argnums=(0, 1))(gains, values)
    assert_trees_close(found, jax.grad(closed_form, (0, 1))(gains, values))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"args": PerSample(np.ones(3))}, "batch=True"),
        ({"args": PerSample([1.0, 2.0]), "batch": True}, r"shape \(2,\), but y0 has 3"),
        ({"args": 1.0, "jumps": Jumps(np.ones((3, 1))), "batch": True}, "PerSample"),
        ({"args": 1.0, "observe": lambda t, y, k: None}, "result of observe"),
        ({"args": 1.0, "observe": decay, "options": Options(anchors=0)}, "anchors"),
    ],
)
def test_bad_input(given, message):
    with pytest.raises(ValueError, match=message):
        solve(decay, jnp.ones(3), [0, 1.0], **given)


def observe(t, y, k):
    return {"total": k * jnp.sum(y**2) + t**2, "phase": jnp.exp(1j * y[0])}


def observed_loss(seen, final):
    return jnp.sum(seen["total"] * jnp.arange(1, 5)) + jnp.sum(seen["phase"].imag) + final[1]


def observed(p, **given):
    given |= {"observe": observe, "events": Event(lambda t, y, k: y[0] - 0.3), **TOLERANCES}
    sol = solve(decay, p[:2], p[2:6], p[6], **given)
    return observed_loss(sol.ys, sol.state.y)


def observed_exactly(p):
    ys = p[None, :2] * jnp.maximum(jnp.exp(-p[6] * (p[2:6] - p[2])), 0.3 / p[0])[:, None]
    return observed_loss(jax.vmap(observe, (0, 0, None))(p[2:6], ys, p[6]), ys[-1])


POINT = jnp.array([1.0, 2.0, 0.1, 0.5, 1.1, 4.0, 0.7])


@pytest.mark.slow
@pytest.mark.parametrize("gradient", ["continuous", "discrete"])
def test_an_observer_of_a_solve_that_an_event_stops(gradient):
    found = derivative(lambda p: observed(p, gradient=gradient), gradient)(POINT)
    assert_trees_close(found, jax.jit(jax.grad(observed_exactly))(POINT))


@SLOW
def test_a_hessian_through_an_observer():
    assert_trees_close(
        jax.jit(jax.hessian(observed))(POINT), jax.hessian(observed_exactly)(POINT), 1e-5
    )


@SLOW
def test_an_observer_of_a_stiff_batch():
    def loss(k):
        given = {"observe": lambda t, y, k: k * y**2, "batch": True, "method": "stiff"}
        return solve(
            decay, jnp.ones(2), [0, 0.5, 1.0], PerSample(k), **given, **TOLERANCES
        ).ys.sum()

    k = jnp.array([0.5, 2.0])
    expected = jax.grad(lambda k: jnp.sum(k * (1 + jnp.exp(-k) + jnp.exp(-2 * k))))(k)
    assert_trees_close(jax.jit(jax.grad(loss))(k), expected)


def test_an_observer_keeps_no_state_for_a_save():
    def loss(k):
        ts = np.linspace(0, 1, 1000)
        return solve(decay, jnp.ones(10_000), ts, k, observe=lambda t, y, k: y[0]).ys.sum()

    kept = jax.eval_shape(lambda k: jax.tree.leaves(jax.vjp(loss, k)[1]), 1.0)
    assert sum(leaf.size for leaf in kept) < 200 * 10_000


def landing(height, gravity=2.0, **given):
    floor, y0 = Event(lambda t, y, g: y[0]), jnp.stack([height, 0.0])
    return solve(
        lambda t, y, g: jnp.stack([y[1], -g]), y0, [0, np.inf], gravity, events=floor, **given
    )


@pytest.mark.parametrize("gradient", ["continuous", pytest.param("forward", marks=SLOW)])
def test_a_last_time_of_infinity(gradient):
    slope = derivative(lambda h: landing(h, gradient=gradient).event_times[0], gradient)
    for height in 1e-6, 4.0, 1e12:
        assert slope(height) == pytest.approx(0.5 / np.sqrt(height), rel=1e-6)


def test_an_endless_solve_must_be_stopped():
    with pytest.raises(SolveError, match="no event stopped it"):
        landing(1.0, 0.0)
    with pytest.raises(ValueError, match="has an event to stop it"):
        solve(decay, 1.0, [0, np.inf], 1.0)
    with pytest.raises(SolveError, match=r"of \[0, inf\].*no event has stopped it"):
        landing(1.0, 0.0, max_steps=3)


@pytest.mark.slow
def test_an_observer_sees_a_last_time_of_infinity_as_it_is():
    def observed(gravity):
        given = {"observe": lambda t, y, g: jnp.stack([t * y[1], y[1]]), "throw": False}
        return (landing(1.0, gravity, **given).ys[-1],) * 2

    slopes, values = jax.jit(jax.jacrev(observed, has_aux=True))(2.0)
    assert_allclose(values, [-np.inf, -2])
    assert_allclose(slopes, [np.nan, -0.5], rtol=1e-6)


def test_the_state_and_the_times_take_no_mark():
    with pytest.raises(TypeError, match="marks only args, jump times"):
        solve(decay, PerSample(jnp.ones(2)), [0, 1.0], 1.0, batch=True)
    with pytest.raises(TypeError, match="marks only args, jump times"):
        solve(decay, jnp.ones(2), PerSample(jnp.eye(2)), 1.0, batch=True)


@pytest.mark.slow
@pytest.mark.parametrize("gradient", ["continuous", pytest.param("forward", marks=SLOW)])
def test_derivatives_through_dense_output(gradient):
    def solved(p):
        options = Options(dense=64)
        sol = solve(
            decay, p[:2], [p[2], -1.0], p[3], batch=True, gradient=gradient, options=options
        )
        return jnp.sum(sol.evaluate(p[4:]) ** 2 * jnp.arange(1, 4)[None])

    def closed_form(p):
        return jnp.sum(
            (p[:2, None] * jnp.exp(-p[3] * (p[None, 4:] - p[2]))) ** 2 * jnp.arange(1, 4)[None]
        )

    point = jnp.array([1.0, 2.0, 0.9, 0.7, 0.1, 0.6, -0.8])
    assert_trees_close(derivative(solved, gradient)(point), jax.grad(closed_form)(point), 1e-5)


@pytest.mark.slow
def test_progress_of_both_passes(capsys):
    def final(k):
        return solve(
            decay, jnp.ones(2), [0, 9.0], k, batch=True, options=Options(progress=True)
        ).ys.sum()

    assert jax.jit(jax.grad(final))(1.0) == pytest.approx(-18 * np.exp(-9), rel=1e-4)
    jax.effects_barrier()
    shown = capsys.readouterr().err
    assert 20 < shown.count("%") <= 200
    assert shown.index("Forward [" + "#" * 20 + "] 100%\n") < shown.index("Backward")
    assert shown.endswith("100%\n")


def test_dense_output_that_has_left_its_function_refuses_a_derivative():
    def level(k, t, after=lambda y: y):
        solved = jax.jit(lambda k: solve(decay, 1.0, [0, 1.0], k, options=Options(dense=64)))
        return after(solved(k).evaluate(t))

    assert jax.eval_shape(jax.grad(level, 1), 1.0, 0.5).shape == ()
    assert jax.eval_shape(jax.grad(lambda k: level(k, 0.5, jax.lax.stop_gradient)), 1.0).shape == ()
    with pytest.raises(NotImplementedError, match="in the function that calls solve"):
        jax.eval_shape(jax.grad(level), 1.0, 0.5)
