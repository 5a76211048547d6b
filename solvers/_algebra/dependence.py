"""Which rows of a matrix are combinations of the others."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
import scipy.linalg

from adjoint._trees import PyTree


class Rank(NamedTuple):
    """Of a NumPy or JAX matrix with rows of like size, and no fewer columns than rows."""

    is_independent: PyTree
    basis: PyTree
    """A unit vector for each row. Those of the independent rows span the rows."""
    column_sizes: PyTree
    weakest: PyTree
    """How little an independent row differs from a combination of the others."""

    @classmethod
    def of(cls, matrix: PyTree, eps: float) -> "Rank":
        """Longer rows are the first to be taken as independent."""
        is_known = isinstance(matrix, np.ndarray)
        xp, linalg = (np, scipy.linalg) if is_known else (jnp, jax.scipy.linalg)
        matrix = matrix if is_known else jax.lax.stop_gradient(matrix)
        sizes = xp.abs(matrix).max(0)
        sizes = xp.where(sizes == 0, 1, sizes)[None]
        basis, triangle, order = linalg.qr((matrix / sizes).T, mode="economic", pivoting=True)
        place, noise = xp.argsort(order), 8 * matrix.shape[1] ** 0.5 * eps
        gaps = xp.abs(xp.diagonal(triangle))[place]
        return cls(gaps > noise, basis.T[place], sizes, xp.where(gaps > noise, gaps, 1).min())

    def combinations(self, matrix: PyTree) -> PyTree:
        """For each dependent row, its weight on each independent one. The derivative in `matrix` is
        that at a constant rank."""
        xp: Any = np if isinstance(matrix, np.ndarray) else jnp
        free, square = self.is_independent, (matrix / self.column_sizes) @ self.basis.T
        regular = xp.where(free[:, None], square, xp.eye(len(square), dtype=square.dtype))
        found = xp.where(~free[:, None] & free[None], xp.linalg.solve(regular.T, square.T).T, 0)
        value = found if xp is np else jax.lax.stop_gradient(found)
        return found - xp.where(xp.abs(value) < 8 * xp.finfo(value.dtype).eps, value, 0)
