import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from adjoint.solvers import BackwardProbe, Options, SolveError, Status, solve
from tests.solvers.systems import TOLERANCES, concentration, oral_dose, oscillator


def dose_gradient(k, anchors, **given):
    def final(k, probe):
        options = Options(anchors=anchors, probe=probe)
        y0 = jnp.array([100.0, 0.0])
        sol = solve(oral_dose, y0, [0, 24.0], k, options=options, **TOLERANCES, **given)
        return sol.ys[-1, 1], sol.stats

    return jax.grad(final, (0, 1), has_aux=True)(k, BackwardProbe())


@pytest.mark.slow
@pytest.mark.parametrize("anchors", [1, 4])
def test_few_anchors_cost_time_and_no_accuracy(anchors):
    (found, report), stats = dose_gradient(2.0, anchors)
    assert_allclose(found, -0.251296, atol=1e-6)
    assert report.replayed >= stats.steps - anchors
    assert report.status == Status.OK
    assert 0 < report.drift <= 30


@pytest.mark.slow
def test_replay_grows_slowly_with_the_number_of_steps():
    (_, short), stats = dose_gradient(0.01, 32)
    assert (stats.steps <= 32, short.replayed) == (True, 0)
    (found, long), stats = dose_gradient(2000.0, 32)
    assert stats.steps > 10_000
    assert long.replayed < 4 * stats.steps
    assert_allclose(found, jax.grad(concentration)(2000.0), atol=1e-9)


def test_with_no_anchors_drift_is_a_failure():
    with pytest.raises(SolveError, match=r"backward solve drifted.*anchors"):
        dose_gradient(2.0, 0)
    (found, report), _ = dose_gradient(0.12, 0)
    assert_allclose(found, jax.grad(concentration)(0.12), rtol=1e-6)
    assert (report.replayed, report.drift > 0) == (0, True)


@pytest.mark.slow
def test_with_no_anchors_a_long_oscillation_is_right():
    def final(w):
        options = Options(anchors=0)
        return solve(oscillator, jnp.array([1.0, 0]), [0, 300.0], w, options=options).ys[-1, 0]

    assert_allclose(jax.grad(final)(2.0), -300 * np.sin(600), atol=300 * 1e-4)


@pytest.mark.parametrize("anchors", [0, 8])
def test_storage_depends_on_the_anchors_and_not_on_the_step_limit(anchors):
    def final(k):
        options = Options(anchors=anchors)
        return solve(lambda t, y, k: -k * y, y0, [0, 1.0], k, max_steps=10**8, options=options).ys

    y0 = jnp.ones(1000)
    kept = jax.eval_shape(lambda k: jax.tree.leaves(jax.vjp(final, k)[1]), 1.0)
    assert sum(leaf.size for leaf in kept) / y0.size < 9 + 9 * (anchors + (anchors > 0))


def test_a_state_that_overflows_backward_is_reported_as_drift():
    with pytest.raises(SolveError, match="drifted"):
        dose_gradient(100.0, 0)


@pytest.mark.slow
@pytest.mark.usefixtures("on_xla")
def test_a_step_limit_within_the_anchors_compiles_no_replay():
    def slope(max_steps):
        def final(k):
            given = {"options": Options(anchors=60), **TOLERANCES}
            y0 = jnp.array([100.0, 0.0])
            sol = solve(oral_dose, y0, [0, 24.0], k, max_steps=max_steps, throw=False, **given)
            return sol.ys[-1, 1]

        return jax.jit(jax.grad(final))

    capped = slope(60)
    loops = [fn.lower(0.12).as_text().count("stablehlo.while") for fn in (capped, slope(61))]
    assert loops[0] < loops[1]
    assert_allclose(capped(0.12), jax.grad(concentration)(0.12), rtol=1e-6)
    assert np.isnan(capped(200.0))
