"""Checks on input.

A bad value that is known raises at once. A check on a traced value is kept as a `Fault`, which
raises after the run if its value is known by then, and otherwise makes the results NaN.
"""

import numbers
from collections.abc import Callable, Iterable, Sequence
from types import ModuleType
from typing import Protocol, TypeGuard, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from adjoint._trees import PyTree

from .arrays import Array, Numbers, as_own_array, is_traced

Wires = int | Iterable[int]
_Item = TypeVar("_Item")

USE_DOUBLE = "use float64 throughout, with jax_enable_x64."


def any_traced(tree: PyTree) -> bool:
    return any(map(is_traced, jax.tree.leaves(tree)))


def is_integer(value: object) -> TypeGuard[int]:
    if isinstance(value, np.ndarray | jax.Array):
        return not is_traced(value) and value.shape == () and value.dtype.kind in "iu"
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def listed(values: Iterable[_Item]) -> list[_Item]:
    """Inside `jit`, stepping through a known JAX array would give traced entries."""
    is_known_array = isinstance(values, jax.Array) and not is_traced(values)
    return np.asarray(values).tolist() if is_known_array else list(values)


def check_wires(owner: str, wires: Wires, count: int | None = None) -> tuple[int, ...]:
    """The wires as a tuple of distinct non-negative integers."""
    if type(wires) is int or is_integer(wires):
        given = [wires]
    elif is_traced(wires) or not isinstance(wires, Iterable) or getattr(wires, "shape", 0) == ():
        raise TypeError(f"{owner} got wires={wires!r}. Give a known integer, or a list of them.")
    else:
        given = listed(wires)
    for wire in given:
        if type(wire) is not int and not is_integer(wire):
            raise TypeError(f"{owner} got the wire {wire!r}. Wires are known integers, from 0.")
        if wire < 0:
            raise ValueError(f"{owner} got the wire {wire}. Wires are numbered from 0.")
    checked = tuple(map(int, given))
    if len(set(checked)) < len(checked):
        raise ValueError(f"{owner} got the wires {list(checked)}. Name each wire only once.")
    if count is not None and len(checked) != count:
        raise ValueError(
            f"{owner} acts on {count} wire{'s' * (count != 1)}, but got {list(checked)}. "
            "To repeat a gate over wires, use layer()."
        )
    return checked


def check_wires_exist(owner: str, wires: Iterable[int], qubits: int) -> None:
    if (highest := max(wires, default=-1)) >= qubits:
        raise ValueError(
            f"{owner} acts on wire {highest}, but the circuit has {qubits} "
            + (f"wires (0 to {qubits - 1})." if qubits > 1 else "wire (wire 0).")
        )


def check_bits(owner: str, bits: Numbers | str, count: int) -> tuple[int, ...]:
    """One known 0 or 1 for each of `count` wires, from a list or a string."""
    if any_traced(bits):
        raise TypeError(f"{owner} must be known, not traced. Pass them as Python integers.")
    values = list(bits) if isinstance(bits, str) else np.asarray(bits).ravel().tolist()
    if len(values) != count or any(value not in (0, 1, "0", "1") for value in values):
        raise ValueError(f"{owner} are {bits!r}. Give a 0 or a 1 for each of the {count} wires.")
    return tuple(map(int, values))


def check_outcome_names(owner: str, names: str | Iterable[str]) -> tuple[str, ...]:
    given = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    for name in given:
        if not isinstance(name, str):
            raise TypeError(
                f'{owner} got the outcome {name!r}. Name it with a string, such as "a".'
            )
    if len(set(given)) < len(given):
        raise ValueError(f"{owner} got the outcomes {given}. Name each only once.")
    return tuple(map(str, given))


def check_real(owner: str, name: str, given: Numbers) -> Array:
    """An array of real numbers."""
    try:
        values = as_own_array(given)
    except (TypeError, ValueError):
        raise TypeError(f"{owner} got the {name} {given!r}. Give a real number.") from None
    if jnp.iscomplexobj(values):
        raise TypeError(f"{owner} got the complex {name} {given}. It must be real: take .real.")
    return values


def check_angles(owner: str, angles: Numbers) -> Array:
    """An array of real angles, finite if they are known."""
    values = check_real(owner, "angle", angles)
    if not is_traced(values) and not np.isfinite(values).all():
        bad = np.asarray(values)[~np.isfinite(values)][0]
        raise ValueError(f"{owner} got the angle {bad}. Angles must be finite.")
    if not is_traced(values) and values.dtype == np.float64 and not jax.enable_x64.value:
        rounding_fault(owner, np.asarray(values)).raise_if_known()
    return values


class Shaped(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...


def check_shape(owner: str, value: Shaped, shape: tuple[int, ...], wires: int) -> None:
    if value.shape != shape:
        raise ValueError(
            f"{owner} has shape {value.shape}, but on {wires} wire{'s' * (wires != 1)} it must "
            f"have shape {shape}."
        )


def tolerance(*values: ArrayLike | DTypeLike) -> float:
    """How far from unitary, Hermitian or normalised input may be, given its precision."""
    double = all(jnp.finfo(jnp.result_type(float, value)).bits == 64 for value in values)
    return 1e-6 if double else 1e-4


MOST_DRIFT = 2.5e-7
"""A returned state's norm is this near 1, so that it is accepted back in either precision."""


def array_module(*values: object) -> ModuleType:
    """NumPy for known values, so that they stay known inside `jit`."""
    return jnp if any(map(is_traced, values)) else np


def unitarity_error(matrices: Array, diagonal: bool) -> Array:
    """The largest entry of `U†U - 1`, for each of a stack of matrices or of diagonals."""
    xp = array_module(matrices)
    matrices = xp.asarray(matrices)
    if diagonal:
        return abs(abs(matrices) ** 2 - 1).max(axis=-1)
    with jax.default_matmul_precision("highest"):
        gram = xp.conj(xp.swapaxes(matrices, -1, -2)) @ matrices
    return abs(gram - xp.eye(gram.shape[-1], dtype=gram.dtype)[None]).max(axis=(-1, -2))


class Fault(eqx.Module):
    """Some measured errors, each of which must be at most `limit`. NaN is not."""

    errors: Array
    limit: float = eqx.field(static=True)
    describe: Callable[[int, float], str] = eqx.field(static=True)
    """From the index and size of the first error that is too large, to a message."""

    def passed(self) -> jax.Array:
        return jnp.all(self.errors <= self.limit)

    @property
    def is_known_to_fail(self) -> bool:
        return not is_traced(self.errors) and not (np.asarray(self.errors) <= self.limit).all()

    def raise_if_known(self) -> None:
        if is_traced(self.errors):
            return
        errors = np.asarray(self.errors).ravel()
        if (bad := np.flatnonzero(~(errors <= self.limit))).size:
            raise ValueError(self.describe(int(bad[0]), float(errors[bad[0]])))


def not_unitary(name: str, error: float) -> str:
    return (
        f"The matrix of {name} is not unitary: U†U differs from the identity by {error:.2g}. "
        "The reverse sweep undoes each gate, so give a unitary matrix, to full precision."
    )


def finite_fault(owner: str, values: ArrayLike) -> Fault:
    xp = array_module(values)
    return Fault(
        xp.where(xp.isfinite(values).all(), 0, 1),
        0,
        lambda *_: f"{owner} is NaN or infinite. Give finite numbers.",
    )


def rounding_fault(owner: str, angles: Array) -> Fault:
    """For angles in double precision that a circuit will round to single."""
    if is_traced(angles):
        rounded: Array = jax.lax.reduce_precision(angles, exponent_bits=8, mantissa_bits=23)
    else:
        with np.errstate(over="ignore"):
            rounded = angles.astype(np.float32)
    return Fault(
        array_module(angles).abs(angles - rounded),
        1e-3,
        lambda _, error: (
            f"{owner} got an angle so large that float32 changes it by {error:.2g}. Reduce it "
            f"modulo 4 pi, or {USE_DOUBLE}"
        ),
    )


def norm_fault(owner: str, amplitudes: Array) -> Fault:
    xp = array_module(amplitudes)
    values = xp.asarray(amplitudes)
    return Fault(
        abs(xp.sqrt(xp.sum(values.real**2 + values.imag**2)) - 1),
        tolerance(amplitudes),
        lambda _, error: (
            f"{owner} is not normalised: its norm differs from 1 by {error:.2g}. "
            "Divide it by its norm."
        ),
    )


def state_faults(owner: str, state: Array) -> list[Fault]:
    """That a vector is normalised, or that a square matrix is a density matrix."""
    if state.ndim == 1:
        return [norm_fault(owner, state)]
    xp, limit = array_module(state), tolerance(state)
    matrix = xp.asarray(state)

    def fault(error: Array, problem: str, remedy: str) -> Fault:
        start = f"{owner} is not a density matrix"
        return Fault(error, limit, lambda _, size: f"{start}: {problem.format(size)}. {remedy}.")

    # LAPACK is kept from NaN, which the first check reports.
    least = xp.linalg.eigvalsh(xp.where(xp.isfinite(matrix), matrix, 0))[0]
    return [
        fault(
            abs(matrix - matrix.conj().T).max(),
            "it differs from its conjugate transpose by {:.2g}",
            "Give a finite Hermitian matrix",
        ),
        fault(abs(matrix.trace() - 1), "its trace differs from 1 by {:.2g}", "Divide by its trace"),
        fault(-least, "it has the eigenvalue -{:.2g}", "Give one with none below 0, as A A† is"),
    ]


def check_state_shape(owner: str, state: Shaped, wires: int) -> None:
    """A statevector, or if it has two axes of one length, a density matrix."""
    is_square = len(state.shape) == 2 and state.shape[0] == state.shape[1]
    check_shape(owner, state, (2**wires,) * (1 + is_square), wires)


def nearer_unitary(matrices: jax.Array, diagonal: bool) -> jax.Array:
    """What to add to each of a stack to square its distance from unitary: a Newton-Schulz step."""
    if diagonal:
        return matrices * (1 - abs(matrices) ** 2).astype(matrices.dtype) / 2
    with jax.default_matmul_precision("highest"):
        return (matrices - matrices @ (matrices.mT.conj() @ matrices)) / 2


def poison(results: PyTree, faults: Sequence[Fault]) -> PyTree:
    """NaN, or -1 for integers, if a check failed. By a product, so the gradient is NaN too."""
    if not faults:
        return results
    passed = jnp.stack([fault.passed() for fault in faults]).all()

    def mark(result: jax.Array) -> jax.Array:
        if jnp.issubdtype(result.dtype, jnp.inexact):
            # A NaN written out would set off `jax.debug_nans` though every check passed.
            return result * jnp.sqrt(jnp.where(passed, 1.0, -1.0)).astype(result.dtype)
        return jnp.where(passed, result, -1)

    return jax.tree.map(mark, results)


def angle_faults(dtype: np.dtype, angles: jax.Array) -> list[Fault]:
    faults = [Fault(jnp.where(jnp.isfinite(angles), 0, 1), 0, _angle_not_finite)]
    rounds = dtype == np.complex64 and angles.dtype == np.float64
    return faults + ([rounding_fault("The circuit", angles)] if rounds else [])


def _angle_not_finite(index: int, _: float) -> str:
    return f"circuit.angles[{index}] is NaN or infinite. Angles must be finite."
