"""Each way to fail has its own message, and none gives a plausible number."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from adjoint.solvers import BackwardProbe, Event, Jumps, Options, SolveError, Status, solve
from tests.solvers.systems import decay, oscillator


def troubled(t, y, p):
    """Decays at the rate `p[0]`, blows up by `p[1]`, and leaves its domain at the time `p[2]`."""
    return -p[0] * (y - jnp.cos(t)) + p[1] * y * y + 0 * jnp.sqrt(p[2] - t)


FINE = {"y0": 1.0, "p": [1.0, 0, 99], "ts": [0, 1.0, 10], "rtol": 1e-6, "atol": 1e-6, "steps": 5000}
CASES = {
    Status.MAX_STEPS: ({"steps": 1}, r"forward solve used all 1 steps, at t=.* of \[0, 10\]"),
    Status.STIFF: ({"p": [1e6, 0, 99]}, r"looks stiff.*method=.stiff."),
    Status.BLOW_UP: ({"p": [0.0, 1, 99]}, r"blew up, at t=1 of"),
    Status.STATE_NOT_FINITE: ({"y0": np.nan}, "y0 holds a NaN"),
    Status.PARAMETER_NOT_FINITE: ({"p": [np.nan, 0, 99]}, "a parameter.* holds a NaN"),
    Status.FIELD_NOT_FINITE: ({"p": [1.0, 0, 3]}, "at t=3 of .* the field returns a NaN"),
    Status.BAD_TIMES: ({"ts": [0, 11.0, 10]}, "not sorted"),
    Status.BAD_TOLERANCE: ({"atol": -1e-6}, "atol is -1e-06"),
    Status.TOLERANCE_TOO_SMALL: ({"rtol": 1e-20}, "below the precision"),
}


def run(y0, p, ts, rtol, atol, steps, throw=True):
    return solve(troubled, y0, ts, p, rtol=rtol, atol=atol, max_steps=steps, throw=throw)


def inputs(**changes):
    return {name: jnp.array(value) for name, value in (FINE | changes).items()}


@jax.jit
def quietly(given):
    def loss(y0, p, ts):
        sol = run(**given | {"y0": y0, "p": p, "ts": ts}, throw=False)
        return sol.ys.sum(), sol

    return jax.grad(loss, (0, 1, 2), has_aux=True)(given["y0"], given["p"], given["ts"])


@pytest.mark.parametrize("status", CASES, ids=lambda status: status.name)
def test_a_failure_raises_with_its_cause(status):
    changes, message = CASES[status]
    with pytest.raises((SolveError, ValueError), match=message):
        run(**inputs(**changes))


@pytest.mark.quick
@pytest.mark.parametrize(
    ("status", "changes"),
    [(status, changes) for status, (changes, _) in CASES.items()]
    + [
        (Status.BAD_TIMES, {"ts": [0, np.nan, 10]}),
        (Status.BAD_TOLERANCE, {"rtol": 0.0, "atol": 0.0}),
        (Status.BAD_TOLERANCE, {"rtol": np.nan}),
        (Status.TOLERANCE_TOO_SMALL, {"rtol": 0.0, "atol": 1e-30}),
        (Status.BLOW_UP, {"p": [-100.0, 0, 99]}),
        (Status.BLOW_UP, {"p": [1.0, 9, 99], "y0": 0.0}),
    ],
)
def test_without_throw_a_failure_gives_a_status_and_nan(status, changes):
    gradients, sol = quietly(inputs(**changes))
    assert (sol.status, sol.ok) == (status, False)
    assert all(np.isnan(x).all() for x in (sol.ys, *gradients))


def test_the_sound_case_is_finite():
    gradients, sol = quietly(inputs())
    assert (sol.ok, sol.stats.stiff) == (True, False)
    assert all(np.isfinite(x).all() for x in (sol.ys, *gradients))
    assert quietly(inputs(p=[500.0, 0, 99], rtol=1e-3, atol=1e-3))[1].stats.stiff


@pytest.mark.quick
def test_raising_under_jit_and_vmap_names_the_sample():
    gradient = jax.jit(jax.vmap(jax.grad(lambda k: solve(decay, 1.0, [0, 1.0], k).ys[-1])))
    np.testing.assert_allclose(gradient(jnp.ones(3)), -np.exp(-1), rtol=1e-6)
    with pytest.raises(
        (RuntimeError, ValueError), match=r"forward solve of sample 1 stopped.*parameter"
    ):
        gradient(jnp.array([1.0, jnp.nan, 2.0])).block_until_ready()


@pytest.mark.slow
def test_only_the_backward_solve_runs_out_of_steps():
    def final(y0, probe, throw):
        options = Options(probe=probe)
        sol = solve(oscillator, y0, [0, 20.0], 1.0, max_steps=20, throw=throw, options=options)
        return sol.ys[-1, 0]

    value, (gradient, report) = jax.value_and_grad(final, (0, 1))(
        jnp.zeros(2), BackwardProbe(), False
    )
    assert (value, report.status, report.steps + report.rejected) == (0, Status.MAX_STEPS, 20)
    assert np.isnan(gradient).all()
    with pytest.raises((RuntimeError, ValueError), match="backward solve used all 20 steps"):
        jax.jit(jax.grad(final), static_argnums=2)(jnp.zeros(2), None, True).block_until_ready()


def test_a_step_below_the_resolution_of_time():
    def near_a_pole(t, y, _):
        return 1 / jnp.sqrt((t - 1) ** 2 + 1e-40)

    assert solve(near_a_pole, 1.0, [0, 2.0], throw=False).status == Status.STEP_TOO_SMALL
    with pytest.raises(SolveError, match="below the resolution of time, at t=1 of"):
        solve(near_a_pole, 1.0, [0, 2.0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "good", "bad", "status"),
    [
        ("safety", 0.8, 1.5, Status.BAD_STEP_CONTROL),
        ("fixed_step", 0.002, 1.0, Status.FIXED_STEP_FAILED),
    ],
)
def test_a_traced_step_control_that_cannot_work(name, good, bad, status):
    def final(y0, value):
        options = Options(**{name: value})
        sol = solve(lambda t, y, _: -(y**3), y0, [0, 5.0], options=options, throw=False)
        return sol.ys[-1], sol.status

    both = jax.vmap(jax.value_and_grad(final, has_aux=True), (None, 0))
    (values, statuses), gradients = both(5.0, jnp.array([good, bad, -0.1]))
    np.testing.assert_array_equal(statuses, [Status.OK, status, Status.BAD_STEP_CONTROL])
    np.testing.assert_allclose(values, [5 / 251**0.5, np.nan, np.nan], rtol=1e-4)
    np.testing.assert_allclose(gradients, [251**-1.5, np.nan, np.nan], rtol=1e-4)


def test_a_derivative_that_does_not_exist():
    def final(y0, weight):
        return weight * solve(lambda t, y, _: jnp.sqrt(y), y0, [0, 1.0]).ys[-1]

    with pytest.raises(SolveError, match=r"backward solve stopped.*derivative is a NaN"):
        jax.grad(final)(0.0, 1.0)
    with pytest.raises(SolveError, match="derivative of the loss"):
        jax.grad(final)(1.0, jnp.nan)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"jumps": Jumps([0.5], lambda t, y, k, i: jnp.log(-y))}, "at t=0.5 .* the update"),
        ({"events": Event(lambda t, y, k: 1 + jnp.sqrt(0.5 - t))}, "condition of an event"),
    ],
)
def test_a_nan_from_an_update_or_a_condition(given, message):
    with pytest.raises(SolveError, match=message):
        solve(decay, 1.0, [0, 1.0], 1.0, **given)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ts": [0, 2.0, 1.0, 3.0]}, r"ts\[1\] is 2.0 and ts\[2\] is 1.0"),
        ({"ts": [0, np.nan]}, r"ts\[1\] is nan"),
        ({"ts": [0, np.inf]}, r"ts\[1\] is inf"),
        ({"ts": 1.0}, r"ts is .* of shape \(\)"),
        ({"ts": []}, r"shape \(0,\)"),
        ({"rtol": -1.0}, "rtol is -1.0"),
        ({"y0": jnp.ones(2, jnp.float32), "rtol": 1e-12}, "below the precision.*use float64"),
        ({"y0": jnp.ones(2, jnp.bfloat16)}, "needs float32 or float64"),
        ({"y0": {}}, "holds no numbers"),
        ({"atol": (1e-3, 1e-3)}, "atol is .* does not fit"),
        ({"max_steps": 0}, "max_steps is 0"),
        ({"f": lambda t, y, k: y[:1]}, r"f returned the shape \(1,\), but the state has .*\(2,\)"),
        ({"f": lambda t, y, k: (y, y)}, "f returned the structure"),
        ({"f": lambda t, y, k: 1j * y}, "Make y0 complex"),
        ({"jumps": Jumps([0.5], lambda t, y, k, i: y[0])}, "update of jumps returned the shape"),
        ({"jumps": Jumps([np.nan])}, "jump time is nan"),
        ({"jumps": [0.5]}, "Pass a solvers.Jumps"),
        ({"events": Event(lambda t, y, k: y)}, "Return one real number"),
        ({"events": Event(lambda t, y, k: y[0] > 0)}, "returned bool"),
        ({"batch": True, "y0": 1.0}, "same batch axis"),
        ({"batch": True, "ts": np.zeros((3, 2))}, "each of the 2 samples"),
        ({"gradient": "adjoint"}, "Choose from"),
        ({"method": diffrax.Tsit5}, "instance of a diffrax solver"),
        ({"method": diffrax.Euler()}, "no error estimate"),
        ({"method": diffrax.KenCarp4()}, "several terms"),
        ({"method": diffrax.Tsit5(), "gradient": "discrete"}, "does not combine with a diffrax"),
        ({"method": diffrax.Tsit5(), "options": Options(anchors=0)}, "Keep some anchors"),
        ({"gradient": "discrete", "options": Options(anchors=0)}, "not combine with anchors=0"),
        ({"options": Options(first_step=-1.0)}, "first_step is -1.0"),
        ({"options": Options(shrink=1.0)}, "shrink is 1.0"),
        ({"options": Options(anchors=-1)}, "anchors is -1"),
        ({"options": Options(probe=BackwardProbe((3,)))}, r"BackwardProbe\(\(\)\)"),
    ],
)
def test_bad_input_is_refused_before_any_solve(changes, message):
    given = {"f": decay, "y0": jnp.ones(2), "ts": [0, 1.0], "args": 1.0} | changes
    with pytest.raises((ValueError, TypeError), match=message):
        solve(**given)
