"""The one table of gates. Names, argument order and matrices are PennyLane's.

Each row lists the parts that make the gate, in the order they act.
"""

import cmath
import dataclasses
import enum
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from jax.typing import ArrayLike

from .parts import Form, Part, cnot, fixed, fixed_phase, flip, phases, rotation

Option: TypeAlias = str | int | tuple[Any, ...] | None


class Takes(enum.Enum):
    """What a gate is given besides angles, wires and a known option."""

    NOTHING = enum.auto()
    MATRIX = enum.auto()
    DIAGONAL = enum.auto()
    BITS = enum.auto()
    """Its option if they are known, and otherwise a matrix for each wire."""
    STATE = enum.auto()
    PULSE = enum.auto()
    RATES = enum.auto()
    KRAUS = enum.auto()
    """Kraus matrices. Its option is their count."""
    COLLAPSE = enum.auto()
    """No numbers: it is a reset, or a measurement, whose option is its name and postselection."""


class Mixing(NamedTuple):
    """What a channel does to one wire's density matrix."""

    up: ArrayLike
    down: ArrayLike
    """The shares of the populations that go from 0 to 1, and from 1 to 0."""
    keep: ArrayLike
    swap: ArrayLike = 0
    """Each coherence becomes `keep` times itself, plus `swap` times the other."""


class Rule(NamedTuple):
    """The range of the rate at `place`, which may depend on the rates before it."""

    holds: Callable[..., Any]
    allowed: str
    place: int


@dataclasses.dataclass(frozen=True, eq=False)
class GateType:
    """A row of the table. A type with no `parts` takes its matrix from elsewhere."""

    name: str
    wires: int | None
    """How many wires it takes, or `None` for any number."""
    angles: tuple[str, ...] = ()
    parts: Sequence[Part] | Callable[..., Sequence[Part]] | None = None
    """Or a function of the number of wires and the gate's option."""
    matrix: Callable[..., ArrayLike] | None = None
    """For a user's gate: angles to matrix."""
    takes: Takes = Takes.NOTHING
    symbol: str = ""
    """In a diagram, in place of its name."""
    targets: int | None = None
    """A diagram draws this many of its last wires with the symbol, and the others as controls."""
    label: str = ""
    """Each wire's text in a diagram, from the gate's `text` and that wire's `option`."""
    note: str = ""
    """Follows its angles in a diagram, and shows its option."""
    rates: tuple[str, ...] = ()
    """A channel's rates are kept among its gate's `matrices`, so that they are not angles."""
    mixing: Callable[..., Mixing] | None = None
    rules: tuple[Rule, ...] = ()

    @property
    def prepares(self) -> bool:
        """Whether it sets the starting state of its wires."""
        return self.takes in (Takes.BITS, Takes.STATE)

    @property
    def has_payload(self) -> bool:
        return self.takes in (Takes.STATE, Takes.PULSE)


_HALF = math.sqrt(0.5)


def _rz(wire: int, angle: int = 0) -> Part:
    return phases([-1, 1], wire, scale=0.5, angle=angle)


def _phase_shift(wire: int, angle: int = 0) -> Part:
    return phases([0, 1], wire, scale=1, angle=angle)


def _global_phase(scale: float) -> Part:
    return phases([1], scale=scale)


def _y(wire: int) -> Part:
    return fixed([0, -1j, 1j, 0], Form.GENERAL, wire)


def _cz(first: int, second: int) -> Part:
    return fixed_phase(-1, second).when((first, 1))


def _rot(wire: int) -> list[Part]:
    return [_rz(wire, 0), rotation("Y", wire, angle=1), _rz(wire, 2)]


def _controlled(*parts: Part) -> list[Part]:
    return [part.when((0, 1)) for part in parts]


def _quarter_turn(wire: int, sign: int) -> Part:
    return fixed([_HALF, -sign * 1j * _HALF, -sign * 1j * _HALF, _HALF], Form.IMAGINARY, wire)


def _givens(first: int, second: int) -> Part:
    return rotation("Y", first, second, level=(second,))


_SWAP = [cnot(0, 1), cnot(1, 0), cnot(0, 1)]
_DOUBLE = rotation("Y", 0, 1, 2, 3, level=(2, 3))


def _single_with_phase(sign: int) -> list[Part]:
    return [_givens(0, 1), phases([1, 0, 0, 1], 0, 1, scale=sign / 2)]


def _double_with_phase(sign: int) -> list[Part]:
    levels = (0, 0, 1, 1), (1, 1, 0, 0)
    spared = [_global_phase(-sign / 2).when(*enumerate(level)) for level in levels]
    return [_DOUBLE, _global_phase(sign / 2), *spared]


def pauli_frame(count: int, word: str) -> tuple[list[Part], int, str]:
    """Clifford gates that turn a word into one letter. Then its wire, and which of X, Z and I."""
    z_wires = [wire for wire in range(count) if word[wire] == "Z"]
    if flipped := [wire for wire in range(count) if word[wire] in "XY"]:
        pivot, *others = flipped
        frame = [fixed_phase(-1j, wire) for wire in flipped if word[wire] == "Y"]
        frame += [_cz(pivot, wire) for wire in z_wires] + [cnot(pivot, wire) for wire in others]
        return frame, pivot, "X"
    if z_wires:
        return [cnot(wire, z_wires[-1]) for wire in z_wires[:-1]], z_wires[-1], "Z"
    return [], 0, "I"


def _pauli_rotation(count: int, word: str) -> list[Part]:
    """A rotation about one letter, in the word's frame, so that no wide matrix is ever built."""
    frame, pivot, letter = pauli_frame(count, word)
    if letter == "Z" and frame:  # one diagonal takes the place of the last CNOT too
        core = phases([-1, 1, 1, -1], frame.pop().controls[0][0], pivot, scale=0.5)
    else:
        core = {"X": rotation("X", pivot), "Z": _rz(pivot), "I": _global_phase(-0.5)}[letter]
    return [*frame, core, *(part.inverse() for part in reversed(frame))]


def _projector_phase(count: int, dim: int) -> list[Part]:
    """An index is below `dim` if it shares a prefix with `dim`, and then has a 0 for its 1."""
    if dim == 2**count:
        return [_global_phase(1)]
    bits = [dim >> (count - 1 - wire) & 1 for wire in range(count)]
    return [_global_phase(-1)] + [
        _global_phase(2).when(*enumerate(bits[:wire]), (wire, 0))
        for wire in range(count)
        if bits[wire]
    ]


def _multi_controlled_x(count: int, values: tuple[int, ...]) -> list[Part]:
    return [flip(count - 1).when(*enumerate(values))]


def _basis_state(count: int, bits: tuple[int, ...]) -> list[Part]:
    return [flip(wire) for wire in range(count) if bits[wire]]


_PHI, _EULER = ("phi",), ("phi", "theta", "omega")

_ROWS = [
    GateType("Identity", None, (), [], symbol="I"),
    GateType("PauliX", 1, (), [flip(0)], symbol="X"),
    GateType("PauliY", 1, (), [_y(0)], symbol="Y"),
    GateType("PauliZ", 1, (), [fixed_phase(-1, 0)], symbol="Z"),
    GateType(
        "Hadamard", 1, (), [fixed([_HALF, -_HALF, _HALF, _HALF], Form.REAL, 0), flip(0)], symbol="H"
    ),
    GateType("S", 1, (), [fixed_phase(1j, 0)]),
    GateType("T", 1, (), [fixed_phase(cmath.exp(0.25j * math.pi), 0)]),
    GateType(
        "SX", 1, (), [fixed([0.5 + 0.5j, 0.5 - 0.5j, 0.5 - 0.5j, 0.5 + 0.5j], Form.GENERAL, 0)]
    ),
    GateType("CNOT", 2, (), [cnot(0, 1)], symbol="X", targets=1),
    GateType("CY", 2, (), _controlled(_y(1)), symbol="Y", targets=1),
    GateType("CZ", 2, (), [_cz(0, 1)], symbol="Z", targets=1),
    GateType("SWAP", 2, (), _SWAP, label="{text}"),
    GateType("ISWAP", 2, (), [fixed([0, 1j, 1j, 0], Form.IMAGINARY, 0, 1, level=(1,))]),
    GateType(
        "ECR", 2, (), [_quarter_turn(1, 1).when((0, 0)), _quarter_turn(1, -1).when((0, 1)), flip(0)]
    ),
    GateType(
        "CSWAP",
        3,
        (),
        _controlled(flip(1, 2, level=(2,))),
        symbol="SWAP",
        targets=2,
        label="{text}",
    ),
    GateType("Toffoli", 3, (), _controlled(cnot(1, 2)), symbol="X", targets=1),
    GateType("MultiControlledX", None, (), _multi_controlled_x, symbol="X", targets=1),
    GateType("RX", 1, _PHI, [rotation("X", 0)]),
    GateType("RY", 1, _PHI, [rotation("Y", 0)]),
    GateType("RZ", 1, _PHI, [_rz(0)]),
    GateType("Rot", 1, _EULER, _rot(0)),
    GateType(
        "U3",
        1,
        ("theta", "phi", "delta"),
        [_phase_shift(0, 2), rotation("Y", 0), _phase_shift(0, 1)],
    ),
    GateType("PhaseShift", 1, _PHI, [_phase_shift(0)], symbol="P"),
    GateType("GlobalPhase", None, _PHI, [_global_phase(-1)]),
    GateType("CRX", 2, _PHI, _controlled(rotation("X", 1)), symbol="RX", targets=1),
    GateType("CRY", 2, _PHI, _controlled(rotation("Y", 1)), symbol="RY", targets=1),
    GateType("CRZ", 2, _PHI, _controlled(_rz(1)), symbol="RZ", targets=1),
    GateType("CRot", 2, _EULER, _controlled(*_rot(1)), symbol="Rot", targets=1),
    GateType("ControlledPhaseShift", 2, _PHI, _controlled(_phase_shift(1)), symbol="P", targets=1),
    GateType("IsingXX", 2, _PHI, _pauli_rotation(2, "XX")),
    GateType("IsingXY", 2, _PHI, [rotation("X", 0, 1, sign=-1, level=(1,))]),
    GateType("IsingYY", 2, _PHI, [rotation("X", 0, 1, sign=-1), rotation("X", 0, 1, level=(1,))]),
    GateType("IsingZZ", 2, _PHI, _pauli_rotation(2, "ZZ")),
    GateType("MultiRZ", None, ("theta",), lambda count, _: _pauli_rotation(count, "Z" * count)),
    GateType("PauliRot", None, ("theta",), _pauli_rotation, label="{text}:{option}"),
    GateType("PSWAP", 2, _PHI, [*_SWAP, phases([0, 1, 1, 0], 0, 1, scale=1)]),
    GateType("PCPhase", None, _PHI, _projector_phase, note="dim={}"),
    GateType("SingleExcitation", 2, _PHI, [_givens(0, 1)]),
    GateType("SingleExcitationPlus", 2, _PHI, _single_with_phase(1)),
    GateType("SingleExcitationMinus", 2, _PHI, _single_with_phase(-1)),
    GateType("DoubleExcitation", 4, _PHI, [_DOUBLE]),
    GateType("DoubleExcitationPlus", 4, _PHI, _double_with_phase(1)),
    GateType("DoubleExcitationMinus", 4, _PHI, _double_with_phase(-1)),
    GateType("OrbitalRotation", 4, _PHI, [_cz(1, 2), _givens(0, 2), _givens(1, 3), _cz(1, 2)]),
    GateType("QubitUnitary", None, takes=Takes.MATRIX, symbol="U"),
    GateType("DiagonalQubitUnitary", None, takes=Takes.DIAGONAL, symbol="D"),
    GateType("BasisState", None, (), _basis_state, takes=Takes.BITS, label="|{option}⟩"),
    GateType("StatePrep", None, takes=Takes.STATE),
    GateType("Evolve", None, takes=Takes.PULSE),
]

GATES = {row.name: row for row in _ROWS}
