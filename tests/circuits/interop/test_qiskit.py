import jax
import numpy as np
import pytest

from adjoint import circuits as qc
from adjoint.circuits.interop import from_qiskit

qiskit = pytest.importorskip("qiskit")
library, quantum_info = qiskit.circuit.library, qiskit.quantum_info


def assert_same_state(circuit):
    expected = quantum_info.Statevector(circuit).reverse_qargs().data
    np.testing.assert_allclose(qc.state(from_qiskit(circuit)), expected, atol=1e-10)


@pytest.mark.quick
@pytest.mark.parametrize("control", [None, 0, 1])
def test_every_standard_gate(control):
    rng = np.random.default_rng(1)
    circuit = qiskit.QuantumCircuit(5, global_phase=0.3)
    circuit.h(range(5))
    for gate in library.get_standard_gate_name_mapping().values():
        if isinstance(gate, qiskit.circuit.Gate):
            gate = gate.base_class(*rng.normal(size=len(gate.params)))
            if control is not None:
                gate = gate.control(1, ctrl_state=control, annotated=False)
            circuit.append(gate, rng.permutation(5)[: gate.num_qubits].tolist())
    assert_same_state(circuit)


def test_composite_and_matrix_gates():
    inner = qiskit.QuantumCircuit(2, global_phase=0.7)
    inner.h(0)
    inner.cry(0.4, 0, 1)
    circuit = qiskit.QuantumCircuit(4)
    circuit.initialize(quantum_info.random_statevector(4, seed=1), [3, 1])
    circuit.h([0, 2])
    circuit.unitary(quantum_info.random_unitary(8, seed=2), [2, 0, 3])
    circuit.append(inner.to_gate().control(2, ctrl_state=1, annotated=False), [3, 0, 2, 1])
    circuit.append(library.RXGate(0.3).control(1, annotated=True), [1, 2])
    circuit.append(library.CUGate(0.1, 0.2, 0.3, 0.4, ctrl_state=0), [2, 1])
    circuit.append(inner.copy(name="cx").to_gate(), [1, 0])
    circuit.append(library.QFTGate(3), [1, 3, 0])
    circuit.append(library.MCMTGate(library.RYGate(0.5), 1, 2), [0, 3, 2])
    circuit.append(quantum_info.random_clifford(2, seed=3), [3, 0])
    circuit.mcx([0, 1, 3], 2, ctrl_state="011")
    assert_same_state(circuit)


def test_energy_and_gradient_in_qiskits_own_parameters():
    ansatz = library.zz_feature_map(3, reps=1).compose(library.real_amplitudes(3, reps=1))
    ansatz.rx(ansatz.parameters[0].sin() / 3, 1)
    operator = quantum_info.SparsePauliOp(["IXZ", "YYI", "ZII", "III"], [0.5, -1.0, 2.0, 0.25])
    values = np.random.default_rng(2).normal(size=ansatz.num_parameters)

    def theirs(values):
        state = quantum_info.Statevector(ansatz.assign_parameters(values))
        return state.expectation_value(operator).real

    def ours(values):
        return qc.expval(from_qiskit(ansatz, values), from_qiskit(operator))

    energy, gradient = jax.jit(jax.value_and_grad(ours))(values)
    steps = 1e-6 * np.eye(len(values))
    np.testing.assert_allclose(energy, theirs(values), atol=1e-12)
    expected = [(theirs(values + step) - theirs(values - step)) / 2e-6 for step in steps]
    np.testing.assert_allclose(gradient, expected, atol=1e-7)
    by_name = from_qiskit(ansatz, dict(zip(ansatz.parameters, values, strict=True)))
    np.testing.assert_allclose(by_name.angles, from_qiskit(ansatz, values).angles)


def custom_gate(a):
    inner = qiskit.QuantumCircuit(1, global_phase=a / 3)
    inner.ry(a, 0)
    return inner.to_gate()


def annotated(gate, *modifiers):
    return qiskit.circuit.AnnotatedOperation(gate, list(modifiers))


A = qiskit.circuit.Parameter("a")
CONTROL, INVERSE = qiskit.circuit.ControlModifier, qiskit.circuit.InverseModifier()
POWER = qiskit.circuit.PowerModifier
COMMUTING = quantum_info.SparsePauliOp(["XX", "ZZ", "II"], [0.5, -1.0, 0.3])
CLASHING = quantum_info.SparsePauliOp(["XY", "ZI", "II"], [0.5, -1.0, 0.3])
GATES = {
    "controlled custom": lambda a: custom_gate(a).control(1, annotated=False),
    "open controls": lambda a: custom_gate(a).control(2, ctrl_state=1, annotated=False),
    "controlled standard": lambda a: library.XXPlusYYGate(a, 0.3).control(1, annotated=False),
    "annotated control": lambda a: library.RYGate(a).control(2, annotated=True),
    "annotated custom": lambda a: annotated(custom_gate(a), INVERSE, CONTROL(2, 2)),
    "annotated power": lambda a: annotated(
        library.RGate(a, 1), CONTROL(1, 0), POWER(-3), CONTROL(1)
    ),
    "commuting evolution": lambda a: library.PauliEvolutionGate(COMMUTING, a),
    "evolution": lambda a: library.PauliEvolutionGate(CLASHING, a),
    "controlled evolution": lambda a: library.PauliEvolutionGate(CLASHING, a).control(1),
}


def around(gate):
    circuit = qiskit.QuantumCircuit(3)
    circuit.unitary(quantum_info.random_unitary(8, seed=2), range(3))
    circuit.append(gate, [2, 0, 1][: gate.num_qubits])
    return circuit


@pytest.mark.parametrize("name", GATES)
def test_a_parameter_reaches_every_kind_of_gate(name):
    expected = quantum_info.Statevector(around(GATES[name](1.4))).reverse_qargs().data
    circuit = around(GATES[name](A))
    for converted in (
        from_qiskit(circuit, [1.4]),
        from_qiskit(circuit.assign_parameters([1.4])),
        from_qiskit(circuit.assign_parameters({A: 2 * A}), [0.7]),
    ):
        np.testing.assert_allclose(qc.state(converted), expected, atol=1e-10)


@pytest.mark.slow
@pytest.mark.parametrize("name", GATES)
def test_the_gradient_through_every_kind_of_gate(name):
    def theirs(a):
        return quantum_info.Statevector(around(GATES[name](a))).data[7].real

    def ours(a):
        return qc.state(from_qiskit(around(GATES[name](A)), {A: a}))[7].real

    expected = (theirs(1.4 + 1e-6) - theirs(1.4 - 1e-6)) / 2e-6
    np.testing.assert_allclose(jax.jit(jax.grad(ours))(1.4), expected, atol=1e-8)


def test_a_fractional_power_needs_numbers():
    assert_same_state(around(annotated(library.RXGate(7), POWER(0.5), CONTROL(1))))
    with pytest.raises(ValueError, match=r"rx is raised to the power 0\.5"):
        from_qiskit(around(annotated(library.RXGate(A), POWER(0.5))), [1.0])


def test_the_last_letter_is_wire_zero():
    assert from_qiskit(quantum_info.SparsePauliOp("XIZ")).words == ["Z0 X2"]


def test_what_cannot_be_converted_is_refused():
    with pytest.raises(ValueError, match="4 free parameters, but from_qiskit got none"):
        from_qiskit(library.real_amplitudes(2, reps=1))
    with pytest.raises(ValueError, match="not Hermitian"):
        from_qiskit(quantum_info.SparsePauliOp("X", 1j))
    with pytest.raises(TypeError, match="got a str"):
        from_qiskit("XX")
    circuit = qiskit.QuantumCircuit(2, 1)
    circuit.measure(0, 0)
    with circuit.while_loop((0, 1)):
        circuit.x(1)
    with pytest.raises(ValueError, match="Instruction 1: while_loop is not read"):
        from_qiskit(circuit)
