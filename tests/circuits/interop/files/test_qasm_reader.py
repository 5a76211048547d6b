import gc
import random
import re
from pathlib import Path

import jax
import numpy as np
import pytest

from adjoint import circuits as qc

from ... import reference as ref
from ..cases import state_of, up_to_phase

qasm2 = pytest.importorskip("qiskit.qasm2")
quantum_info = pytest.importorskip("qiskit.quantum_info")

QASMBENCH = Path(__file__).parents[4] / "../shared/data/qasmbench"
needs_qasmbench = pytest.mark.skipif(
    not QASMBENCH.is_dir(), reason="The QASMBench files are not beside the checkout."
)
HEADER = 'OPENQASM 2.0;\ninclude "qelib1.inc";\nqreg q[2];\ncreg c[2];\n'
PROGRAM = HEADER + "h q[0];\nrx(-0.5) q[1];\ncx q[0],q[1];\nbarrier q;\nmeasure q -> c;\n"


def qiskit_state(path):
    circuit = qasm2.load(path, custom_instructions=qasm2.LEGACY_CUSTOM_INSTRUCTIONS)
    circuit.data = [one for one in circuit.data if one.name != "measure"]
    return quantum_info.Statevector(circuit).reverse_qargs().data


@pytest.fixture
def write(tmp_path):
    def write(content, name="program.qasm"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


@pytest.mark.quick
@needs_qasmbench
@pytest.mark.parametrize(
    "name",
    [
        *("adder_n10", "basis_change_n3", "bell_n4", "bigadder_n18", "dnn_n2", "ising_n10"),
        *("qaoa_n6", "qaoa_n6_transpiled", "qft_n4", "qpe_n9", "sat_n11", "variational_n4"),
        *("vqe_n4", "wstate_n3"),
    ],
)
def test_qasmbench_gives_qiskits_state(name):
    path = QASMBENCH / f"{name}.qasm"
    np.testing.assert_allclose(state_of(qc.read_qasm(path)), qiskit_state(path), atol=1e-12)


@needs_qasmbench
def test_a_qasmbench_file_that_is_refused():
    with pytest.raises(ValueError, match=r"line \d+: .*'q' is not defined"):
        qc.read_qasm(QASMBENCH / "vqe_uccsd_n4.qasm")


def test_every_legacy_gate_gives_qiskits_state(write):
    rng = np.random.default_rng(0)
    text = 'OPENQASM 2.0; include "qelib1.inc"; qreg a[2]; qreg b[3]; opaque delay(t) x; h a; h b;'
    for gate in qasm2.LEGACY_CUSTOM_INSTRUCTIONS:
        angles = [2] if gate.name in ("u0", "delay") else rng.normal(size=gate.num_params)
        qubits = rng.permutation(["a[0]", "a[1]", "b[0]", "b[1]", "b[2]"])[: gate.num_qubits]
        text += f"{gate.name}({','.join(map(str, angles))}) {','.join(qubits)};\n"
    path = write(text)
    np.testing.assert_allclose(state_of(qc.read_qasm(path)), qiskit_state(path), atol=1e-12)


def test_angles_are_trainable_through_definitions_and_includes(write):
    write("gate turn(t) a { ry(2*t) a; }", "mine.inc")
    circuit = qc.read_qasm(write(HEADER + 'include "mine.inc"; reset q; turn(0.2) q[1];'))
    z = qc.PauliSum([1.0], ["Z1"])
    np.testing.assert_allclose(circuit.angles, [0.4])
    gradient = jax.grad(lambda angles: qc.expval(circuit.with_angles(angles), z))(circuit.angles)
    np.testing.assert_allclose(gradient, [-np.sin(0.4)])


@pytest.mark.parametrize(
    "content",
    [
        PROGRAM.encode("utf-8-sig"),
        PROGRAM.replace("\n", "\r\n").encode("utf-16"),
        PROGRAM.replace("\n", " // é; gate {\r").encode("cp1252"),
        PROGRAM.replace("-0.5", "\u22120.5").replace(" ", "\u00a0"),
    ],
)
def test_reads_a_file_as_people_save_it(write, content):
    assert str(qc.read_qasm(write(content))) == str(qc.read_qasm(write(PROGRAM)))


def test_definitions_may_nest_deeper_than_python_recurses(write):
    chain = "".join(f"gate g{i + 1} a {{ g{i} a; }}\n" for i in range(1500))
    assert len(qc.read_qasm(write(HEADER + "gate g0 a { x a; }" + chain + "g1500 q[0];"))) == 1


@pytest.mark.parametrize(
    ("content", "z"),
    [
        (HEADER + "gate p(t) a { ry(t) a; } p(pi) q[0];", -1),
        (HEADER + "gate swap a,b { x a; } gate g a,b { swap a,b; } g q[0],q[1];", -1),
        (HEADER + "gate sx(t) a { rx(t) a; } sx(1) q[0];", np.cos(1)),
        (HEADER + "gate p(t) a { u1(sqrt(t^2)) a; } h q; p(-1) q; s q; h q;", -np.sin(1)),
        (HEADER + "gate p(t) a { ry(ln(t)) a; } p(2) q[0];", np.cos(np.log(2))),
        ("qreg q[2]; gate z a { U(pi,0,pi) a; } z q[0];", -1),
    ],
)
def test_a_files_own_definition_of_a_standard_gate_holds(write, content, z):
    found = ref.expval(ref.pauli("ZI"), state_of(qc.read_qasm(write(content))))
    np.testing.assert_allclose(found, z)


def test_the_usual_definition_of_a_standard_gate_stays_one_gate(write):
    usual = "gate rzz(t) a,b { cx a,b; u1(t) b; cx a,b; } gate sx a { sdg a; h a; sdg a; }"
    body = "gate p(t) a { ry(t) a; } sx q[0]; rzz(0.3) q[0],q[1]; p(1) q[1];"
    assert str(qc.read_qasm(write(HEADER + usual + body))) == str(
        qc.read_qasm(write(HEADER + body))
    )


def test_the_global_phase_that_pennylane_writes_is_dropped():
    qml = pytest.importorskip("pennylane")
    tape = qml.tape.QuantumScript([qml.RX(0.3, 0), qml.GlobalPhase(0.4), qml.CNOT([0, 1])])
    text, expected = qml.to_openqasm(tape), qml.matrix(tape, wire_order=[0, 1])[:, 0]
    found = state_of(qc.from_qasm(text))
    np.testing.assert_allclose(up_to_phase(found, expected), expected, atol=1e-12)
    assert len(qc.from_qasm(HEADER + "gate gphase(t) a { rx(t) a; } x q[1]; gphase(1) q[0];")) == 2


DOUBLINGS = "".join(f"gate g{i + 1} a {{ g{i} a; g{i} a; }}" for i in range(80))


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("opaque g a;\nif(c==0) x q;\nif(c==0) g q[0];", "line 7: g is opaque"),
        ("opaque magic a;\nmagic q[0];", "line 6: magic is opaque"),
        ("\nhadamard q[0];", "line 6: 'hadamard' is not defined"),
        ("x q[2];", "line 5: index 2 is out-of-range"),
        ("x q[99999999999999999999999];", "line 5: an index .* too large"),
        ("rx q[0];", "line 5: rx takes angles"),
        ("gate g(t) a { rx(t) a; }\ngate f a { g a; } f q;", "line 6: g takes angles"),
        ("x q[0]", "line 5: unexpected end-of-file"),
        ("rx(1e999) q[0];", "line 5: .*finite"),
        ("gate g(t) a { rx(1/t) a; }\ng(0) q[0];", "line 6: .*zero"),
        ('include "absent.inc";', "line 5: cannot find .*absent.inc"),
        ('include "program.qasm";', "include itself"),
        ("qreg big[4000000000];", "line 5: big takes the qubits past the limit"),
        ("creg big[4000000000];", "line 5: big takes the classical bits past the limit"),
        ("gate g0 a { x a; }" + DOUBLINGS + "\ng80 q[0];", "line 6: .*limit of 1,000,000 gates"),
        ("gate g0 a { }" + DOUBLINGS + "\ng80 q[0];", "line 6: .*limit of 1,000,000 gates"),
        ("qreg r[4000];" + "h r;" * 300, "limit of 1,000,000 gates"),
        ("".join(f"gate g{i} a {{ }}" for i in range(5001)), "limit of 5,000 gates"),
        ("gate g(t) a { rx(" + "t+" * 200_000 + "t) a; }", "line 5: .*limit of 2,000 operators"),
        ("gate g0 a { rx(" + "1+" * 1900 + "1) a; }" + DOUBLINGS + "g16 q;", "1,000,000 gates"),
        ('include "' + "a" * 5000 + '";', "line 5: cannot find"),
        (" " * (17 << 20), "limit of 16 MiB"),
    ],
    ids=lambda value: value[:24],
)
def test_an_error_names_its_cause(write, body, cause):
    with pytest.raises(ValueError, match=cause):
        qc.read_qasm(write(HEADER + body))


def test_an_empty_file_is_refused(write):
    with pytest.raises(ValueError, match="no qubits"):
        qc.read_qasm(write(""))


def test_text_reads_as_a_file_does_but_includes_none(write):
    assert str(qc.from_qasm(PROGRAM)) == str(qc.read_qasm(write(PROGRAM)))
    with pytest.raises(ValueError, match="line 5: from_qasm reads no files"):
        qc.from_qasm(HEADER + f'include "{write("gate g a { x a; }", "mine.inc")}";')


PIECES = [
    *"();{}[],-^/0 \n",
    *("gate", "opaque", "qreg", "creg", "if", "measure", "reset", "barrier", "include", "->", '"'),
    *("q", "a", "t", "g", "p", "rx", "cx", "u0", "delay", "U"),
    *("pi", "ln", "sqrt", "1e308", "9" * 25),
]
DEFINING = HEADER + "gate g(t) a,b { rx(t/2) a; cx a,b; rz(-t^2) b; }\nh q;\ng(0.3) q[1],q[0];\n"


def circuit_or_message(path):
    try:
        return qc.read_qasm(path)
    except ValueError as error:
        return str(error)


@pytest.mark.parametrize("count", [100, pytest.param(1_000, marks=pytest.mark.slow)])
def test_a_damaged_program_gives_qiskits_state_or_names_the_file(write, count):
    rng, compared = random.Random(count), 0
    for _ in range(count):
        tokens = re.findall(r"[\w.]+|\W", DEFINING)
        for _ in range(rng.randint(1, 2)):
            at = rng.randrange(len(tokens))
            tokens[at : at + rng.randrange(2)] = rng.choices(PIECES, k=rng.randrange(3))
        path = write("".join(tokens))
        found = circuit_or_message(path)
        if isinstance(found, str):
            assert "program.qasm" in found
        elif "gate g" in "".join(tokens):
            np.testing.assert_allclose(state_of(found), qiskit_state(path), atol=1e-12)
            compared += 1
    assert compared > count / 20


@pytest.mark.slow
@pytest.mark.parametrize("repeats", [600, 200_000])
@pytest.mark.parametrize("frame", ["rx({}) q[0];", "gate g(t) a {{ rx({}) a; }} g(1) q[0];"])
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("1+", ""),
        ("1*", ""),
        ("1^", ""),
        ("-", ""),
        ("+", ""),
        ("(", ")"),
        ("sin(", ")"),
        ("1,", ""),
    ],
)
def test_a_long_expression_is_read_or_refused(write, repeats, frame, before, after):
    angle = before * repeats + ("t" if "gate" in frame else "1") + after * repeats
    found = circuit_or_message(write(HEADER + frame.format(angle)))
    gc.collect()
    if isinstance(found, str):
        assert "program.qasm" in found
    else:
        expected = 1.0 + repeats * (before == "1+")
        for _ in range(repeats * (before == "sin(")):
            expected = np.sin(expected)
        np.testing.assert_allclose(found.angles, [expected])
