"""The public readers of OpenQASM, which tell its versions apart."""

import re
from pathlib import Path

from adjoint._extras import require

from ..._gates.circuit import Circuit
from .qasm3_inputs import Inputs
from .qasm_source import Source
from .text import FilePath

_VERSION = re.compile(r"\bOPENQASM\s*+([0-9]++)")
_ONLY_IN_3 = re.compile(r"(?:\A|[;}])\s*+qubit\b|stdgates\.inc|\$[0-9]")


def read_qasm(path: FilePath, parameters: Inputs = None) -> Circuit:
    """Read an OpenQASM 2 or 3 file, as Qiskit or Amazon Braket writes it. Needs the `qiskit` extra.

    Qubits become wires in the order they are declared, and every rotation angle is among the
    circuit's `angles`. The file's own definition of a gate comes before the usual one. Barriers
    and final measurements are dropped. `parameters` gives each `input` its value, which may be
    traced: a dict by name, or one flat array of their numbers, in the order they are declared.
    Loops and subroutines are written out as the file is read. Other measurements, resets and
    conditions become `MidMeasure`, `Reset` and `When`, with outcomes named like `"c[0]"`.

    A loop whose length depends on a measurement raises a `ValueError`, as does a program past a
    limit: 16 MiB, 1,000,000 gates once definitions and loops are expanded, 5,000 definitions, 2,000
    operators in one statement of them, 4,096 qubits or 65,536 classical bits.
    """
    require("qiskit", "qiskit", "read_qasm")
    if isinstance(path, str) and "OPENQASM" in path and ";" in path:
        raise ValueError("read_qasm takes a file's path, but got a program. Pass it to from_qasm.")
    return _read(Source.of_file(Path(path)), parameters)


def from_qasm(text: str | bytes, parameters: Inputs = None) -> Circuit:
    """As `read_qasm`, from the program's text. Only the standard gates can be included."""
    require("qiskit", "qiskit", "from_qasm")
    if not isinstance(text, str | bytes):
        raise TypeError(
            f"from_qasm takes a program's text, but got {text!r:.80}. For a file, use read_qasm."
        )
    if isinstance(text, str) and re.fullmatch(r"[^;\n]{0,4096}\.qasm[23]?", text):
        raise ValueError(f"from_qasm takes a program's text, but got {text!r}. Use read_qasm.")
    return _read(Source.of_text(text), parameters)


def _read(source: Source, parameters: Inputs) -> Circuit:
    version = _VERSION.search(source.text)
    if version[1] == "3" if version else _ONLY_IN_3.search(source.text):
        require("openqasm3", "qiskit", "Reading OpenQASM 3")
        from .qasm3_program import Program

        return Program(source, parameters).read()
    if parameters is not None:
        raise ValueError(
            f"{source.name} is OpenQASM 2, which has no inputs. Leave parameters out, and use "
            "with_angles on the circuit."
        )
    from .qasm2 import read

    return read(source)
