"""Linear conservation laws, and the equations that then define an equilibrium.

If an entry of f is everywhere the same combination of the others, that entry of y moves with those.
Its equation says nothing new, and the law takes its place. The combination may depend on the
parameters, as it does where one species decays into two.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from adjoint._tracing.loops import repeat

from .._algebra.dependence import Rank
from .._algebra.jacobian import uneven
from .._flow.samples import following
from .._problem.problem import Problem


def slope(problem: Problem, y: jax.Array) -> jax.Array:
    return problem.system.field(problem.clock.start, y)


_JACOBIANS = 4


def _samples(problem: Problem, points: jax.Array) -> jax.Array:
    """As rows: the Jacobian's columns at the first few points, and the field at them all. The field
    would be only rounding near an equilibrium, so some of those columns are added to it."""

    def field(y: jax.Array) -> jax.Array:
        way = jax.lax.stop_gradient(y) * uneven(len(y)).astype(y.dtype)
        return jnp.add(*jax.jvp(lambda y: slope(problem, y), (y,), (way,)))

    jacobians = jax.vmap(jax.jacfwd(lambda y: slope(problem, y)))(points[:_JACOBIANS])
    return jnp.vstack([*jacobians.swapaxes(1, 2), jax.vmap(field)(points)])


class Laws(NamedTuple):
    """All that has no derivative."""

    peak: jax.Array
    points: jax.Array
    row_sizes: jax.Array
    rank: Rank
    conserved: jax.Array
    """A row for each law, in the place of the entry that it decides. The others are zero."""

    @classmethod
    def of(
        cls, problem: Problem, y0: jax.Array, y: jax.Array, peak: jax.Array, passed: jax.Array
    ) -> "Laws":
        """Two points lie just beside `y` and `y0`, where no symmetry makes terms cancel. Two lie
        further off, where a species that has died out reacts again. The others were `passed` on the
        way, where a term may act that does nowhere else."""
        shares = jnp.asarray(uneven(2 * len(y)).reshape(2, -1) / 8, y.dtype)
        sizes = jnp.where(peak > 0, peak, jnp.where(peak.max() > 0, peak.max(), 1))
        nearby = (y0 + y)[None] / 2 + shares * sizes[None]
        points = jnp.vstack([jnp.stack([y, y0]) * (1 - shares / 64), nearby, passed])
        found, count = _samples(problem, points), _JACOBIANS * len(y)
        is_defined = jnp.isfinite(found[count:]).all(1)
        points = jnp.where(is_defined[:, None], points, points[:1])
        owners = np.append(np.arange(count) // len(y), np.arange(len(points)))
        of_first = np.append(np.arange(count) % len(y), np.full(len(points), count))
        found = jnp.where(is_defined[owners, None], found, found[of_first])
        rows = _row_sizes(found, y)
        matrix = found.T / rows
        rank = Rank.of(matrix, problem.settings.eps)
        return cls(peak, points, rows, rank, _conserved(rank, matrix, rows))

    def matrix(self, problem: Problem) -> jax.Array:
        return _samples(problem, self.points).T / self.row_sizes

    def conserved_by(self, problem: Problem) -> jax.Array:
        """`conserved`, as a function of the problem."""
        return following(
            self.conserved, _conserved(self.rank, self.matrix(problem), self.row_sizes)
        )

    def residual(
        self, problem: Problem, conserved: jax.Array, y0: jax.Array, y: jax.Array
    ) -> jax.Array:
        return jnp.where(self.rank.is_independent, slope(problem, y), conserved @ (y0 - y))


def _row_sizes(samples: jax.Array, y: jax.Array) -> jax.Array:
    """With these, and like ones for the columns, all the rows have about one length."""
    matrix = jnp.abs(samples).T

    def largest(x: jax.Array, axis: int) -> jax.Array:
        found = x.max(axis, keepdims=True)
        return jnp.where(found > 0, found, 1)

    def balanced(_: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        scaled = matrix / largest(matrix / carry[0], 0)
        rows = largest(scaled, 1)
        return rows, jnp.linalg.norm(scaled / rows, axis=1, keepdims=True)

    rows, lengths = repeat(0, 3, balanced, (jnp.ones_like(matrix[:, :1]),) * 2, matrix)
    # A slow reaction is lost in the rounding of a fast one, and a rare species in that of a common
    # one. So the rows of fast, large entries are made shorter, and the laws decide those.
    sizes = jnp.stack([jnp.abs(y) @ jnp.abs(samples[: len(y)]), jnp.abs(y)]) / rows.T
    weights = jnp.log(sizes + jnp.finfo(y.dtype).tiny).sum(0)
    slowness = jnp.mean(weights[None] > weights[:, None], 1, y.dtype, keepdims=True)
    return rows * jnp.maximum(lengths, 1) / (1 + slowness)


def _conserved(rank: Rank, matrix: jax.Array, row_sizes: jax.Array) -> jax.Array:
    own = jnp.diag(~rank.is_independent).astype(matrix.dtype)
    return own - row_sizes * rank.combinations(matrix) / row_sizes.T
