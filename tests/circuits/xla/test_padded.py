"""Outside `jit`, a GPU's sizes take circuits and words as data. Here they run on the CPU."""

import jax
import numpy as np
import pytest

from adjoint import circuits as qc
from adjoint.circuits._dispatch import backend
from tests.circuits import random_inputs as rand
from tests.circuits import reference as ref
from tests.circuits.random_inputs import assert_close

QUBITS = 6


@pytest.fixture(autouse=True)
def _as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(backend, "_XLA_ON_CPU", backend.XLA)


def drawn(seed):
    """The energy of a random circuit, the same by dense matrices, and its angles."""
    rng = np.random.default_rng(seed)
    ops = [op for _ in range(2) for op in rand.random_ops(rng, QUBITS) if "Unitary" not in op.name]
    ops = [*ops[: 12 * seed], rand.random_op(rng, "RY", [seed % QUBITS])]
    terms = rng.normal(size=1 + 9 * seed), rand.random_words(rng, QUBITS, 1 + 9 * seed)
    circuit, matrix = rand.circuit_of(QUBITS, ops), ref.pauli_sum(*terms, QUBITS)

    def ours(angles):
        return qc.expval(circuit.with_angles(angles), qc.PauliSum(*terms), backend="xla")

    def dense(angles):
        return ref.expval(matrix, ref.run(QUBITS, rand.with_angles(ops, angles)))

    return ours, dense, np.concatenate([op.angles for op in ops])


def test_new_gates_lengths_and_words_compile_nothing(compilations):
    for seed in range(6):
        ours, dense, angles = drawn(seed)
        direction = np.random.default_rng(seed).normal(size=len(angles))
        assert_close(ours(angles), dense(angles))
        found = np.asarray(jax.grad(ours)(angles)) @ direction
        assert_close(found, ref.slope(dense, angles, direction), 1e-7)
        if seed == 1:
            warm = len(compilations)
    assert 0 < warm == len(compilations)


@pytest.mark.slow
def test_second_derivatives():
    ours, dense, angles = drawn(4)
    u, v = np.random.default_rng(0).normal(size=(2, len(angles))) / 10
    found = jax.jvp(jax.grad(ours), (angles,), (u,))[1] @ v
    assert_close(found, ref.slope(lambda a: ref.slope(dense, a, u), angles, v), 1e-7)


@pytest.mark.slow
def test_a_batch_of_jacobians_through_matrices_and_many_controls():
    rng = np.random.default_rng(0)
    controlled = rand.random_op(rng, "RY", [4])._replace(
        controls=(0, 1, 2, 3, 5), values=(1, 0, 0, 1, 1)
    )
    ops = [*rand.random_ops(rng, QUBITS)[:30], controlled]
    ops += [rand.random_op(rng, "QubitUnitary", [5, 0, 3])]
    circuit, words = rand.circuit_of(QUBITS, ops), rand.random_words(rng, QUBITS, 2)
    sums, start = [qc.PauliSum([1.0], [word]) for word in words], rand.random_state(rng, QUBITS)

    def ours(angles):
        found = qc.expval(circuit.with_angles(angles), sums, initial_state=start, backend="xla")
        return jax.numpy.stack(found)

    def dense(angles):
        state = ref.run(QUBITS, rand.with_angles(ops, angles), start)
        return np.array([ref.expval(ref.pauli_sum([1], [word], QUBITS), state) for word in words])

    direction, *batch = rng.normal(size=(3, circuit.angles.size))
    for found, point in zip(jax.vmap(jax.jacrev(ours))(np.stack(batch)), batch, strict=True):
        assert_close(found @ direction, ref.slope(dense, point, direction), 1e-7)
