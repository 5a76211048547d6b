"""Mass matrices and DAEs, against closed forms, the same systems as ODEs, and SUNDIALS IDAS."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax.experimental.sparse import BCOO
from numpy.testing import assert_allclose

from adjoint.solvers import Event, Jumps, Options, PerSample, SolveError, Status, solve

TIGHT = {"rtol": 1e-9, "atol": 1e-11}
MASS = np.array([1.0, 0])
P = jnp.array([0.8, 1.3, 0.4, 1.1, 0.1, 2.0, 0.5, 0.7])
WEIGHTS = np.random.default_rng(0).normal(size=(3, 2))


def assert_same(found, expected, tolerance=1e-6):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert_allclose(a, b, atol=tolerance * np.abs(b).max(), equal_nan=False)


def hidden_line(t, y, p):
    """Its constraint says that z = p₁ x + p₂ sin t."""
    z, u = y[1], p[1] * y[0] + p[2] * jnp.sin(t)
    return jnp.stack([-p[0] * z, z**3 + z - u**3 - u])


def times(p):
    return jnp.stack([p[4], 0.9, p[5]])


def closed_form(p):
    ts, k = times(p), p[0] * p[1]
    forced = -p[0] * p[2] * (k * jnp.sin(ts) - jnp.cos(ts)) / (1 + k**2)
    x = forced + (p[3] - forced[0]) * jnp.exp(-k * (ts - ts[0]))
    return jnp.sum(jnp.stack([x, p[1] * x + p[2] * jnp.sin(ts)], 1) * WEIGHTS)


def from_a_guess(p, **given):
    y0 = jnp.stack([p[3], 9 * p[0]])
    return jnp.sum(solve(hidden_line, y0, times(p), p, mass=MASS, **TIGHT, **given).ys * WEIGHTS)


def test_the_gradient_includes_an_inconsistent_start():
    assert_same(*(jax.jit(jax.value_and_grad(fn))(P) for fn in (from_a_guess, closed_form)))


@pytest.mark.slow
def test_second_derivatives():
    def product(fn):
        return jax.jit(lambda p: jax.jvp(jax.grad(fn), (p,), (jnp.cos(p),))[1])(P)

    assert_same(product(from_a_guess), product(closed_form))


LEFT, RIGHT = np.array([[1.0, 2], [-3, 0.5]]), np.array([[1.0, 0.7], [-0.4, 2]])


@pytest.mark.parametrize(
    "is_trained", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["known", "trained"]
)
def test_a_singular_mass_with_no_zero(is_trained):
    def mixed(p):
        left, right = (x + jnp.eye(2) * p[1] if is_trained else x for x in (LEFT, RIGHT))
        v0, mass = jnp.linalg.solve(right, jnp.stack([p[3], 0])), left @ np.diag(MASS) @ right
        given = v0, times(p), p
        sol = solve(lambda t, v, p: left @ hidden_line(t, right @ v, p), *given, mass=mass, **TIGHT)
        return jnp.sum(sol.ys @ right.T * WEIGHTS)

    assert_same(*(jax.jit(jax.value_and_grad(fn))(P) for fn in (mixed, closed_form)))


def as_dae_and_as_ode(slope, root, **given):
    """Two losses of x' = slope(t, x, z, p) with z = root(t, x, p). A jump and an event each read
    z and change x, and another event stops the solve."""

    def discontinuities(pair, back, p):
        def kicked(t, y, p, *_):
            x, z = pair(t, y, p)
            return back(x + 0.7 * z)

        low = Event(lambda t, y, p: pair(t, y, p)[1] - p[7], kicked, -1)
        stop = Event(lambda t, y, p: t + pair(t, y, p)[1] - 2.4)
        return {"jumps": Jumps(p[6:7], kicked), "events": [low, stop], **TIGHT}

    def field(t, y, p):
        u = root(t, y[0], p)
        return jnp.stack([slope(t, *y, p), y[1] ** 3 + y[1] - u**3 - u])

    def dae(p):
        more = discontinuities(lambda t, y, p: y, lambda x: jnp.stack([x, 0]), p) | given
        sol = solve(field, jnp.stack([p[3], 0]), times(p), p, mass=MASS, **more)
        return jnp.sum(sol.ys * WEIGHTS) + sol.event_times[0]

    def ode(p):
        more = discontinuities(lambda t, x, p: (x, root(t, x, p)), lambda x: x, p)
        more["gradient"] = "forward" if given.get("gradient") == "forward" else "continuous"
        sol = solve(lambda t, x, p: slope(t, x, root(t, x, p), p), p[3], times(p), p, **more)
        zs = root(jnp.where(sol.reached, sol.ts, sol.state.t), sol.ys, p)
        return jnp.sum(jnp.stack([sol.ys, zs], 1) * WEIGHTS) + sol.event_times[0]

    return dae, ode


@pytest.mark.slow
@pytest.mark.parametrize("gradient", ["continuous", "discrete", "forward"])
def test_jumps_and_events_that_read_the_algebraic_entry(gradient):
    pair = as_dae_and_as_ode(
        lambda t, x, z, p: -p[0] * z,
        lambda t, x, p: p[1] * x + p[2] * jnp.sin(t),
        gradient=gradient,
    )
    differentiate = jax.jacfwd if gradient == "forward" else jax.value_and_grad
    assert_same(*(jax.jit(differentiate(fn))(P) for fn in pair))


def source(t, x, p):
    """It jumps with the time and with the state, and has a kink."""
    steps = jnp.where(t > p[6], 0.6, 0) + jnp.where(x < p[7], 0.5, 0)
    return p[1] * x + steps + jnp.maximum(x - 2.2 * p[2], 0)


def switched_pair(**given):
    def slope(z, p):
        return -p[0] * z * jnp.where(z > 1.45, 0.5, 0.3)

    def dae(p):
        def field(t, y, p):
            return jnp.stack([slope(y[1], p), jnp.sinh(y[1] - source(t, y[0], p))])

        sol = solve(field, jnp.stack([p[3], 0]), times(p), p, mass=MASS, **TIGHT, **given)
        return jnp.sum(sol.ys * WEIGHTS)

    def ode(p):
        xs = solve(
            lambda t, x, p: slope(source(t, x, p), p), p[3], times(p), p, **TIGHT, **given
        ).ys
        return jnp.sum(jnp.stack([xs, source(times(p), xs, p)], 1) * WEIGHTS)

    return dae, ode


@pytest.mark.slow
@pytest.mark.parametrize("gradient", ["continuous", "forward"])
def test_an_algebraic_entry_that_jumps_at_switches_and_across_another(gradient):
    differentiate = jax.jacfwd if gradient == "forward" else jax.value_and_grad
    assert_same(*(jax.jit(differentiate(fn))(P) for fn in switched_pair(gradient=gradient)))


@pytest.mark.slow
def test_a_batch_with_masses_of_its_own_and_a_sample_that_fails():
    def field(t, y, k):
        return {"x": -k * y["z"], "z": y["x"] - y["z"] ** 2}

    def loss(k, masses):
        y0 = {"x": jnp.array([4.0, 9, -1]), "z": jnp.zeros(3)}
        mass = PerSample({"x": masses, "z": jnp.zeros(3)})
        sol = solve(field, y0, [0, 1], k, mass=mass, batch=True, throw=False)
        return sol.ys["z"][:2, -1].sum(), sol.status

    def exact(k, masses):
        return jnp.sum(np.array([2, 3]) - k / masses[:2] / 2)

    given = 0.7, jnp.array([1, 2.5, 1])
    found, status = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(*given)
    assert_same(found, jax.grad(exact, (0, 1))(*given))
    assert status.tolist() == [0, 0, Status.INCONSISTENT]


def finite_elements(size):
    """Heat in a rod whose ends are held at zero by constraints. They are written in each other's
    rows, so that neither has a diagonal entry."""
    mass = scipy.sparse.diags_array([1 / 6, 4 / 6, 1 / 6], offsets=[-1, 0, 1], shape=(size, size))
    pattern = scipy.sparse.lil_array(mass != 0)
    pattern[0, -1] = pattern[-1, 0] = True
    inside = np.pad(np.ones(size - 2), 1)

    def field(t, y, k):
        return jnp.concatenate([1e-9 * y[-1:], k * jnp.diff(y, 2), 1e9 * y[:1]])

    return field, scipy.sparse.csr_array(mass * inside[:, None]), pattern


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sparse", "lumped"])
def test_sparsity_with_constraints_that_need_pivots(kind):
    (field, mass, pattern), angle = finite_elements(41), np.pi / 40
    mass = mass.sum(1) if kind == "lumped" else BCOO.from_scipy_sparse(mass)
    shape = np.sin(angle * np.arange(41))
    rate = (2 - 2 * np.cos(angle)) / (1 if kind == "lumped" else (2 + np.cos(angle)) / 3)

    def middle(k):
        options = Options(sparsity=pattern)
        return solve(field, shape, [0, 50], k, mass=mass, options=options).ys[-1, 20]

    expected = jax.value_and_grad(lambda k: jnp.exp(-50 * rate * k))(2.0)
    assert_same(jax.jit(jax.value_and_grad(middle))(2.0), expected)


def robertson(y, k):
    return [
        -k[0] * y[0] + k[2] * y[1] * y[2],
        k[0] * y[0] - k[2] * y[1] * y[2] - k[1] * y[1] ** 2,
        y[0] + y[1] + y[2] - 1,
    ]


def test_robertson_agrees_with_idas():
    casadi = pytest.importorskip("casadi")
    rates, ts = np.array([0.04, 3e7, 1e4]), np.logspace(-2, 4, 7)
    y, logs = casadi.SX.sym("y", 3), casadi.SX.sym("logs", 3)
    rows = casadi.vertcat(*robertson(y, casadi.exp(logs)))
    system = {"x": y[:2], "z": y[2], "p": logs, "ode": rows[:2], "alg": rows[2]}
    idas = casadi.integrator("idas", "idas", system, 0, ts, {"reltol": 1e-10, "abstol": 1e-14})
    logs = casadi.MX.sym("logs", 3)
    last = casadi.sum2(idas(x0=[1, 0], z0=0, p=logs)["zf"])
    slopes = casadi.jtimes(last, logs, casadi.DM.eye(3))
    expected = casadi.Function("f", [logs], [last, slopes])(np.log(rates))

    def loss(logs):
        given = jnp.array([1, 0, 0.5]), [0, *ts], jnp.exp(logs)
        sol = solve(lambda t, y, k: jnp.stack(robertson(y, k)), *given, mass=[1, 1, 0])
        return sol.ys[1:, 2].sum()

    found = jax.jit(jax.value_and_grad(loss))(jnp.log(rates))
    assert_same(found, [np.array(x).squeeze() for x in expected])


@pytest.mark.parametrize("dtype", [jnp.float64, pytest.param(jnp.float32, marks=pytest.mark.slow)])
def test_a_diode_is_solved_from_a_poor_guess(dtype):
    @jax.jit
    def voltage(guess):
        def field(t, y, _):
            return jnp.stack([0 * y[0], 1e-14 * jnp.expm1(y[1] / 0.025) - y[0]])

        return solve(field, jnp.stack([1e-3, guess]), [0, 1], mass=MASS).ys[:, 1]

    for guess in jnp.array([0, -0.05, 2], dtype):
        assert_allclose(voltage(guess), 0.025 * np.log(1e11), rtol=1e-6)


@pytest.mark.slow
def test_a_bound_ligand_stays_on_its_own_root_in_single_precision():
    def free(total, constant):
        def field(t, y, k):
            return jnp.stack([-0.1 * y[0], y[1] * (y[1] + k + 1 - y[0]) - k * y[0]])

        ys = solve(field, jnp.stack([total, total]), [0, 20.0], constant, mass=MASS).ys
        return ys[-1, 1]

    totals, constants = np.meshgrid(np.linspace(1.5, 5, 20), [0.1, 1e-2, 1e-4, 1e-6])
    with jax.enable_x64(False):
        found = jax.jit(jax.vmap(free))(totals.ravel(), constants.ravel())
    left = totals * np.exp(-2)
    b = constants + 1 - left
    exact = 2 * constants * left / (b + np.sqrt(b**2 + 4 * constants * left))
    assert_allclose(found, exact.ravel(), rtol=2e-3, atol=2e-6)


@pytest.mark.parametrize("is_mixed", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_higher_index_is_refused_by_name(is_mixed):
    left, right = (LEFT, RIGHT) if is_mixed else (np.eye(2),) * 2

    def field(t, v, _):
        x, z = right @ v
        return left @ jnp.stack([z, x - jnp.sin(t)])

    with pytest.raises(SolveError, match="higher index"):
        solve(field, np.linalg.solve(right, [0, 1.0]), [0, 1], mass=left @ np.diag(MASS) @ right)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"mass": np.eye(3)}, r"shape \(3, 3\), but the state has 2 entries"),
        ({"mass": 1j * np.eye(2)}, "Give a real matrix"),
        ({"mass": [1, np.nan]}, "mass holds a NaN"),
        ({"mass": MASS, "method": "dopri5"}, 'takes no mass. Use "stiff"'),
    ],
)
def test_a_bad_mass_is_named(given, message):
    with pytest.raises(ValueError, match=message):
        solve(hidden_line, jnp.ones(2), [0, 1], P, **given)
