import jax
import numpy as np
import pytest
import scipy.sparse

from adjoint import circuits as qc
from adjoint.circuits._gates.table import GATES
from adjoint.circuits.interop import from_pennylane

qml = pytest.importorskip("pennylane")

from .cases import needs_jax_interface  # noqa: E402

RNG = np.random.default_rng(0)
UNITARY = np.linalg.qr(RNG.normal(size=(4, 4)) + 1j * RNG.normal(size=(4, 4)))[0]
HERMITIAN = UNITARY + UNITARY.conj().T
LABELS = ["a", 7, "c", 0]
START = [qml.Rot(*RNG.normal(size=3), wires=wire) for wire in LABELS]
START += [qml.CNOT(LABELS[:2]), qml.CNOT(LABELS[1:3])]


def default_qubit(operations, measurements):
    tape = qml.tape.QuantumScript(operations, measurements)
    return qml.execute([tape], qml.device("default.qubit", wires=LABELS))[0]


def operators():
    named = [name for name, row in GATES.items() if row.wires] + ["U1", "U2", "CH", "SISWAP", "CCZ"]
    for kind in (getattr(qml, name) for name in named):
        order = RNG.permutation(3 if kind.num_wires < 4 else 4)[: kind.num_wires]
        yield kind(*RNG.normal(size=kind.num_params), wires=[LABELS[i] for i in order])
    yield from [
        qml.PauliRot(0.3, "XIY", ["c", "a", 7]),
        qml.PCPhase(0.4, 3, [7, "a"]),
        qml.MultiRZ(0.5, ["a", "c"]),
        qml.GlobalPhase(0.6),
        qml.MultiControlledX(["c", "a", 7], control_values=[0, 1]),
        qml.QubitUnitary(UNITARY, ["c", "a"]),
        qml.DiagonalQubitUnitary(np.exp([1j, 2j]), "c"),
        qml.ControlledQubitUnitary(UNITARY, [7, "c", "a"]),
        qml.QFT(["c", 7, "a"]),
        qml.pow(qml.RX(0.7, "a"), 2.5),
        qml.pow(qml.SWAP(["a", 7]), 0.5),
        qml.evolve(qml.X("a") @ qml.Y(7), 0.8),
        qml.evolve(qml.X("a") + qml.Z("a"), 0.9),
        qml.RX(0.1, "a") @ qml.RY(0.2, "a"),
        qml.Barrier(["a"]),
    ]


@pytest.mark.parametrize("form", ["plain", "adjoint", "controlled"])
def test_operators_act_as_on_default_qubit(form):
    operations = list(operators())
    if form == "adjoint":
        operations = [qml.adjoint(op) for op in operations]
    if form == "controlled":
        operations = [qml.ctrl(op, 0, [0]) for op in operations if 0 not in op.wires]
    circuit = from_pennylane(qml.tape.QuantumScript(START + operations), LABELS)
    expected = default_qubit(START + operations, [qml.state()])
    np.testing.assert_allclose(qc.state(circuit), expected, atol=1e-10)


def test_observables_and_measurements():
    sparse = scipy.sparse.csr_matrix(HERMITIAN)
    measurements = [
        qml.expval(qml.Hamiltonian([0.5, -2.0], [qml.X("a") @ qml.Y(7), qml.Identity("c")])),
        qml.var(qml.Hadamard("c") @ qml.Z(0)),
        qml.expval(0.5 * qml.Hermitian(HERMITIAN, ["c", "a"]) @ qml.X(7) + qml.Z(0)),
        qml.expval(qml.Projector([1, 0], [7, "a"])),
        qml.var(qml.Projector(UNITARY[0], ["c", 7])),
        qml.expval(qml.SparseHamiltonian(sparse, [7, "a"])),
        qml.probs(["c", "a"]),
        qml.state(),
    ]
    circuit = from_pennylane(qml.tape.QuantumScript(START), LABELS)
    found = qc.measure(circuit, from_pennylane(measurements, LABELS))
    for ours, theirs in zip(found, default_qubit(START, measurements), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-12)


def test_an_operator_is_an_observable_if_it_is_hermitian():
    assert from_pennylane(2 * qml.Z(3) @ qml.X(1)).words == ["X1 Z3"]
    hopping = qml.jordan_wigner(qml.FermiC(0) * qml.FermiA(1) + qml.FermiC(1) * qml.FermiA(0))
    assert {"X0 X1", "Y0 Y1"} <= set(from_pennylane(hopping).words)
    assert from_pennylane(qml.pauli.PauliWord({2: "Y"})).words == ["Y2"]
    assert isinstance(from_pennylane(qml.X(1), as_gate=True), qc.Gate)
    assert isinstance(from_pennylane(qml.RX(0.5, 1)), qc.Gate)


@needs_jax_interface
def test_traced_parameters_stay_differentiable():
    def energy(angle, weight):
        tape = qml.tape.QuantumScript([qml.RX(angle, 0), qml.RZ(0.5, 0)])
        return qc.expval(from_pennylane(tape), from_pennylane(weight * qml.Z(0)))

    found = jax.jit(jax.grad(energy, (0, 1)))(0.3, 2.0)
    np.testing.assert_allclose(found, [-2 * np.sin(0.3), np.cos(0.3)])


def test_what_cannot_be_converted_is_refused():
    with pytest.raises(ValueError, match=r"'a' has no number.*wire_order"):
        from_pennylane(qml.X("a"))
    with pytest.raises(ValueError, match=r"\['a'\] are not in wire_order"):
        from_pennylane(qml.X("a"), ["b"])
    with pytest.raises(ValueError, match="batch"):
        from_pennylane(qml.RX(np.ones(3), 0))
    with pytest.raises(TypeError, match="gradient would be lost"):
        qml.grad(lambda x: from_pennylane(qml.RX(x, 0)))(qml.numpy.array(0.1))
    with pytest.raises(qml.exceptions.DeviceError, match="BitFlip is not unitary"):
        from_pennylane(qml.adjoint(qml.BitFlip(0.1, 0)))
