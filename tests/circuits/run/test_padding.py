"""Outside `jit`, a new circuit compiles nothing, and gives what a compiled one does."""

import gc
import pickle
import tracemalloc

import jax
import numpy as np
import pytest

from adjoint import circuits as qc
from tests.circuits import random_inputs as rand
from tests.circuits import reference as ref
from tests.circuits.random_inputs import assert_close

QUBITS = 5


def drawn(seed):
    rng = np.random.default_rng(seed)
    ops = rand.random_ops(rng, QUBITS)[: 6 + seed % 9]
    ops = [op for op in ops if "Unitary" not in op.name or len(op.wires) < 3]
    ops.append(rand.random_op(rng, "RY", [seed % QUBITS]))
    terms = rng.normal(size=2 + seed % 7), rand.random_words(rng, QUBITS, 2 + seed % 7)
    return ops, terms, np.concatenate([op.angles for op in ops])


def ours(ops, terms):
    circuit, observable = rand.circuit_of(QUBITS, ops), qc.PauliSum(*terms)
    return lambda angles: qc.expval(circuit.with_angles(angles), observable)


def dense(ops, terms):
    matrix = ref.pauli_sum(*terms, QUBITS)
    return lambda angles: ref.expval(matrix, ref.run(QUBITS, rand.with_angles(ops, angles)))


@pytest.mark.quick
def test_new_gates_lengths_and_words_compile_nothing(compilations):
    for seed in range(12):
        ops, terms, angles = drawn(seed)
        energy, expected = ours(ops, terms), dense(ops, terms)
        assert_close(energy(angles), expected(angles))
        assert_close(jax.grad(energy)(angles), ref.gradient(expected, angles), 1e-7)
        batch = np.stack([angles, -angles])
        assert_close(jax.vmap(energy)(batch), np.array([expected(row) for row in batch]))
        if seed == 1:
            warm = len(compilations)
    assert 0 < warm == len(compilations)


def test_files_and_other_libraries_compile_nothing(compilations):
    qml, qiskit = pytest.importorskip("pennylane"), pytest.importorskip("qiskit")
    from adjoint.circuits.interop import from_qiskit

    z = qc.PauliSum([1.0], ["Z0"])
    for count in range(2, 7):
        angles, theirs = np.linspace(0.1, 0.3, count), qiskit.QuantumCircuit(QUBITS)
        for parameter in qiskit.circuit.ParameterVector("a", count):
            theirs.ry(parameter, 0)
            theirs.cz(0, 1 + count % 4)

        @qml.qnode(qml.device("adjoint.qubit", wires=QUBITS))
        def node(angles):
            for angle in angles:
                qml.RY(angle, 0)
                qml.CZ([0, 4])
            return qml.expval(qml.Z(0) + 0.0 * qml.X(1 + len(angles) % 3))

        text = qc.to_qasm(from_qiskit(theirs, angles))
        assert_close(qc.expval(qc.from_qasm(text), z), np.cos(angles.sum()))
        slopes = np.full(count, -np.sin(angles.sum()))
        assert_close(jax.grad(lambda a, c=theirs: qc.expval(from_qiskit(c, a), z))(angles), slopes)
        assert_close(np.asarray(qml.grad(node)(qml.numpy.array(angles))), slopes)
        if count == 3:
            warm = len(compilations)
    assert warm == len(compilations)


def test_every_measurement_and_its_gradient_equal_the_compiled_ones():
    rng = np.random.default_rng(0)
    circuit = rand.circuit_of(QUBITS, rand.random_ops(rng, QUBITS))
    words = rand.random_words(rng, QUBITS, 4)

    def loss(angles, coefficients, start):
        sums = qc.PauliSum(coefficients, words), qc.PauliSum([2.0], ["X1"])
        wanted = [*map(qc.Expval, sums), qc.Var(sums[0]), qc.Probs([3, 0]), qc.DensityMatrix([1])]
        results = qc.measure(circuit.with_angles(angles), wanted, initial_state=start)
        return sum(k * (x.real**2).sum() for k, x in enumerate(results, 1)), results

    inputs = circuit.angles, rng.normal(size=4), rand.random_state(rng, QUBITS)
    both = jax.grad(loss, (0, 1, 2), has_aux=True)
    assert_close(both(*inputs), jax.jit(both)(*inputs))


def test_a_pullback_made_outside_jit_works_inside_it():
    ops, terms, angles = drawn(3)
    _, pullback = jax.vjp(ours(ops, terms), angles)
    assert_close(jax.jit(pullback)(1.0)[0], ref.gradient(dense(ops, terms), angles), 1e-7)


def test_an_observable_that_has_been_measured_still_pickles():
    observable = qc.PauliSum([0.5], ["Z1"])
    before = pickle.dumps(observable)
    assert qc.expval(qc.Circuit(2), observable) == 0.5
    assert pickle.dumps(observable) == before
    assert pickle.loads(pickle.dumps(qc.DensityMatrix([1, 0]))).wires == (1, 0)


@pytest.mark.slow
def test_many_structures_leave_memory_flat():
    def held_after(seeds):
        for seed in seeds:
            ops, terms, angles = drawn(seed)
            jax.grad(ours(ops, terms))(angles)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    held_after(range(10))
    tracemalloc.start()
    try:
        early, late = held_after(range(10, 160)), held_after(range(160, 260))
    finally:
        tracemalloc.stop()
    # JAX's own bounded caches are still filling. A kept plan would take five times this.
    assert (late - early) / 100 < 4096
