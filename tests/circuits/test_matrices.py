"""Density matrices, unitaries, overlaps and geometric tensors, against dense linear algebra."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.linalg import expm

from adjoint import circuits as qc
from adjoint.circuits import _matrices

from . import random_inputs as rand
from . import reference as ref
from .random_inputs import BACKENDS, assert_close


def dense_tensor(state_at, angles):
    psi = state_at(angles)
    tangents = np.array([ref.slope(state_at, angles, unit) for unit in np.eye(len(angles))])
    along = tangents.conj() @ psi
    return tangents.conj() @ tangents.T - np.outer(along, along.conj())


def every_gate(seed, qubits):
    ops = rand.random_ops(np.random.default_rng(seed), qubits)
    return ops, rand.circuit_of(qubits, ops)


@pytest.mark.quick
def test_unitary_density_matrix_and_overlap():
    (ops, circuit), (other_ops, other) = every_gate(0, 4), every_gate(1, 4)
    state = ref.run(4, ops)
    assert_close(qc.unitary(circuit), np.array([ref.run(4, ops, e) for e in np.eye(16)]).T)
    rows = state.reshape([2] * 4).transpose(3, 1, 0, 2).reshape(4, 4)
    assert_close(qc.density_matrix(circuit, [3, 1]), rows @ rows.conj().T)
    assert_close(qc.overlap(circuit, other), np.vdot(ref.run(4, other_ops), state))


def test_an_overlap_is_differentiable_in_both_circuits():
    def fidelity(a, b):
        first, second = (qc.Circuit(1, [qc.RY(x, wires=0)]) for x in (a, b))
        return abs(qc.overlap(first, second)) ** 2

    assert_close(jax.grad(fidelity, (0, 1))(0.9, 0.2), (-np.sin(0.7) / 2, np.sin(0.7) / 2))


@pytest.mark.parametrize("memory", [None, 20_000], ids=["at once", "column by column"])
def test_the_tensor_of_every_gate(memory, monkeypatch):
    if memory:
        monkeypatch.setenv("ADJOINT_MEMORY_BYTES", str(memory))
    ops, circuit = every_gate(2, 4)
    start = rand.random_state(np.random.default_rng(0), 4)
    expected = dense_tensor(
        lambda a: ref.run(4, rand.with_angles(ops, a), start), np.asarray(circuit.angles)
    )
    assert_close(qc.geometric_tensor(circuit, initial_state=start), expected, 1e-8)


HALF_Z = qc.PauliSum([0.5], ["Z0"])
TURNS_ABOUT_Z = {
    "pulse": lambda x: qc.Evolve(HALF_Z, 0, x),
    "matrix": lambda x: qc.QubitUnitary(jnp.diag(jnp.exp(0.5j * x * np.array([-1, 1]))), 0),
}


@pytest.mark.parametrize("name", TURNS_ABOUT_Z)
def test_the_fisher_information_of_a_parameter_that_is_no_angle(name):
    tensor = qc.geometric_tensor(
        lambda x: qc.Circuit(1, [qc.RY(0.8, 0), TURNS_ABOUT_Z[name](x)]), 0.3
    )
    assert_close(4 * tensor, np.array([[np.sin(0.8) ** 2]]), 1e-7)


@pytest.mark.parametrize("share", [1, 0], ids=["at once", "column by column"])
def test_the_tensor_over_a_pytree_with_shared_angles_and_a_complex_state(share, monkeypatch):
    monkeypatch.setattr(_matrices, "_TANGENTS_SHARE", share)

    def make(p):
        start = qc.StatePrep(p["start"] / jnp.linalg.norm(p["start"]), 0)
        return qc.Circuit(2, [start, qc.RY(p["angle"], 1), qc.CRX(p["angle"] ** 2, [0, 1])])

    def dense(flat):
        angle, start = flat[0], flat[1:3] + 1j * flat[3:]
        ops = [ref.Op("RY", (1,), [angle]), ref.Op("CRX", (0, 1), [angle**2])]
        return ref.run(2, ops, np.kron(start / np.linalg.norm(start), [1, 0]))

    found = qc.geometric_tensor(make, {"angle": 0.7, "start": np.array([0.3 + 1j, -0.8 + 0.2j])})
    assert_close(found, dense_tensor(dense, np.array([0.7, 0.3, -0.8, 1, 0.2])), 1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("share", [1, 0], ids=["at once", "column by column"])
def test_the_tensor_of_a_smooth_pulse(share, monkeypatch):
    monkeypatch.setattr(_matrices, "_TANGENTS_SHARE", share)
    drive = qc.PauliSum([1.0, 0.4], ["X0", "Z0"])

    def make(p):
        pulse = qc.Evolve([(lambda t, a: a * jnp.cos(t), drive)], 0.0, p[1], p[0], rtol=1e-10)
        return qc.Circuit(1, [qc.RY(p[2], 0), pulse])

    def dense(p):
        turn = expm(-1j * p[0] * np.sin(p[1]) * (ref.PAULI["X"] + 0.4 * ref.PAULI["Z"]))
        return turn @ [np.cos(p[2] / 2), np.sin(p[2] / 2)]

    point = np.array([0.9, 1.2, 0.5])
    found = jax.jit(lambda point: qc.geometric_tensor(make, point))(point)
    assert_close(found, dense_tensor(dense, point), 1e-7)


def test_the_tensor_follows_what_the_function_closes_over():
    rate = 1.0

    def make(x):
        return qc.Circuit(1, [qc.RX(rate * x, 0)])

    for rate in 1.0, np.float64(3):
        assert_close(qc.geometric_tensor(make, 0.2), np.array([[rate**2 / 4]]))
    with pytest.raises(ValueError, match="must be finite"):
        qc.geometric_tensor(make, np.nan)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((qc.Circuit(1), 0.3), "already built"),
        ((lambda x: qc.Circuit(1),), "parameters=None"),
        ((lambda x: qc.Circuit(1), [0.5, 2]), "parameter 2, which has no derivative"),
        ((lambda x: qc.RX(x, 0), 0.5), "Expected a Circuit"),
    ],
)
def test_bad_parameters(arguments, message):
    with pytest.raises(TypeError, match=message):
        qc.geometric_tensor(*arguments)


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "share"), list(zip(BACKENDS, [1, 0], strict=False)))
def test_the_tensor_is_differentiable(backend, share, monkeypatch):
    """On the Bloch sphere it is [[1, i sin θ], [-i sin θ, sin² θ]] / 4."""
    monkeypatch.setattr(_matrices, "_TANGENTS_SHARE", share)

    def entries(theta):
        circuit = qc.Circuit(1, [qc.RY(theta, wires=0), qc.RZ(0.3, wires=0)])
        tensor = qc.geometric_tensor(circuit, backend=backend)
        return tensor[1, 1].real + tensor[0, 1].imag

    expected = (np.sin(1.4) + np.cos(0.7)) / 4
    assert_close([jax.grad(entries)(0.7), jax.jacfwd(entries)(0.7)], [expected] * 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: qc.unitary(qc.Circuit(1, qc.BasisState([1], wires=0))), "has no unitary"),
        (lambda: qc.overlap(qc.Circuit(1), qc.Circuit(2)), "1 and 2 wires"),
        (lambda: qc.density_matrix(qc.Circuit(2), [2]), "wire 2"),
        (
            lambda: qc.geometric_tensor(qc.Circuit(1, qc.RX(0.1, wires=0)), initial_state=[1, 1]),
            "not normalised",
        ),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_unitary_too_large_for_memory_is_refused():
    with pytest.raises(MemoryError, match="unitary"):
        qc.unitary(qc.Circuit(24))
