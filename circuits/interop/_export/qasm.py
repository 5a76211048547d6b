"""Writes OpenQASM 3 or 2, with the gates of the standard include file alone."""

import itertools
from typing import Literal

from ..._gates.circuit import Circuit
from ..._gates.table import Takes
from .decompose import decompose
from .listing import listed
from .outcomes import ClassicalBits
from .qelib import in_qelib
from .standard import Standard

_HEADERS = {
    2: 'OPENQASM 2.0;\ninclude "qelib1.inc";\nqreg q[{}];',
    3: 'OPENQASM 3.0;\ninclude "stdgates.inc";\nqubit[{}] q;',
}
_MEASUREMENTS = {2: "creg c[{}];\nmeasure q -> c;", 3: "bit[{}] c;\nc = measure q;"}
_CONTROLLED = {"cx", "cy", "cz", "ch", "cp", "crx", "cry", "crz", "cswap", "cu3", "ccx"}
_SPELLINGS = {2: {"p": "u1", "cp": "cu1"}, 3: {"sxdg": "inv @ sx", "cu3": "cu"}}


def to_qasm(circuit: Circuit, *, version: Literal[2, 3] = 3, measure: bool = False) -> str:
    """The circuit as an OpenQASM program, in which wire `k` is `q[k]`.

    Gates that the standard library lacks are decomposed exactly. Version 3 keeps the global phase.
    Version 2 drops it, and has at most two controls on a gate. `measure` ends the program by
    measuring each `q[k]` into `c[k]`, as hardware needs. `MidMeasure`, `Reset` and `When` become
    `measure`, `reset` and `if`. Channels, postselection, `Evolve` and traced values raise a
    `ValueError`.
    """
    if version not in (2, 3):
        raise ValueError(f"to_qasm got version={version!r}. Give the integer 2 or 3.")
    gates = list(listed(circuit, "to_qasm"))
    bits = ClassicalBits([gate.op for gate in gates], version, {"c"} if measure else set())
    lines = bits.declarations()
    for gate in gates:
        if gate.op.type.takes is Takes.COLLAPSE:
            lines += bits.conditional(gate.op, gate.place, [bits.collapse(gate.op)])
            lines += [f"id q[{gate.op.wires[0]}];"] * gate.is_last
            continue
        if not gate.op.is_unitary:
            raise ValueError(
                f"{gate.place}: OpenQASM has no noise channels. Write the circuit from before "
                "with_noise, or use to_qiskit or to_pennylane."
            )
        parts = decompose(gate)
        if version == 2:
            parts = [one for part in parts for one in in_qelib(part)]
        if len(parts) > 1 or gate.op.type.matrix:
            # A user's name is escaped, so that it cannot end the comment.
            name = ascii(gate.op.type.name) if gate.op.type.matrix else gate.kind
            lines.append(f"// {'inverse of ' * gate.op.inverted}{name}{_arguments(gate.angles)}")
        lines += bits.conditional(
            gate.op, gate.place, [_statement(part, version) for part in parts]
        )
    ending = [_MEASUREMENTS[version].format(circuit.num_wires)] if measure else []
    return "\n".join([_HEADERS[version].format(circuit.num_wires), *lines, *ending, ""])


def _statement(gate: Standard, version: int) -> str:
    # Order is free among controls, and a gate's own name can stand only for ones.
    controls = sorted(gate.controls, key=lambda control: control[1])
    name, values = gate.name, [value for _, value in controls]
    if all(values) and "c" * len(values) + name in _CONTROLLED:
        name, values = "c" * len(values) + name, []
    name = _SPELLINGS[version].get(name, name)
    modifiers = ""
    for value, run in itertools.groupby(values):
        count = len(list(run))
        modifiers += f"{'ctrl' if value else 'negctrl'}{f'({count})' * (count > 1)} @ "
    angles = (*gate.angles, 0.0) if name == "cu" else gate.angles
    qubits = ", ".join(f"q[{wire}]" for wire in (*(wire for wire, _ in controls), *gate.wires))
    return f"{modifiers}{name}{_arguments(angles)} {qubits}".rstrip() + ";"


def _arguments(angles: tuple[float, ...]) -> str:
    """The shortest digits that give the same numbers back. Version 2 insists on a point."""
    numbers = (text if "." in text else text.replace("e", ".0e") for text in map(repr, angles))
    return f"({', '.join(numbers)})" if angles else ""
