"""The Jacobian of a function of the state, dense or by the colours of a pattern."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from adjoint._tracing.varying import vary, varying_axes
from adjoint._trees import PyTree

from .linear import Factored, factor_banded, factor_banded_with_pivots, factor_dense
from .pattern import Pattern


def uneven(size: int) -> np.ndarray:
    """Weights from 1 to 2, in whose sums no two terms cancel."""
    return np.random.default_rng(0).uniform(1, 2, size)


class Jacobian(NamedTuple):
    pattern: Pattern | None
    products: jax.Array
    """With each entry's unit vector. Or with each colour, and last with `uneven` weights."""
    in_time: jax.Array

    @classmethod
    def of(
        cls, fn: Callable[..., jax.Array], s: jax.Array, y: jax.Array, pattern: Pattern | None
    ) -> "Jacobian":
        if pattern is None:
            seeds = jnp.eye(len(y), dtype=y.dtype)
        else:
            colours = np.arange(pattern.colours.max() + 1)[:, None] == pattern.colours[None]
            seeds = jnp.asarray(np.vstack([colours, uneven(len(y))]), y.dtype)
        directions = (
            np.eye(1, len(seeds) + 1, len(seeds), s.dtype)[0],
            jnp.pad(seeds, [(0, 1), (0, 0)]),
        )
        found = jax.vmap(lambda *dots: jax.jvp(fn, (s, y), dots)[1])(
            *vary(directions, varying_axes(y))
        )
        return cls(pattern, found[:-1], found[-1])

    def _entries(self, places: np.ndarray) -> jax.Array:
        known = jax.lax.stop_gradient(self.products[:-1])
        return jnp.append(known, jnp.zeros(1, known.dtype))[places]

    def _rows(self) -> tuple[jax.Array, np.ndarray, np.ndarray]:
        """Its entries row by row, and the row and the column of each."""
        if self.pattern is None:
            index = np.arange(len(self.products))
            return jax.lax.stop_gradient(self.products.T), index[:, None], index[None]
        places, columns = self.pattern.band
        return self._entries(places), np.arange(self.pattern.size)[:, None], columns

    def row_sizes(self, sizes: jax.Array) -> jax.Array:
        """How much each result can change as the entries of the state change by these `sizes`."""
        entries, _, columns = self._rows()
        return jnp.sum(jnp.abs(entries) * _at(sizes, columns), axis=1)

    def shifted(self, shift: jax.Array, units: jax.Array | None) -> Factored:
        """The factors of `shift - J`, whose diagonal outweighs the rest once a step is short."""
        if self.pattern is None:
            entries, rows, columns = self._rows()
            return factor_dense(jax.lax.stop_gradient(shift) * (rows == columns) - entries, units)
        width = self.pattern.width
        is_diagonal = np.eye(1, 2 * width + 1, width, shift.dtype)
        return factor_banded(
            self.pattern, shift * is_diagonal - self._entries(self.pattern.borders)
        )

    def factored(
        self,
        diagonal: PyTree,
        units: jax.Array | None = None,
        among: np.ndarray | None = None,
        dense: Callable[[jax.Array], Factored] = factor_dense,
    ) -> Factored:
        """Those of `diagonal - J`, with only the rows and columns of J that are `among` some.

        A constraint can be multiplied by any number, so each row is scaled to the size 1 before a
        pivot is chosen by its size.
        """
        entries, rows, columns = self._rows()
        if among is not None:
            entries = jnp.where(among[rows] & among[columns], entries, 0)
        units = jnp.ones_like(self.in_time) if units is None else units
        on_diagonal = rows == columns
        if self.pattern is not None:
            on_diagonal = np.arange(columns.shape[1])[None] == self.pattern.width
        diagonal = jax.lax.stop_gradient(jnp.asarray(diagonal, entries.dtype))
        entries = (jnp.where(on_diagonal, diagonal[:, None], 0) - entries) * _at(units, columns)
        sizes = jnp.max(jnp.abs(entries), axis=1)
        entries /= sizes[:, None]
        solve, transposed = (
            dense(entries)
            if self.pattern is None
            else factor_banded_with_pivots(self.pattern, entries)
        )
        return Factored(lambda b: units * solve(b / sizes), lambda b: transposed(b * units) / sizes)

    @property
    def misses_an_entry(self) -> jax.Array | None:
        """The last of the products should follow from the colours'."""
        pattern, products = self.pattern, self.products
        if pattern is None:
            return None
        rows, columns = pattern.matrix.nonzero()
        weights = np.zeros((len(products) - 1, pattern.size), products.dtype)
        weights[pattern.colours[columns], rows] = uneven(pattern.size)[columns]
        terms = weights * products[:-1]
        limit = 1e3 * float(jnp.finfo(products.dtype).eps) * jnp.max(jnp.abs(products))
        return jnp.any(
            jnp.abs(terms.sum(axis=0) - products[-1]) > limit + 1e-3 * jnp.abs(terms).sum(axis=0)
        )


def _at(vector: jax.Array, columns: np.ndarray) -> jax.Array:
    return vector[None] if len(columns) == 1 and columns.size == len(vector) else vector[columns]
