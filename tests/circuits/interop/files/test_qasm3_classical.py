"""OpenQASM 3's numbers, conditions and loops, judged by the gates that they produce."""

import jax
import numpy as np
import pytest

from adjoint import circuits as qc

pytest.importorskip("openqasm3")
pytest.importorskip("qiskit")

HEADER = 'OPENQASM 3.0; include "stdgates.inc"; qubit[5] q;\n'


def read(body, parameters=None):
    return qc.from_qasm(HEADER + body, parameters)


def angles_of(body, parameters=None):
    return [angle for gate in read(body, parameters).gates for angle in gate.parameters]


@pytest.mark.parametrize(
    ("body", "wires"),
    [
        ("x q[0:2:5];", [0, 2, 4]),
        ("x q[4:-2:0]; x q[:1]; x q[-2:];", [4, 2, 0, 0, 1, 3, 4]),
        ("let r = q[1:2:4]; x r[1]; x q[1:4][0];", [3, 1]),
        ("x q[mod(7, 5)]; x q[8 % 5]; x q[7 / 2]; x q[(0 - 1) % 5];", [2, 3, 3, 4]),
        ("x q[1 << 2]; x q[6 & 3]; x q[6 ^ 7]; x q[int(2.9)];", [4, 2, 1, 2]),
        ("const int n = 2; if (n > 1) x q[0]; else x q[1]; x q[2];", [0, 2]),
        ("if (false) x q[0]; else if (!true || 1 != 1) x q[1]; else { x q[2]; } x q[3];", [2, 3]),
        ("for int i in [0:4] if (i % 2 == 0 && i > 0) x q[i];", [2, 4]),
        ("for int i in [0:9] { if (i == 1) continue; if (i == 3) break; x q[i]; }", [0, 2]),
        ("int k = 4; while (k > 0) { x q[k]; k /= 2; }", [4, 2, 1]),
        ("int k = 0; for int i in [1:2] { k += i; } x q[k];", [3]),
        ("int k = 1; if (true) { int k = 2; x q[k]; } x q[k];", [2, 1]),
        ("for int i in [0:2] switch (i) { case 0, 2 { x q[i]; } default { x q[4]; } }", [0, 4, 2]),
        ('bit[3] b = "011"; for int i in [0:2] if (b[i]) x q[i]; x q[uint[3](b)];', [0, 1, 3]),
        ("uint[4] n = 9; x q[popcount(n)]; x q[rotl(n, 1)]; x q[~n >> 1];", [2, 3, 3]),
        ("array[int, 2] a = {3, 1}; a[1] = 4; for int i in a x q[i]; x q[sizeof(a)];", [3, 4, 2]),
        ("array[int, 2, 2] a = {{0, 1}, {2, 3}}; x q[a[1, 0]]; x q[a[0][1]];", [2, 1]),
        ("gate g(t) a, b { if (t > 0) x a; else x b; } g(1) q[0], q[1]; g(-1) q[2], q[3];", [0, 3]),
        ("x q[0]; if (true) { end; } x q[1];", [0]),
    ],
)
def test_the_qubits_that_are_flipped(body, wires):
    assert [(gate.name, *gate.wires) for gate in read(body).gates] == [("PauliX", w) for w in wires]


def test_a_loop_over_a_set_ends_with_its_one_statement():
    gates = read("for int k in {1, 2} rx(k) q[0]; x q[1];").gates
    assert [(gate.name, *gate.parameters) for gate in gates] == [("RX", 1), ("RX", 2), ("PauliX",)]


ADDER = """OPENQASM 3; include "stdgates.inc";
input uint[4] m; input uint[4] n;
gate carry x, y, z { cx z, y; cx z, x; ccx x, y, z; }
gate sum x, y, z { ccx x, y, z; cx z, x; cx x, y; }
qubit[1] spare; qubit[4] a; qubit[5] b; bit[5] total;
reset a; reset b;
for uint i in [0:3] { if (bool(m[i])) x a[i]; if (bool(n[i])) x b[i]; }
let chain = spare ++ a;
for uint i in [0:3] { carry chain[i], b[i], chain[i + 1]; }
cx a[3], b[4];
for uint i in [3:-1:0] { sum chain[i], b[i], chain[i + 1]; }
measure b[0:3] -> total[0:3]; measure b[4] -> total[4];
"""


@pytest.mark.parametrize(("m", "n"), [(1, 15), (11, 6)])
def test_a_ripple_carry_adder_adds(m, n):
    bits = [0] * 10
    for gate in qc.from_qasm(ADDER, {"m": m, "n": n}).gates:
        *controls, target = gate.wires
        bits[target] ^= all(bits[wire] for wire in controls)
    assert sum(bit << place for place, bit in enumerate(bits[5:])) == m + n


@pytest.mark.parametrize(
    ("body", "given", "angles"),
    [
        ("input int n; rx(n / 2) q[0];", [4], [2]),
        ("input int n; rx(n / 2.0) q[0]; rx(float(n) / 2) q[0];", {"n": 3}, [1.5, 1.5]),
        ("input int n; int half = n / 2; rx(half) q[0];", np.array([3.0]), [1]),
        ("input float n; rx(n / 2) q[0];", [3], [1.5]),
        ("const float n = 3; rx(n / 2) q[0]; for float t in {1} rx(t / 2) q[0];", None, [1.5, 0.5]),
        ("gate g(t) a { rx(t / 2) a; } g(3) q[0];", None, [1.5]),
        ("input int n; rx(n - 2 ** 60) q[0];", {"n": 2**60 + 1}, [1]),
        ("rx(mod(7.5, 2)) q[0];", None, [1.5]),
        ("input bool on; if (on) rx(1) q[0]; rx(2) q[0];", {"on": False}, [2]),
        ("input bit[2] b; if (b[1]) rx(b[0]) q[0];", {"b": "10"}, [0]),
        ("input array[float, 3] t; rx(t[2]) q[0];", {"t": [0.1, 0.2, 0.3]}, [0.3]),
        ("input array[float, 2, 2] t; rx(t[1, 0]) q[0];", {"t": np.array([[1, 2], [3, 4]])}, [3]),
        ("input int n; input array[float, n] t; for float x in t rx(x) q[0];", [2, 5, 6], [5, 6]),
    ],
)
def test_numbers_have_their_declared_types(body, given, angles):
    assert angles_of(body, given) == angles


@pytest.mark.parametrize(
    ("body", "given", "cause"),
    [
        ("input int n; rx(n / 2) q[0];", [3], r"3/2 divides integers.*float\(n\)/2"),
        ("for int i in [1:1] rx(pi * (i / 2)) q[0];", None, "1/2 divides integers"),
        ("const float t = 1 / 2;", None, "1/2 divides integers"),
        ("x q[-3 / 2];", None, "divides integers"),
        ("input int n;", [2.7], "input n has the type int, but got 2.7"),
        ("input uint n;", [-1], "-1 does not fit the type uint"),
        ("input int[4] n;", [8], "from -8 to 7"),
        ("input bool on;", {"on": 2.7}, "input on has the type bool, but"),
        ("input bit[2] b;", {"b": "101"}, "cannot store 3 bits"),
        ("input array[float, 3] t;", {"t": [1.0, 2.0]}, r"with shape \(3,\)"),
        ("input array[float, 3] t;", [1.0, 2.0], "Pass parameters="),
        ("input complex z;", [1.0], "complex numbers are not evaluated"),
        ("const int n = 2.7;", None, "got 2.7 for an integer"),
        ("for int i in {0.5} x q;", None, "got 0.5 for an integer"),
        ("uint[2] n = 3; n += 1;", None, "4 does not fit"),
        ("const int n = 1; n = 2;", None, "n is a constant"),
        ("rx(-7 % 2) q[0];", None, "differ on the sign"),
        ("rx(2 ^ 3) q[0];", None, r"Write a power as \*\*"),
        ("angle[4] a = 0.3;", None, "would round 0.3"),
        ("int n; if (n == 0) x q;", None, "'n' has no value"),
        ("bit b = 0; while (!b) { b = measure q[0]; }", None, "length of a loop"),
        ("x q[0:5];", None, "index 5 is out of range.*includes its end"),
        ("x q[3:1];", None, "a slice holds 0 qubits"),
        ("x q[1.5];", None, "got 1.5 for"),
        ("x q[0]; cnot q[0], q[1]; uint[2] n = 1; if (n[0]) x q;", None, "written for Braket"),
    ],
)
def test_what_readers_differ_on_is_refused(body, given, cause):
    with pytest.raises(ValueError, match=f"line 2: .*{cause}"):
        qc.from_qasm("OPENQASM 3.0; qubit[5] q;\n" + body, given)


def test_traced_inputs_keep_their_types():
    body = """input int n; input array[float, 2] t; input bool on;
        if (on) rx(t[0] * t[1]) q[0]; rx(n / 2 * t[0]) q[0];"""

    def angles(t, n):
        found = read(body, {"n": n, "t": t, "on": True}).angles
        return found, found

    compiled = jax.jit(jax.jacfwd(angles, has_aux=True))
    slopes, found = compiled(np.array([0.5, 3.0]), 4.0)
    assert (found.tolist(), slopes.tolist()) == ([1.5, 1], [[3, 0.5], [2, 0]])
    for wrong in 3.0, 2.7:
        slopes, found = compiled(np.array([0.5, 3.0]), wrong)
        assert np.isnan([found[1], slopes[1, 0]]).all()
    with pytest.raises(ValueError, match="line 3: a condition depends on a traced input"):
        jax.eval_shape(lambda on: read(body, {"n": 2, "t": [1, 2], "on": on}), True)
