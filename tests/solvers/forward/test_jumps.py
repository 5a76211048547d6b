import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from adjoint.solvers import Jumps, Options, solve
from tests.solvers.systems import TIGHT

# Unsorted: one before the start, one on it, two together, one on a save and one past the end.
DOSES = {
    "k": jnp.array(0.4),
    "times": jnp.array([3.0, -1.0, 0.0, 1.5, 1.5, 2.0, 9.0]),
    "amounts": jnp.array([1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0]),
    "ts": jnp.array([0.0, 1.0, 2.0, 4.0]),
}


def dosed(p, **options):
    jumps = Jumps(p["times"], lambda t, y, p, i: y + p["amounts"][i])
    return solve(lambda t, y, p: -p["k"] * y, 0.5, p["ts"], p, jumps=jumps, **TIGHT, **options).ys


def closed_form(p):
    ages = p["ts"][:, None] - p["times"][None]
    given = (ages >= 0) & (p["times"] >= p["ts"][0])[None]
    doses = jnp.where(given, p["amounts"][None] * jnp.exp(-p["k"] * ages), 0)
    return 0.5 * jnp.exp(-p["k"] * (p["ts"] - p["ts"][0])) + doses.sum(1)


def assert_trees_close(found, expected, **tolerances):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert_allclose(a, b, **tolerances)


def test_a_save_on_a_jump_sees_the_state_after_it():
    assert_allclose(dosed(DOSES), closed_form(DOSES), rtol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("transform", "options"),
    [
        (jax.jacrev, {}),
        (jax.jacrev, {"options": Options(anchors=0)}),
        (jax.jacrev, {"options": Options(anchors=2), "gradient": "discrete"}),
        (jax.jacfwd, {"gradient": "forward"}),
    ],
    ids=["default", "no anchors", "discrete", "forward"],
)
def test_gradients_in_amounts_and_all_times(transform, options):
    found = jax.jit(transform(lambda p: dosed(p, **options)))(DOSES)
    assert_trees_close(found, jax.jacrev(closed_form)(DOSES), atol=1e-7)


@pytest.mark.slow
def test_hessian_vector_product_in_amounts_and_all_times():
    direction = jax.tree.map(lambda x: jnp.cos(1 + 3 * x), DOSES)

    def product(ys):
        return jax.jvp(jax.grad(lambda p: jnp.sum(jnp.sin(ys(p)))), (DOSES,), (direction,))[1]

    assert_trees_close(jax.jit(lambda: product(dosed))(), product(closed_form), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("ts", [[0.1, 2.3], [2.3, 0.1], [-0.7, 1.9]])
def test_the_field_is_evaluated_only_within_the_interval_and_never_on_a_jump(ts):
    def final(s, ts):
        def field(t, y, s):
            forbidden = (t < ts.min()) | (t > ts.max()) | (t == s)
            return jnp.where(forbidden, jnp.nan, 1) * jnp.where(t < s, s, -2.0)

        sol = solve(field, 0.0, ts, s, jumps=Jumps([s]), options=Options(first_step=50.0))
        return sol.ys[-1], sol.stats.rejected

    def expected(s, ts):
        return jnp.sign(ts[1] - ts[0]) * (s * (s - ts.min()) - 2 * (ts.max() - s))

    found, rejected = jax.grad(final, (0, 1), has_aux=True)(1.1, jnp.array(ts))
    assert rejected == 0
    assert_trees_close(found, jax.grad(expected, (0, 1))(1.1, jnp.array(ts)), rtol=1e-12)


def test_resuming_does_not_repeat_the_jump_at_the_seam():
    jumps = Jumps([1.0], lambda t, y, _, i: y + 1)
    first = solve(lambda t, y, _: 0.0, 0.0, [0, 1.0], jumps=jumps)
    options = Options(resume=first.state)
    second = solve(lambda t, y, _: 0.0, first.state.y, [1.0, 2.0], jumps=jumps, options=options)
    assert np.all(second.ys == 1)


@pytest.mark.parametrize(
    "amounts_trained",
    [pytest.param(False, marks=pytest.mark.slow), pytest.param(True, marks=pytest.mark.quick)],
)
def test_thousands_of_doses(amounts_trained):
    times, amounts = np.arange(3000) / 1000 + 0.25, np.cos(np.arange(3000.0))

    def level(k, amounts):
        doses = Jumps(times, lambda t, y, k, i: y + k * amounts[i])
        return solve(lambda t, y, k: -k * y, 0.0, [0, 3.0], k, jumps=doses).ys[-1]

    def closed_form(k, amounts):
        return jnp.sum(k * amounts * jnp.exp(k * (times - 3)) * (times <= 3))

    trained = (0, 1) if amounts_trained else (0,)
    found, expected = (jax.jit(jax.grad(f, trained))(0.7, amounts) for f in (level, closed_form))
    np.testing.assert_allclose(np.hstack(found), np.hstack(expected), rtol=1e-6, atol=1e-9)
