"""Channels, measurements and conditions, in and out of OpenQASM and Qiskit."""

import numpy as np
import pytest

from adjoint import circuits as qc
from adjoint.circuits.interop import from_qiskit, to_qiskit
from tests.circuits import reference as ref
from tests.circuits.noise import reference as dense
from tests.circuits.random_inputs import assert_close

from .files.test_qasm_reader import QASMBENCH, needs_qasmbench

qiskit = pytest.importorskip("qiskit")
expr = pytest.importorskip("qiskit.circuit.classical.expr")

TWO, THREE = 'OPENQASM 2.0; include "qelib1.inc";', 'OPENQASM 3.0; include "stdgates.inc";'


def final_state(circuit):
    return dense.run(circuit.num_wires, dense.steps_of(circuit))


def populations(circuit):
    return np.diag(final_state(circuit)).real


@pytest.mark.parametrize(
    "program",
    [
        f"""{TWO} qreg q[3]; creg a[1]; creg b[1]; creg out[1]; u3(0.3, 0.2, 0.1) q[0];
        h q[1]; cx q[1], q[2]; cx q[0], q[1]; h q[0]; measure q[0] -> a[0]; measure q[1] -> b[0];
        if (a == 1) z q[2]; if (b == 1) x q[2]; measure q[2] -> out[0];""",
        f"""{TWO} qreg q[3]; creg c[3]; u3(0.3, 0.2, 0.1) q[0];
        h q[1]; cx q[1], q[2]; cx q[0], q[1]; h q[0]; measure q[0] -> c[0]; measure q[1] -> c[1];
        if (c == 1) z q[2]; if (c == 2) x q[2]; if (c == 3) y q[2]; if (c == 4) h q[2];""",
        f"""{THREE} qubit[3] q; bit a; bit b; bit out; reset q; U(0.3, 0.2, 0.1) q[0];
        h q[1]; cx q[1], q[2]; cx q[0], q[1]; h q[0]; a = measure q[0]; b = measure q[1];
        if (a == 1) z q[2]; if (b) {{ x q[2]; }} out = measure q[2];""",
        f"""{THREE} qubit[3] q; bit[2] c; U(0.3, 0.2, 0.1) q[0];
        def bell(qubit[2] pair) -> bit[2] {{ cx pair[0], pair[1]; h pair[0]; return measure pair; }}
        h q[1]; cx q[1], q[2]; c = bell(q[0:1]); int turns = 0; if (c[0]) turns += 1;
        rz(pi * turns) q[2]; switch (int(c) >> 1) {{ case 0 {{ }} default {{ x q[2]; }} }}""",
    ],
    ids=["version 2", "one register", "version 3", "subroutine and arithmetic"],
)
def test_teleportation(program):
    sent = ref.run(1, [ref.Op("U3", (0,), (0.3, 0.2, 0.1))])
    found = dense.reduced(final_state(qc.from_qasm(program)), [2])
    assert_close(found, np.outer(sent, sent.conj()))


@pytest.mark.parametrize("flipped", range(3))
def test_a_syndrome_from_a_subroutine_corrects_any_flip(flipped):
    circuit = qc.from_qasm(
        f"""{THREE} qubit[3] data; qubit[2] checks; bit[2] syndrome;
        def parities(qubit[3] d, qubit[2] a) -> bit[2] {{
            bit[2] found; reset a;
            for int k in [0:1] {{ cx d[k], a[k]; cx d[k + 1], a[k]; }}
            measure a -> found; return found;
        }}
        ry(1) data[0]; cx data[0], data[1]; cx data[0], data[2];
        for int round in [0:1] {{
            x data[({flipped} + round) % 3]; syndrome = parities(data, checks);
            if (uint[2](syndrome) == 1) x data[0];
            else if (syndrome[0] && syndrome[1]) x data[1];
            else if (syndrome != 0) x data[2];
        }}"""
    )
    code = np.cos(0.5) * np.eye(8)[0] + np.sin(0.5) * np.eye(8)[7]
    assert_close(dense.reduced(final_state(circuit), range(3)), np.outer(code, code))


def test_repeating_until_success_a_fixed_number_of_times():
    circuit = qc.from_qasm(
        f"""{THREE} qubit q; bit failed; h q; failed = measure q;
        for int k in [1:3] {{ if (failed) {{ reset q; h q; failed = measure q; }} }}"""
    )
    assert_close(dense.outcome_probs(1, dense.steps_of(circuit), ["failed"]), [15 / 16, 1 / 16])


@needs_qasmbench
def test_qasmbench_files_with_feedback():
    assert_close(populations(qc.read_qasm(QASMBENCH / "inverseqft_n4.qasm")), np.eye(16)[0])
    estimation = qc.read_qasm(QASMBENCH / "ipea_n2.qasm")
    steps, names = dense.steps_of(estimation), ["c[2]", "c[1]", "c[0]"]
    assert_close(dense.outcome_probs(2, steps, names), np.eye(8)[3])  # the phase is 3/16 of a turn


def test_qiskits_expressions_and_switches():
    circuit = qiskit.QuantumCircuit(5, 2)
    circuit.ry(1.0, 0), circuit.ry(2.0, 1), circuit.measure([0, 1], [0, 1])
    (bits,) = circuit.cregs
    with circuit.if_test(expr.logic_not(expr.bit_xor(bits[0], bits[1]))) as otherwise:
        circuit.x(2)
    with otherwise, circuit.if_test(expr.greater(bits, 1)):
        circuit.x(3)
    with circuit.switch(bits) as case:
        with case(0, 2):
            pass
        with case(case.DEFAULT):
            circuit.x(4)
    expected = np.zeros((2,) * 5)
    for a, b in np.ndindex(2, 2):
        chance = (np.cos(0.5 - a * np.pi / 2) * np.cos(1 - b * np.pi / 2)) ** 2
        expected[a, b, int(a == b), int(b > a), a] = chance
    assert_close(populations(from_qiskit(circuit)), expected.ravel())


def random_circuit(seed, strength=0.0):
    steps = dense.random_steps(np.random.default_rng(seed), 3, 14, strength, 0.4)
    steps = [step._replace(postselect=None) for step in steps]
    return dense.circuit_of(3, steps), steps


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("way", [2, 3, "qiskit", "read by Qiskit"])
def test_feedback_survives_a_round_trip(way, seed):
    circuit, steps = random_circuit(seed, 0.9 * (way == "qiskit"))
    if way == "qiskit":
        back = from_qiskit(to_qiskit(circuit))
    elif way == "read by Qiskit":
        pytest.importorskip("qiskit_qasm3_import")
        back = from_qiskit(pytest.importorskip("qiskit.qasm3").loads(qc.to_qasm(circuit)))
    else:
        back = qc.from_qasm(qc.to_qasm(circuit, version=way))
    assert_close(final_state(back), dense.run(3, steps))


def test_channels_are_qiskits():
    rng = np.random.default_rng(0)
    steps = dense.random_steps(rng, 3, 60, 1.0)
    steps += [dense.Step("BitFlip", (1,), (1e-9,)), dense.Step("Reset", (0,))]
    exported = to_qiskit(dense.circuit_of(3, steps))
    found = pytest.importorskip("qiskit.quantum_info").DensityMatrix(exported).reverse_qargs()
    assert_close(found.data, dense.run(3, steps), 1e-12)
    assert_close(final_state(from_qiskit(exported)), found.data, 1e-12)


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("measure", [False, True])
def test_an_outcomes_name_stays_text(version, measure):
    names = ["a; x q[1]; //", "b\nx q[1];", "q", "if", "c", "c[0]", "outcome_0", "", "π", "fine"]
    gates = [qc.PauliX(0), *(qc.MidMeasure(name, 0) for name in names)]
    gates += [qc.When({name: 1}, qc.RX(0.1, 1)) for name in names]
    text = qc.to_qasm(qc.Circuit(2, gates), version=version, measure=measure)
    back = qc.from_qasm(text)
    assert_close(populations(back), [0, 0, np.cos(0.5) ** 2, np.sin(0.5) ** 2])
    kept = [gate.parameters[0] for gate in back.gates if gate.name == "MidMeasure"]
    assert len(set(kept)) == len(names)
    assert "fine" in kept


@pytest.mark.parametrize(
    ("export", "gate", "cause"),
    [
        (qc.to_qasm, qc.BitFlip(0.1, 0), r"BitFlip \(gate 0\): OpenQASM has no noise"),
        (qc.to_qasm, qc.MidMeasure("a", 0, postselect=1), "postselects"),
        (to_qiskit, qc.MidMeasure("a", 0, postselect=0), "postselects"),
        (to_qiskit, qc.When({"a": 1}, qc.PauliX(0)), "needs the outcome 'a'"),
    ],
)
def test_what_a_format_lacks_is_refused(export, gate, cause):
    with pytest.raises(ValueError, match=cause):
        export(qc.Circuit(1, gate))


def test_a_condition_with_too_many_cases_is_refused():
    with pytest.raises(ValueError, match=r"line 2: .*Test fewer bits"):
        qc.from_qasm(f"{THREE} qubit[40] q; bit[40] c; c = measure q;\nif (popcount(c) == 3) x q;")
