"""`exp(-i A)` on a state as a Chebyshev series, slice after slice, for any operator `A`.

With `X = (A - shift) / radius`, whose eigenvalues lie in [-1, 1], one of `m` substeps is

    U = sum of a_n T_n(X),    a_n = (2 - δ_n0) (-i)^n J_n(radius / m) exp(-i shift / m)

as in H. Tal-Ezer and R. Kosloff, J. Chem. Phys. 81 (1984). Its exact derivative is

    dU = sum of (2 - δ_n0) T_n(X) dX b_n+1(X),    b_n = a_n + 2 X b_n+1 - b_n+2

which needs no eigenvectors. Both recurrences run downward, so no term is stored.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from adjoint._tracing.loops import repeat
from adjoint._tracing.varying import vary, varying_axes
from adjoint._trees import PyTree, add_cotangents, fill_zeros, pull_back

from .._base.arrays import over_samples
from .._base.pauli_words import Word

Apply = Callable[[PyTree, PyTree, jax.Array], jax.Array]
"""`A - shift` on a state, from the numbers that all slices share and those of one slice."""

_LEAST_RADIUS = 0.25
"""The derivative is divided by the radius, which would magnify the coefficients' rounding."""
_WIDEST_SUBSTEP = 128
_NODES = 512
_MARGIN = 1.01
"""Rounding grows with the square of the degree at ±1, and only linearly a little inside."""


@functools.cache
def _reach(tolerance: float) -> np.ndarray:
    """For each degree from 1, the largest radius at which the series and its derivative are that
    accurate. It sums Kapteyn's bound on |J_n|, times the n² that bounds a polynomial's slope."""
    degrees, radii = (
        np.arange(1, _NODES // 2),
        np.geomspace(_LEAST_RADIUS, 2 * _WIDEST_SUBSTEP, 400),
    )
    ratio = np.minimum(radii[None] / degrees[:, None], 1)
    root = np.sqrt(1 - ratio**2)
    bessel = (ratio * np.exp(root) / (1 + root)) ** degrees[:, None]
    terms = 2 * bessel * np.maximum(degrees[:, None] ** 2 / radii[None], 1)
    tails = np.cumsum(terms[::-1], axis=0)[::-1][1:]
    return np.where(tails <= tolerance, radii[None], 0).max(axis=1)


def make_schedule(
    bounds: jax.Array, shifts: jax.Array, tolerance: float, runs: jax.Array
) -> jax.Array:
    """A row for each slice: its radius, shift, substeps and degree. `bounds` are on the norm of
    `A - shift`, and the errors of all the slices add up to at most `tolerance`, or to rounding.

    Unless it `runs`, it takes no step.
    """
    eps = float(jnp.finfo(bounds.dtype).eps)
    radius = jnp.maximum(_MARGIN * bounds, _LEAST_RADIUS)
    substeps = jnp.ceil(radius / _WIDEST_SUBSTEP)

    def degree(tolerance: float) -> jax.Array:
        reach = _reach(tolerance).astype(bounds.dtype)
        reach = reach[reach < _WIDEST_SUBSTEP]
        return 1 + jnp.sum(reach[None] < (radius / substeps)[:, None], axis=1, dtype=bounds.dtype)

    degrees = jnp.where(substeps > 1, degree(eps), degree(max(tolerance / len(bounds), eps)))
    return jnp.stack([radius, shifts, jnp.where(runs, substeps, 0), degrees], axis=1)


class _Slice:
    def __init__(
        self, apply: Callable[[jax.Array], jax.Array], row: jax.Array, like: jax.Array
    ) -> None:
        self.apply, self.like = apply, like
        self.radius = row[0]
        self.substeps, self.degree = row[2].astype(jnp.int32), row[3].astype(jnp.int32)
        nodes = np.cos(2 * np.pi * np.arange(_NODES) / _NODES).astype(row.dtype)
        radius, shift = row[:2] / jnp.maximum(row[2], 1)
        modes = jnp.fft.fft(jnp.exp(-1j * radius * nodes)) * jnp.exp(-1j * shift)
        self.coefficients = (modes * (2 / _NODES)).at[0].multiply(0.5).astype(like.dtype)

    def x(self, vector: jax.Array) -> jax.Array:
        return self.apply(vector) / self.radius

    def x_transposed(self, vector: jax.Array) -> jax.Array:
        return jax.vjp(self.x, vector)[1](vector)[0]

    def ascend(
        self, x: Callable[[jax.Array], jax.Array], coefficients: jax.Array, vector: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The series on `vector`, and its last two polynomials on it."""

        def step(n: jax.Array, carry: PyTree) -> PyTree:
            total, before, last = carry
            following = jnp.minimum(n, 2).astype(self.radius.dtype) * x(last) - before
            return total + coefficients[n] * following, last, following

        start = coefficients[0] * vector, jnp.zeros_like(vector), vector
        return repeat(1, self.degree + 1, step, start, self.like)


def propagate(
    apply: Apply, shared: PyTree, rows: PyTree, schedule: jax.Array, state: jax.Array
) -> jax.Array:
    def one(state: jax.Array, given: PyTree) -> tuple[jax.Array, None]:
        own = _Slice(functools.partial(apply, shared, given[0]), given[1], state)

        def substep(_: jax.Array, state: jax.Array) -> jax.Array:
            return own.ascend(own.x, own.coefficients, state)[0]

        return repeat(0, own.substeps, substep, state, state), None

    return jax.lax.scan(one, state, (rows, jax.lax.stop_gradient(schedule)))[0]


def unpropagate(
    apply: Apply,
    shared: PyTree,
    rows: PyTree,
    schedule: jax.Array,
    state: jax.Array,
    costate: jax.Array,
    trained: tuple[PyTree, PyTree],
) -> tuple[jax.Array, jax.Array, PyTree, PyTree]:
    """The state and costate before the slices, and the cotangents of the `trained` leaves of
    `shared` and `rows`."""

    def zeros(tree: PyTree, flags: PyTree) -> PyTree:
        return fill_zeros(jax.tree.map(lambda x, flag: x if flag else None, tree, flags), None)

    def one(carry: PyTree, given: PyTree) -> tuple[PyTree, PyTree]:
        inputs = shared, given[0]
        own = _Slice(functools.partial(apply, *inputs), given[1], carry[0])

        def substep(_: jax.Array, carry: PyTree) -> PyTree:
            state = own.ascend(own.x, own.coefficients.conj(), carry[0])[0]
            costate, *polynomials = own.ascend(own.x_transposed, own.coefficients, carry[1])

            def descend(n: jax.Array, carry: PyTree) -> PyTree:
                lower, upper, clenshaw, before, bars = carry
                clenshaw, before = (
                    own.coefficients[n] * state + 2 * own.x(clenshaw) - before,
                    clenshaw,
                )
                weight = jnp.minimum(n, 2).astype(own.radius.dtype) / own.radius
                part = pull_back(apply, (*inputs, clenshaw), (*trained, False), weight * lower)
                bars = add_cotangents(inputs, bars, part[:2])
                return 2 * own.x_transposed(lower) - upper, lower, clenshaw, before, bars

            bars, blank = carry[2], jnp.zeros_like(state)
            if jax.tree.leaves(bars):
                start = *polynomials, blank, blank, bars
                bars = repeat(0, own.degree, lambda k, c: descend(own.degree - k, c), start, state)[
                    -1
                ]
            return state, costate, bars

        start = *carry[:2], (carry[2], zeros(given[0], trained[1]))
        state, costate, (shared_bar, row_bar) = repeat(0, own.substeps, substep, start, carry[0])
        return (state, costate, shared_bar), row_bar

    start = vary((state, costate, zeros(shared, trained[0])), varying_axes(state))
    carry, rows_bar = jax.lax.scan(
        one, start, (rows, jax.lax.stop_gradient(schedule)), reverse=True
    )
    return carry[0], carry[1], carry[2], rows_bar


class WordSum(NamedTuple):
    words: tuple[Word, ...]
    apply: Callable[[jax.Array, jax.Array], jax.Array]
    """From weights and one flat state to its image. JAX can differentiate it."""


def series_by_words(word_sum: WordSum, trained: bool, *operands: jax.Array) -> list[jax.Array]:
    """The default of `Kernel.series`, which applies the sum once for each term of the series."""

    def apply(_: None, weights: jax.Array, state: jax.Array) -> jax.Array:
        return word_sum.apply(weights, state)

    def one(weights: jax.Array, schedule: jax.Array, *vectors: jax.Array) -> list[jax.Array]:
        given = apply, None, weights.reshape(-1, len(word_sum.words)), schedule.reshape(-1, 4)
        if len(vectors) == 1:
            return [propagate(*given, vectors[0])]
        state, costate, _, bars = unpropagate(*given, vectors[0], vectors[1], (None, trained))
        return [state, costate, bars.reshape(-1)] if trained else [state, costate]

    return over_samples(one, *operands)
