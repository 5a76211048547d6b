"""The functions that make gates. Each checks its arguments, and all come from the one table."""

import inspect
from collections.abc import Callable, Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .._base.arrays import Numbers, as_own_array, is_traced, to_leaf
from .._base.checks import (
    Fault,
    Wires,
    any_traced,
    check_angles,
    check_bits,
    check_shape,
    check_wires,
    is_integer,
    norm_fault,
    not_unitary,
    tolerance,
    unitarity_error,
)
from .gate import Gate, Operation
from .parameters import Parameters
from .table import GATES, GateType, Option, Takes

MAX_MATRIX_WIRES = 12
MAX_DIAGONAL_WIRES = 24


def _one_angle(name: str, angle: ArrayLike) -> ArrayLike:
    if type(angle) is float and abs(angle) < 1e4:  # finite, and safe in any precision
        return angle
    value = check_angles(name, angle)
    if value.shape != ():
        raise ValueError(
            f"{name} got an angle of shape {value.shape}, but takes one number. "
            "Use layer() for a gate on each of many wires, and jax.vmap for a batch."
        )
    return value


def _gate(row: GateType, angles: Sequence[ArrayLike], wires: Wires, option: Option = None) -> Gate:
    operation = Operation(row, check_wires(row.name, wires, row.wires), option)
    return Gate((operation,), Parameters([_one_angle(row.name, angle) for angle in angles]))


def some_wires(name: str, wires: Wires, most: int | None = None) -> tuple[int, ...]:
    checked = check_wires(name, wires)
    if not checked:
        raise ValueError(f"{name} got no wires. Give it at least one.")
    if most is not None and len(checked) > most:
        raise ValueError(
            f"{name} got {len(checked)} wires, and the limit is {most}. "
            "Write it as smaller gates, or use .controlled() for its controls."
        )
    return checked


def check_word(name: str, word: object, count: int) -> str:
    if not isinstance(word, str) or len(word) != count or set(word) - set("IXYZ"):
        raise ValueError(
            f"{name} got the word {word!r}. Give one of I, X, Y and Z for each of its "
            f"{count} wires."
        )
    return word


def _constructor(row: GateType) -> Callable[..., Gate]:
    names = [*row.angles, "wires"]
    signature = inspect.Signature(
        [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names],
        return_annotation=Gate,
    )

    def construct(*args: ArrayLike, **kwargs: ArrayLike) -> Gate:
        if len(args) + 1 == len(names) and len(kwargs) == 1 and "wires" in kwargs:
            return _gate(row, args, cast(Wires, kwargs["wires"]))
        try:
            *angles, wires = signature.bind(*args, **kwargs).args
        except TypeError as error:
            raise TypeError(
                f"{row.name} is called as {row.name}({', '.join(names)}): {error}."
            ) from None
        return _gate(row, angles, wires)

    count = "any wires" if row.wires is None else f"{row.wires} wire{'s' * (row.wires != 1)}"
    construct.__name__ = construct.__qualname__ = row.name
    construct.__doc__ = f"The {row.name} gate, on {count}."
    vars(construct)["__signature__"] = signature
    return construct


def _angle_names(name: str, matrix: Callable[..., ArrayLike]) -> tuple[str, ...]:
    if not callable(matrix):
        raise TypeError(
            f"{name} got {matrix!r} in place of a function from angles to a matrix. "
            "For a fixed matrix, use QubitUnitary."
        )
    parameters = inspect.signature(matrix).parameters.values()
    needed = [one for one in parameters if one.default is one.empty and one.kind != one.VAR_KEYWORD]
    for one in needed:
        if one.kind in (one.VAR_POSITIONAL, one.KEYWORD_ONLY) or one.name == "wires":
            raise TypeError(
                f"The function of {name} has the parameter {one}. Give it one positional "
                "parameter for each angle, and name none of them wires."
            )
    return tuple(one.name for one in needed)


def define_gate(name: str, matrix: Callable[..., ArrayLike], *, wires: int) -> Callable[..., Gate]:
    """Define a new type of gate, from a JAX function that gives its matrix.

    `matrix(*angles)` must return a unitary matrix, and `wires` is the number of wires that it acts
    on. As under `jax.jit`, the function must depend on its arguments alone. The result is called
    like any other gate, with the angles first and then `wires=`, and JAX supplies its derivatives.
    """
    if not is_integer(wires) or not 1 <= wires <= MAX_MATRIX_WIRES:
        raise ValueError(
            f"{name} got wires={wires!r}. Give their number, from 1 to {MAX_MATRIX_WIRES}."
        )
    angles = _angle_names(name, matrix)
    traced = jax.make_jaxpr(lambda *a: jnp.asarray(matrix(*a)))(*[0.0] * len(angles))
    check_shape(f"The matrix of {name}", traced.out_avals[0], (2**wires, 2**wires), wires)
    if any(map(is_traced, traced.consts)):
        raise ValueError(
            f"The function of {name} closes over a traced value. Make that value one of its "
            "angles, or pass the matrix to QubitUnitary."
        )
    return _constructor(GateType(name, int(wires), angles, matrix=matrix))


Identity = _constructor(GATES["Identity"])
Identity.__doc__ = "Changes nothing, on any wires."
PauliX = _constructor(GATES["PauliX"])
PauliY = _constructor(GATES["PauliY"])
PauliZ = _constructor(GATES["PauliZ"])
Hadamard = _constructor(GATES["Hadamard"])
S = _constructor(GATES["S"])
T = _constructor(GATES["T"])
SX = _constructor(GATES["SX"])
CNOT = _constructor(GATES["CNOT"])
CY = _constructor(GATES["CY"])
CZ = _constructor(GATES["CZ"])
SWAP = _constructor(GATES["SWAP"])
ISWAP = _constructor(GATES["ISWAP"])
ECR = _constructor(GATES["ECR"])
CSWAP = _constructor(GATES["CSWAP"])
Toffoli = _constructor(GATES["Toffoli"])
RX = _constructor(GATES["RX"])
RY = _constructor(GATES["RY"])
RZ = _constructor(GATES["RZ"])
Rot = _constructor(GATES["Rot"])
U3 = _constructor(GATES["U3"])
PhaseShift = _constructor(GATES["PhaseShift"])
CRX = _constructor(GATES["CRX"])
CRY = _constructor(GATES["CRY"])
CRZ = _constructor(GATES["CRZ"])
CRot = _constructor(GATES["CRot"])
ControlledPhaseShift = _constructor(GATES["ControlledPhaseShift"])
IsingXX = _constructor(GATES["IsingXX"])
IsingXY = _constructor(GATES["IsingXY"])
IsingYY = _constructor(GATES["IsingYY"])
IsingZZ = _constructor(GATES["IsingZZ"])
PSWAP = _constructor(GATES["PSWAP"])
SingleExcitation = _constructor(GATES["SingleExcitation"])
SingleExcitationPlus = _constructor(GATES["SingleExcitationPlus"])
SingleExcitationMinus = _constructor(GATES["SingleExcitationMinus"])
DoubleExcitation = _constructor(GATES["DoubleExcitation"])
DoubleExcitationPlus = _constructor(GATES["DoubleExcitationPlus"])
DoubleExcitationMinus = _constructor(GATES["DoubleExcitationMinus"])
OrbitalRotation = _constructor(GATES["OrbitalRotation"])


def GlobalPhase(phi: ArrayLike, wires: Wires = ()) -> Gate:
    """Multiplies the state by `exp(-i phi)`."""
    return _gate(GATES["GlobalPhase"], [phi], wires)


def MultiRZ(theta: ArrayLike, wires: Wires) -> Gate:
    """`exp(-i theta Z...Z / 2)`, on any number of wires."""
    return _gate(GATES["MultiRZ"], [theta], some_wires("MultiRZ", wires))


def PauliRot(theta: ArrayLike, pauli_word: str, wires: Wires) -> Gate:
    """`exp(-i theta P / 2)`, where `P` has a letter for each wire, as in `"XIZ"`."""
    wires = some_wires("PauliRot", wires)
    return _gate(GATES["PauliRot"], [theta], wires, check_word("PauliRot", pauli_word, len(wires)))


def PCPhase(phi: ArrayLike, dim: int, wires: Wires) -> Gate:
    """`exp(i phi)` on the first `dim` basis states of the wires, and `exp(-i phi)` on the rest."""
    wires = some_wires("PCPhase", wires)
    if not is_integer(dim) or not 0 <= dim <= 2 ** len(wires):
        raise ValueError(f"PCPhase got dim={dim!r}. Give an integer from 0 to {2 ** len(wires)}.")
    return _gate(GATES["PCPhase"], [phi], wires, int(dim))


def MultiControlledX(wires: Wires, control_values: Sequence[int] | None = None) -> Gate:
    """X on the last wire, where the others hold `control_values`, which default to all ones."""
    wires = some_wires("MultiControlledX", wires)
    count = len(wires) - 1
    values = [1] * count if control_values is None else control_values
    return _gate(GATES["MultiControlledX"], [], wires, check_bits("Control values", values, count))


def _matrix_gate(row: GateType, matrix: Numbers, wires: Wires) -> Gate:
    name, diagonal = row.name, row.takes is Takes.DIAGONAL
    wires = some_wires(name, wires, MAX_DIAGONAL_WIRES if diagonal else MAX_MATRIX_WIRES)
    matrix = as_own_array(matrix)
    check_shape(f"The matrix of {name}", matrix, (2 ** len(wires),) * (2 - diagonal), len(wires))
    if not is_traced(matrix):
        errors = unitarity_error(np.asarray(matrix)[None], diagonal)
        Fault(errors, tolerance(matrix), lambda _, error: not_unitary(name, error)).raise_if_known()
    return Gate([Operation(row, wires)], matrices=Parameters([matrix]))


def QubitUnitary(U: Numbers, wires: Wires) -> Gate:
    """Any unitary matrix, on up to 12 wires. The matrix may be trained."""
    return _matrix_gate(GATES["QubitUnitary"], U, wires)


def DiagonalQubitUnitary(D: Numbers, wires: Wires) -> Gate:
    """A unitary given by its diagonal, on up to 24 wires. The diagonal may be trained."""
    return _matrix_gate(GATES["DiagonalQubitUnitary"], D, wires)


def BasisState(state: Numbers, wires: Wires) -> Gate:
    """Starts each wire in 0 or 1. It must come before any other gate on those wires."""
    wires = some_wires("BasisState", wires)
    if not any_traced(state):
        bits = check_bits("The bits of BasisState", state, len(wires))
        return Gate([Operation(GATES["BasisState"], wires, bits)])
    traced = jax.lax.stop_gradient(jnp.asarray(state))
    check_shape("The state of BasisState", traced, (len(wires),), len(wires))
    # X or the identity for each wire; any other value makes a matrix that fails its check.
    one, zero = (jnp.where(traced == bit, 1.0, 0.0) for bit in (1, 0))
    matrices = jnp.stack([zero, one, one, zero], axis=1)
    return Gate([Operation(GATES["BasisState"], wires)], matrices=Parameters([matrices]))


def StatePrep(state: Numbers, wires: Wires) -> Gate:
    """Starts the wires in a normalised state, which may be trained. It must come first on them."""
    wires = some_wires("StatePrep", wires)
    state = as_own_array(state)
    check_shape("The state of StatePrep", state, (2 ** len(wires),), len(wires))
    if not is_traced(state):
        norm_fault("The state of StatePrep", state).raise_if_known()
    return Gate([Operation(GATES["StatePrep"], wires)], payloads=[to_leaf(state)])
