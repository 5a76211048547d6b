"""Whether a state lies so close to a stable equilibrium that the flow must end there."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from adjoint._tracing.loops import batched_together, loop, repeat, select, when
from adjoint._trees import PyTree

from .._algebra.jacobian import Jacobian, uneven
from .._algebra.linear import Factored, factor_by_library
from .._flow.samples import following
from .._problem.problem import Problem
from .laws import Laws, slope

Residual = Callable[[jax.Array], jax.Array]

_MOST_ITERATIONS = 24


def _least(peak: jax.Array) -> jax.Array:
    """An entry that dies out is kept at this size, on its own side of any kink at zero."""
    info = jnp.finfo(peak.dtype)
    return jnp.maximum(float(info.eps) ** 3 * peak, float(info.tiny / info.eps))


def rounded(root: jax.Array, peak: jax.Array) -> jax.Array:
    """With zero for each entry that has died out."""
    return following(jnp.where(jnp.abs(root) <= 8 * _least(peak), 0, root), root)


def factored(residual: Residual, y: jax.Array) -> tuple[jax.Array, Factored]:
    """The Jacobian, and the factors of its negative. Each entry is taken in its own units, so that
    the rounding of a large one stays out of a small one."""
    jacobian = Jacobian.of(lambda _, y: residual(y), jnp.zeros((), y.dtype), y, None)
    units = jnp.fmax(jnp.abs(y) / jnp.abs(y).max(), float(jnp.finfo(y.dtype).tiny) ** 0.4)
    return jacobian.products.T, jacobian.factored(0 * units, units, dense=factor_by_library)


class Linearised(NamedTuple):
    residual: jax.Array
    matrix: jax.Array
    inverse: jax.Array
    noise: jax.Array
    """How far rounding can move a root."""

    @classmethod
    def of(cls, residual: Residual, y: jax.Array) -> "Linearised":
        matrix, (solve, _) = factored(residual, y)
        inverse = -jax.vmap(solve, out_axes=1)(jnp.eye(len(y), dtype=y.dtype))
        noise = (
            4 * float(jnp.finfo(y.dtype).eps) * (jnp.abs(inverse) @ (jnp.abs(matrix) @ jnp.abs(y)))
        )
        return cls(residual(y), matrix, inverse, noise)


def _modes(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The size of each eigenvalue that rounding has left some digits, or else zero; and its real
    part over that size."""
    values = jnp.linalg.eigvals(jnp.where(jnp.isfinite(matrix).all(), matrix, 0))
    sizes = jnp.abs(values)
    is_clear = sizes > float(jnp.finfo(matrix.dtype).eps) ** 0.5 * sizes.max()
    return jnp.where(is_clear, sizes, 0), jnp.where(is_clear, values.real / sizes, -1)


class Finding(NamedTuple):
    root: jax.Array
    laws: Laws
    is_settled: jax.Array
    is_unstable: jax.Array
    """Whether the state is close to an unstable equilibrium."""
    is_on_it: jax.Array
    """Whether it is an equilibrium, but for rounding."""
    fastest: jax.Array
    fastest_growing: jax.Array
    """These two are rates, at the state itself."""
    nudge: jax.Array
    """Off zero, if a root there leaves the stiff method no Jacobian."""


def examine(
    problem: Problem, y0: jax.Array, y: jax.Array, peak: jax.Array, passed: jax.Array
) -> Finding:
    """`peak` is the largest that each entry has been since `y0`."""
    laws, eps = Laws.of(problem, y0, y, peak, passed), problem.settings.eps
    conserved, free = laws.conserved, laws.rank.is_independent
    among_free = free[:, None] & free[None]

    def residual(y: jax.Array) -> jax.Array:
        return laws.residual(problem, conserved, y0, y)

    def reduced(matrix: jax.Array) -> jax.Array:
        """The Jacobian of the free entries, as the others move with them."""
        return jnp.where(among_free, matrix - matrix @ conserved, 0)

    least = _least(peak)
    (root, there, _, here, *_), is_found = _newton(residual, y, peak)
    # A law that held at each point may still have been broken on the way.
    allowed = jnp.maximum(problem.forward.rtol.max(), eps**0.5) * (jnp.abs(conserved) @ peak)
    is_found &= jnp.all(jnp.abs(conserved @ (y - y0)) <= allowed)

    def judge(_: PyTree) -> tuple[jax.Array, jax.Array]:
        # The inverse has the slow modes to full precision, and the signs of their real parts.
        both = jnp.stack([reduced(there.matrix), jnp.where(among_free, there.inverse, 0)])
        damping = -jnp.max(jax.vmap(_modes)(both)[1])
        change = jnp.abs(there.inverse @ (here - there.matrix))
        is_stable = (damping > eps**0.5) & _contracts(change / (0.1 * damping))
        is_sharp = jnp.all(there.noise <= eps**0.25 * peak + 1e3 * eps * peak.max())
        is_regular = _is_regular(residual, root, there, peak)
        return is_stable & is_sharp & is_regular, is_regular & (-damping > eps**0.5)

    is_settled, is_unstable = when(is_found, judge, (jnp.bool_(False), jnp.bool_(False)))
    is_on_it = is_found & jnp.all(jnp.abs(y - root) <= 4 * (there.noise + least))
    sizes, growth = _modes(reduced(here))
    f, size = slope(problem, y), select(peak.max() > 0, peak.max(), 1)
    nudge = jnp.where((y == 0) & ~jnp.isfinite(here).all(), jnp.sign(f) * size * eps**2, 0)
    speed = jnp.abs(f).max() / jnp.abs(y).max()
    fastest = jnp.maximum(sizes.max(), select(jnp.isfinite(speed), speed, 0))
    growing = jnp.where(growth > eps**0.5, sizes, 0).max()
    return Finding(root, laws, is_settled, is_unstable, is_on_it, fastest, growing, nudge)


class _Newton(NamedTuple):
    y: jax.Array
    at: Linearised
    """The equations at `y`."""
    following: jax.Array
    first_matrix: jax.Array
    reach: jax.Array
    left: jax.Array


def _newton(residual: Residual, start: jax.Array, peak: jax.Array) -> tuple[_Newton, jax.Array]:
    """Also whether it found a root. It looks only close to the `start`."""
    eps, least = float(jnp.finfo(start.dtype).eps), _least(peak)

    def iterate(carry: _Newton, active: jax.Array) -> _Newton:
        y, at = carry.following, Linearised.of(residual, carry.following)
        after = y - at.inverse @ at.residual
        dies = jnp.abs(after) <= jnp.maximum(16 * eps * jnp.abs(y), least)
        after = jnp.where(dies, jnp.sign(y) * jnp.maximum(eps * jnp.abs(y), least), after)
        reach = 1e-3 * jnp.abs(y) + max(1e-6, 100 * eps) * peak + 10 * at.noise + 8 * least
        matrix, reach = select(carry.left == _MOST_ITERATIONS, (at.matrix, reach), carry[3:5])
        is_small = jnp.all(jnp.abs(after - y) <= 4 * eps * jnp.abs(y) + at.noise / 8 + least)
        left = select(jnp.all(jnp.abs(after - start) <= reach) & ~is_small, carry.left - 1, 0)
        return select(active, _Newton(y, at, after, matrix, reach, left), carry)

    blank = jnp.zeros((len(start),) * 2, start.dtype)
    first = start, Linearised(start, blank, blank, start), start, blank, start
    end = loop(
        lambda x: x.left > 0,
        iterate,
        batched_together(_Newton(*first, jnp.int32(_MOST_ITERATIONS))),
    )
    allowed = eps**0.5 * jnp.abs(end.y) + end.at.noise + 16 * eps * peak + 4 * least
    return end, jnp.all(jnp.abs(end.following - end.y) <= allowed)


def _contracts(matrix: jax.Array) -> jax.Array:
    """Whether a matrix of sizes has a norm below 1, in some units of the entries."""
    ones = jnp.ones_like(matrix[0])
    return jnp.all(repeat(0, 32, lambda _, x: matrix @ x, ones, matrix) <= 1)


def _is_regular(
    residual: Residual, root: jax.Array, there: Linearised, peak: jax.Array
) -> jax.Array:
    """Whether the equations are nearly linear to either side of the root, beyond its rounding. At
    a multiple root they are flat, and may round to zero over a wide range."""
    eps = float(jnp.finfo(root.dtype).eps)
    # At a root of zero, terms may cancel that are as large as the state has been.
    sizes = jnp.stack([jnp.abs(root), peak])
    shifts = jnp.maximum(2 * eps**0.5 * sizes, 8 * there.noise[None])
    shifts *= jnp.asarray(uneven(len(root)), root.dtype)[None]

    def holds(shift: jax.Array) -> jax.Array:
        change = jnp.abs(there.inverse @ (jax.jacfwd(residual)(root + shift) - there.matrix))
        back = there.inverse @ (residual(root + shift) - there.residual)
        allowed = 0.3 * jnp.abs(shift) + change @ jnp.abs(shift) + _least(peak)
        return _contracts(change / 0.3) & jnp.all(jnp.abs(back - shift) <= allowed)

    return jax.vmap(holds)(jnp.vstack([shifts, -shifts])).reshape(2, 2).all(0).any()
