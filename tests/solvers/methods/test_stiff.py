"""The Rosenbrock method, dense and sparse, against closed forms and matrix exponentials."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax.scipy.linalg import expm
from numpy.testing import assert_allclose

from adjoint.solvers import Event, Jumps, Options, SolveError, solve
from adjoint.solvers._algebra.linear import factor_dense

TIGHT = {"rtol": 1e-8, "atol": 1e-12, "method": "stiff"}


def test_small_systems_are_pivoted():
    matrix, b = np.random.default_rng(0).normal(size=(5, 5)) * (1 - np.eye(5)), np.arange(5.0)
    found = jax.jit(lambda matrix: [solve(b) for solve in factor_dense(matrix)])(matrix)
    assert_allclose(found, [np.linalg.solve(matrix, b), np.linalg.solve(matrix.T, b)], rtol=1e-11)


@pytest.mark.parametrize(
    "gradient",
    ["continuous", *(pytest.param(x, marks=pytest.mark.slow) for x in ("discrete", "forward"))],
)
def test_saves_inside_the_long_steps_of_a_slaved_state(gradient):
    """Prothero and Robinson's problem, whose solution is sin(w t)."""
    ts = jnp.linspace(0, 6, 25)

    def loss(w):
        def field(t, y, w):
            return -1e7 * (y - jnp.sin(w * t)) + w * jnp.cos(w * t)

        sol = solve(field, 0.0, ts, w, gradient=gradient, **TIGHT)
        return jnp.sum(sol.ys[-3:]), sol

    slope, sol = jax.jit((jax.jacfwd if gradient == "forward" else jax.grad)(loss, has_aux=True))(
        1.3
    )
    assert sol.stats.steps < 400
    assert_allclose(sol.ys, np.sin(1.3 * ts), atol=1e-7)
    assert_allclose(slope, np.sum((ts * np.cos(1.3 * ts))[-3:]), rtol=1e-6)


@pytest.mark.quick
def test_it_is_of_the_fifth_order():
    @jax.jit
    def error(h):
        given = {"method": "stiff", "options": Options(fixed_step=h)}
        return solve(lambda t, y, _: -t * y**2, 1.0, [0, 2.0], **given).ys[-1] - 1 / 3

    assert np.log2(error(1 / 8) / error(1 / 16)) == pytest.approx(5, abs=0.5)


@pytest.mark.slow
def test_robertsons_gradient_at_1e11():
    """There the first species is k3² / (k2 k1² t), to about a part in a thousand."""

    def first(log_rates):
        def field(t, y, k):
            slow, fast = k[0] * y[0] - k[2] * y[1] * y[2], k[1] * y[1] ** 2
            return jnp.stack([-slow, slow - fast, fast])

        given = {"method": "stiff", "rtol": 1e-7, "atol": 1e-20}
        return jnp.log(
            solve(field, jnp.eye(3)[0], [0, 1e11], jnp.exp(log_rates), **given).ys[-1, 0]
        )

    value, slopes = jax.jit(jax.value_and_grad(first))(np.log([0.04, 3e7, 1e4]))
    assert np.exp(value) == pytest.approx(1e8 / (3e7 * 0.04**2 * 1e11), rel=1e-3)
    assert_allclose(slopes, [-2, -1, 2], atol=1e-3)


SIZE = 24
RING = np.eye(SIZE, k=1) + np.eye(SIZE, k=1 - SIZE)
FLOW = 300 * (2 * RING + RING.T - 3 * np.eye(SIZE))
START = np.sin(np.arange(SIZE)) + np.arange(SIZE) / SIZE


def drained(rates, gradient="continuous", sparsity=FLOW != 0):
    def field(t, y, rates):
        return 300 * (2 * jnp.roll(y, -1) + jnp.roll(y, 1) - 3 * y) - rates * y

    options = Options(sparsity=sparsity)
    ys = solve(field, START, [0, 0.01, 1.0], rates, gradient=gradient, options=options, **TIGHT).ys
    return jnp.sum(ys[1:] ** 2 * jnp.arange(SIZE)[None])


def drained_exactly(rates):
    ys = jnp.stack([expm(t * (FLOW - jnp.diag(rates))) @ START for t in (0.01, 1.0)])
    return jnp.sum(ys**2 * jnp.arange(SIZE)[None])


@pytest.mark.parametrize(
    ("gradient", "sparsity"),
    [
        pytest.param("continuous", scipy.sparse.csr_array(FLOW), marks=pytest.mark.quick),
        pytest.param("discrete", FLOW != 0, marks=pytest.mark.slow),
        pytest.param("discrete", None, marks=pytest.mark.slow),
    ],
)
def test_a_ring_with_a_rate_at_each_point(gradient, sparsity):
    rates = np.linspace(0.1, 2, SIZE)
    found = jax.jit(jax.grad(lambda r: drained(r, gradient, sparsity)))(rates)
    assert_allclose(found, jax.jit(jax.grad(drained_exactly))(rates), rtol=1e-6)


@pytest.mark.slow
def test_a_hessian_product_with_a_pattern():
    rates, direction = np.linspace(0.1, 2, SIZE), np.cos(np.arange(SIZE))
    found, expected = (
        jax.jit(lambda r, f=f: jax.jvp(jax.grad(f), (r,), (direction,))[1])(rates)
        for f in (drained, drained_exactly)
    )
    assert_allclose(found, expected, atol=1e-6 * abs(expected).max())


def test_a_pattern_that_misses_an_entry_is_refused():
    with pytest.raises(SolveError, match=r"not in Options\(sparsity"):
        drained(np.ones(SIZE), sparsity=np.triu(FLOW, -1) != 0)
    with pytest.raises(ValueError, match="3 by 3, but the state has 24"):
        drained(np.ones(SIZE), sparsity=np.eye(3))
    with pytest.raises(ValueError, match="square"):
        Options(sparsity=np.ones(3))
    with pytest.raises(ValueError, match='Only method="stiff"'):
        solve(lambda t, y, _: y, 1.0, [0, 1], options=Options(sparsity=np.eye(1)))
    with pytest.raises(ValueError, match="Choose from"):
        solve(lambda t, y, _: y, 1.0, [0, 1], method="rodas")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "gradient"),
    [("stiff", "continuous"), ("dop853", "discrete")],
)
def test_a_batch_with_a_jump_a_switch_and_an_event(method, gradient):
    """It decays at k, and at 2k after 0.5. It doubles at 0.2, and stops at a quarter."""

    def stopped(k):
        def field(t, y, k):
            return -jnp.where(t < 0.5, k, 2 * k) * y

        given = {
            "jumps": Jumps([0.2], lambda t, y, k, i: 2 * y),
            "events": Event(lambda t, y, k: y - 0.25),
        }
        given |= {"batch": True, "gradient": gradient, **TIGHT, "method": method}
        return solve(field, jnp.array([1.0, 3.0]), [0, 9.0], k, **given).event_times.sum()

    assert_allclose(jax.jit(jax.grad(stopped))(0.8), -np.log(8 * 24) / (2 * 0.8**2), rtol=1e-6)
