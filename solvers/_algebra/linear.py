"""LU factors, of a small, a dense or a banded matrix."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np

from adjoint._tracing.loops import read
from adjoint._tracing.varying import vary, varying_axes
from adjoint._trees import PyTree

from .._lax.one_kernel import in_one_kernel
from .._lax.tuning import tuning
from .pattern import Pattern


class Factored(NamedTuple):
    solve: Callable[[jax.Array], jax.Array]
    solve_transposed: Callable[[jax.Array], jax.Array]

    def solve_implicitly(self, multiply: Callable[..., jax.Array], b: jax.Array) -> jax.Array:
        """`solve(b)`, with the derivatives that follow from `multiply`, the matrix's product."""
        solvers = (lambda _, b, own=own: own(b) for own in self)
        return jax.lax.custom_linear_solve(multiply, b, *solvers)


def factor_by_library(matrix: jax.Array) -> Factored:
    """It compiles sooner than our own loops, but cannot be a part of a larger kernel."""
    solve = functools.partial(jax.scipy.linalg.lu_solve, jax.scipy.linalg.lu_factor(matrix))
    return Factored(solve, functools.partial(solve, trans=1))


def factor_dense(matrix: jax.Array, units: jax.Array | None = None) -> Factored:
    if units is not None:
        solve, transposed = factor_dense(matrix * (units[None] / units[:, None]))
        return Factored(lambda b: units * solve(b / units), lambda b: transposed(b * units) / units)
    if len(matrix) > tuning().own_lu:
        return factor_by_library(matrix)
    places = jnp.arange(len(matrix))

    def eliminate(carry: PyTree, k: jax.Array) -> tuple[PyTree, None]:
        pivot = jnp.argmax(jnp.where(places >= k, abs(carry[0][:, k]), -1))
        lu, order = (_swap(x, k, pivot) for x in carry)
        multiples = jnp.where(places > k, lu[:, k] / lu[k, k], 0)
        reduced = lu - multiples[:, None] * jnp.where(places > k, lu[k], 0)[None]
        is_multiple = (places > k)[:, None] & (places == k)[None]
        return (jnp.where(is_multiple, multiples[:, None], reduced), order), None

    start = vary((matrix, jnp.eye(len(matrix), dtype=matrix.dtype)), varying_axes(matrix))
    (lu, order), _ = jax.lax.scan(eliminate, start, places)
    diagonal = jnp.sum(jnp.where(np.eye(len(lu), dtype=bool), lu, 0), axis=1)
    is_below = np.tri(len(lu), k=-1, dtype=bool)
    lower, upper = jnp.where(is_below, lu, 0), jnp.where(is_below.T, lu / diagonal[:, None], 0)

    def substitute(lower_columns: jax.Array, upper_columns: jax.Array, b: jax.Array) -> jax.Array:
        def step(x: jax.Array, given: PyTree) -> tuple[jax.Array, None]:
            return x - given[1] * x[given[0]], None

        b = jax.lax.scan(step, b, (places, lower_columns))[0] / diagonal
        return jax.lax.scan(step, b, (places, upper_columns), reverse=True)[0]

    return Factored(
        lambda b: substitute(lower.T, upper.T, jnp.sum(order * b[None], axis=1)),
        lambda b: jnp.sum(order * substitute(upper, lower, b)[:, None], axis=0),
    )


def _swap(matrix: jax.Array, first: jax.Array, second: jax.Array) -> jax.Array:
    rows = jnp.arange(len(matrix))[:, None]
    swapped = jnp.where(rows == second, matrix[first][None], matrix)
    return jnp.where(rows == first, matrix[second][None], swapped)


def factor_banded(pattern: Pattern, borders: jax.Array) -> Factored:
    """From the matrix's entries at `pattern.borders`. It does not pivot: a step that would need to
    is rejected, and a shorter one has a larger diagonal."""
    diagonal, lower, upper = in_one_kernel(_eliminate_band, borders)
    orders = pattern.order.astype(np.int32), np.argsort(pattern.order).astype(np.int32)

    def solve(lower: jax.Array, upper: jax.Array, b: jax.Array) -> jax.Array:
        return in_one_kernel(_substitute_band, lower, diagonal, upper, b, *orders)

    return Factored(functools.partial(solve, lower, upper), functools.partial(solve, upper, lower))


def _eliminate_band(borders: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """L D U, as the diagonal, the columns of L and the rows of U. A square window slides down the
    band, and takes in one border for each row that it leaves."""
    width = borders.shape[1] // 2

    def step(window: jax.Array, border: jax.Array) -> tuple[jax.Array, PyTree]:
        window = jnp.concatenate([window, border[width + 1 :, None]], axis=1)
        window = jnp.concatenate([window, border[None, : width + 1]])
        pivot, row = window[0, 0], window[0, 1:]
        column = window[1:, 0] / pivot
        return window[1:, 1:] - column[:, None] * row[None], (pivot, column, row / pivot)

    unit = np.eye(1, 2 * width + 1, width, borders.dtype).repeat(width, axis=0)
    start = vary(jnp.eye(width, dtype=borders.dtype), varying_axes(borders))
    diagonal, lower, upper = jax.lax.scan(step, start, jnp.concatenate([borders, unit]))[1]
    return diagonal[width:], lower[width:], upper[width:]


def _substitute_band(
    lower: jax.Array, diagonal: jax.Array, upper: jax.Array, b: jax.Array, *orders: jax.Array
) -> jax.Array:
    def down(pending: jax.Array, given: PyTree) -> tuple[jax.Array, jax.Array]:
        x = given[0] + pending[0]
        return jnp.pad(pending[1:], (0, 1)) - given[1] * x, x

    def up(later: jax.Array, given: PyTree) -> tuple[jax.Array, jax.Array]:
        x = given[0] - jnp.sum(given[1] * later)
        return jnp.concatenate([x[None], later[:-1]]), x

    blank = vary(jnp.zeros(lower.shape[1], b.dtype), varying_axes(b))
    b = jax.lax.scan(down, blank, (b[orders[0]], lower))[1] / diagonal
    return jax.lax.scan(up, blank, (b, upper), reverse=True)[1][orders[1]]


def factor_banded_with_pivots(pattern: Pattern, rows: jax.Array) -> Factored:
    """From the matrix's entries at `pattern.band`. A constraint's diagonal entry may be zero
    however short the step. Exchanging rows doubles the width of U, and the work."""
    orders = pattern.order.astype(np.int32), np.argsort(pattern.order).astype(np.int32)
    factors = in_one_kernel(_eliminate_with_pivots, rows[orders[0]])

    def transposed(b: jax.Array, *given: PyTree) -> jax.Array:
        return jax.vjp(lambda x: _substitute_with_pivots(x, *given), b)[1](b)[0]

    return Factored(
        lambda b: in_one_kernel(_substitute_with_pivots, b, factors, orders),
        lambda b: in_one_kernel(transposed, b, factors, orders),
    )


def _pivot_and_rest(x: jax.Array, pivot: jax.Array) -> tuple[jax.Array, jax.Array]:
    """That row, and the others with the first in its place."""
    is_moved = jax.lax.broadcasted_iota(jnp.int32, x[1:].shape, 0) + 1 == pivot
    return read(x, pivot), jnp.where(is_moved, x[:1], x[1:])


def _eliminate_with_pivots(rows: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The rows of U, the columns of L and the pivots. Rows of the identity come before the matrix
    and after it, so that the window is always full."""
    width = rows.shape[1] // 2

    def step(window: jax.Array, row: jax.Array) -> tuple[jax.Array, PyTree]:
        window = jnp.concatenate([window, row[None]])
        pivot = jnp.argmax(jnp.abs(window[:, 0])).astype(jnp.int32)
        top, rest = _pivot_and_rest(window, pivot)
        column = rest[:, 0] / top[0]
        rest = rest[:, 1:] - column[:, None] * top[None, 1:]
        return jnp.pad(rest, [(0, 0), (0, 1)]), (top, column, pivot)

    unit = np.eye(1, 2 * width + 1, width, rows.dtype).repeat(width, axis=0)
    start = vary(jnp.eye(width, 2 * width + 1, dtype=rows.dtype), varying_axes(rows))
    return jax.lax.scan(step, start, jnp.concatenate([rows, unit]))[1]


def _substitute_with_pivots(b: jax.Array, factors: PyTree, orders: PyTree) -> jax.Array:
    (upper, lower, pivots), width = factors, factors[1].shape[1]

    def down(pending: jax.Array, given: PyTree) -> tuple[jax.Array, jax.Array]:
        x, rest = _pivot_and_rest(jnp.append(pending, given[0]), given[2])
        return rest - given[1] * x, x

    def up(later: jax.Array, given: PyTree) -> tuple[jax.Array, jax.Array]:
        x = (given[0] - jnp.sum(given[1][1:] * later)) / given[1][0]
        return jnp.concatenate([x[None], later[:-1]]), x

    blank = vary(jnp.zeros(2 * width, b.dtype), varying_axes(b))
    b = jax.lax.scan(down, blank[:width], (jnp.pad(b[orders[0]], (0, width)), lower, pivots))[1]
    return jax.lax.scan(up, blank, (b[width:], upper[width:]), reverse=True)[1][orders[1]]
