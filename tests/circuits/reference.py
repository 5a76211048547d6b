"""A dense simulator in NumPy, from textbook matrices. It shares no code with the library.

Its derivatives are finite differences of fourth order, so they owe nothing to JAX either.
"""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.linalg import expm

PAULI = {
    "I": np.eye(2, dtype=complex),
    "X": np.array([[0, 1], [1, 0]], complex),
    "Y": np.array([[0, -1j], [1j, 0]]),
    "Z": np.array([[1, 0], [0, -1]], complex),
}


def kron(*factors):
    return functools.reduce(np.kron, factors, np.ones((1,) * np.ndim(factors[0])))


@functools.lru_cache(256)
def _pauli(letters):
    return kron(*(PAULI[letter] for letter in letters))


def pauli(letters):
    return _pauli(tuple(letters)).copy()


def pauli_rotation(angle, letters):
    return np.cos(angle / 2) * pauli("I" * len(letters)) - 1j * np.sin(angle / 2) * pauli(letters)


def controlled(matrix, values=(1,)):
    """With the controls as the leading wires."""
    size = len(matrix)
    start = size * int("".join(map(str, values)) or "0", 2)
    whole = np.eye(size << len(values), dtype=np.result_type(np.asarray(matrix), float))
    whole[start : start + size, start : start + size] = matrix
    return whole


def _phase(angle):
    return np.exp(1j * angle)


def _rot(phi, theta, omega):
    return pauli_rotation(omega, "Z") @ pauli_rotation(theta, "Y") @ pauli_rotation(phi, "Z")


def _u3(theta, phi, delta):
    c, s = np.cos(theta / 2), np.sin(theta / 2)
    return np.array([[c, -_phase(delta) * s], [_phase(phi) * s, _phase(phi + delta) * c]])


def _swap(phase=1):
    return np.array([[1, 0, 0, 0], [0, 0, phase, 0], [0, phase, 0, 0], [0, 0, 0, 1]], complex)


def _excitation(wires, low, high, sign, angle):
    """Turns level `low` toward level `high`, with a phase on all the others."""
    matrix = np.eye(2**wires) * _phase(sign * angle / 2)
    matrix[np.ix_([low, high], [low, high])] = pauli_rotation(angle, "Y")
    return matrix


def _orbital_rotation(angle):
    """Fermionic: both spins turn from the upper orbital toward the lower."""
    strings = [("Z" * w + "{}").ljust(5, "I") for w in range(4)]
    lower = [(pauli(s.format("X")) + 1j * pauli(s.format("Y"))) / 2 for s in strings]
    hop = lower[0].conj().T @ lower[2] + lower[1].conj().T @ lower[3]
    return expm(angle / 2 * (hop - hop.conj().T))


_ECR = np.array([[0, 0, 1, 1j], [0, 0, 1j, 1], [1, -1j, 0, 0], [-1j, 1, 0, 0]]) / np.sqrt(2)

FIXED_WIDTH = {
    # name: (wires, angles, matrix)
    "Identity": (1, 0, lambda: PAULI["I"]),
    "PauliX": (1, 0, lambda: PAULI["X"]),
    "PauliY": (1, 0, lambda: PAULI["Y"]),
    "PauliZ": (1, 0, lambda: PAULI["Z"]),
    "Hadamard": (1, 0, lambda: np.array([[1, 1], [1, -1]]) / np.sqrt(2)),
    "S": (1, 0, lambda: np.diag([1, 1j])),
    "T": (1, 0, lambda: np.diag([1, _phase(np.pi / 4)])),
    "SX": (1, 0, lambda: np.array([[1 + 1j, 1 - 1j], [1 - 1j, 1 + 1j]]) / 2),
    "CNOT": (2, 0, lambda: controlled(PAULI["X"])),
    "CY": (2, 0, lambda: controlled(PAULI["Y"])),
    "CZ": (2, 0, lambda: controlled(PAULI["Z"])),
    "SWAP": (2, 0, _swap),
    "ISWAP": (2, 0, lambda: _swap(1j)),
    "ECR": (2, 0, lambda: _ECR),
    "CSWAP": (3, 0, lambda: controlled(_swap())),
    "Toffoli": (3, 0, lambda: controlled(PAULI["X"], (1, 1))),
    "RX": (1, 1, lambda a: pauli_rotation(a, "X")),
    "RY": (1, 1, lambda a: pauli_rotation(a, "Y")),
    "RZ": (1, 1, lambda a: pauli_rotation(a, "Z")),
    "Rot": (1, 3, _rot),
    "U3": (1, 3, _u3),
    "PhaseShift": (1, 1, lambda a: np.diag([1, _phase(a)])),
    "GlobalPhase": (1, 1, lambda a: np.eye(2) * _phase(-a)),
    "CRX": (2, 1, lambda a: controlled(pauli_rotation(a, "X"))),
    "CRY": (2, 1, lambda a: controlled(pauli_rotation(a, "Y"))),
    "CRZ": (2, 1, lambda a: controlled(pauli_rotation(a, "Z"))),
    "CRot": (2, 3, lambda *a: controlled(_rot(*a))),
    "ControlledPhaseShift": (2, 1, lambda a: np.diag([1, 1, 1, _phase(a)])),
    "IsingXX": (2, 1, lambda a: pauli_rotation(a, "XX")),
    "IsingXY": (2, 1, lambda a: pauli_rotation(-a / 2, "XX") @ pauli_rotation(-a / 2, "YY")),
    "IsingYY": (2, 1, lambda a: pauli_rotation(a, "YY")),
    "IsingZZ": (2, 1, lambda a: pauli_rotation(a, "ZZ")),
    "PSWAP": (2, 1, lambda a: _swap(_phase(a))),
    "SingleExcitation": (2, 1, functools.partial(_excitation, 2, 0b01, 0b10, 0)),
    "SingleExcitationPlus": (2, 1, functools.partial(_excitation, 2, 0b01, 0b10, 1)),
    "SingleExcitationMinus": (2, 1, functools.partial(_excitation, 2, 0b01, 0b10, -1)),
    "DoubleExcitation": (4, 1, functools.partial(_excitation, 4, 0b0011, 0b1100, 0)),
    "DoubleExcitationPlus": (4, 1, functools.partial(_excitation, 4, 0b0011, 0b1100, 1)),
    "DoubleExcitationMinus": (4, 1, functools.partial(_excitation, 4, 0b0011, 0b1100, -1)),
    "OrbitalRotation": (4, 1, _orbital_rotation),
}

ANY_WIDTH = {
    # name: (angles, matrix from the number of wires, the option and the angles)
    "MultiRZ": (1, lambda n, _, a: pauli_rotation(a, "Z" * n)),
    "PauliRot": (1, lambda n, word, a: pauli_rotation(a, word)),
    "PCPhase": (1, lambda n, dim, a: np.diag(_phase(np.where(np.arange(2**n) < dim, a, -a)))),
    "MultiControlledX": (0, lambda n, values: controlled(PAULI["X"], values)),
    "QubitUnitary": (0, lambda n, matrix: matrix),
    "DiagonalQubitUnitary": (0, lambda n, diagonal: np.diag(diagonal)),
}

NAMES = [*FIXED_WIDTH, *ANY_WIDTH]


class Op(NamedTuple):
    name: str
    wires: tuple[int, ...]
    angles: Any = ()
    option: Any = None
    """A Pauli word, a dimension, control values or a matrix."""
    inverted: bool = False
    controls: tuple[int, ...] = ()
    values: tuple[int, ...] = ()

    @property
    def matrix(self):
        """On the controls, and then the wires."""
        if self.name in FIXED_WIDTH:
            matrix = FIXED_WIDTH[self.name][2](*self.angles)
        else:
            matrix = ANY_WIDTH[self.name][1](len(self.wires), self.option, *self.angles)
        return controlled(matrix.conj().T if self.inverted else matrix, self.values)


def apply(matrix, wires, state):
    """To a flat state, or to each column of a matrix. Wire 0 is the most significant bit."""
    qubits = len(state).bit_length() - 1
    axes = [*wires, *(axis for axis in range(qubits + 1) if axis not in wires)]
    tensor = state.reshape((2,) * qubits + (-1,)).transpose(axes)
    product = (matrix @ tensor.reshape(len(matrix), -1)).reshape(tensor.shape)
    return product.transpose(np.argsort(axes)).reshape(state.shape)


def embed(matrix, wires, qubits):
    return apply(matrix, wires, np.eye(2**qubits, dtype=complex))


def run(qubits, ops, state=None):
    state = np.eye(1, 2**qubits, dtype=complex)[0] if state is None else state
    for op in ops:
        state = apply(op.matrix, op.controls + op.wires, state)
    return state


def apply_pauli_sum(coefficients, words, state):
    """Words are written as for `PauliSum`, such as "X0 Z3"."""
    total = np.zeros_like(state)
    for coefficient, word in zip(coefficients, words, strict=True):
        image = state
        for factor in word.split():
            image = apply(PAULI[factor[0]], [int(factor[1:])], image)
        total = total + coefficient * image
    return total


def pauli_sum(coefficients, words, qubits):
    return apply_pauli_sum(coefficients, words, np.eye(2**qubits, dtype=complex))


def expval(operator, state):
    """`operator` is a matrix on all wires, or a function of a state."""
    return np.vdot(state, operator(state) if callable(operator) else operator @ state).real


def var(operator, state):
    square = (lambda s: operator(operator(s))) if callable(operator) else operator @ operator
    return expval(square, state) - expval(operator, state) ** 2


def probs(wires, state):
    tensor = abs(state.reshape((2,) * (len(state).bit_length() - 1))) ** 2
    return np.moveaxis(tensor, list(wires), range(len(wires))).reshape(2 ** len(wires), -1).sum(1)


def slope(fn, point, direction, step=1e-3):
    """The derivative of `fn` at a pytree, along another. `fn` may return a pytree too."""

    def at(t):
        return fn(jax.tree.map(lambda x, d: np.asarray(x) + t * np.asarray(d), point, direction))

    values = [at(k * step) for k in (-2, -1, 1, 2)]
    return jax.tree.map(lambda a, b, c, d: (a - 8 * b + 8 * c - d) / (12 * step), *values)


def gradient(fn, point, step=1e-3):
    """Of a real function of an array, in JAX's convention for complex entries."""
    point = np.asarray(point)
    units = np.eye(point.size).reshape(-1, *point.shape)
    found = np.array([slope(fn, point, unit, step) for unit in units])
    if np.iscomplexobj(point):
        found = found - 1j * np.array([slope(fn, point, 1j * unit, step) for unit in units])
    return found.reshape(point.shape + found.shape[1:])


def hessian(fn, point):
    return gradient(lambda x: gradient(fn, x, 5e-3), point, 5e-3)
