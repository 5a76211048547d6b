"""Observables given as a dense matrix, a sparse matrix or a state to project on."""

import functools
from typing import TYPE_CHECKING

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from .._base.arrays import Array, Numbers, known_now, mixed_dtypes
from .._base.checks import (
    Fault,
    Wires,
    any_traced,
    array_module,
    check_bits,
    check_shape,
    check_wires,
    norm_fault,
    tolerance,
)
from .._base.indexing import index_dtype
from .._kernel.sparse import csr_rows
from .._state.register import Register
from .observable import Eigenbasis, Observable, plain_array, probe_hermitian

if TYPE_CHECKING:
    from jax.experimental.sparse import BCSR, CSR
    from scipy.sparse import sparray, spmatrix


def _check_known(observable: Observable) -> None:
    if not any_traced(observable):
        for fault in observable._faults():
            fault.raise_if_known()


def _hermitian_fault(name: str, difference: Array, size: Array, limit: float) -> Fault:
    return Fault(
        difference / array_module(size).where(size == 0, 1, size),
        limit,
        lambda _, error: (
            f"The matrix of {name} is not Hermitian and finite: it differs from its conjugate "
            f"transpose by {error:.2g} of its size. Use (A + A.conj().T) / 2."
        ),
    )


class Hermitian(Observable):
    """An observable given by a dense matrix. The first of `wires` is the most significant bit."""

    matrix: Array
    wires: tuple[int, ...] = eqx.field(static=True)

    def __init__(self, matrix: Numbers, wires: Wires) -> None:
        self.matrix, self.wires = plain_array(matrix), check_wires("Hermitian", wires)
        side = 2 ** len(self.wires)
        check_shape("The matrix of Hermitian", self.matrix, (side, side), len(self.wires))
        _check_known(self)

    def _apply(self, register: Register, state: jax.Array) -> jax.Array:
        return register.apply_matrix(jnp.asarray(self.matrix), self.wires, state)

    def _norm_bound(self) -> ArrayLike:
        return jnp.abs(self.matrix).sum(axis=1).max()

    def _faults(self) -> list[Fault]:
        matrix = array_module(self.matrix).asarray(self.matrix)
        difference, size = abs(matrix - matrix.conj().T).max(), abs(matrix).max()
        return [_hermitian_fault("Hermitian", difference, size, tolerance(matrix))]


@mixed_dtypes()
def _basis_vector(bits: jax.Array) -> jax.Array:
    """Zero, which fails the check of its norm, if any entry is not a bit."""
    factors = (bits[:, None] == jnp.arange(2)[None]).astype(float)
    return functools.reduce(jnp.kron, factors, jnp.ones(1))


class Projector(Observable):
    """The observable `|state><state|` on `wires`.

    `state` is a basis state, given as a bit for each wire, or a normalised statevector.
    """

    vector: Array | None
    bits: tuple[int, ...] | None = eqx.field(static=True)
    wires: tuple[int, ...] = eqx.field(static=True)

    def __init__(self, state: Numbers | str, wires: Wires) -> None:
        self.wires = check_wires("Projector", wires)
        count = len(self.wires)
        is_bits = isinstance(state, str) or plain_array(state).shape == (count,)
        if is_bits and any_traced(state):
            self.vector, self.bits = _basis_vector(jnp.asarray(state)), None
        elif is_bits:
            self.vector, self.bits = None, check_bits("The bits of Projector", state, count)
        else:
            self.vector, self.bits = plain_array(state), None
            check_shape("The state of Projector", self.vector, (2**count,), count)
            _check_known(self)

    def _apply(self, register: Register, state: jax.Array) -> jax.Array:
        if self.bits is None:
            return register.project(jnp.asarray(self.vector), self.wires, state)
        return register.select(self.wires, self.bits, state)

    def _norm_bound(self) -> ArrayLike:
        return 1.0

    def _faults(self) -> list[Fault]:
        return [] if self.vector is None else [norm_fault("The state of Projector", self.vector)]

    def _natural_eigenbasis(self, dtype: DTypeLike) -> Eigenbasis | None:
        if self.bits is None:
            return None
        wanted, real = np.array([self.bits]), jnp.finfo(dtype).dtype
        return Eigenbasis(self.wires, [], lambda bits: (bits == wanted).all(axis=1).astype(real))


class SparseHamiltonian(Observable):
    """An observable given by a sparse Hermitian matrix. `wires` default to 0, 1, 2 and so on.

    `matrix` is one of SciPy's sparse matrices, or a `CSR` or `BCSR` of `jax.experimental.sparse`.
    Its stored values may be trained.
    """

    data: Array
    indices: Array
    indptr: Array
    _mirrors: Array | None
    """Where each entry's transpose is stored, if known. It makes the check on each call cheap."""
    wires: tuple[int, ...] = eqx.field(static=True)

    def __init__(
        self, matrix: "sparray | spmatrix | CSR | BCSR", wires: Wires | None = None
    ) -> None:
        if from_scipy := hasattr(matrix, "tocsr"):
            csr = matrix.tocsr(copy=True)
            csr.sum_duplicates()
        else:
            csr = matrix
        if not hasattr(csr, "indptr") or type(csr).__name__ == "CSC" or csr.data.ndim != 1:
            raise TypeError(
                f"SparseHamiltonian got a {type(matrix).__name__}. Give a SciPy sparse matrix, or "
                "an unbatched JAX CSR or BCSR matrix. For a dense one, use Hermitian."
            )
        needed = range(max(1, int(csr.shape[0] - 1).bit_length()))
        self.wires = check_wires("SparseHamiltonian", needed if wires is None else wires)
        side = 2 ** len(self.wires)
        check_shape("The matrix of SparseHamiltonian", csr, (side, side), len(self.wires))
        index_dtype(max(len(self.wires), len(csr.data).bit_length()))
        self._mirrors = _mirrors(csr.indices, csr.indptr) if from_scipy else None
        self.data, self.indices, self.indptr = plain_array(csr.data), csr.indices, csr.indptr
        if not any_traced(self):
            with known_now():
                _check_known(self)

    def _apply(self, register: Register, state: jax.Array) -> jax.Array:
        data, indices, indptr = map(jnp.asarray, (self.data, self.indices, self.indptr))
        return register.apply_sparse((data, indices, indptr), self.wires, state)

    def _norm_bound(self) -> ArrayLike:
        data, indices, indptr = _at_run_time((self.data, self.indices, self.indptr))
        return jax.ops.segment_sum(
            abs(data), csr_rows((data, indices, indptr)), len(indptr) - 1
        ).max()

    def _faults(self) -> list[Fault]:
        if self._mirrors is None:
            return [probe_hermitian(self, "The matrix of SparseHamiltonian")]
        xp = array_module(self.data, self._mirrors)
        data, mirrors = xp.asarray(self.data), self._mirrors
        if xp is jnp:
            data, mirrors = _at_run_time((data, mirrors))
        difference = xp.max(abs(data - xp.pad(data, (0, 1))[mirrors].conj()), initial=0)
        size = xp.max(abs(data), initial=0)
        return [_hermitian_fault("SparseHamiltonian", difference, size, tolerance(data))]


def _at_run_time(arrays: tuple[Array, ...]) -> tuple[jax.Array, ...]:
    """XLA would take seconds to work through a large constant as it compiles."""
    return jax.lax.optimization_barrier(tuple(map(jnp.asarray, arrays)))


def _mirrors(columns: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """For sorted, distinct entries. One whose transpose is not stored gets one past the last."""
    side = len(starts) - 1
    rows = np.repeat(np.arange(side, dtype=np.int64), np.diff(starts))
    stored, wanted = rows * side + columns, columns.astype(np.int64) * side + rows
    places = np.searchsorted(stored, wanted)
    found = np.append(stored, -1)[places] == wanted
    return np.where(found, places, len(stored)).astype(starts.dtype)
