"""The shortcut for runs of gate calls, against the language's reference parser."""

import dataclasses
import random

import pytest

openqasm3 = pytest.importorskip("openqasm3")
pytest.importorskip("qiskit")

from openqasm3 import ast  # noqa: E402

from adjoint.circuits.interop._files.qasm3_runs import Runs  # noqa: E402
from adjoint.circuits.interop._files.qasm3_syntax import parse, parse_fragment  # noqa: E402
from adjoint.circuits.interop._files.qasm_source import Source  # noqa: E402

# Each <name> is replaced by one of its forms, at random.
GRAMMAR = {
    "n": ["0", "1", "7", "10", "203", "007"],
    "number": ["<n>", "<n>.<n>", ".<n>", "<n>.", "<n>e-<n>", "<n>.<n>E+1", "1_0", "0x<n>F", "0b10"],
    "name": ["pi", "π", "t", "_t_<n>_"],
    "angle": [
        *["<number>", "<number>", "<name>"] * 3,
        *("-<angle>", "<angle>*<angle>", "<angle> / <angle>", "<angle>**<angle>", "(<angle>+1)"),
        *("sin(<angle>)", "t[<n>]", "float[32](<n>)", "<n> im", "<n>im", "mod(<n>, <n>)"),
    ],
    "qubit": ["q[<n>]"] * 3 + ["q", "r<n>", "$<n>", "q [<n>:<n>]", "q[{<n>, <n>}]", "q[-<n>]"],
    "modifier": [""] * 6 + ["inv @ ", "ctrl(<n>)@", "negctrl @ <modifier>", "pow(<angle>) @ "],
    "call": [
        *("<modifier>x <qubit>;", "<modifier>rx(<angle>) <qubit>;", "cx <qubit>,< ><qubit>;"),
        *("u2(<angle>, <angle>)<qubit> ;", "<modifier>gphase(<angle>);", "x[<n> ns] <qubit>;"),
    ],
    "body": ["<statement>", "{< ><statement>< ><statement>< ><call>}", "{}"],
    "statement": [
        *["<call>"] * 12,
        *("for int k in {<n>, <n>} <body>", "for int k in [<n>:<n>] <body>", "while (t) <body>"),
        *("if (t == <n>) <body>", "if (t) <call>< >else <body>", "box {<call><call>}"),
        *("switch (t) { case 1 {<call><call>} default {<call><call>} }", "barrier <qubit>;"),
        *("c[<n>] = measure <qubit>;", "let a = q[{<n>}];", "\n@note a; <call>\n<call>"),
    ],
    "top": [
        *["<statement>"] * 16,
        *("gate g<n>(t) a {<call>< ><call>}", "\n#pragma a; <call>\n", 'include "a; x q;";'),
        *("cal { a; <call> }", "array[int, 2] a = {<n>, <n>};", "<error>"),
    ],
    "error": ["x q", "else", "}"],
    " ": [" ", " ", "\n", "\n\n\t"],
}


def generated(rng, form):
    before, found, rest = form.partition("<")
    if not found:
        return form
    name, _, after = rest.partition(">")
    return before + generated(rng, rng.choice(GRAMMAR[name])) + generated(rng, after)


def described(item):
    """Unlike `==` on trees, it tells 1 from 1.0 and holds the line of each gate call."""
    if isinstance(item, list | tuple):
        return [described(one) for one in item]
    if not isinstance(item, ast.QASMNode):
        return repr(item)
    fields = [getattr(item, one.name) for one in dataclasses.fields(item) if one.name != "span"]
    line = item.span.start_line if isinstance(item, ast.QuantumGate) else None
    return type(item), line, described(fields)


@pytest.mark.parametrize("count", [15, pytest.param(150, marks=pytest.mark.slow)])
def test_random_programs_give_the_reference_parsers_tree(count):
    rng, shortened = random.Random(count), 0
    for _ in range(count):
        text = generated(rng, "OPENQASM 3.0;" + "< ><top>< ><call>" * 3)
        try:
            expected = openqasm3.parse(text).statements
        except openqasm3.parser.QASM3ParsingError:
            with pytest.raises(ValueError, match=r"The program, line \d+"):
                parse(Source.of_text(text))
            continue
        assert described(parse(Source.of_text(text))) == described(expected), text
        shortened += Runs(text, parse_fragment).text != text
    assert shortened > count / 3


def test_the_parser_sees_each_shape_of_a_flat_file_once():
    seen = []

    def parser(text):
        seen.append(text)
        return parse_fragment(text)

    calls = "".join(f"rz(0.{at}) q[{at}];\ncx q[{at}], q[0];\n" for at in range(500))
    assert Runs(f"qubit[500] q;\n{calls}", parser).text.count(";") == 3
    assert len(seen) == 2
