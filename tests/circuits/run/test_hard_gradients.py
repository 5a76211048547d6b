"""Small circuits whose gradients other simulators get wrong, or refuse."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import minimize

from adjoint import circuits as qc
from examples.vqe import HAMILTONIANS
from tests.circuits import reference as ref
from tests.circuits.random_inputs import BACKENDS, assert_close

Z = qc.PauliSum([1.0], ["Z0"])

pytestmark = pytest.mark.parametrize("backend", BACKENDS)


@pytest.mark.quick
def test_a_constant_diagonal_before_the_trained_gate(backend):
    def z(x):
        gates = [qc.DiagonalQubitUnitary([1, 1j], wires=0), qc.RY(x, wires=0), qc.RX(0.9, wires=0)]
        return qc.expval(qc.Circuit(1, gates), Z, backend=backend)

    assert jax.grad(z)(0.3) == pytest.approx(-0.18370, abs=1e-5)


def test_orbital_rotations_reach_the_ground_state_of_hydrogen(backend):
    """Two layers of the gate fabric of Anselmetti and others (2021)."""
    hamiltonian, wires = qc.read_hamiltonian(HAMILTONIANS / "H2.txt"), range(4)
    fabric = [qc.OrbitalRotation(np.pi, wires), qc.DoubleExcitation(0.0, wires)]
    fabric.append(qc.OrbitalRotation(0.0, wires))
    circuit = qc.Circuit(4, [qc.BasisState([1, 1, 0, 0], wires), fabric, fabric])
    energy = jax.value_and_grad(
        lambda angles: qc.expval(circuit.with_angles(angles), hamiltonian, backend=backend)
    )
    start = circuit.angles + np.random.default_rng(0).normal(size=6) / 2
    result = minimize(jax.jit(energy), start, jac=True, method="BFGS")
    assert result.fun == pytest.approx(-1.137270, abs=1e-6)


def test_second_derivative_of_one_rotation(backend):
    def z(x):
        return qc.expval(qc.Circuit(1, [qc.RX(x, wires=0)]), Z, backend=backend)

    both = jax.jit(lambda x: (jax.hessian(z)(x), jax.grad(jax.grad(z))(x)))
    assert_close(both(0.3), (-0.95534, -0.95534), 1e-5)


@pytest.mark.quick
def test_coefficients_and_a_start_with_an_amplitude_of_zero(backend):
    words, rotation = ["Z0", "X0 Y1", ""], ref.Op("CRX", (0, 1), [0.4])
    coefficients, start = np.array([0.5, 0.0, 2.0]), np.array([0.6, 0, 0.8j, 0])

    def energy(coefficients, start):
        circuit, hamiltonian = (
            qc.Circuit(2, [qc.CRX(0.4, [0, 1])]),
            qc.PauliSum(coefficients, words),
        )
        return qc.expval(circuit, hamiltonian, initial_state=start, backend=backend)

    def dense(coefficients, start):
        return ref.expval(ref.pauli_sum(coefficients, words, 2), ref.run(2, [rotation], start))

    expected = (
        np.array([dense(one, start) for one in np.eye(3)]),
        ref.gradient(lambda start: dense(coefficients, start), start),
    )
    assert_close(jax.jit(jax.grad(energy, (0, 1)))(coefficients, start), expected)


@pytest.mark.slow
def test_transformations_in_any_order(backend):
    def results(x):
        circuit = qc.Circuit(2, [qc.RY(x[0], wires=0), qc.CRX(x[1] * x[0], wires=[0, 1])])
        wanted = [qc.Probs([1]), qc.Var(Z), qc.State()]
        probs, variance, state = qc.measure(circuit, wanted, backend=backend)
        return jnp.concatenate([probs, variance[None], state.imag])

    def dense(x):
        state = ref.run(2, [ref.Op("RY", (0,), x[:1]), ref.Op("CRX", (0, 1), [x[1] * x[0]])])
        return np.r_[ref.probs([1], state), ref.var(ref.pauli("ZI"), state), state.imag]

    def total(x):
        return results(x).sum()

    batch = np.array([[0.3, 0.8], [1.1, -0.5], [2.0, 0.1]])
    jacobians = np.stack([ref.gradient(dense, x).T for x in batch])
    assert_close(jax.jit(jax.vmap(jax.jacrev(results)))(batch), jacobians)
    assert_close(jax.vmap(jax.grad(jax.jit(total)))(batch), jacobians.sum(1))
    across = jax.jit(jax.jacrev(jax.vmap(total)))(batch)
    assert_close(across, np.eye(3)[:, :, None] * jacobians.sum(1))
    nested = jax.vmap(jax.vmap(total))
    gradient = jax.jit(jax.grad(lambda grid: nested(grid).sum()))(np.stack([batch, batch[::-1]]))
    assert_close(gradient, np.stack([jacobians.sum(1), jacobians.sum(1)[::-1]]))


@pytest.mark.parametrize("qubits", [40, 64, 1000])
def test_a_circuit_too_large_is_refused_with_the_bytes(backend, qubits):
    with pytest.raises(MemoryError, match=r"needs .*bytes.* but \d+ bytes .* available") as caught:
        qc.expval(qc.Circuit(qubits, [qc.RX(0.1, wires=0)]), Z, backend=backend)
    if qubits == 40:
        needed, states = re.search(r"needs (\d+).* for (\d+) state", str(caught.value)).groups()
        assert int(needed) // (16 << 40) == int(states)


def test_a_gradient_needs_more_memory_than_a_value(backend, monkeypatch):
    def z(x):
        return qc.expval(qc.Circuit(21, [qc.RX(x, wires=0)]), Z, backend=backend)

    def room_for(states):
        monkeypatch.setenv("ADJOINT_MEMORY_BYTES", str(states * (16 << 21)))
        jax.clear_caches()

    value, gradient = {"native": (1, 2), "xla": (4, 6)}[backend]
    room_for(gradient + 0.5)
    assert jax.eval_shape(jax.grad(z), 0.1).shape == ()
    room_for(2 * gradient - 0.1)
    with pytest.raises(MemoryError, match=f"batch of gradients .* {2 * gradient} statevectors"):
        jax.eval_shape(jax.vmap(jax.grad(z)), jnp.zeros(2))
    room_for(value - 0.1)
    with pytest.raises(MemoryError, match=f"for {value} statevector"):
        jax.eval_shape(z, 0.1)
    room_for(gradient - 0.1)
    assert jax.eval_shape(z, 0.1).shape == ()
    with pytest.raises(MemoryError, match="gradient"):
        jax.grad(z)(0.1)
