"""Step controls, tolerances, dense output, resuming and other methods."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from adjoint.solvers import BackwardProbe, Jumps, Options, SolveError, Status, solve
from tests.solvers.systems import TIGHT, decay, oscillator

Y0 = jnp.array([1.0, 0.0])


def work(**controls):
    defaults = {"first_step": 0.1, "max_step": np.inf, "safety": 0.9, "growth": 10.0, "shrink": 0.2}
    options = Options(**{name: jnp.array(x) for name, x in (defaults | controls).items()})
    sol = solve(oscillator, Y0, [0, 10.0], 1.0, options=options)
    assert_allclose(sol.ys[-1, 0], np.cos(10), atol=1e-5)
    assert sol.stats.evaluations == 1 + 6 * (sol.stats.steps + sol.stats.rejected)
    return sol.stats


def test_each_step_control_has_its_effect():
    usual = work()
    assert work(first_step=0.01, max_step=0.01).steps == 1000
    assert work(safety=0.45).steps > 1.8 * usual.steps
    assert work(first_step=1e-9, growth=2.0).steps > usual.steps + 20
    assert work(first_step=10.0, shrink=0.9).rejected > work(first_step=10.0).rejected + 20


def test_fixed_steps_converge_at_fifth_order_with_their_gradient():
    def errors(step):
        def final(k):
            sol = solve(decay, 1.0, [0, 2.0], k, options=Options(fixed_step=jnp.array(step)))
            return sol.ys[-1], sol.stats.steps

        (value, steps), gradient = jax.value_and_grad(final, has_aux=True)(1.0)
        assert steps == round(2 / step)
        return np.abs([value - np.exp(-2), gradient + 2 * np.exp(-2)])

    assert_allclose(np.log2(errors(0.1) / errors(0.05)), 5, atol=0.5)


@pytest.mark.quick
def test_tolerances_for_each_leaf():
    def relative_error(atol):
        y0 = {"large": 1.0, "tiny": 1e-12 * Y0}
        field = lambda t, y, _: {"large": -y["large"], "tiny": oscillator(t, y["tiny"], 9.0)}  # noqa: E731
        sol = solve(field, y0, [0, 2.0], atol={"large": 1e-9, "tiny": atol})
        return abs(sol.ys["tiny"][-1, 0] / 1e-12 - np.cos(18))

    assert relative_error(1e-21) < 1e-5 < 1e-3 < relative_error(1e-9)


def _forced_gradient(throw=True, **options):
    def final(u, probe):
        field = lambda t, y, u: u * jnp.sin(50 * t) - y  # noqa: E731
        return solve(
            field, 0.0, [0, 10.0], u, throw=throw, options=Options(probe=probe, **options)
        ).ys[-1]

    gradient, report = jax.grad(final, (0, 1))(0.0, BackwardProbe())
    expected = (np.sin(500) - 50 * np.cos(500) + 50 * np.exp(-10)) / 2501
    return abs(gradient / expected - 1), report


def test_the_backward_solve_has_its_own_tolerances_and_limit():
    tight_error, tight = _forced_gradient(backward_rtol=1e-9, backward_max_steps=10_000)
    loose_error, loose = _forced_gradient(backward_rtol=1e-5, backward_max_steps=10_000)
    assert tight_error < 1e-8 < loose_error < 1e-3
    assert tight.steps > 3 * loose.steps
    assert tight.evaluations == 7 * (tight.steps + tight.rejected)
    with pytest.raises(SolveError, match=r"backward solve used all 5 steps.*backward_max_steps"):
        _forced_gradient(backward_rtol=1e-9, backward_max_steps=5)


@pytest.mark.quick
def test_the_seminorm_skips_the_integral():
    error, report = _forced_gradient(seminorm=True)
    assert report.steps < 150
    assert error > 1e-3


@pytest.mark.slow
def test_the_backward_solve_has_its_own_method():
    error, report = _forced_gradient(backward_method=diffrax.Bosh3())
    assert error < 1e-6
    assert report.evaluations == (7 + 4) * (report.steps + report.rejected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "options", "bound"),
    [
        (diffrax.Dopri8(), {}, 1e-6),
        (diffrax.ImplicitEuler(), {"fixed_step": 1e-3}, 3e-3),
    ],
    ids=["Dopri8", "ImplicitEuler"],
)
def test_other_methods_backward_in_time(method, options, bound):
    def total(k):
        ts = jnp.array([1.0, 0.3, 0.0])
        return solve(decay, 1.0, ts, k, method=method, options=Options(**options)).ys.sum()

    expected = 1 + np.exp(0.7) + np.e, 0.7 * np.exp(0.7) + np.e
    assert_allclose(jax.jit(jax.value_and_grad(total))(1.0), expected, rtol=bound)


def _dense(k, steps=True):
    jumps = Jumps([1.0], lambda t, y, k, i: 2 * y)
    options = Options(dense=steps)
    return solve(decay, 1.0, [0, 2.0], k, jumps=jumps, options=options, throw=False, **TIGHT)


@pytest.mark.slow
def test_dense_output():
    sol, t = _dense(0.7), jnp.linspace(0, 2, 41)
    expected = jnp.exp(-0.7 * t) * jnp.where(t >= 1, 2, 1)
    assert_allclose(sol.evaluate(t), expected, rtol=1e-9)
    assert_allclose(jax.vmap(jax.grad(sol.evaluate))(t), -0.7 * expected, rtol=1e-6)
    assert np.isnan(sol.evaluate(jnp.array([-0.1, 2.1]))).all()
    full = _dense(0.7, steps=3)
    assert full.status == Status.DENSE_FULL
    assert np.isnan(full.evaluate(0.01))


@pytest.mark.slow
def test_the_slope_of_dense_output_has_a_derivative():
    def slope(k):
        sol = solve(decay, 1.0, [0, 2.0], k, options=Options(dense=64))
        return jax.jvp(sol.evaluate, (1.3,), (1.0,))[1]

    assert_allclose(jax.jit(jax.grad(slope))(0.7), (0.91 - 1) * np.exp(-0.91), rtol=1e-5)


@pytest.mark.slow
def test_dense_output_of_a_batch_in_decreasing_time():
    y0, t = jnp.array([1.0, 2.0]), jnp.array([3.0, 2.2, 1.0])
    sol = solve(decay, y0, [3, 1.0], 0.5, batch=True, options=Options(dense=64))
    assert_allclose(sol.evaluate(t), y0[:, None] * np.exp(-0.5 * (t - 3))[None], rtol=1e-6)


@pytest.mark.slow
def test_resuming_keeps_the_step_size_and_sees_a_new_state_and_args():
    def final(p):
        first = solve(decay, 1.0, [0, 1.0], p[0])
        state, options = first.state, Options(resume=first.state, dense=32)
        second = solve(decay, state.y * p[2], [state.t, 2.0], p[1], options=options)
        return second.ys[-1], (
            state.step,
            second._dense.steps.rows.end[0] - second._dense.steps.rows.start[0],
        )

    p = jnp.array([1.0, 0.5, 3.0])
    found, (kept, first_taken) = jax.jit(jax.grad(final, has_aux=True))(p)
    assert_allclose(found, jax.grad(lambda p: p[2] * jnp.exp(-p[0] - p[1]))(p), rtol=1e-6)
    assert_allclose(first_taken, kept, rtol=1e-12)
