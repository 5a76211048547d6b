"""`steady_state`, against closed forms."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from adjoint.solvers import PerSample, SolveError, Status, steady_state

from . import networks


def with_gradients(field):
    """A function of `y0` and the parameters: the result, and the gradients of its first entry."""

    def first(y0, p):
        found = steady_state(lambda t, y, p: field(y, p), y0, p, throw=False)
        return found.y[0], found

    both = jax.jit(jax.grad(first, (0, 1), has_aux=True))
    return lambda *given: both(*(jnp.array(x, float) for x in given))[::-1]


cubic = with_gradients(lambda y, p: p[0] + p[1] * y + p[2] * y**2 - p[3] * y**3)


@pytest.mark.parametrize(
    ("y0", "p", "root"),
    [
        (1e-3, [0, 1, 0, 1], 1),
        (-1e-30, [0, 4, 0, 1], -2),
        (1, [0, 1, 0, 1], 1),
        (1, [0, -1, 0, 0], 0),
        (1, [1e-20, 0, -1, 0], 1e-10),
        (0, [1e-9, -1e6, 0, 0], 1e-15),
        (5, [1e-12, -1e-12, 0, 0], 1),
    ],
)
def test_it_is_the_root_that_the_flow_reaches(y0, p, root):
    found, (of_start, slopes) = cubic([y0], p)
    assert_allclose(found.y, [root], rtol=1e-13)
    stiffness = p[1] + 2 * p[2] * root - 3 * p[3] * root**2
    assert_allclose(slopes, -np.array([1, root, root**2, -(root**3)]) / stiffness, atol=1e-40)
    assert of_start == 0


@pytest.mark.parametrize(
    ("y0", "p", "status"),
    [
        (0, [0, 1, 0, 1], Status.UNSTABLE),
        (1, [0, 0, 0, 1], Status.DEGENERATE),
        (2, [-1, 2, -1, 0], Status.DEGENERATE),
        (2, [1, -3, 3, 1], Status.DEGENERATE),
        (1, [0, 0, 1, 0], Status.BLOW_UP),
        (1, [0, 1, 0, 0], Status.BLOW_UP),
        (0, [1, 0, 0, 0], Status.BLOW_UP),
        (np.nan, [0, -1, 0, 0], Status.STATE_NOT_FINITE),
    ],
)
def test_each_failure_has_its_status_and_no_number(y0, p, status):
    found, slopes = cubic([y0], p)
    assert found.status == status
    assert np.isnan(np.concatenate([found.y, *slopes])).all()


def test_the_brusselator_on_either_side_of_its_hopf_point():
    solved = with_gradients(
        lambda y, p: jnp.stack([p[0] - y[0], 0]) + (y[0] * y[1] - p[1]) * y[0] * np.array([1, -1])
    )
    assert_allclose(solved([1.5, 1], [1, 1.95])[0].y, [1, 1.95], rtol=1e-13)
    for b in 2.05, 3, 20:
        assert solved([1.5, 1], [1, b])[0].status == Status.LIMIT_CYCLE
    assert solved([1, 3], [1, 3])[0].status == Status.UNSTABLE
    assert solved([1, 2], [1, 2])[0].status == Status.DEGENERATE


@pytest.mark.slow
def test_a_species_that_is_absent_or_nearly_so():
    solved = with_gradients(lambda y, p: y * jnp.stack([1 - y[0] - y[1], y[0] - p[0]]))
    assert solved([0.3, 0], [0.5])[0].status == Status.UNSTABLE
    assert_allclose(solved([0.3, 1e-30], [0.5])[0].y, [0.5, 0.5])
    assert solved([0.3, 1], [2])[0].y.tolist() == [1, 0]


@pytest.mark.slow
def test_a_root_that_rounding_has_flattened_is_degenerate():
    solved = with_gradients(lambda y, p: jnp.tanh(p * y) - y)
    assert solved([1], [1])[0].status == Status.DEGENERATE
    assert_allclose(solved([1], [1.001])[0].y, 0.054723, rtol=1e-5)


@pytest.mark.slow
def test_a_root_at_zero_whose_terms_cancel_and_a_start_with_no_jacobian():
    solved = with_gradients(
        lambda y, p: jnp.stack([jnp.exp(-y[0]) - 1 + p[0], 1 - 2 * y[1] ** 0.5])
    )
    found, (_, slope) = solved([1, 0], [0])
    assert_allclose([*found.y, *slope], [0, 0.25, 1], atol=1e-14)


@pytest.mark.slow
def test_a_law_that_holds_only_at_these_parameters_or_only_at_the_ends():
    def field(y, p):
        """An oral dose. The last entry is harmed while the level in the blood is high."""
        return jnp.stack(
            [p[0] * y[1] - p[1] * y[1], -y[1], y[1] - y[2], -p[2] * jax.nn.relu(y[2] - 0.3)]
        )

    solved = with_gradients(field)
    assert solved([0, 1, 0, 1], [2, 1, 1e-6])[0].status == Status.DEGENERATE
    found, (_, slopes) = solved([0, 1, 0, 1], [2, 1, 0])
    assert_allclose(found.y, [1, 0, 0, 1])
    assert np.isnan(slopes).all()


@pytest.mark.slow
def test_a_markov_generator_that_is_built_from_its_rates():
    def occupied(rates):
        generator = np.array([[-1, 1], [1, -1]]) * rates[None]
        return steady_state(lambda t, y, q: q @ y, jnp.array([1.0, 0]), generator).y[1]

    both = jax.jit(lambda k: (jax.grad(occupied)(k), jax.jacfwd(occupied)(k)))(jnp.array([1.0, 3]))
    assert_allclose(both, [[3 / 16, -1 / 16]] * 2)


@jax.jit
def network_jacobians(y0, left, right, rates):
    def settled(y0, logs):
        found = steady_state(networks.field, y0, (left, right, jnp.exp(logs)), throw=False)
        return found.y, found

    return jax.jacrev(settled, (0, 1), has_aux=True)(y0, jnp.log(rates))


def network_error(seed, decades, dtype):
    y0, (left, right, rates) = drawn = networks.draw(seed, decades)
    (of_start, of_rates), found = network_jacobians(
        y0.astype(dtype), left, right, rates.astype(dtype)
    )
    y, *expected = networks.exact(*drawn)
    errors = found.y - y, (of_start - expected[0]).T, (of_rates - expected[1]).T
    return np.max([np.abs(np.array(x) / y).max() for x in errors])


@settings(max_examples=40)
@given(st.integers(0, 2**31))
def test_closed_networks_depend_on_where_they_start(seed):
    assert network_error(seed, 2, np.float64) < 1e-7


@pytest.mark.slow
def test_single_precision_is_right_or_refused_where_rates_are_far_apart():
    with jax.enable_x64(False):
        errors = np.array([network_error(seed, 3, np.float32) for seed in range(100, 220)])
    assert np.nanmax(errors) < 1e-2
    assert np.isnan(errors).mean() < 0.35


def branching(t, y, k):
    """One species decays into two, which may then react. A law holds the ratio of the rates."""
    lost = k["back"] * y["right"]
    first, second = (k[name] * jnp.maximum(y["source"], 0) for name in ("left", "right"))
    return {"source": -first - second, "left": first + lost, "right": second - lost}


@pytest.mark.slow
def test_a_law_that_changes_with_the_rates_to_second_order():
    def left(x):
        y0 = {"source": x[2], "left": x[3], "right": 0.0}
        return steady_state(branching, y0, {"left": x[0], "right": x[1], "back": 0.0}).y["left"]

    def exact(x):
        return x[3] + x[2] * x[0] / (x[0] + x[1])

    def orders(fn):
        return jax.jit(lambda x: (jax.jacfwd(fn)(x), jax.hessian(fn)(x)))(jnp.array([1, 3, 2, 0.5]))

    for found, expected in zip(orders(left), orders(exact), strict=True):
        assert_allclose(found, expected, atol=1e-13)


@pytest.mark.slow
def test_a_batch_with_a_zero_rate_that_would_break_a_law():
    def left(rate, back, sample):
        y0 = {"source": jnp.array([1, 2, jnp.nan]), "left": jnp.zeros(3), "right": jnp.zeros(3)}
        rates = {"left": rate, "right": 3.0, "back": PerSample(back)}
        return steady_state(branching, y0, rates, batch=True, throw=False).y["left"][sample]

    back = jnp.array([0, 0.5, 1])
    assert_allclose(jax.jit(jax.grad(left))(1.0, back, 0), 3 / 16)
    of_back = jax.jit(jax.grad(left, 1))
    assert_allclose(of_back(1.0, back, 0), [np.nan, 0, 0])
    assert_allclose(of_back(1.0, back, 1), 0, atol=1e-14)


@pytest.mark.slow
def test_under_vmap_and_through_a_pickle():
    found = jax.vmap(lambda a: steady_state(lambda t, y, a: a - y**2, 1 + 0j, a))(
        jnp.array([4, 9.0])
    )
    assert_allclose(pickle.loads(pickle.dumps(found)).y, [2, 3])
    assert found.ok.all()


@pytest.mark.slow
def test_a_failure_raises_with_its_cause():
    with pytest.raises(SolveError, match=r"steady-state solve has no steady.*keeps oscillating"):
        steady_state(lambda t, y, _: 1j * y, 1 + 0j)


@pytest.mark.quick
def test_what_cannot_be_solved_is_refused_at_once():
    with pytest.raises(ValueError, match="f reads t"):
        steady_state(lambda t, y, _: jnp.sin(t) - y, 1.0)
    with pytest.raises(ValueError, match="4096 real entries"):
        steady_state(lambda t, y, _: -y, np.ones(4096))
