"""The gates that an OpenQASM 3 program may use undefined: those of stdgates.inc, and Braket's.

Where both have a name they agree. Phases are those of Qiskit and Braket, whose `U` is `U3`.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..._gates import constructors as gates
from ..._gates.gate import Gate, join
from ..._gates.table import GATES
from .._qiskit import cu, u2


class Builtin(NamedTuple):
    num_angles: int
    num_wires: int
    make: Callable[..., Gate]
    """From the angles and `wires=`."""


def _same(name: str) -> Builtin:
    return Builtin(len(GATES[name].angles), GATES[name].wires or 1, getattr(gates, name))


def _inverse(name: str) -> Builtin:
    return Builtin(0, 1, lambda wires: getattr(gates, name)(wires=wires).inverse())


def _controlled(name: str) -> Builtin:
    return Builtin(0, 2, lambda wires: getattr(gates, name)(wires=wires[1]).controlled(wires[0]))


def _phase_on(first: int, second: int) -> Builtin:
    def make(phi: float, wires: Sequence[int]) -> Gate:
        return gates.GlobalPhase(-phi).controlled(wires, (first, second))

    return Builtin(1, 2, make)


def _turned(core: Gate, phis: Sequence[float], wires: Sequence[int]) -> Gate:
    """`core`, with each wire's X axis turned about Z."""
    turns = join([gates.RZ(phi, wires=wire) for phi, wire in zip(phis, wires, strict=True)])
    return join([turns.inverse(), core, turns])


def _prx(theta: float, phi: float, wires: Sequence[int]) -> Gate:
    return _turned(gates.RX(theta, wires=wires), [phi], wires)


def _gpi(phi: float, wires: Sequence[int]) -> Gate:
    return _turned(gates.PauliX(wires=wires), [phi], wires)


def _ms(first: float, second: float, theta: float, wires: Sequence[int]) -> Gate:
    return _turned(gates.IsingXX(theta, wires=wires), [first, second], wires)


_NAMES = {
    "Identity": "id i",
    "PauliX": "x",
    "PauliY": "y",
    "PauliZ": "z",
    "Hadamard": "h",
    "S": "s",
    "T": "t",
    "SX": "sx v",
    "RX": "rx",
    "RY": "ry",
    "RZ": "rz",
    "PhaseShift": "p phase u1 phaseshift",
    "U3": "U u3",
    "CNOT": "cx CX cnot",
    "CY": "cy",
    "CZ": "cz",
    "CRX": "crx",
    "CRY": "cry",
    "CRZ": "crz",
    "ControlledPhaseShift": "cp cphase cphaseshift",
    "SWAP": "swap",
    "ISWAP": "iswap",
    "PSWAP": "pswap",
    "ECR": "ecr",
    "IsingXX": "xx",
    "IsingXY": "xy",
    "IsingYY": "yy",
    "IsingZZ": "zz",
    "Toffoli": "ccx ccnot",
    "CSWAP": "cswap",
}

BUILTINS = {name: _same(ours) for ours, names in _NAMES.items() for name in names.split()} | {
    "gphase": Builtin(1, 0, lambda phi, wires: gates.GlobalPhase(-phi)),
    "sdg": _inverse("S"),
    "si": _inverse("S"),
    "tdg": _inverse("T"),
    "ti": _inverse("T"),
    "sxdg": _inverse("SX"),  # Cirq writes it, though stdgates.inc lacks it
    "vi": _inverse("SX"),
    "ch": _controlled("Hadamard"),
    "cv": _controlled("SX"),
    "u2": Builtin(2, 1, u2),
    "cu": Builtin(4, 2, cu),
    "cphaseshift00": _phase_on(0, 0),
    "cphaseshift01": _phase_on(0, 1),
    "cphaseshift10": _phase_on(1, 0),
    "prx": Builtin(2, 1, _prx),
    "gpi": Builtin(1, 1, _gpi),
    "gpi2": Builtin(1, 1, lambda phi, wires: _prx(math.pi / 2, phi, wires)),
    "ms": Builtin(3, 2, _ms),
}
