"""Single-shot outcomes, from which estimates are made."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from .._base.arrays import Array
from .._base.checks import is_integer
from .._base.memory import available_bytes
from .._base.pauli_words import shared_bases
from .._state.register import Register
from .observable import MAX_DIAGONALISED_WIRES, Eigenbasis, Observable, Scaled, Sum
from .pauli_sum import TO_Z_BASIS, PauliSum

Shots = int | tuple[int, ...]
MAX_SHOTS = 10**8
_BYTES_PER_DRAWN_BIT = 8  # a uniform number, and the bit that it decides


def check_shots(shots: object) -> Shots:
    many = list(shots) if isinstance(shots, Sequence | np.ndarray) and np.ndim(shots) == 1 else []
    counts = tuple(int(count) if is_integer(count) else 0 for count in many or [shots])
    if min(counts) < 1 or sum(counts) > MAX_SHOTS:
        raise ValueError(
            f"Got shots={shots!r}. Give a positive integer or a list of them, "
            f"up to {MAX_SHOTS} in all."
        )
    return counts if many else counts[0]


def check_draw_fits(shots: int, qubits: int) -> None:
    if (needed := shots * qubits * _BYTES_PER_DRAWN_BIT) > (available := available_bytes()):
        raise MemoryError(
            f"{shots} shots on {qubits} qubits need {needed} bytes, but {available} are "
            "available. Draw fewer at a time, with a new key for each draw."
        )


def check_key(key: jax.Array) -> None:
    is_raw = key.dtype == jnp.uint32 and key.ndim == 1
    if not (is_raw or (jnp.issubdtype(key.dtype, jax.dtypes.prng_key) and key.ndim == 0)):
        raise TypeError(
            f"The key is {key.dtype} of shape {key.shape}. Pass one key, as from "
            "jax.random.key(seed), and use jax.vmap for several."
        )


def draw_in_basis(
    basis: Eigenbasis, register: Register, key: jax.Array, shots: int, state: jax.Array
) -> jax.Array:
    """A row of bits for each shot, with a column for each of the basis's wires."""
    return _columns(
        basis.wires, register, register.sample(key, shots, basis.rotate(register, state))
    )


def _columns(wires: Sequence[int], register: Register, bits: jax.Array) -> jax.Array:
    return bits[:, np.array([register.wires.index(wire) for wire in wires], int)]


def draw_eigenvalues(
    observable: Observable, register: Register, key: jax.Array, shots: int, state: jax.Array
) -> jax.Array:
    basis = observable._eigenbasis(state.dtype)
    return basis.eigenvalues(draw_in_basis(basis, register, key, shots, state))


def draw_unbiased(
    observable: Observable, register: Register, key: jax.Array, shots: int, state: jax.Array
) -> jax.Array:
    """Values whose mean is the expectation. As on hardware, each basis gets `shots` of its own."""
    if isinstance(observable, PauliSum):
        return _draw_words(observable, register, key, shots, state)
    if isinstance(observable, Sum) and observable._hermitian_if_parts_are():
        pairs = zip(observable.terms, jax.random.split(key, len(observable.terms)), strict=True)
        draws = [draw_unbiased(term, register, own, shots, state) for term, own in pairs]
        return jnp.stack(draws).sum(axis=0)
    if isinstance(observable, Scaled) and observable._hermitian_if_parts_are():
        values = draw_unbiased(observable.operand, register, key, shots, state)
        return jnp.asarray(observable.factor, values.dtype) * values
    return draw_eigenvalues(observable, register, key, shots, state)


def draw_moments(
    observable: Observable, register: Register, key: jax.Array, shots: int, state: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Values whose means are the first two moments, about some common centre."""
    too_wide = len(observable.wires) > MAX_DIAGONALISED_WIRES
    if (
        too_wide
        and isinstance(observable, PauliSum)
        and not observable._natural_eigenbasis(state.dtype)
    ):
        first, second = jax.random.split(key)
        return (
            draw_unbiased(observable, register, first, shots, state),
            draw_unbiased(observable @ observable, register, second, shots, state),
        )
    values = draw_eigenvalues(observable, register, key, shots, state)
    values -= values[0]  # so that a large mean does not cancel the variance's digits
    return values, values**2


def _draw_words(
    observable: PauliSum, register: Register, key: jax.Array, shots: int, state: jax.Array
) -> jax.Array:
    wires, weights = observable.wires, observable._weights(state.dtype)
    bases, groups = shared_bases(observable._words)
    rotated = [wire for wire in wires if any(basis.x >> wire & 1 for basis in bases)]
    rotations = np.array(
        [[TO_Z_BASIS[basis.letter(w)] for w in rotated] for basis in bases], state.dtype
    )

    def add_group(total: jax.Array, group: tuple[Array, Array]) -> tuple[jax.Array, None]:
        number, matrices = group
        turned = state
        for wire, matrix in zip(rotated, matrices, strict=True):
            turned = register.rotate(matrix, (wire,), turned)
        bits = register.sample(jax.random.fold_in(key, number), shots, turned)
        own = jnp.where(np.array(groups, int) == number, weights, 0)
        return total + observable._outcomes(_columns(wires, register, bits), own), None

    rotations = rotations.reshape(len(bases), len(rotated), 2, 2)
    return jax.lax.scan(
        add_group, jnp.zeros(shots, weights.dtype), (np.arange(len(bases)), rotations)
    )[0]
