"""Small solves run with a thread for each sample. Most other tests take that path too."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from adjoint import solvers
from adjoint._threads import launch
from adjoint.solvers import BackwardProbe, Event, Jumps, Options, PerSample, _self_check, solve


def decay(t, y, k):
    return -k * y


def final(field=decay, size=2, **given):
    return lambda k: solve(field, jnp.ones(size), [0, 1.0], k, **given).ys[-1].sum()


@pytest.mark.quick
def test_a_vmap_of_a_gradient_is_two_kernels():
    gradient = jax.vmap(jax.grad(final()))
    paths = solvers.backend_info(gradient, ks := np.linspace(0, 2, 50))
    assert [path[:2] for path in paths] == [("forward pass", "native"), ("backward pass", "native")]
    assert all("for 50 samples" in path.detail for path in paths)
    assert_allclose(jax.jit(gradient)(ks), -2 * np.exp(-ks), rtol=1e-5)


def on_the_host(t, y, k):
    return -k * y * jax.pure_callback(np.ones_like, jax.typeof(t), t, vmap_method="sequential")


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        ({"size": 33}, "an array of 33 entries"),
        ({"field": lambda t, y, k: -k * jnp.fft.ifft(jnp.fft.fft(y)).real}, "the operation fft"),
        ({"field": on_the_host}, "needs a library or the host"),
    ],
)
def test_what_a_thread_cannot_do_runs_on_xla_and_says_why(given, reason):
    ((_, backend, detail),) = solvers.backend_info(final(**given), 1.0)
    assert (backend, reason in detail) == ("xla", True)
    assert_allclose(final(**given)(1.0), given.get("size", 2) / np.e, rtol=1e-6)
    with pytest.raises(ValueError, match=rf'{reason}.*Pass backend="auto"'):
        final(**given, options=Options(backend="native"))(1.0)


def test_the_back_end_can_be_chosen():
    ((_, backend, _),) = solvers.backend_info(final(options=Options(backend="xla")), 1.0)
    assert backend == "xla"
    with pytest.raises(ValueError, match=r"backend is 'cuda'\. Choose from"):
        final(options=Options(backend="cuda"))(1.0)


def test_a_sample_does_not_depend_on_its_neighbours_and_shared_sums_repeat():
    ts = np.linspace(0, 5, 50)

    def loss(k, w, probe):
        def field(t, y, args):
            return jnp.stack([args[0] * y[1], -args[0] * y[0], args[1] * y[3], -args[1] * y[2]])

        y0 = jnp.zeros((len(w), 4)).at[:, 0].set(1)
        sol = solve(field, y0, ts, (k, PerSample(w)), batch=True, options=Options(probe=probe))
        return sol.ys[..., ::2].sum(), (sol.ys, sol.stats.steps)

    def run(w):
        (k_bar, probe), (ys, steps) = gradient(1.0, w, BackwardProbe(w.shape))
        return k_bar, ys, probe.steps == steps

    gradient, w = jax.jit(jax.grad(loss, (0, 2), has_aux=True)), np.linspace(0.1, 1, 200)
    (k_bar, ys, kept), (_, other_ys, other_kept) = run(w), run(np.where(w < 1, w[::-1], 30))
    assert kept.all()
    assert other_kept.tolist() == [True] * 199 + [False]
    assert_array_equal(ys[1:], other_ys[-2::-1])
    assert_allclose(k_bar, -200 * np.sum(ts * np.sin(ts)), rtol=1e-5)
    assert all(run(w)[0] == k_bar for _ in range(5))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["dopri5", "stiff"])
def test_hard_cases_match_their_closed_form(method):
    """A switch, a table, jumps, events, replays and a failed sample. `make sanitize` runs this."""

    def height(p):
        def field(t, y, p):
            return jnp.stack([y[1], -p[0], jnp.where(t < p[1], 1, 0) * jnp.interp(t, knots, knots)])

        bounce = Event(lambda t, y, p: y[0], lambda t, y, p: y * jnp.array([1, -1, 1]), -1)
        count = Jumps(np.linspace(0.1, 2.9, 70), lambda t, y, p, i: y.at[2].add(p[1]))
        options = Options(anchors=4, max_step=0.004, max_events=3, backend="native")
        given = {"events": bounce, "jumps": count, "method": method, "throw": False}
        ys = solve(field, jnp.array([1.0, 0, 0]), 3 * knots, p, options=options, **given).ys
        return ys[-1, 0] + ys[-1, 2]

    def exact(p):
        return 1 - p[0] / 2 * (3 - 2 * jnp.sqrt(2 / p[0])) ** 2 + p[1] ** 2 / 2 + 70 * p[1]

    knots, ps = np.linspace(0, 1, 80), np.array([[1, 0.5], [0.7, 0.9], [500, 0.3]])
    found, expected = (jax.jit(jax.vmap(jax.value_and_grad(fn)))(ps) for fn in (height, exact))
    for own, other in zip(found, expected, strict=True):
        assert_allclose(own[:2], other[:2], rtol=1e-5)
        assert np.isnan(own[2]).all()


@pytest.mark.slow
@pytest.mark.parametrize("method", ["dopri5", "stiff"])
def test_no_step_copies_the_tape(method, monkeypatch):
    def loss(p):
        def field(t, y, p):
            return jnp.stack(
                [y[1], jnp.where(y[0] > p[0], -1, -2) + jnp.interp(t, knots, knots) / 9]
            )

        bounce = Event(lambda t, y, p: y[0], lambda t, y, p: y * jnp.array([1, -p[1]]), -1)
        kick = Jumps(np.linspace(1, 2, 300), lambda t, y, p, i: y + 1e-3)
        given = {"events": bounce, "jumps": kick, "method": method, "rtol": 1e-6, "atol": 1e-6}
        return solve(field, jnp.array([1.0, 0]), np.linspace(0, 3, 500), p, **given).ys.sum()

    def translate(*given):
        kernels.append(kernel := original(*given))
        return kernel

    kernels, original, knots = [], launch.translate, np.linspace(0, 3, 400)
    monkeypatch.setattr(launch, "translate", translate)
    solvers.backend_info(jax.vmap(jax.grad(loss)), np.ones((2, 2)))
    # The outermost loop of the forward kernel repeats the whole pass, which clears its tape first.
    for kernel, least_depth in zip(kernels, (2, 1), strict=True):
        assert max(size for depth, size in kernel.longest.items() if depth >= least_depth) < 200


@pytest.mark.slow
def test_the_check_for_a_card_passes_on_a_cpu_and_can_fail(monkeypatch):
    assert _self_check.compare(samples=8).agrees
    by_kernel = launch._by_kernel

    def damaged(*operands, **given):
        return [x * 1.1 if x.dtype.kind == "f" else x for x in by_kernel(*operands, **given)]

    monkeypatch.setattr(launch, "_by_kernel", damaged)
    verdict = _self_check.compare(samples=8)
    assert (verdict.agrees, "differed from XLA's" in verdict.fault) == (False, True)
