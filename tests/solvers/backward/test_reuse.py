"""The default gradient takes the forward steps where they resolve the costate, and only there."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate
from numpy.testing import assert_allclose

from adjoint.solvers import BackwardProbe, Event, Jumps, Options, PerSample, solve
from adjoint.solvers._switches.flatten import flatten
from adjoint.solvers._switches.nonlinearities import find_nonlinearities


def with_steps(loss, shape=()):
    """From `loss(x, probe, ...) -> (value, solution)`: the gradient, and both passes' steps."""

    @jax.jit
    def run(x, *rest):
        (gradient, probe), sol = jax.grad(loss, (0, 1), has_aux=True)(
            x, BackwardProbe(shape), *rest
        )
        return gradient, sol.stats.steps, probe.steps

    return run


def test_close_saves_cost_no_steps():
    ts = np.linspace(0, 6, 2000)

    def loss(w, probe):
        given = {"rtol": 1e-7, "atol": 1e-7, "options": Options(probe=probe)}
        sol = solve(lambda t, y, w: (w * y[1], -w * y[0]), (1.0, 0.0), ts, w, **given)
        return jnp.sum(ts * sol.ys[0]), sol

    gradient, forward, backward = with_steps(loss)(1.0)
    assert backward == forward < 100
    assert_allclose(gradient, -np.sum(ts**2 * np.sin(ts)), rtol=2e-6)


@pytest.fixture(scope="module")
def beside_a_spring():
    """A spring that sets the steps. It feels neither a second spring at rest, nor a force whose
    amplitude is zero."""

    def field(t, y, args):
        amplitude, (w, centre, width) = args
        force = amplitude * jnp.tanh((t - centre) / width)
        return jnp.stack([y[1], force - y[0], w * y[3], -w * y[2]])

    def loss(x, probe, shape, ts, weights, rtol):
        options = Options(probe=probe, anchors=32)
        given = {"rtol": rtol, "atol": rtol / 100, "options": options}
        sol = solve(field, jnp.array([1, 0, x[1], 0]), ts, (x[0], shape), **given)
        return jnp.sum(weights[:, None] * sol.ys[:, ::2]), sol

    run = with_steps(loss)
    return lambda *given: run(jnp.zeros(2), *given)


def test_what_the_state_does_not_feel_is_resolved_all_the_same(beside_a_spring):
    shared = 0
    for seed in range(200):
        rng = np.random.default_rng(seed)
        ts, weights = np.linspace(0, rng.uniform(3, 12), 8), rng.normal(size=8)
        w, width, rtol = 10 ** rng.uniform([-0.5, -2, -8], [0.7, 1.5, -3])
        centre = rng.uniform(0, ts[-1])

        def response(end, centre=centre, width=width):
            return scipy.integrate.quad(
                lambda t: np.sin(end - t) * np.tanh((t - centre) / width),
                0, end, points=[min(centre, end)], epsabs=1e-13, limit=200,
            )[0]  # fmt: skip

        terms = weights * np.array([list(map(response, ts)), np.cos(w * ts)])
        found, forward, backward = beside_a_spring((w, centre, width), ts, weights, rtol)
        assert np.all(abs(found - terms.sum(1)) <= 100 * rtol * abs(terms).sum(1)), seed
        shared += forward == backward
    assert 30 < shared < 170


def test_two_saves_that_cancel_do_not_hide_the_step_between_them(beside_a_spring):
    ts, weights = np.array([0, 1, 2, 3, 4, 5, 5.01, 5.02]), np.array([0, 0, 0, 0, 0, 1, -2, 1.0])
    found, forward, backward = beside_a_spring((300.0, 0.0, 1e3), ts, weights, 1e-6)
    assert backward > 10 * forward
    assert_allclose(found[1], weights @ np.cos(300 * ts), rtol=1e-3)


@pytest.mark.slow
def test_a_solve_that_is_refused_half_way_keeps_both_parts():
    """Going back, the resting spring turns ever faster."""

    def loss(x, probe):
        def field(t, y, k):
            w = (10 - t) ** 4 / 500
            return jnp.stack([k * y[1], -k * y[0], w * y[3], -w * y[2]])

        given = {"rtol": 1e-8, "atol": 1e-8, "options": Options(probe=probe, anchors=16)}
        sol = solve(field, jnp.array([1, 0, x[1], 0]), np.linspace(0, 10, 1001), x[0], **given)
        return sol.ys[-1, 0] + sol.ys[-1, 2], sol

    gradient, forward, backward = with_steps(loss)(jnp.array([1.0, 0.0]))
    assert_allclose(gradient, [-10 * np.sin(10), np.cos(40)], rtol=2e-6)
    assert forward < backward


@pytest.mark.slow
@pytest.mark.usefixtures("on_xla")
def test_a_hard_sample_goes_back_alone_and_a_failed_one_stays_apart():
    ts = np.linspace(0, 5, 200)

    def loss(x, probe, weights):
        def field(t, y, args):
            (k, push), w = args
            return jnp.stack([k * y[1], -k * y[0], w * y[3] + push, -w * y[2]])

        k, w, starts = x
        y0 = jnp.zeros((3, 4)).at[:, 0].set(1).at[:, 2].set(starts)
        given = {"rtol": 1e-7, "atol": 1e-7, "throw": False, "options": Options(probe=probe)}
        sol = solve(field, y0, ts, (k, PerSample(w)), batch=True, **given)
        kept = jnp.where(weights[:, None, None] != 0, sol.ys[..., ::2], 0)
        return jnp.sum(weights[:, None, None] * kept), sol

    run = with_steps(loss, (3,))
    for w, weights, shares in [
        ([0.5, 1, 0.2], [1, 2, 3], True),
        ([0.5, 1, np.nan], [1, 2, 0], True),
        ([0.5, 20, 0.2], [1, 2, 3], False),
    ]:
        w, weights = np.array(w), np.array(weights, float)
        ((k_bar, push_bar), _, starts_bar), forward, backward = run(
            ((1.0, 0.0), w, np.zeros(3)), weights
        )
        responses = np.sin(w[:, None] * ts).sum(1) / w
        assert_allclose(push_bar, weights @ np.nan_to_num(responses), rtol=1e-5)
        assert_allclose(k_bar, -weights.sum() * np.sum(ts * np.sin(ts)), rtol=1e-5)
        expected = weights * np.cos(np.nan_to_num(w)[:, None] * ts).sum(1)
        assert_allclose(starts_bar, expected, atol=1e-3)
        assert (backward == forward).tolist()[:2] == [True, shares]


@pytest.mark.slow
def test_with_a_jump_a_stop_and_an_observer():
    ts = np.linspace(0, 20, 500)

    def exact(x):
        k, dose, scale = x
        after = jnp.exp(-3 * k) + dose
        level = jnp.where(ts < 3, jnp.exp(-k * ts), after * jnp.exp(-k * (ts - 3)))
        return jnp.sum(scale * jnp.maximum(level, 1e-3) ** 2)

    def loss(x, probe):
        sol = solve(
            lambda t, y, x: -x[0] * y, 1.0, ts, x, rtol=1e-9, atol=1e-12,
            jumps=Jumps([3.0], lambda t, y, x, i: y + x[1]),
            events=Event(lambda t, y, x: y - 1e-3),
            observe=lambda t, y, x: x[2] * y**2, options=Options(probe=probe),
        )  # fmt: skip
        return jnp.sum(sol.ys), sol

    gradient, forward, backward = with_steps(loss)(x := jnp.array([0.7, 2.0, 1.5]))
    assert_allclose(gradient, jax.grad(exact)(x), rtol=1e-7)
    assert backward == forward


@pytest.mark.slow
def test_a_smoothed_window_does_not_hide_between_two_stages():
    def force(t, centre):
        return 1 + 20 * jax.nn.sigmoid(10 - 10 * ((t - centre) / 0.02) ** 2)

    def loss(amplitude, centre):
        def field(t, y, a):
            return jnp.stack([y[1], a * force(t, centre) - y[0]])

        ts = np.linspace(0, 10, 500)
        return solve(field, jnp.array([1.0, 0]), ts, amplitude, rtol=1e-5, atol=1e-7).ys[-1, 0]

    gradient, t = jax.jit(jax.grad(loss)), np.linspace(0, 10, 100_001)
    for centre in 2.0, 2.5, 3.1, 8.0:
        expected = np.trapezoid(np.sin(10 - t) * force(t, centre), t)
        assert_allclose(gradient(0.0, centre), expected, rtol=1e-3)


@pytest.mark.slow
def test_a_float16_parameter_loses_nothing_to_short_steps():
    def loss(w):
        sol = solve(lambda t, y, w: w * jnp.stack([y[1], -y[0]]), jnp.array([1.0, 0]), [0, 1.0], w)
        return 1e-4 * sol.ys[-1, 0]

    assert_allclose(jax.jit(jax.grad(loss))(jnp.float16(200)), -1e-4 * np.sin(200), rtol=2e-3)


def test_an_empty_parameter_has_no_error_to_judge():
    def loss(args):
        return solve(lambda t, y, args: args[1].sum() - args[0] * y, 1.0, [0, 1.0], args).ys[-1]

    assert jax.eval_shape(jax.grad(loss), (1.0, jnp.zeros((0, 2))))[1].shape == (0, 2)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("field", "count"),
    [
        (lambda t, y: jnp.roll(y, 1) * y**2 / 3 + t, 0),
        (lambda t, y: jnp.where(np.arange(3) > 0, y, 0) * jnp.abs(jnp.sin(2.0)), 0),
        (lambda t, y: jax.nn.softplus(jax.nn.gelu(y)), 2),
        (lambda t, y: jnp.exp(-(t**2)) * y / (1 + y), 2),
        (lambda t, y: y**20, 1),
        (lambda t, y: 2**y, 1),
        (lambda t, y: jnp.linalg.solve(jnp.diag(y), jnp.exp(1j * y)).real, 1),
        (lambda t, y: jax.nn.relu(y), "kinked"),
        (lambda t, y: jax.nn.elu(y), "kinked"),
        (lambda t, y: jnp.abs(y), "kinked"),
        (lambda t, y: jax.lax.stop_gradient(y), None),
        (lambda t, y: jax.lax.fori_loop(0, 2, lambda _, y: jnp.tanh(y), y), None),
    ],
)
def test_the_nonlinearities_of_a_field_are_found(field, count):
    found = find_nonlinearities(flatten(jax.make_jaxpr(field)(0.0, jnp.ones(3)).jaxpr))
    assert (found and ("kinked" if found.kinks else len(found.smooth))) == count


def _turning(t, z, k):
    return -1j * k * jnp.exp(-0.1j * t) * z.conj().conj()


def _from_an_energy(t, y, k):
    force = -jax.grad(lambda x: k * jax.nn.softplus(x).sum())(y[:2])
    return jnp.concatenate([y[2:], jnp.linalg.solve(jnp.eye(2) + jnp.outer(y[:2], y[:2]), force)])


_LAYERS = np.random.default_rng(0).normal(size=(2, 8, 200)) / np.array([3, 14])[:, None, None]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("field", "y0", "rtol"),
    [
        (_turning, np.array([1, 1j]), 1e-7),
        (_from_an_energy, np.array([1, -1, 0.5, 0]), 1e-7),
        (lambda t, y, k: jax.nn.relu(y @ (k * _LAYERS[0])) @ _LAYERS[1].T, np.eye(8), 1e-3),
    ],
)
def test_complex_derived_and_kinked_fields_keep_the_forward_steps(field, y0, rtol):
    def loss(k, probe, rtol):
        sol = solve(field, y0, [0, 1.0], k, rtol=rtol, atol=rtol, options=Options(probe=probe))
        return jnp.sum((sol.ys[-1].real + 1) ** 2), sol

    gradient, forward, backward = with_steps(loss)(1.3, rtol)
    above, below = jax.vmap(lambda k: loss(k, None, 1e-12)[0])(1.3 + jnp.array([1e-4, -1e-4]))
    assert backward == forward
    assert_allclose(gradient, (above - below) / 2e-4, rtol=100 * rtol)
