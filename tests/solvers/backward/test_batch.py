import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from adjoint.solvers import BackwardProbe, Event, Jumps, Options, SolveError, Status, solve
from tests.solvers.systems import TIGHT

WIDE = 300
"""More entries than a sample keeps a gradient of its own for."""

pytestmark = pytest.mark.usefixtures("on_xla")


def logistic(t, y, p):
    return (p["wide"].mean() - p["small"] * y) * y


def logistic_solution(p, y0, ts):
    rate = p["wide"].mean()
    growth = jnp.exp(rate * (ts - ts[:, :1]))
    return y0[:, None] * growth / (1 + p["small"] / rate * y0[:, None] * (growth - 1))


PARAMETERS = {"wide": jnp.linspace(0.5, 1.5, WIDE), "small": jnp.array(0.8)}
TIMES = jnp.array([[0, 1, 2.0], [3, 2.5, 2], [1, 1, 1], [0, 0.1, 30]])


def assert_trees_close(found, expected, **tolerances):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert_allclose(a, b, **tolerances)


@pytest.fixture(scope="module", params=["continuous", "discrete"])
def weighted_gradient(request):
    def loss(p, y0, ts, weights):
        given = {"gradient": request.param, "options": Options(anchors=5), **TIGHT}
        sol = solve(logistic, y0, ts, p, batch=True, throw=False, **given)
        return jnp.sum(jnp.where(weights[:, None] != 0, weights[:, None] * sol.ys, 0)), sol

    return jax.jit(jax.grad(loss, (0, 1, 2), has_aux=True))


def expected_gradient(y0, weights):
    def loss(p, y0, ts):
        return jnp.sum(weights[:, None] * logistic_solution(p, y0, ts))

    return jax.grad(loss, (0, 1, 2))(PARAMETERS, y0, TIMES)


@pytest.mark.slow
def test_each_sample_has_its_own_times_and_steps(weighted_gradient):
    y0, weights = jnp.array([0.1, 0.5, 2.0, 0.01]), jnp.array([1, -2, 3, 0.5])
    found, sol = weighted_gradient(PARAMETERS, y0, TIMES, weights)
    assert len(set(sol.stats.steps.tolist())) == 4
    assert_allclose(sol.ys, logistic_solution(PARAMETERS, y0, TIMES), rtol=1e-8)
    assert_trees_close(found, expected_gradient(y0, weights), atol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bad", "status"), [(np.nan, Status.STATE_NOT_FINITE), (-5.0, Status.BLOW_UP)]
)
def test_a_failed_sample_spoils_only_what_it_is_allowed_to_touch(weighted_gradient, bad, status):
    y0, weights = jnp.array([0.1, 0.5, 2.0, 0.01]), jnp.array([0, -2, 3, 0.5])
    found, sol = weighted_gradient(PARAMETERS, y0.at[0].set(bad), TIMES, weights)
    assert_array_equal(sol.status, [status, 0, 0, 0])
    assert np.isnan(sol.ys[0]).all()
    assert_allclose(sol.ys[1:], logistic_solution(PARAMETERS, y0, TIMES)[1:], rtol=1e-8)
    assert_trees_close(found, expected_gradient(y0, weights), atol=1e-7)

    (p_bar, y0_bar, _), _ = weighted_gradient(PARAMETERS, y0.at[0].set(bad), TIMES, weights + 1)
    assert all(np.isnan(leaf).all() for leaf in p_bar.values())
    assert_array_equal(np.isnan(y0_bar), [True, False, False, False])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gradient", "jacobian"), [("discrete", jax.jacrev), ("forward", jax.jacfwd)]
)
def test_times_that_all_samples_share_have_a_derivative(gradient, jacobian):
    y0, ts = jnp.array([0.1, 0.5, 2.0]), jnp.array([0.5, 0.2, 0.1])

    def solved(ts):
        return solve(logistic, y0, ts, PARAMETERS, batch=True, gradient=gradient, **TIGHT).ys

    expected = jax.jacfwd(lambda ts: logistic_solution(PARAMETERS, y0, ts[None]))(ts)
    assert_allclose(jax.jit(jacobian(solved))(ts), expected, atol=1e-7)


def test_throw_names_the_sample():
    with pytest.raises(SolveError, match="forward solve of sample 2 blew up"):
        solve(logistic, jnp.array([0.1, 0.5, -5.0]), [0, 2.0], PARAMETERS, batch=True)


@pytest.mark.slow
def test_a_sample_at_rest_with_a_tiny_loss_is_as_accurate_as_alone():
    """Only the second sample feels the controls, and only its integrand oscillates."""

    def field(t, y, u):
        return jnp.stack([y[1] * u.mean() * jnp.sin(5 * t) - y[0], 0])

    def loss(u, probe):
        y0 = jnp.array([[1.0, 0], [0, 1]])
        sol = solve(field, y0, [0, 10.0], u, batch=True, options=Options(probe=probe))
        return sol.ys[0, -1, 0] + 1e-12 * sol.ys[1, -1, 0]

    found, report = jax.grad(loss, (0, 1))(jnp.zeros(WIDE), BackwardProbe((2,)))
    assert_allclose(found, -0.195653e-12 / WIDE, rtol=2e-6)
    assert report.steps[1] > report.steps[0]


@pytest.mark.slow
def test_half_precision_weights_whose_squares_overflow_their_dtype():
    def loss(w):
        def field(t, y, w):
            return -w.astype(y.dtype).mean() / 20 * y

        return solve(field, jnp.ones(2), [0, 1.0], w, batch=True).ys[:, -1].sum()

    found = jax.grad(loss)(jnp.full(WIDE, 20, jnp.float16))
    assert_allclose(found, -2 * np.exp(-1) / 20 / WIDE, rtol=2e-2)


@pytest.mark.slow
@pytest.mark.optimised
def test_memory_does_not_grow_as_batch_times_parameters():
    def working_bytes(samples):
        def loss(w, y0):
            sol = solve(lambda t, y, w: jnp.tanh(y @ w) @ w.T, y0, [0, 1.0], w, batch=True)
            return sol.ys.sum()

        gradient = jax.jit(jax.grad(loss)).lower(w, jnp.ones((samples, 200))).compile()
        return gradient.memory_analysis().temp_size_in_bytes

    w = jnp.ones((200, 200))
    # Each sample's share is a few hundred states. Its own gradient would be three times w.
    assert working_bytes(64) / 64 < 1.5 * w.nbytes


def _kicked(p, z0, ts, **given):
    """A complex decay, kicked at a time and again whenever its size falls to a level."""
    jumps = Jumps(p["when"], lambda t, z, p, i: z * p["wide"].mean() * jnp.exp(1j * t))
    event = Event(lambda t, z, p: jnp.abs(z) - p["level"], lambda t, z, p: z * p["gain"], -1)
    sol = solve(
        lambda t, z, p: p["rate"] * z, z0, ts, p, jumps=jumps, events=[event], **TIGHT, **given
    )
    return sol.ys, sol.event_times[..., 0]


def _kicked_closed_form(p, z0, ts):
    """For a jump, and then one event, that both fall between the last two times."""
    kick = p["wide"].mean() * jnp.exp(1j * p["when"][0])
    when = ts[0] + jnp.log(p["level"] / jnp.abs(z0 * kick)) / p["rate"].real
    return z0 * jnp.exp(p["rate"] * (ts - ts[0])) * jnp.array([1, 1, kick * p["gain"]]), when


@pytest.mark.slow
def test_jumps_events_batches_complex_states_and_times_combine():
    p = {
        "rate": jnp.array(-1 + 2j),
        "when": jnp.array([0.4]),
        "wide": jnp.linspace(1.0, 1.2, WIDE),
        "level": jnp.array(0.5),
        "gain": jnp.array(10 + 1j),
    }
    z0, ts = jnp.array([1 + 0.5j, -2j, 0.9]), jnp.array([[0, 0.1, 2], [0.1, 0.2, 2.5], [0, 0.3, 1]])

    def gradient(fn):
        def loss(*inputs):
            ys, when = fn(*inputs)
            return jnp.sum(jnp.sin(ys.real + 2 * ys.imag)) + jnp.sum(when**2)

        return jax.jit(jax.value_and_grad(loss, (0, 1, 2)))(p, z0, ts)

    expected = gradient(jax.vmap(_kicked_closed_form, (None, 0, 0)))
    assert_trees_close(gradient(lambda *x: _kicked(*x, batch=True)), expected, atol=1e-6)


@pytest.mark.slow
def test_vmap_over_a_batched_solve_with_an_implicit_method():
    y0, ts = jnp.array([0.1, 0.5]), jnp.array([0, 1.0, 2])

    def gradients(fn):
        def loss(scale):
            return fn(jax.tree.map(lambda x: x * scale**2, PARAMETERS)).sum()

        return jax.jit(jax.vmap(jax.grad(loss)))(jnp.array([0.7, 1.1, 1.5]))

    found = gradients(
        lambda p: solve(logistic, y0, ts, p, batch=True, method=diffrax.Kvaerno5()).ys
    )
    assert_allclose(found, gradients(lambda p: logistic_solution(p, y0, ts[None])), rtol=1e-5)


@pytest.mark.slow
def test_hessian_vector_product_of_a_batch():
    y0 = jnp.array([0.1, 0.5, 2.0, 0.01])

    def product(fn):
        gradient = jax.grad(lambda p: jnp.sum(fn(p) ** 2))
        return jax.jit(lambda p: jax.jvp(gradient, (p,), (jax.tree.map(jnp.cos, p),))[1])(
            PARAMETERS
        )

    found = product(lambda p: solve(logistic, y0, TIMES, p, batch=True, **TIGHT).ys)
    assert_trees_close(found, product(lambda p: logistic_solution(p, y0, TIMES)), rtol=1e-6)
