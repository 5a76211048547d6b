import random
import re

import jax
import numpy as np
import pytest
from scipy.linalg import sqrtm

from adjoint import circuits as qc

from ... import reference as ref
from ...random_inputs import assert_close
from ..cases import matrix_of, up_to_phase

pytest.importorskip("openqasm3")
qiskit = pytest.importorskip("qiskit")

from qiskit import qasm3  # noqa: E402
from qiskit.circuit import ParameterVector, library  # noqa: E402
from qiskit.quantum_info import Operator  # noqa: E402

HEADER = 'OPENQASM 3.0;\ninclude "stdgates.inc";\nqubit[3] q;\nbit[3] c;\n'
X, Y, Z = (ref.PAULI[letter] for letter in "XYZ")


def read(text, parameters=None):
    return matrix_of(qc.from_qasm(text, parameters))


def in_qiskit(circuit):
    return Operator(circuit).reverse_qargs().data


@pytest.mark.quick
def test_every_gate_as_qiskit_writes_it():
    rng, circuit = np.random.default_rng(0), qiskit.QuantumCircuit(4)
    for gate in library.get_standard_gate_name_mapping().values():
        if isinstance(gate, qiskit.circuit.Gate) and gate.num_qubits:
            qubits = rng.permutation(4)[: gate.num_qubits].tolist()
            circuit.append(gate.base_class(*rng.normal(size=len(gate.params))), qubits)
    circuit.append(library.RYGate(np.pi / 3).control(2, ctrl_state=1, annotated=False), [3, 0, 1])
    circuit.delay(10, 0)
    found = read(qasm3.dumps(circuit.measure_all(inplace=False)))
    # Qiskit leaves the phase out of the definitions that it writes.
    assert_close(up_to_phase(found, in_qiskit(circuit)), in_qiskit(circuit))


def test_physical_qubits_keep_their_numbers():
    circuit = qiskit.QuantumCircuit(2)
    circuit.h(0)
    circuit.cry(0.3, 0, 1)
    line = qiskit.transpiler.CouplingMap.from_line(4)
    placed = qiskit.transpile(circuit, coupling_map=line, initial_layout=[3, 2])
    assert "$3" in qasm3.dumps(placed)
    assert_close(read(qasm3.dumps(placed)), in_qiskit(placed))


def test_inputs_are_given_by_name_or_in_order_and_may_be_traced():
    t, circuit = ParameterVector("t", 2), qiskit.QuantumCircuit(1)
    circuit.ry(2 * t[0] - t[1].sin() / 3, 0)
    circuit.rx(t[1], 0)
    text, expected = qasm3.dumps(circuit), in_qiskit(circuit.assign_parameters([0.3, 0.5]))
    assert_close(read(text, [0.3, 0.5]), expected)
    assert_close(read(text, {"_t_1_": 0.5, "_t_0_": 0.3}), expected)
    slopes = jax.jit(jax.jacfwd(lambda x: qc.from_qasm(text, x).angles))(np.array([0.3, 0.5]))
    assert_close(slopes, np.array([[2, -np.cos(0.5) / 3], [0, 1]]))
    for wrong in None, [0.3], {"_t_0_": 0.3, "t": 0.5}:
        with pytest.raises(ValueError, match=r"inputs \['_t_0_', '_t_1_'\].*parameters="):
            qc.from_qasm(text, wrong)


def axis(phi):
    return np.cos(phi) * X + np.sin(phi) * Y


def about(generator, angle):
    return np.cos(angle / 2) * np.eye(len(generator)) - 1j * np.sin(angle / 2) * generator


V, E = np.array([[1 + 1j, 1 - 1j], [1 - 1j, 1 + 1j]]) / 2, np.exp(0.3j)
BRAKET = {
    "i": np.eye(2),
    "si": np.diag([1, -1j]),
    "ti": np.diag([1, np.exp(-0.25j * np.pi)]),
    "v": V,
    "vi": V.conj().T,
    "phaseshift(0.3)": np.diag([1, E]),
    "gpi(0.3)": axis(0.3),
    "gpi2(0.3)": about(axis(0.3), np.pi / 2),
    "prx(0.7, 0.3)": about(axis(0.3), 0.7),
    "cnot": ref.controlled(X),
    "cv": ref.controlled(V),
    "ccnot": ref.controlled(X, (1, 1)),
    "cphaseshift(0.3)": np.diag([1, 1, 1, E]),
    "cphaseshift00(0.3)": np.diag([E, 1, 1, 1]),
    "cphaseshift01(0.3)": np.diag([1, E, 1, 1]),
    "cphaseshift10(0.3)": np.diag([1, 1, E, 1]),
    "iswap": np.diag([1, 1j, 1j, 1])[[0, 2, 1, 3]],
    "pswap(0.3)": np.diag([1, E, E, 1])[[0, 2, 1, 3]],
    "xx(0.3)": about(ref.pauli("XX"), 0.3),
    "yy(0.3)": about(ref.pauli("YY"), 0.3),
    "zz(0.3)": about(ref.pauli("ZZ"), 0.3),
    "xy(0.3)": about(ref.pauli("XX"), -0.15) @ about(ref.pauli("YY"), -0.15),
    "ecr": (ref.pauli("XI") - ref.pauli("YX")) / np.sqrt(2),
    "ms(0.3, 0.5, 0.7)": about(np.kron(axis(0.3), axis(0.5)), 0.7),
    "#pragma braket unitary([[0, 0.6 - 0.8im], [1.0im, 0]])": np.array([[0, 0.6 - 0.8j], [1j, 0]]),
}


@pytest.mark.parametrize(("call", "matrix"), BRAKET.items(), ids=list(BRAKET))
def test_brakets_gates_have_their_documented_matrices(call, matrix):
    wires = [2, 0, 1][: len(matrix).bit_length() - 1]
    line = f"{call} {', '.join(f'q[{wire}]' for wire in wires)}{';' * ('#' not in call)}"
    text = f"OPENQASM 3.0;\nqubit[3] q;\n{line}\n#pragma braket result probability all"
    assert_close(read(text), ref.embed(matrix, wires, 3))


def test_a_verbatim_box_and_a_matrix_on_physical_qubits():
    text = """OPENQASM 3.0;
        bit[1] b;
        #pragma braket verbatim
        box{
        rx(0.1) $0;
        }
        #pragma braket unitary([[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 0, -1im], [0, 0, 1im, 0]]) $2, $0
        b[0] = measure $0;"""
    expected = ref.embed(ref.controlled(Y), [2, 0], 3) @ ref.embed(about(X, 0.1), [0], 3)
    assert_close(read(text), expected)


G = "gate g(t) a, b { ry(t) a; gphase(t / 2); cx a, b; }"
G_MATRIX = ref.controlled(X) @ np.kron(about(Y, 0.6), np.eye(2)) * E


@pytest.mark.parametrize(
    ("body", "matrix", "wires"),
    [
        ("negctrl @ ctrl @ y q[2], q[0], q[1];", ref.controlled(Y, (0, 1)), [2, 0, 1]),
        ("negctrl(2) @ gphase(0.3) q[0], q[2];", np.diag([E, 1, 1, 1]), [0, 2]),
        ("inv @ pow(3) @ rx(0.2) q[1]; pow(0) @ x q;", about(X, -0.6), [1]),
        ("pow(0.5) @ x q[0];", V, [0]),
        ("pow(0.5) @ inv @ z q[0];", np.diag([1, 1j]), [0]),
        ("inv @ pow(0.5) @ ctrl @ z q[0], q[1];", np.diag([1, 1, 1, -1j]), [0, 1]),
        ("pow(0.5) @ rx(7) q[0];", sqrtm(about(X, 7)), [0]),
        ("pow(0.5) @ gphase(0.6 - tau);", E * np.eye(2), [0]),
        (G + "ctrl @ inv @ g(0.6) q[0], q[2], q[1];", ref.controlled(G_MATRIX.conj().T), [0, 2, 1]),
        (G + "pow(-2) @ g(0.6) q[0], q[1];", np.linalg.matrix_power(G_MATRIX, -2), [0, 1]),
        (G + "pow(0.5) @ g(0.6) q[1], q[0];", sqrtm(G_MATRIX), [1, 0]),
        ("gate f a { y a; } gate y a { z a; y a; } f q[0]; y q[1];", np.kron(Y, Y @ Z), [0, 1]),
        ("x q[0:1]; y q[{2}]; z q[-1];", ref.kron(X, X, Z @ Y), [0, 1, 2]),
        ("let r = q[2] ++ q[0:1]; reset r; y r[0]; bit d = measure r[1];", Y, [2]),
        (
            "const int n = 5 / 2; for int i in [n:-1:1] { rx(i * π / 8) q[0]; }",
            about(X, 3 * np.pi / 8),
            [0],
        ),
        ("for float t in {0.1, 0.2} { const float u = 2 * t; ry(u) q[0]; }", about(Y, 0.6), [0]),
        ("for int i in [0:2] for int j in [1:i] rx(0.1) q[0];", about(X, 0.3), [0]),
        ("gate f a { for int i in [1:2] { rz(2 ** -i) a; } } f q[0];", about(Z, 0.75), [0]),
        ("x q[0]; /* y q[0];\n*/ // z q[0];\n#pragma braket result a; h q;\ny q[0];", Y @ X, [0]),
    ],
)
def test_modifiers_definitions_and_loops(body, matrix, wires):
    assert_close(read(HEADER + body), ref.embed(matrix, wires, 3))


def test_plain_calls_are_read_as_the_parser_reads_them():
    lines = ["rx(-3*pi/4) q[0]", "U(pi,1e-3, -2.) q", "negctrl(2) @ inv @ s q[2],q[0] , q[1]"]
    lines += ["const float t = 2", "rz(t)q[1]", "barrier q", "ctrl @ p(pi/2) q[1], q[0]", "h\nq"]
    text = HEADER + ";".join(lines) + ";"
    # A slice is never plain.
    sliced = re.sub(r"\bq\[(\d)\]", r"q[\1:\1]", re.sub(r"(?<!\] )\bq;", "q[:];", text))
    assert_close(read(text), read(sliced), 1e-15)


PROGRAM = HEADER + "h q[0];\nrx(-0.5) q[1];\n#pragma braket result state_vector\ncx q[0], q[1];\n"


@pytest.mark.parametrize(
    "content",
    [
        PROGRAM.encode("utf-8-sig"),
        PROGRAM.replace("\n", "\r\n").encode("utf-16"),
        PROGRAM.replace("\n", " // é; gate {\r").encode("cp1252"),
        PROGRAM.replace("-0.5", "\u22120.5").replace(" ", "\u00a0").encode(),
        PROGRAM.replace("OPENQASM 3.0;", "/* OPENQASM 2.0; */").encode(),
    ],
)
def test_reads_a_file_as_people_save_it(tmp_path, content):
    (tmp_path / "program.qasm").write_bytes(content)
    expected = str(qc.Circuit(3, [qc.Hadamard(0), qc.RX(-0.5, 1), qc.CNOT([0, 1])]))
    assert str(qc.read_qasm(tmp_path / "program.qasm")) == str(qc.from_qasm(content)) == expected


def test_only_a_file_may_include_another(tmp_path):
    (own := tmp_path / "mine.inc").write_text("gate turn(t) a { ry(2 * t) a; }")
    (path := tmp_path / "program.qasm").write_text(HEADER + 'include "mine.inc"; turn(0.2) q[1];')
    assert_close(qc.read_qasm(path).angles, np.array([0.4]))
    with pytest.raises(ValueError, match="line 5: from_qasm reads no files"):
        qc.from_qasm(HEADER + f'include "{own}";')
    own.write_text('\ninclude "mine.inc";')
    with pytest.raises(ValueError, match=r"mine\.inc, line 2: .*include itself"):
        qc.read_qasm(path)


def test_a_path_and_a_program_are_not_mistaken():
    with pytest.raises(ValueError, match="Use read_qasm"):
        qc.from_qasm("circuit.qasm")
    with pytest.raises(ValueError, match="Pass it to from_qasm"):
        qc.read_qasm(PROGRAM)


def test_definitions_may_nest_deeper_than_python_recurses():
    chain = "".join(f"gate g{i + 1} a {{ g{i} a; }}\n" for i in range(1100))
    assert len(qc.from_qasm(HEADER + "gate g0 a { x a; }" + chain + "g1100 q[0];")) == 1


DOUBLINGS = "".join(f"gate g{i + 1} a {{ g{i} a; g{i} a; }}" for i in range(80))
TOO_MANY = "limit of 1,000,000 gates"


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("c = measure q;\nif (c[0]) { c[0] = measure q[1];\nx q; }", "line 7: .*has replaced"),
        ("c = measure q;\nfor int i in [0:1] { if (c[0]) break; }", "line 6: .*leaves its loop"),
        ("c = measure q[0];", "line 5: 1 qubits are measured into 3 bits"),
        ("while (true) { x q; }", "line 5: this loop never ends"),
        ("c[0] = measure q[0];\nwhile (c[0]) { x q[1]; }", "line 6: .*length of a loop"),
        ("for i in [0:1] { x q; }", "line 5: .*Give the loop's variable a type"),
        ('for int i in [0:10 ** 18] { c = "000"; }', TOO_MANY),
        ("x q;\n#pragma braket noise bit_flip(0.1) q[0]", "line 6: .*bit_flip.*adds noise"),
        ("#pragma vendor flip q[0]", "line 5: cannot read the pragma"),
        ("#pragma braket unitary([[1, 0], [0, 2]]) q[0]", "line 5: .*not unitary"),
        ("#pragma braket unitary([[1, 0], [0, 1]]) q", "line 5: .*8 rows"),
        ("@twirl\nx q;", "annotation @twirl"),
        ("defcal x q { play; }", "line 5: pulse calibrations"),
        ("def f(qubit a) { x a; }\nf(q);", "line 6: f takes 1 qubits as a, but got 3"),
        ("x q;\nhadamard q[0];", "line 6: the gate 'hadamard' is not defined"),
        ("gate g a { g a; }\ng q;", "line 6: the gate 'g' is not defined"),
        ("gate g a { x q; }\ng q[0];", "line 6: the qubit 'q' is not defined"),
        ("d = measure q;", "line 5: 'd' is not defined"),
        ("x q[3];", "line 5: index 3 is out of range"),
        ("rx q[0];", "line 5: rx takes 1 angles"),
        ("cx q[0], q[0];", "line 5: cx got one qubit twice"),
        ("qubit[2] r; cx q, r;", r"line 5: .*sizes \[2, 3\]"),
        ("x $0;", "line 3: q is declared beside physical qubits"),
        ("x q;\ny q[0]\nz q[0];", "line 7: did not expect 'z'"),
        ("x q;\n`", "line 6: did not expect the character '`'"),
        ("x q; /* y q;", "line 5: a comment is not closed"),
        ("rx(1e999) q[0];", "line 5: .*finite"),
        ("rx(9 ** 9 ** 9) q[0];", "line 5: .*overflows"),
        ("rx(1 / 2) q[0];", r"line 5: .*Write 1\.0/2"),
        ("qubit[4000000000] big;", "line 5: big takes the qubits past the limit"),
        ("bit[4000000000] big;", "line 5: big takes the classical bits past the limit"),
        ("x $4096;", r"line 5: \$4096 takes the qubits past the limit"),
        ("gate g0 a { }" + DOUBLINGS + "\ng80 q[0];", f"line 6: .*{TOO_MANY}"),
        ("pow(1e18) @ x q[0];", TOO_MANY),
        ("gate g(n) a { pow(n) @ x a; } g(1e18) q[0];", TOO_MANY),
        ("for int i in [0:1000] { for int j in [0:1000] { } }", TOO_MANY),
        ("for int i in [1:2] { for int j in [0:i * 10 ** 18] x q; }", TOO_MANY),
        ("for int i in [0:5000] for int j in [0:i] x q[0];", TOO_MANY),
        ("qubit[4000] r;" + "h r;" * 300, TOO_MANY),
        ("".join(f"gate g{i} a {{ }}" for i in range(5001)), "limit of 5,000 gates"),
        ("rx(" + "1+" * 200_000 + "1) q;", "line 5: .*limit of 2,000 operators"),
        ("x q;" * 1_000_000, "limit of 1,000,000 statements"),
        (" " * (17 << 20), "limit of 16 MiB"),
    ],
    ids=lambda value: value[:24],
)
def test_an_error_names_its_line_and_cause(body, cause):
    with pytest.raises(ValueError, match=cause):
        qc.from_qasm(HEADER + body)


PIECES = [
    *"();{}[],-*/0:@$ \n",
    *("gate", "qubit", "bit", "for", "measure", "reset", "ctrl", "pow", "inv", "gphase", "let"),
    *("q", "a", "t", "g", "i", "pi", "sqrt", "1e308", "0.5", "9" * 25, "#pragma", '"'),
]


@pytest.mark.slow
def test_a_damaged_program_is_read_or_refused_with_a_message():
    whole = (
        HEADER + G + "\nfor int i in [0:1] { pow(2) @ ctrl @ rx(i) q[i], q[2]; }\ng(pi) q[1], q[0];"
    )
    rng, messages = random.Random(0), []
    for _ in range(300):
        tokens = re.findall(r"[\w.]+|\W", whole)
        at = rng.randrange(len(tokens))
        tokens[at : at + rng.randrange(2)] = rng.choices(PIECES, k=rng.randrange(3))
        try:
            qc.from_qasm("".join(tokens))
        except ValueError as error:
            messages.append(str(error))
    assert 100 < len(messages) < 300
    assert all(message.startswith("The program") for message in messages)
