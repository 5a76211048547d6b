"""The algebraic part of a semi-explicit DAE: x' = f(t, x, z) and 0 = g(t, x, z).

The state vector holds x and z together, and its field holds f and g in the same places. With index
1 the matrix ∂g/∂z is regular, so z is a function of t and x.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from adjoint._tracing.loops import batched_together, loop, select
from adjoint._trees import PyTree

from .._lax.reductions import all_finite, every, greatest
from .jacobian import Jacobian, uneven
from .linear import Factored
from .pattern import Pattern, with_tangent

_MOST_ITERATIONS, _MOST_DAMPINGS = 200, 48


@dataclasses.dataclass(frozen=True)
class Constraints:
    flags: bytes
    pattern: Pattern | None

    @property
    def algebraic(self) -> np.ndarray:
        """For each entry of the state."""
        return np.frombuffer(self.flags, bool)

    def with_tangent(self, more: int) -> "Constraints":
        pattern = self.pattern and with_tangent(self.pattern, more)
        return Constraints(2 * self.flags + bytes(more), pattern)

    def of_algebraic(self, x: jax.Array) -> jax.Array:
        return jnp.where(self.algebraic, x, 0)

    def of_differential(self, x: jax.Array) -> jax.Array:
        return jnp.where(self.algebraic, 0, x)

    def linearised(
        self, fn: Callable[..., jax.Array], t: jax.Array, y: jax.Array
    ) -> tuple[Jacobian, Factored]:
        """With the factors of minus ∂g/∂z, which leave the differential entries alone."""
        jacobian = Jacobian.of(fn, t, y, self.pattern)
        return jacobian, jacobian.factored(~self.algebraic, among=self.algebraic)


def _locked(field: PyTree, cells: PyTree) -> Callable[..., jax.Array]:
    return lambda t, y: field(t, y, cells)


def _offsetting(field: PyTree, t: jax.Array, y: jax.Array, cells: PyTree, g: PyTree) -> jax.Array:
    """The change in the algebraic entries that cancels a change `g` in the constraints."""
    constraints: Constraints = field.constraints
    fixed = eqx.filter(field, eqx.is_array)
    fixed, *at = jax.lax.stop_gradient((fixed, t, y))
    _, factored = constraints.linearised(_locked(eqx.combine(fixed, field), cells), *at)

    def multiply(x: jax.Array) -> jax.Array:
        change = jax.jvp(lambda y: field(t, y, cells), (y,), (constraints.of_algebraic(x),))[1]
        return jnp.where(constraints.algebraic, -change, x)

    found = factored.solve_implicitly(multiply, constraints.of_algebraic(g))
    return constraints.of_algebraic(found)


def velocity(field: PyTree, t: jax.Array, y: jax.Array, cells: PyTree = None) -> jax.Array:
    """How fast the solution through `y` changes. Without constraints that is the field itself."""
    slope = field(t, y, cells)
    if field.constraints is None:
        return slope
    slope = field.constraints.of_differential(slope)
    drift = jax.jvp(_locked(field, cells), (t, y), (jnp.ones_like(t), slope))[1]
    return slope + _offsetting(field, t, y, cells, drift)


def velocities(field: PyTree) -> Callable[..., jax.Array]:
    return functools.partial(velocity, field)


@eqx.filter_custom_jvp
def tied(field: PyTree, t: jax.Array, y: jax.Array, cells: PyTree) -> jax.Array:
    """A `y` that meets the constraints, with the derivatives that keep it so."""
    return y


@tied.def_jvp
def _tied_jvp(primals: PyTree, tangents: PyTree) -> tuple[jax.Array, jax.Array]:
    (field, t, _, cells), y = primals, tied(*primals)
    moved = jnp.zeros_like(y) if tangents[2] is None else tangents[2]
    dots = *tangents[:2], field.constraints.of_differential(moved)
    drift = eqx.filter_jvp(lambda field, t, y: field(t, y, cells), (field, t, y), dots)[1]
    return y, dots[2] if drift is None else dots[2] + _offsetting(field, t, y, cells, drift)


class Verdict(NamedTuple):
    """Of a search for the algebraic entries."""

    outside_pattern: jax.Array
    undefined: jax.Array
    """Whether the field or its Jacobian is not finite."""
    singular: jax.Array
    unsolved: jax.Array


class _Search(NamedTuple):
    y: jax.Array
    verdict: Verdict
    left: jax.Array
    """Iterations. Zero once it is over."""
    nudges: jax.Array


@jax.jit
def solve_constraints(
    field: PyTree, t: jax.Array, y: jax.Array, cells: PyTree
) -> tuple[jax.Array, Verdict]:
    """Newton's method, from the algebraic entries of `y`. It has no derivative."""
    field, t, y = jax.lax.stop_gradient((field, t, y))
    constraints: Constraints = field.constraints
    fn, eps = _locked(field, cells), float(jnp.finfo(y.dtype).eps)
    weights = constraints.of_algebraic(jnp.asarray(uneven(len(y)), y.dtype))

    def iterate(search: _Search, active: jax.Array) -> _Search:
        y, (jacobian, factored) = search.y, constraints.linearised(fn, t, search.y)
        g, size = constraints.of_algebraic(fn(t, y)), jnp.abs(y)
        step = constraints.of_algebraic(factored.solve(g))
        undefined = ~all_finite((g, jacobian.products))
        singular = ~undefined & _is_singular(constraints, jacobian, factored, weights)
        is_met = every(jnp.abs(g) <= 2 * eps * jacobian.row_sizes(size))
        is_met |= every(jnp.abs(step) <= eps**0.75 * size)
        is_regular = ~(undefined | singular)

        def correction(y: jax.Array) -> jax.Array:
            return factored.solve(constraints.of_algebraic(fn(t, y)))

        damping = _damping(correction, y, step, active & is_regular & ~is_met)
        # So close to a root, only rounding can spoil a whole step.
        is_met |= (damping < 1) & every(
            jnp.abs(step) <= eps**0.25 * size + 100 * eps * greatest(size)
        )
        # A guess of zero often lies where a power is flat, or a logarithm undefined.
        nudges = select(is_regular, 0, search.nudges + 1)
        scale = jnp.where(size > 0, size, select(greatest(size) > 0, greatest(size), 1))
        nudged = y + weights * scale * select(nudges == 1, 1e-2, 1).astype(y.dtype)
        y = select(is_regular, y + select(is_met, 1, damping) * step, nudged)
        outside = jacobian.misses_an_entry
        verdict = Verdict(
            jnp.bool_(False) if outside is None else outside, undefined, singular, ~is_met
        )
        is_over = select(is_regular, is_met | (damping == 0), (nudges > 2) | (singular & is_met))
        left = select(is_over | verdict.outside_pattern, 0, search.left - 1)
        return select(active, _Search(y, verdict, left, nudges), search)

    no = jnp.bool_(False)
    start = _Search(y, Verdict(no, no, no, no), jnp.int32(_MOST_ITERATIONS), jnp.int32(0))
    found = loop(lambda search: search.left > 0, iterate, batched_together(start))
    return found.y, found.verdict


def _is_singular(
    constraints: Constraints, jacobian: Jacobian, factored: Factored, weights: jax.Array
) -> jax.Array:
    """Whether a solve needs terms that cancel to almost no digit. The units of the entries and of
    the equations do not change that."""
    wanted = weights * jacobian.row_sizes(weights)
    terms = jacobian.row_sizes(constraints.of_algebraic(jnp.abs(factored.solve(wanted))))
    bound = float(jnp.finfo(weights.dtype).eps) ** -0.8
    return ~every(constraints.of_algebraic(terms) <= bound * wanted)


def _damping(
    correction: Callable[[jax.Array], jax.Array], y: jax.Array, step: jax.Array, active: jax.Array
) -> jax.Array:
    """The share of a step after which the next would be no longer, or zero if there is none. That
    is the natural monotonicity test of P. Deuflhard, Newton Methods for Nonlinear Problems."""
    info = jnp.finfo(y.dtype)
    sizes = jnp.abs(y) + jnp.abs(step)
    sizes = jnp.maximum(sizes, jnp.maximum(float(info.eps) ** 0.5 * greatest(sizes), info.tiny))

    def length(x: jax.Array) -> jax.Array:
        return jnp.sum((x / sizes) ** 2)

    def attempt(carry: PyTree, going: jax.Array) -> PyTree:
        share, left = carry
        helps = length(correction(y + share * step)) <= (1 - share / 2) * length(step)
        smaller = select(left > 1, share / 4, 0), left - 1
        return select(going, select(helps, (share, 0 * left), smaller), carry)

    start = jnp.ones_like(y[0]), select(active, jnp.int32(_MOST_DAMPINGS), 0)
    return loop(lambda carry: carry[1] > 0, attempt, batched_together(start))[0]
