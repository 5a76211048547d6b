"""Every gate on its way out, run by the other library's own simulator against the reference."""

import functools
import re
from importlib import resources

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from adjoint import circuits as qc
from adjoint.circuits import interop

from .. import reference as ref
from ..random_inputs import (
    assert_close,
    circuit_of,
    random_op,
    random_state,
    random_unitary,
    random_words,
)
from .cases import matrix_of, up_to_phase

qml = pytest.importorskip("pennylane")
pytest.importorskip("qiskit_qasm3_import")

from qiskit import qasm2, qasm3, transpile  # noqa: E402
from qiskit.quantum_info import Operator  # noqa: E402

from .pennylane_plugin.cases import needs_jax_interface  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*annotated.*:DeprecationWarning")


def in_qiskit(circuit):
    return Operator(circuit).reverse_qargs().data


def in_pennylane(tape):
    return qml.matrix(tape, wire_order=tape.wires)


ROUTES = {
    "qiskit": lambda circuit: in_qiskit(interop.to_qiskit(circuit)),
    "pennylane": lambda circuit: in_pennylane(interop.to_pennylane(circuit)),
    "qasm 2": lambda circuit: in_qiskit(qasm2.loads(qc.to_qasm(circuit, version=2), strict=True)),
    "qasm 3": lambda circuit: in_qiskit(qasm3.loads(qc.to_qasm(circuit))),
    "qasm 3 and back": lambda circuit: matrix_of(qc.from_qasm(qc.to_qasm(circuit))),
}
EXPORTS = [qc.to_qasm, interop.to_qiskit, interop.to_pennylane]


def assert_exported(route, circuit, expected, tolerance=1e-11):
    """`expected` is the circuit's matrix, or its first columns."""
    found = ROUTES[route](circuit)[:, : expected.shape[1]]
    assert_close(up_to_phase(found, expected) if route == "qasm 2" else found, expected, tolerance)


def assert_ops_exported(route, qubits, ops):
    expected = ref.run(qubits, ops, np.eye(2**qubits, dtype=complex))
    assert_exported(route, circuit_of(qubits, ops), expected)


@pytest.mark.parametrize(
    "route", [pytest.param(one, marks=[pytest.mark.slow] * (one == "qasm 3")) for one in ROUTES]
)
@pytest.mark.parametrize("name", ref.NAMES)
def test_every_gate_plain_inverted_and_controlled(name, route):
    assert_exported(route, *in_every_form(name))


@functools.cache
def in_every_form(name):
    """A circuit of this gate, and its matrix."""
    rng = np.random.default_rng(ref.NAMES.index(name))
    count, ops = ref.FIXED_WIDTH.get(name, [2 if "Unitary" in name else 3])[0], []
    for inverted, values in (False, ()), (True, ()), (False, (1,)), (True, (1, 0)[count > 3 :]):
        wires = rng.permutation(min(count + 2, 5)).tolist()
        op = random_op(rng, name, wires[:count])
        controls = tuple(wires[count : count + len(values)])
        ops.append(op._replace(inverted=inverted, controls=controls, values=values))
    qubits = len(wires)
    return circuit_of(qubits, ops), ref.run(qubits, ops, np.eye(2**qubits, dtype=complex))


def test_version_2_means_the_same_with_the_original_qelib():
    """Qiskit's copy of that file adds a phase to `cu3`, and its parser has gates of its own."""
    qiskits = (resources.files("qiskit") / "qasm/libs/qelib1.inc").read_text()
    original = qiskits.replace("u1((lambda+phi)/2) c;", "")
    assert original != qiskits
    names = ["Identity", "PauliY", "PauliZ", "Hadamard", "S", "T", "SX", "CNOT"]
    names += ["RX", "RY", "RZ", "PhaseShift", "U3"]
    rng, ops = np.random.default_rng(0), []
    for name in names:
        op = random_op(rng, name, [1, 2][: ref.FIXED_WIDTH[name][0]])
        ops += [op, op._replace(inverted=True), op._replace(controls=(0,), values=(1,))]
    text = qc.to_qasm(circuit_of(3, ops), version=2)
    written = set(re.findall(r"^(\w+)\S* .*q\[", text.partition("qreg")[2], re.MULTILINE))
    assert written >= {"cy", "cz", "ch", "crz", "cu1", "ccx", "u3"}
    found = in_qiskit(qasm2.loads(text.replace('include "qelib1.inc";', original)))
    expected = ref.run(3, ops, np.eye(8, dtype=complex))
    assert_close(up_to_phase(found, expected), expected)


@pytest.mark.parametrize("route", ROUTES)
def test_the_edge_cases_of_gates_of_any_width(route):
    options = [("PauliRot", word) for word in ("III", "IZI", "ZZZ", "YIX")]
    options += [("PCPhase", dim) for dim in (0, 5, 8)]
    ops = [ref.Op(name, (2, 0, 1), (0.3 + at,), one) for at, (name, one) in enumerate(options)]
    ops += [ref.Op("MultiControlledX", (1,), option=()), ref.Op("RX", (0,), (1e-20,))]
    assert_ops_exported(route, 3, ops)
    phase = qc.Circuit(1, [qc.GlobalPhase(0.3), qc.GlobalPhase(0.4).controlled(0, [0])])
    assert_exported(route, phase, np.diag(np.exp([-0.7j, -0.3j])))


@pytest.mark.parametrize("name", ["PauliX", "RY"])
def test_version_2_takes_many_controls_with_no_spare_wire(name):
    op = random_op(np.random.default_rng(0), name, [2])
    assert_ops_exported(
        "qasm 2", 6, [op._replace(controls=(5, 0, 3, 1, 4), values=(1, 0, 1, 1, 0))]
    )
    wide = qc.Circuit(17, qc.MultiControlledX(range(17)))
    assert qc.to_qasm(wide, version=2).count(";") < 17**3


@pytest.mark.parametrize("route", ["qasm 2", "qasm 3 and back"])
def test_matrices_with_repeated_or_nearly_repeated_eigenvalues(route):
    rng = np.random.default_rng(0)
    near = ref.pauli_rotation(1e-7, "XYZ") @ ref.controlled(ref.PAULI["X"], (1, 0))
    for matrix in np.eye(8), np.eye(8)[rng.permutation(8)], near, random_unitary(rng, 3):
        assert_ops_exported(route, 3, [ref.Op("QubitUnitary", (1, 2, 0), option=matrix)])


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    "state",
    [random_state(np.random.default_rng(0), 2), np.array([0, -0.6, 0, 0.8]), np.eye(4)[2] * 1j],
    ids=["complex", "real", "basis"],
)
def test_prepared_states(route, state):
    circuit = qc.Circuit(4, [qc.BasisState([1, 0], [3, 1]), qc.StatePrep(state, [2, 0])])
    expected = np.einsum("ca,b,d->abcd", state.reshape(2, 2), [1, 0], [0, 1])
    assert_exported(route, circuit, expected.reshape(-1, 1))


def turn(t):
    return jnp.array([[jnp.cos(t), 1j * jnp.sin(t)], [jnp.sin(t), -1j * jnp.cos(t)]])


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", ["RX", 'a"\nx q[0];\r\u2028y q[0]; /* é'])
def test_a_users_gate_goes_out_as_its_matrix_whatever_its_name(route, name):
    gate = qc.define_gate(name, turn, wires=1)(0.3, wires=0)
    matrix = np.asarray(turn(0.3))
    expected = ref.embed(ref.controlled(matrix.conj().T, (0,)), (1, 0), 2) @ np.kron(
        matrix, np.eye(2)
    )
    assert_exported(route, qc.Circuit(2, [gate, gate.inverse().controlled(1, [0])]), expected)


@pytest.mark.parametrize("route", ROUTES)
def test_single_precision_passes_the_other_librarys_checks(route):
    rng = np.random.default_rng(0)
    state, matrix, diagonal = random_state(rng, 2), random_unitary(rng, 2), np.exp([1j, 2j, 3j, 4j])
    given = {qc.StatePrep: state, qc.QubitUnitary: matrix, qc.DiagonalQubitUnitary: diagonal}
    circuit = qc.Circuit(2, [make(x.astype(np.complex64), [0, 1]) for make, x in given.items()])
    assert_exported(route, circuit, (diagonal * (matrix @ state))[:, None], 1e-6)


def test_gates_keep_their_names_and_every_digit():
    gates = [qc.RX(0.1 + 0.2, 1), qc.CNOT([1, 0]), qc.S(0).inverse(), qc.IsingZZ(1e-5, [0, 2])]
    circuit = qc.Circuit(3, [*gates, qc.RY(-2.0, 0).controlled([1, 2], [1, 0])])
    assert qc.to_qasm(circuit, measure=True).splitlines()[2:] == [
        "qubit[3] q;",
        "rx(0.30000000000000004) q[1];",
        "cx q[1], q[0];",
        "sdg q[0];",
        "// IsingZZ(1.0e-05)",
        "cx q[0], q[2];",
        "rz(1.0e-05) q[2];",
        "cx q[0], q[2];",
        "negctrl @ ctrl @ ry(-2.0) q[2], q[1], q[0];",
        "bit[3] c;",
        "c = measure q;",
    ]
    assert qasm2.loads(qc.to_qasm(circuit, version=2, measure=True)).count_ops()["measure"] == 3
    theirs = [(one.name, one.params) for one in interop.to_qiskit(circuit).data[:4]]
    assert theirs == [("rx", [0.1 + 0.2]), ("cx", []), ("sdg", []), ("rzz", [1e-5])]
    names = [one.name for one in interop.to_pennylane(circuit).operations[1:]]
    assert names == [gate.name for gate in circuit.gates]


@pytest.fixture(scope="module")
def mixed():
    rng = np.random.default_rng(1)
    names = {"DoubleExcitation": 4, "QubitUnitary": 2, "DiagonalQubitUnitary": 2, "IsingXY": 2}
    ops = [random_op(rng, name, rng.permutation(4)[:n].tolist()) for name, n in names.items()]
    ops.append(random_op(rng, "QubitUnitary", [1])._replace(controls=(3,), values=(0,)))
    state = random_state(rng, 4)
    circuit = qc.Circuit(4, [qc.StatePrep(state, range(4)), circuit_of(4, ops)])
    return circuit, ref.run(4, ops, state)


def test_qiskit_transpiles_the_circuit_and_gives_it_back(mixed):
    circuit, expected = mixed
    theirs = interop.to_qiskit(circuit)
    assert_close(in_qiskit(transpile(theirs, basis_gates=["rz", "sx", "cz"]))[:, 0], expected, 1e-7)
    assert_close(matrix_of(interop.from_qiskit(theirs))[:, 0], expected)


def test_a_tape_is_applied_once_in_a_qnode_and_comes_back(mixed):
    circuit, expected = mixed

    @qml.qnode(qml.device("default.qubit"))
    def state():
        for operator in interop.to_pennylane(circuit).operations:
            qml.apply(operator)
        return qml.state()

    assert_close(state(), expected)
    back = interop.from_pennylane(interop.to_pennylane(circuit))
    assert [gate.name for gate in back.gates] == [gate.name for gate in circuit.gates]


@pytest.mark.parametrize("gates", [[], [qc.PauliX(0)], [qc.CNOT([2, 0])]])
def test_a_tape_has_every_wire_in_order(gates):
    assert list(interop.to_pennylane(qc.Circuit(4, gates)).wires) == [0, 1, 2, 3]


@needs_jax_interface
def test_traced_values_reach_pennylane():
    mine = qc.define_gate("mine", turn, wires=1)

    def column(x, bits):
        circuit = qc.Circuit(1, [qc.RY(x, 0), mine(2 * x, 0)])
        (prepared,) = interop.to_pennylane(qc.Circuit(2, qc.BasisState(bits, [0, 1]))).operations
        (weight,), _ = interop.to_pennylane(qc.PauliSum(x[None], ["Z0"])).terms()
        return weight * in_pennylane(interop.to_pennylane(circuit))[:, 0], prepared.data[0]

    found, bits = jax.jit(jax.jacfwd(column, has_aux=True))(0.4, np.array([1, 0]))
    expected = ref.slope(lambda x: x * turn(2 * x) @ ref.pauli_rotation(x, "Y")[:, 0], 0.4, 1.0)
    assert_close(found, expected)
    assert bits.tolist() == [1, 0]


def test_a_pauli_sum_goes_out():
    rng = np.random.default_rng(0)
    weights, words = rng.normal(size=7), ["", "Y2", *random_words(rng, 3, 5)]
    H, expected = qc.PauliSum(weights, words), ref.pauli_sum(weights, words, 4)
    assert_close(in_qiskit(interop.to_qiskit(H, num_wires=4)), expected)
    assert interop.to_qiskit(H).num_qubits == 3
    assert_close(qml.matrix(interop.to_pennylane(H), wire_order=range(4)), expected)
    with pytest.raises(ValueError, match=r"num_wires=2.*from 3 up"):
        interop.to_qiskit(H, num_wires=2)


def doubled(gate):
    return jax.tree.map(lambda leaf: 2 * leaf, gate)


@pytest.mark.parametrize("export", EXPORTS)
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: qc.Evolve(qc.PauliSum([1.0], ["X0"]), 0.0, 1.0), "Evolve (gate 1), which"),
        (lambda: qc.define_gate("G", lambda: np.ones((2, 2)), wires=1)(0), "G (gate 1), whose m"),
        (lambda: doubled(qc.StatePrep(np.array([0.6, 0.8]), 0)), "StatePrep (gate 1), whose st"),
        (lambda: jax.tree.map(lambda x: x * np.nan, qc.RX(np.ones(()), 0)), "RX (gate 1), whose a"),
        (lambda: jax.tree.map(lambda x: np.stack([x, x]), qc.RX(np.ones(()), 0)), "a stack of"),
    ],
)
def test_what_cannot_be_written_is_refused_by_name(export, make, cause):
    with pytest.raises(ValueError, match=f"{export.__name__} .*{re.escape(cause)}"):
        export(qc.Circuit(2, [qc.Hadamard(1), make()]))


@pytest.mark.parametrize("export", EXPORTS[:2])
def test_a_traced_angle_is_refused(export):
    with pytest.raises(ValueError, match=r"RY \(gate 1\), whose values are traced"):
        jax.eval_shape(lambda x: export(qc.Circuit(1, [qc.RX(0.1, 0), qc.RY(x, 0)])), 0.1)


def test_bad_arguments_are_refused():
    with pytest.raises(TypeError, match="got a Gate"):
        qc.to_qasm(qc.PauliX(0))
    with pytest.raises(ValueError, match="version='3'"):
        qc.to_qasm(qc.Circuit(1), version="3")
    with pytest.raises(ValueError, match=r"QubitUnitary \(gate 0\).*limit is 9 wires"):
        qc.to_qasm(qc.Circuit(10, qc.QubitUnitary(np.eye(1024), range(10))))
