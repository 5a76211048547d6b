"""The few kinds of operation that every gate is made of.

A part's matrix entries are `constant + cosine * cos(a) + sine * sin(a)`, where `a` is a multiple
of one of the gate's angles. One vectorised formula therefore gives the entries of a whole circuit.
"""

import enum
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

Entries = tuple[complex, complex, complex, complex]
_ZEROS: Entries = (0, 0, 0, 0)


class Kind(enum.IntEnum):
    PAIR = 0
    """A 2x2 matrix on two levels: one setting of the wires, and its complement."""
    FLIP = 1
    """A pair whose matrix is X."""
    DIAGONAL = 2
    DENSE = 3


class Form(enum.IntEnum):
    """What a matrix is known to be, for every value of its angle or rates."""

    GENERAL = 0
    SPECIAL = 1
    """Unitary with determinant 1."""
    REAL = 2
    """A rotation about Y."""
    IMAGINARY = 3
    """A rotation about X."""
    CHANNEL = 4
    """From here on, the matrix is dense and not unitary. This one is undone by its inverse."""
    CROSSED = 5
    """Such a channel that is real, of side 4, and zero off its two diagonals."""
    RESTORED = 6
    """A channel that is not undone: the backward pass is given the state before it."""


class Part(NamedTuple):
    """Wires are positions in the gate's own list of wires."""

    kind: Kind
    wires: tuple[int, ...]
    form: Form = Form.GENERAL
    constant: Entries = _ZEROS
    cosine: Entries = _ZEROS
    sine: Entries = _ZEROS
    angle: int | None = None
    scale: float = 0.0
    level: tuple[int, ...] = ()
    """The wires that are 1 in a pair's first level."""
    controls: tuple[tuple[int, int], ...] = ()

    def when(self, *controls: tuple[int, int]) -> "Part":
        """This part, only where each `(wire, value)` holds."""
        return self._replace(controls=self.controls + controls)

    def inverse(self) -> "Part":
        order = (0, 1, 2, 3) if self.kind == Kind.DIAGONAL else (0, 2, 1, 3)
        constant, cosine, sine = (
            _entries([complex(entries[i]).conjugate() for i in order])
            for entries in (self.constant, self.cosine, self.sine)
        )
        return self._replace(constant=constant, cosine=cosine, sine=sine)


def _entries(values: Sequence[complex]) -> Entries:
    a, b, c, d = (*values, 0, 0, 0)[:4]
    return a, b, c, d


def flip(*wires: int, level: tuple[int, ...] = ()) -> Part:
    return Part(Kind.FLIP, wires, Form.REAL, constant=(0, 1, 1, 0), level=level)


def cnot(control: int, target: int) -> Part:
    return flip(target).when((control, 1))


def fixed(entries: Sequence[complex], form: Form, *wires: int, level: tuple[int, ...] = ()) -> Part:
    """A constant 2x2 matrix, given row by row."""
    return Part(Kind.PAIR, wires, form, constant=_entries(entries), level=level)


def fixed_phase(phase: complex, wire: int) -> Part:
    """Multiplies by `phase` where the wire is 1."""
    return Part(Kind.DIAGONAL, (wire,), constant=(1, phase, 0, 0))


def rotation(
    axis: str, *wires: int, angle: int = 0, sign: int = 1, level: tuple[int, ...] = ()
) -> Part:
    """`exp(-i sign angle P / 2)` on two levels, where `P` is the Pauli matrix X or Y."""
    form, sine = {"X": (Form.IMAGINARY, (0, -1j, -1j, 0)), "Y": (Form.REAL, (0, -1, 1, 0))}[axis]
    return Part(
        Kind.PAIR, wires, form, _ZEROS, (1, 0, 0, 1), _entries(sine), angle, sign / 2, level
    )


def phases(signs: Sequence[int], *wires: int, scale: float, angle: int = 0) -> Part:
    """The diagonal `exp(i signs scale angle)` on at most two wires. Each sign is -1, 0 or 1."""
    pattern = np.array(signs)
    return Part(
        Kind.DIAGONAL,
        wires,
        Form.SPECIAL if len(wires) == 1 and sum(signs) == 0 else Form.GENERAL,
        _entries((pattern == 0).astype(int).tolist()),
        _entries(abs(pattern).tolist()),
        _entries((1j * pattern).tolist()),
        angle,
        scale,
    )
