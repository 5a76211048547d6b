"""Derivatives where channels are singular, absent or many, and of higher order."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from adjoint import circuits as qc
from tests.circuits import reference as ref
from tests.circuits.random_inputs import BACKENDS, assert_close

from . import reference as dense
from .reference import Step

X, Z = (qc.PauliSum([1.0], [word]) for word in ("X0", "Z0"))


@jax.jit
def bloch_vector(p):
    angle, first, second, depolarised, flipped = p
    gates = [
        qc.RY(angle, 0),
        *(qc.AmplitudeDamping(gamma, 0) for gamma in (first, second)),
        qc.DepolarizingChannel(depolarised, 0),
        qc.BitFlip(flipped, 0),
    ]
    return jnp.stack(qc.expval(qc.Circuit(1, gates), [X, Z]))


slopes_of_bloch_vector = jax.jit(jax.jacrev(bloch_vector))


def closed_form(p):
    angle, first, second, depolarised, flipped = p
    kept, shrunk = (1 - first) * (1 - second), 1 - 4 * depolarised / 3
    z = (1 - kept * (1 - jnp.cos(angle))) * (1 - 2 * flipped)
    return shrunk * jnp.stack([jnp.sin(angle) * jnp.sqrt(kept), z])


@pytest.mark.parametrize(
    "rates",
    [
        (0, 0, 0, 0),
        (0.1, 0.2, 0.75, 0.3),
        (0.1, 0, 0.75, 0.5),
        (0.3, 0.999999, 0.7499999, 1),
        (0, 0, 1, 0.5),
    ],
)
def test_rates_at_zero_and_where_channels_are_singular(rates):
    point = jnp.array([0.7, *rates])
    assert_close(slopes_of_bloch_vector(point), jax.jacfwd(closed_form)(point), 1e-11)


def test_full_damping_has_the_slopes_that_it_tends_to():
    x, z = slopes_of_bloch_vector(jnp.array([0.7, 1, 0.2, 0, 0]))
    assert_close(z, [0, 0.8 * (1 - np.cos(0.7)), 0, -4 / 3, -2])
    assert x[1] == -np.inf
    assert_close(np.delete(x, 1), np.zeros(4))
    both = slopes_of_bloch_vector(jnp.array([0.7, 1, 1, 0, 0]))[0, 1:3]
    assert_close(both.sum(), -np.sin(0.7))


def damped_and_turned(p):
    """After the Hadamard, the coherence is on the diagonal, beside what Z on wire 0 was."""
    gates = [qc.RY(p[0], 0), qc.AmplitudeDamping(p[1], 0), qc.Hadamard(0)]
    return jnp.stack(qc.expval(qc.Circuit(1, gates), [X, Z], gradient="forward"))


@pytest.mark.quick
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-7), (np.float32, 1e-3)])
def test_forward_mode_at_full_damping(dtype, tolerance):
    slopes = jax.jit(lambda p, dot: jax.jvp(damped_and_turned, [p], [dot])[1])
    point, by_angle, by_rate = np.array([[0.7, 1], [1, 0], [0, 1]], dtype)
    assert_close(slopes(point, by_angle), [0, 0], tolerance)
    for scale in 1, -1e-12:
        z, x = slopes(point, scale * by_rate) / scale
        assert_close(z, 1 - np.cos(0.7), tolerance)
        assert x == -np.inf
    expected = [1 - np.cos(0.7), -np.sin(0.7)]
    assert_close(slopes(np.array([0.7, 0.75], dtype), by_rate), expected, tolerance)


def test_forward_mode_where_two_channels_damp_fully():
    def coherence(gammas):
        gates = [qc.RY(0.7, 0), *(qc.PhaseDamping(gamma, 0) for gamma in gammas)]
        return qc.expval(qc.Circuit(1, gates), X, gradient="forward")

    slope = jax.jit(jax.vmap(lambda dot: jax.jvp(coherence, [jnp.ones(2)], [dot])[1]))
    assert_close(slope(jnp.array([[1.0, 0], [0, 1], [1, 1]])), [0, 0, -np.sin(0.7)], 1e-7)


@pytest.mark.slow
@pytest.mark.parametrize(
    "second", [jax.hessian, lambda f: jax.jacfwd(jax.jacfwd(f))], ids=["reverse", "forward"]
)
def test_second_derivatives_at_full_damping_are_right_or_not_finite(second):
    hessians = jax.jit(jax.vmap(second(damped_and_turned)))
    (z, x), (_, x_inside) = hessians(jnp.array([[0.0, 1], [0.7, 0.75]]))
    # With no coherence the first derivative in the rate is zero, but the mixed one is infinite.
    assert not np.isfinite([x[0, 1], x[1, 0]]).any()
    assert_close([x[0, 0], z[0, 0]], [0, 0])
    sine, cosine = np.sin(0.7), np.cos(0.7)
    assert_close(x_inside, [[-sine / 2, -cosine], [-cosine, -2 * sine]])


@pytest.mark.slow
def test_forward_mode_at_full_damping_along_a_trajectory():
    def series(gamma):
        def step(angle):
            return qc.Circuit(1, [qc.RY(angle, 0), qc.AmplitudeDamping(gamma, 0), qc.Hadamard(0)])

        return qc.trajectory(step, jnp.array([0.7]), qc.Expval(X), gradient="forward")

    assert_close(jax.jit(jax.jacfwd(series))(1.0), [1 - np.cos(0.7)], 1e-7)


def steps_at(p):
    kraus = np.sqrt(0.5) * np.stack([ref.pauli("II"), ref.pauli("XY")])
    return [
        Step(ref.Op("RY", (0,), p[:1])),
        Step("GeneralizedAmplitudeDamping", (0,), (p[2], 0.3)),
        Step(ref.Op("CRX", (0, 1), p[1:2])),
        Step("QubitChannel", (1, 0), (kraus,)),
        Step(ref.Op("RX", (1,), p[:1])),
        Step("MidMeasure", (1,), ("a",)),
        Step("DepolarizingChannel", (1,), (p[3],), (("a", 1),)),
        Step(ref.Op("IsingXY", (0, 1), p[1:2])),
        Step("MidMeasure", (1,), ("b",), (), 0),
    ]


def energy_at(p, **options):
    return qc.expval(dense.circuit_of(2, steps_at(p)), Z, **options)


def dense_energy_at(p):
    return np.trace(ref.pauli("ZI") @ dense.run(2, steps_at(p))).real


POINT, DIRECTION = np.array([0.7, -1.1, 0.2, 0.75]), np.array([0.3, 1.0, -0.4, 0.6])


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_second_derivatives(backend):
    gradient = jax.grad(functools.partial(energy_at, backend=backend))
    found = jax.jit(lambda p: jax.jvp(gradient, [p], [DIRECTION])[1])(POINT)
    assert_close(found, ref.hessian(dense_energy_at, POINT) @ DIRECTION, 1e-6)


@pytest.mark.slow
def test_forward_mode():
    found = jax.jit(jax.jacfwd(functools.partial(energy_at, gradient="forward")))(POINT)
    assert_close(found, ref.gradient(dense_energy_at, POINT))


def layered(angles, rate):
    def noise(gate):
        return [qc.DepolarizingChannel(rate, wire) for wire in gate.wires]

    def layer(own):
        gates = qc.layer(qc.RY, own, wires=range(3)), qc.layer(qc.CZ, wires=[(0, 1), (1, 2)])
        return [qc.Circuit(3, gates).with_noise(noise), qc.AmplitudeDamping(rate, 0)]

    return qc.expval(qc.Circuit(3, qc.repeat(layer, angles)), Z)


def layered_plainly(angles, rate):
    def conjugated(matrix, rho):
        return matrix @ rho @ matrix.conj().T

    def depolarised(wire, rho):
        flips = (conjugated(ref.embed(ref.PAULI[letter], [wire], 3), rho) for letter in "XYZ")
        return (1 - rate) * rho + rate / 3 * sum(flips)

    def layer(rho, own):
        for wire in range(3):
            y = ref.embed(ref.PAULI["Y"], [wire], 3)
            turn = jnp.cos(own[wire] / 2) * np.eye(8) - 1j * jnp.sin(own[wire] / 2) * y
            rho = depolarised(wire, conjugated(turn, rho))
        for pair in (0, 1), (1, 2):
            rho = conjugated(ref.embed(np.diag([1, 1, 1, -1]), pair, 3), rho)
            rho = depolarised(pair[0], depolarised(pair[1], rho))
        kept = jnp.kron(jnp.diag(jnp.array([1, jnp.sqrt(1 - rate)])), np.eye(4))
        return conjugated(kept, rho) + rate * conjugated(ref.embed(dense.LOWER, [0], 3), rho), None

    rho, _ = jax.lax.scan(layer, jnp.diag(jnp.eye(8, dtype=complex)[0]), angles)
    return jnp.trace(ref.pauli("ZII") @ rho).real


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-10), (np.float32, 1e-4)])
def test_a_deep_circuit_loses_no_digits_at_any_rate(dtype, tolerance):
    angles = np.random.default_rng(0).normal(size=(300, 3)).astype(dtype)
    gradient, plain = (jax.jit(jax.grad(f, (0, 1))) for f in (layered, layered_plainly))
    for rate in np.array([0.001, 0.01, 0.05, 0.2, 0.75], dtype):
        found, expected = gradient(angles, rate), plain(angles.astype(float), float(rate))
        assert found[0].dtype == dtype
        assert_close(found, expected, tolerance)


@pytest.mark.slow
def test_samples_of_a_batch_may_need_different_checkpoints():
    angles, rates = np.random.default_rng(0).normal(size=(20, 3)), jnp.array([0, 0.02, 0.75])
    each = functools.partial(jax.vmap, in_axes=(None, 0))
    found, expected = (each(jax.grad(f, (0, 1)))(angles, rates) for f in (layered, layered_plainly))
    assert_close(found, expected, 1e-10)


@pytest.mark.slow
def test_memory_does_not_grow_with_depth():
    def held(layers):
        def energy(angles, rate):
            def layer(own):
                return qc.layer(qc.RY, own, wires=range(8)), qc.layer(
                    qc.BitFlip, rate, wires=range(8)
                )

            return qc.expval(qc.Circuit(8, qc.repeat(layer, angles)), Z)

        compiled = jax.jit(jax.grad(energy, (0, 1))).lower(jnp.ones((layers, 8)), 0.1).compile()
        return compiled.memory_analysis().temp_size_in_bytes / (16 << 16)

    assert held(1000) < 16


@pytest.mark.slow
@pytest.mark.parametrize(("x64", "p"), [(False, 1e-3), (True, 2e-8), (True, 0.1)])
def test_the_fidelity_of_two_weakly_mixed_states(x64, p):
    def fidelity(p):
        flips = [qc.BitFlip(p, wires=wire) for wire in range(2)]
        turned = qc.Circuit(2, [*flips, qc.RX(0.4, wires=0), qc.CNOT(wires=[0, 1])])
        return qc.fidelity(turned, target.astype(p.dtype.char.upper()))

    def exact(p):
        return (jnp.sqrt(p * q) + jnp.sqrt((1 - p) * (1 - q))) ** 4

    q = 2 * p
    turn = np.array(qc.unitary(qc.Circuit(2, [qc.RX(0.4, wires=0), qc.CNOT(wires=[0, 1])])))
    target = turn @ np.diag(np.kron([1 - q, q], [1 - q, q])) @ turn.conj().T
    for order in (jax.grad, jax.hessian)[: 1 + (p > 0.01)]:
        expected = order(exact)(p)
        with jax.enable_x64(x64):
            found = jax.jit(order(fidelity))(jnp.asarray(p))
        np.testing.assert_allclose(found, expected, rtol=1e-5 if x64 else 1e-2)


@pytest.mark.slow
def test_a_large_derivative_in_a_time_stays_finite():
    def misfit(tg):
        relaxing = qc.ThermalRelaxationError(0.0, 50e-6, 70e-6, tg, wires=0)
        return 1e7 * qc.probs(qc.Circuit(1, [qc.PauliX(wires=0), relaxing]))[1]

    with jax.enable_x64(False):
        found = jax.jit(jax.grad(misfit))(1e-6)
    np.testing.assert_allclose(found, -1e7 / 50e-6 * np.exp(-0.02), rtol=1e-4)


def test_noise_is_not_put_after_a_measurement_that_overwrites_its_condition():
    again = qc.When({"a": 1}, qc.MidMeasure("a", wires=0))
    circuit = qc.Circuit(1, [qc.MidMeasure("a", wires=0), again])
    with pytest.raises(ValueError, match="Give the new measurement another name"):
        circuit.with_noise(lambda gate: qc.BitFlip(0.25, wires=0))


def test_the_hessian_of_probabilities_that_ignore_a_rate():
    def probs(p):
        return qc.probs(qc.Circuit(1, [qc.RY(p[0], 0), qc.PauliError("I", p[1], wires=[0])]))

    expected = np.zeros((2, 2, 2))
    expected[:, 0, 0] = np.cos(0.3) * np.array([-0.5, 0.5])
    assert_close(jax.jit(jax.hessian(probs))(jnp.array([0.3, 0.2])), expected)


def test_the_gradient_of_a_compiled_batch_of_entropies():
    @jax.jit
    @jax.vmap
    @jax.vmap
    def entropies(p):
        return qc.entropy(qc.Circuit(1, [qc.BitFlip(p, 0)]), wires=[0])

    p = jnp.array([[0.1, 0.3, 0.4], [0.2, 0.6, 0.7]])
    assert_close(jax.jit(jax.grad(lambda p: entropies(p).sum()))(p), np.log(1 / p - 1))
