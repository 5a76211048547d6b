"""`solve_sde`, against closed forms on the same Brownian path."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from adjoint.solvers import PerSample, SolveError, Status, solve_sde

KEY = jax.random.key(3)


def geometric(step, paths, ts=(0, 1), rates=(0.5, 0.8), **given):
    """Geometric Brownian motion, and the motion that drives it."""

    def drift(t, y, p):
        return jnp.stack([p[0] * y[0], 0])

    def diffusion(t, y, p):
        return jnp.stack([p[1] * y[0], 1])[:, None]

    y0 = jnp.tile(jnp.array([1.0, 0]), (paths, 1))
    given = {"step": step, "batch": True} | given
    if given.get("method") != "milstein":
        return solve_sde(drift, diffusion, y0, ts, KEY, rates, noise="general", **given).ys.T
    growth, unit = (lambda t, y, p, i=i: p[i] * y for i in (0, 1))
    ys = solve_sde(growth, unit, y0[:, 0], ts, KEY, rates, **given).ys
    return ys.T, solve_sde(lambda *_: 0.0, lambda *_: 1.0, y0[:, 1], ts, KEY, **given).ys.T


@pytest.mark.parametrize(
    ("method", "calculus", "order"),
    [
        ("euler", "ito", 0.5),
        ("milstein", "ito", 1),
        ("heun", "stratonovich", 1),
        pytest.param("euler", "stratonovich", 0.5, marks=pytest.mark.slow),
        pytest.param("milstein", "stratonovich", 1, marks=pytest.mark.slow),
        pytest.param("heun", "ito", 1, marks=pytest.mark.slow),
    ],
)
def test_strong_order(method, calculus, order):
    @jax.jit
    def error(step):
        ys, motion = geometric(step, 4000, method=method, calculus=calculus)
        exact = jnp.exp(0.5 - 0.32 * (calculus == "ito") + 0.8 * motion[-1])
        return jnp.abs(ys[-1] - exact).mean()

    assert_allclose(np.log2(error(2.0**-4) / error(2.0**-8)) / 4, order, atol=0.08)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["euler", "milstein", "heun"])
def test_weak_order(method):
    @jax.jit
    def bias(step):
        """The exact solution on each path takes most of the noise out of the mean."""
        ys, motion = geometric(step, 200_000, rates=(0.2, 0.8), method=method)
        return jnp.abs(jnp.mean(ys[-1] ** 2 - jnp.exp(2 * (-0.12 + 0.8 * motion[-1]))))

    assert_allclose(np.log2(bias(1 / 8) / bias(1 / 32)) / 2, 1, atol=0.25)


def test_the_path_is_brownian_also_between_steps():
    ts = np.array([0, 0.1, 0.2, 0.5, 0.6, 1.15])
    _, motion = geometric(0.5, 40_000, ts)
    assert_allclose(np.cov(motion), np.minimum(ts[:, None], ts[None]), atol=0.02)


@pytest.mark.slow
def test_saves_and_neighbours_do_not_change_a_path():
    def solved(ts, y0, key, **given):
        fns = lambda t, y, _: jnp.sin(t + y), lambda t, y, _: jnp.cos(y)
        return solve_sde(*fns, y0, ts, key, step=0.1, **given).ys

    alone = solved([0, 0.33, 1], jnp.ones(2), jax.random.fold_in(KEY, 2))
    ts = jnp.array([0, 0.31, 0.33, 0.34, 0.5, 1, 1.77])
    among = jax.jit(lambda ts: solved(ts, jnp.ones((3, 2)), KEY, batch=True))(ts)
    assert_allclose(among[2, np.array([0, 2, 5])], alone, rtol=1e-13)


def test_the_gradient_is_that_of_the_path():
    def loss(x):
        def drift(t, y, own):
            return {"a": -own * y["a"] + y["b"], "b": x[2] * jnp.sin(y["a"].sum() + t)}

        def diffusion(t, y, own):
            return {"a": x[3] * jnp.cos(y["a"]), "b": own * y["b"]}

        y0, given = {"a": jnp.outer(x[:2], x[:2]), "b": x[:2]}, {"batch": True, "checkpoints": 3}
        ts, own = [0, 0.33, 1, 1.04], PerSample(x[2:] / 2)
        ys = solve_sde(drift, diffusion, y0, ts, KEY, own, step=0.05, method="milstein", **given).ys
        return (ys["a"] ** 2).sum() + ys["b"].sum()

    both, x, way = jax.jit(jax.value_and_grad(loss)), jnp.array([1, 0.4, 0.7, 0.5]), jnp.ones(4)
    difference = (both(x + 1e-6 * way)[0] - both(x - 1e-6 * way)[0]) / 2e-6
    assert_allclose(both(x)[1] @ way, difference, rtol=1e-8)


@pytest.mark.slow
def test_derivatives_of_the_closed_form_under_vmap():
    def last(rates):
        ys, motion = geometric(1e-3, 3, rates=rates, method="heun", gradient="forward")
        exact = jnp.exp(rates[0] - rates[1] ** 2 / 2 + rates[1] * motion[-1])
        return jnp.stack([ys[-1].sum(), exact.sum()])

    found = jax.jit(jax.vmap(jax.hessian(last)))(jnp.array([[0.5, 0.3], [-1, 0.6]]))
    assert_allclose(found[:, 0], found[:, 1], rtol=1e-2, atol=1e-2)


@pytest.mark.slow
def test_memory_does_not_grow_with_the_steps():
    def held(steps):
        def loss(y0):
            return solve_sde(*[lambda t, y, _: jnp.sin(y)] * 2, y0, [0, 1], KEY, step=1 / steps).ys

        gradient = jax.jit(jax.grad(lambda y0: loss(y0).sum())).lower(jnp.ones(4096))
        return gradient.compile().memory_analysis().temp_size_in_bytes / (8 * 4096)

    assert held(10**7) < 350


@pytest.mark.slow
def test_a_kink_in_the_diffusion_leaves_a_martingale_its_mean():
    def mean(corner):
        fns = lambda t, y, c: 0.0, lambda t, y, c: 0.5 + 0.5 * jnp.abs(y - c)
        given = {"step": 0.01, "method": "heun", "batch": True}
        return solve_sde(*fns, jnp.zeros(20_000), [0, 1], KEY, corner, **given).ys[:, -1].mean()

    assert abs(jax.jit(jax.grad(mean))(0.1)) < 0.02


@pytest.mark.slow
def test_a_sample_that_has_finished_does_not_read_its_last_time():
    fns = lambda t, y, end: -y / (end - t), lambda *_: 1.0
    ts, ends = np.array([[0, 1], [0, 2.0]]), PerSample([1.0, 2.0])
    both = solve_sde(*fns, jnp.zeros(2), ts, KEY, ends, step=0.25, batch=True).ys
    alone = solve_sde(*fns, 0.0, ts[0], jax.random.fold_in(KEY, 0), 1.0, step=0.25).ys
    assert_allclose(both[0], alone)


def test_a_path_that_blows_up_fails_with_its_time():
    def solved(y0, throw):
        fns = lambda t, y, _: y**2, lambda t, y, _: 1e-3 * jnp.sqrt(y + 1)
        return solve_sde(*fns, y0, [0, 1], KEY, step=1e-3, batch=True, throw=throw)

    y0 = jnp.array([0.5, 2, -2])
    assert solved(y0, False).status.tolist() == [0, Status.BLOW_UP, Status.PATH_NOT_FINITE]
    with pytest.raises(SolveError, match=r"sample 1 blew up, at t=0\.51"):
        solved(y0, True)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"step": 0.0}, ValueError, "step is 0.0"),
        ({"key": 0}, TypeError, "key is 0"),
        ({"calculus": "Ito"}, ValueError, "calculus is 'Ito'"),
        ({"noise": "general"}, ValueError, "add to each a last axis"),
        ({"noise": "general", "method": "milstein"}, ValueError, "needs diagonal noise"),
        ({"diffusion": lambda *_: jnp.eye(2)}, ValueError, 'pass noise="general"'),
    ],
)
def test_bad_input_is_named(changes, error, message):
    given = dict.fromkeys(["drift", "diffusion"], lambda t, y, _: y)
    with pytest.raises(error, match=message):
        solve_sde(**given | {"y0": jnp.ones(2), "ts": [0, 1], "key": KEY, "step": 0.1} | changes)


def test_a_derivative_in_time_is_refused():
    def last(t):
        return solve_sde(*[lambda t, y, _: y] * 2, 1.0, jnp.stack([0, t]), KEY, step=0.1).ys[-1]

    with pytest.raises(NotImplementedError, match="no derivative in time"):
        jax.grad(last)(1.0)
