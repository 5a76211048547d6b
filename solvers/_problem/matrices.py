"""The matrices that a user gives over the entries of the state: the sparsity and the mass.

The solver knows only semi-explicit equations. A known diagonal mass gives those at once. For any
other, the state is followed by w = M y. The independent rows of M then give w' = f and M y = w, and
each other row gives a constraint: the combination of the entries of f that cancels in M.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax.experimental.sparse import BCOO, BCSR
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

from adjoint._trees import PyTree

from .._algebra.constraints import Constraints
from .._algebra.dependence import Rank
from .._algebra.pattern import Pattern
from .checks import known
from .flattening import Flattening
from .options import Entries, entries_of, is_per_sample

_LARGEST_BLOCK = 2048
"""More rows than this that share entries are taken to be independent. If they are not, the solve
finds that its constraints are singular."""


@functools.lru_cache(maxsize=16)
def _pattern(entries: Entries) -> Pattern:
    size, rows, columns = entries[0], *(np.frombuffer(x, np.int64) for x in entries[1:])
    given = csr_array((np.ones(len(rows), bool), (rows, columns)), (size, size))
    return Pattern(csr_array(given + scipy.sparse.eye_array(size, dtype=bool)))


@functools.lru_cache(maxsize=16)
def pattern_of(entries: Entries, flattening: Flattening) -> Pattern:
    """Over the real vector, where the user's is over the state's entries, complex or not."""
    size, places = entries[0], flattening.entries
    if size != places.max() + 1:
        raise ValueError(
            f"sparsity is {size} by {size}, but the state has {places.max() + 1} entries. Give it "
            "a row and a column for each, with the leaves flattened in order."
        )
    return Pattern(_pattern(entries).matrix[places][:, places])


class _Rows(NamedTuple):
    """A matrix, as the entries of each row and their columns. A dense one needs no columns."""

    entries: PyTree
    columns: np.ndarray | None

    @classmethod
    def of(cls, matrix: csr_array, dtype: np.dtype) -> "_Rows":
        counts = np.diff(matrix.indptr)
        if 2 * counts.max() > matrix.shape[0]:
            return cls(matrix.toarray().astype(dtype), None)
        is_entry = np.arange(max(counts.max(), 1)) < counts[:, None]
        entries, columns = np.zeros(is_entry.shape, dtype), np.zeros(is_entry.shape, np.int32)
        entries[is_entry], columns[is_entry] = matrix.data, matrix.indices
        return cls(entries, columns)

    def times(self, x: jax.Array) -> jax.Array:
        return jnp.sum(self.entries * (x[None] if self.columns is None else x[self.columns]), 1)


class Equations(NamedTuple):
    scales: PyTree
    """The factor on each equation, which gives its row of the mass the size 1."""
    matrix: _Rows | None = None
    """The scaled mass. With none, the state is not followed by w."""
    is_independent: PyTree = None
    dependence: _Rows | None = None
    """Each other row, as a combination of the independent ones."""

    def extended(self, y: jax.Array) -> jax.Array:
        if self.matrix is None:
            return y
        return jnp.concatenate([y, jnp.where(self.is_independent, self.matrix.times(y), 0)])

    def field(self, f: jax.Array, vector: jax.Array) -> jax.Array:
        f = f * self.scales
        if self.matrix is None:
            return f
        (y, w), is_free = jnp.split(vector, 2), self.is_independent
        g = f if self.dependence is None else f - self.dependence.times(f)
        return jnp.concatenate(
            [jnp.where(is_free, self.matrix.times(y) - w, g), jnp.where(is_free, f, 0)]
        )


@dataclasses.dataclass(frozen=True, eq=False)
class MassForm:
    """What is known of a mass before its numbers are."""

    flattening: Flattening
    is_extended: bool
    constraints: Constraints | None
    known: Equations | None

    def equations(self, mass: PyTree) -> Equations:
        """For one sample's `mass`."""
        if self.known is not None:
            return self.known
        matrix, dtype = _checked(mass, self.flattening), self.flattening.dtype
        eps, matrix = _precision(matrix, self.flattening), matrix.astype(dtype)
        sizes = jax.lax.stop_gradient(jnp.abs(matrix.reshape(len(matrix), -1)).max(1))
        scales = 1 / jnp.where(sizes == 0, 1, sizes)
        if matrix.ndim == 1:
            rows = _Rows((matrix * scales)[:, None], np.arange(len(matrix))[:, None])
            return Equations(scales, rows, sizes != 0)
        rows = _Rows(matrix * scales[:, None], None)
        rank = Rank.of(rows.entries, eps)
        dependence = _Rows(rank.combinations(rows.entries), None)
        return Equations(scales, rows, rank.is_independent, dependence)


def mass_form(mass: PyTree, flattening: Flattening, pattern: Pattern | None) -> MassForm:
    size = sum(flattening.sizes)
    if is_per_sample(mass):
        first = jax.tree.map(lambda x: jnp.asarray(x)[0], mass.tree)
        matrix = jax.eval_shape(lambda x: jnp.asarray(_checked(x, flattening)), first)
    else:
        matrix = _checked(mass, flattening)
    unit = csr_array(scipy.sparse.eye_array(size, dtype=bool))
    if not scipy.sparse.issparse(matrix):
        # Entries that are not known can lie only where the field's may.
        equations, of_mass = None, unit if matrix.ndim == 1 or pattern is None else pattern.matrix
        combined = unit
    else:
        sizes = abs(matrix).max(axis=1).toarray().ravel()
        scales = 1 / np.where(sizes == 0, 1, sizes)
        if matrix.nnz == np.count_nonzero(matrix.diagonal()):
            scales = (scales * np.where(matrix.diagonal() < 0, -1, 1)).astype(flattening.dtype)
            constraints = None if sizes.all() else Constraints((sizes == 0).tobytes(), pattern)
            return MassForm(flattening, False, constraints, Equations(scales))
        eps, scaled = _precision(matrix, flattening), csr_array(matrix * scales[:, None])
        is_independent, dependence = _sparse_dependence(scaled, eps)
        rows = [_Rows.of(x, flattening.dtype) for x in (scaled, dependence)]
        equations = Equations(
            scales.astype(flattening.dtype),
            rows[0],
            is_independent,
            rows[1] if dependence.nnz else None,
        )
        of_mass, combined = scaled != 0, (dependence != 0) + csr_array(unit * ~is_independent)
    if pattern is not None:
        blocks = [[of_mass + combined @ pattern.matrix, unit], [pattern.matrix, None]]
        pattern = _pattern(entries_of(scipy.sparse.block_array(blocks)))
    return MassForm(flattening, True, Constraints(size * b"\1" + bytes(size), pattern), equations)


def _precision(matrix: PyTree, flattening: Flattening) -> float:
    is_rounded = jnp.issubdtype(matrix.dtype, jnp.floating)
    return max(flattening.eps, float(jnp.finfo(matrix.dtype).eps) if is_rounded else 0)


def _checked(mass: PyTree, flattening: Flattening) -> PyTree:
    """Over the real vector: a SciPy matrix if it is known, or else a matrix or a diagonal."""
    places, count = flattening.entries, flattening.entries.max() + 1
    if callable(mass):
        raise TypeError("mass is a function, but must be constant. Make what varies a part of f.")
    if isinstance(mass, BCOO | BCSR):
        mass = _from_jax(mass.to_bcoo() if isinstance(mass, BCSR) else mass)
    xp: Any = jnp if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(mass)) else np
    if not scipy.sparse.issparse(mass):
        mass = _as_array(mass, flattening, xp)
    if mass.shape not in ((count,), (count, count)) or mass.dtype.kind not in "biuf":
        raise ValueError(
            f"mass is {mass.dtype} of shape {mass.shape}, but the state has {count} entries. Give "
            "a real matrix with a row and a column for each, with the leaves flattened in order; "
            "or its diagonal, as a vector or in the form of y0."
        )
    is_imaginary = np.ones(len(places), bool)
    is_imaginary[np.unique(places, return_index=True)[1]] = False
    if xp is jnp:
        alike = is_imaginary[:, None] == is_imaginary[None]
        return mass[places] if mass.ndim == 1 else jnp.where(alike, mass[places][:, places], 0)
    mass = mass.astype(mass.dtype if mass.dtype.kind == "f" else float)
    mass = csr_array(scipy.sparse.diags_array(mass) if mass.ndim == 1 else mass)
    if not np.isfinite(mass.data).all():
        raise ValueError("mass holds a NaN or an infinity. Give finite numbers.")
    found = mass[places][:, places].tocoo()
    kept = (is_imaginary[found.row] == is_imaginary[found.col]) & (found.data != 0)
    return csr_array((found.data[kept], (found.row[kept], found.col[kept])), found.shape)


def _from_jax(matrix: BCOO) -> PyTree:
    data, indices = known(matrix.data), known(matrix.indices)
    if data is None or indices is None or matrix.n_sparse != 2 or matrix.ndim != 2:
        return matrix.todense()
    inside = (indices < matrix.shape).all(1)
    return csr_array((data[inside], tuple(indices[inside].T)), matrix.shape)


def _as_array(mass: PyTree, flattening: Flattening, xp: Any) -> PyTree:
    """A matrix or a diagonal as it is, or one number or array for each leaf as a diagonal."""
    count = flattening.entries.max() + 1
    try:
        if isinstance(mass, list) or eqx.is_array_like(mass):
            array = xp.asarray(mass)
            if array.shape in ((count,), (count, count)) or array.shape not in flattening.shapes:
                return xp.broadcast_to(array, count) if array.ndim == 0 else array
    except (ValueError, TypeError):
        pass
    return xp.concatenate([x.ravel() for x in flattening.for_each_leaf(mass, "mass", xp)])


def _sparse_dependence(matrix: csr_array, eps: float) -> tuple[np.ndarray, csr_array]:
    """Which rows are independent, and the others in terms of those, block by block."""
    is_independent = np.diff(matrix.indptr) > 0
    dependence = scipy.sparse.lil_array(matrix.shape)
    _, labels = connected_components(matrix, directed=False)
    for block in np.split(np.argsort(labels), np.cumsum(np.bincount(labels))[:-1]):
        if 1 < len(block) <= _LARGEST_BLOCK:
            dense = matrix[block][:, block].toarray().astype(float)
            rank = Rank.of(dense, eps)
            is_independent[block] = rank.is_independent
            if not rank.is_independent.all():
                dependence[np.ix_(block, block)] = rank.combinations(dense)
    return is_independent, csr_array(dependence)
