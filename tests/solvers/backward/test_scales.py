"""No threshold may ignore the size of what it guards."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from adjoint.solvers import BackwardProbe, Event, Jumps, Options, Status, solve
from tests.solvers.systems import decay

slow = pytest.mark.slow


def _regrown(y0, depth, **given):
    """Backward, the first entry's costate shrinks by `depth` e-folds and comes back."""

    def field(t, y, depth):
        return (depth / 50 * (10 - t) * (y - 1) * (np.arange(y.size) == 0)).astype(y.dtype)

    ts = jnp.array([0, 20], y0.dtype)
    return solve(field, y0, ts, depth, throw=False, **given).ys[-1].sum()


@pytest.mark.parametrize("size", [1, pytest.param(2, marks=slow)])
def test_a_costate_that_shrinks_and_regrows(size):
    found = jax.jit(jax.grad(_regrown))
    for depth in 10.0, 100.0, -100.0:
        assert_allclose(found(jnp.ones(size), depth), 1, rtol=1e-5)


@slow
def test_a_tangent_that_shrinks_and_regrows():
    found = jax.jacfwd(lambda y0: _regrown(y0, -100.0, gradient="forward"))(jnp.ones(2))
    assert_allclose(found, 1, rtol=1e-5)


@slow
@pytest.mark.parametrize(
    ("dtype", "method", "depth"), [(jnp.float32, None, 100), (jnp.float64, diffrax.Kvaerno5(), 300)]
)
def test_a_costate_that_regrows_from_too_far_down_is_refused(dtype, method, depth):
    @jax.jit
    def gradients(depth):
        def loss(y0, probe):
            return _regrown(y0, depth, method=method, options=Options(probe=probe))

        return jax.grad(loss, (0, 1))(jnp.ones(1, dtype), BackwardProbe())

    assert_allclose(gradients(dtype(20))[0], 1, rtol=1e-2)
    found, report = gradients(dtype(depth))
    assert np.isnan(found).all()
    assert report.status == Status.COSTATE_UNDERFLOW


def test_a_gradient_that_decays_keeps_its_digits_until_it_underflows():
    @jax.jit
    @jax.grad
    def gradient(y0, end):
        return solve(lambda t, y, _: -y, y0, jnp.stack([0, end]), atol=1e-30).ys[-1]

    assert_allclose(gradient(jnp.float32(1), jnp.float32(40)), np.exp(-40), rtol=1e-2)
    assert abs(gradient(jnp.float32(1), jnp.float32(400))) < 1e-25


@pytest.mark.quick
@pytest.mark.parametrize(
    "ts", [[1.7e9, 1.7e9 + 30], [1_700_000_000, 1_700_000_030], [2**40, 2**40 + 30]]
)
def test_times_that_single_precision_cannot_tell_apart_are_refused(ts):
    with jax.enable_x64(False), pytest.raises(ValueError, match="Measure the times from the start"):
        solve(decay, 1.0, ts, 0.1)


def test_late_times_that_are_traced_integers_or_jumps():
    with jax.enable_x64(False):
        final = jax.jit(lambda ts: solve(decay, 1.0, ts, 0.1, throw=False))
        assert final(jnp.array([1_700_000_000, 1_700_000_030])).status == Status.BAD_TIMES
        assert_allclose(final(jnp.array([17, 47])).ys[-1], 0.049787, rtol=1e-3)
        with pytest.raises(ValueError, match="jump times cannot be held in float32"):
            solve(decay, 1.0, [2.0**30, 2.0**30 + 256], 0.1, jumps=Jumps([2.0**30 + 30]))


@slow
def test_the_probe_shows_a_chaotic_solve():
    def lorenz(t, y, rho):
        return jnp.stack(
            [10 * (y[1] - y[0]), y[0] * (rho - y[2]) - y[1], y[0] * y[1] - 8 / 3 * y[2]]
        )

    @jax.jit
    def amplification(rho, end):
        def loss(rho, probe):
            ts, options = jnp.stack([0, end]), Options(probe=probe)
            y0 = jnp.array([-8.0, 8, 27])
            return solve(lorenz, y0, ts, rho, options=options, throw=False).ys[-1, 0]

        return jax.grad(loss, (0, 1))(rho, BackwardProbe())[1].amplification

    # The largest Lyapunov exponent is 0.906 (Sprott, Chaos and Time-Series Analysis).
    assert_allclose(np.log(amplification(28.0, 40.0)), 0.906 * 40, rtol=0.2)
    assert amplification(28.0, 1.0) < 100
    assert amplification(10.0, 40.0) < 100


@slow
def test_solves_that_share_a_probe_give_a_true_status():
    def loss(k, probe, steps):
        given = {"max_steps": steps, "throw": False, "options": Options(probe=probe)}
        return solve(decay, 1.0, [0, 9.0], k, **given).ys[-1]

    def both(k, probe):
        return jax.vmap(loss, (None, None, 0))(k, probe, jnp.array([1, 1000, 1])).sum()

    assert jax.grad(both, (0, 1))(1.0, BackwardProbe())[1].status == Status.MAX_STEPS


def test_a_jump_that_a_stop_came_before_is_made_on_resuming():
    def rest(y0, start, stop, resume=None):
        given = {
            "jumps": Jumps([1.0], lambda t, y, _, i: y + 5),
            "events": Event(lambda t, y, stop: t - stop),
        }
        return solve(
            lambda t, y, _: 0.0,
            y0,
            jnp.array([start, 2.0]),
            stop,
            options=Options(resume=resume),
            **given,
        )

    for stop in 0.5, 1.0, 1.5:
        first = rest(0.0, 0.0, stop)
        assert rest(first.state.y, first.state.t, 9.0, first.state).ys[-1] == 5


@pytest.mark.slow
def test_a_small_loss_does_not_underflow_in_float16():
    def loss(k):
        def field(t, y, k):
            return -1e-3 * k.astype(y.dtype) * y

        return 1e-5 * solve(field, jnp.float32(1), np.float32([0, 1e3]), k).ys[-1]

    assert_allclose(jax.grad(loss)(jnp.float16(0.125)), -1e-5 * np.exp(-0.125), rtol=2e-2)
