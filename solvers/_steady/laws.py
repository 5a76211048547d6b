"""Linear conservation laws, and the equations that then define an equilibrium.

If an entry of f is everywhere the same combination of the others, that entry of y moves with those.
Its equation says nothing new, and the law takes its place. The combination may depend on the
parameters, as it does where one species decays into two.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from .._algebra.dependence import Rank
from .._algebra.jacobian import uneven
from .._problem.problem import Problem


def slope(problem: Problem, y: jax.Array) -> jax.Array:
    return problem.system.field(problem.clock.start, y)


def _samples(problem: Problem, points: jax.Array) -> jax.Array:
    """For each point, the columns of the Jacobian; and the field, which alone would be only
    rounding near an equilibrium, plus some of those."""

    def at(y: jax.Array) -> jax.Array:
        columns = jax.jacfwd(slope, 1)(problem, y).T
        return jnp.vstack(
            [columns, slope(problem, y) + (y * uneven(len(y)).astype(y.dtype)) @ columns]
        )

    return jax.vmap(at)(points)


class Laws(NamedTuple):
    """All that has no derivative."""

    peak: jax.Array
    points: jax.Array
    row_sizes: jax.Array
    rank: Rank

    @classmethod
    def of(cls, problem: Problem, y0: jax.Array, y: jax.Array, peak: jax.Array) -> "Laws":
        """Two points lie just beside `y` and `y0`, where no symmetry makes terms cancel. Two lie
        further off, where a species that has died out reacts again."""
        shares = jnp.asarray(uneven(2 * len(y)).reshape(2, -1) / 8, y.dtype)
        sizes = jnp.where(peak > 0, peak, jnp.where(peak.max() > 0, peak.max(), 1))
        nearby = (y0 + y)[None] / 2 + shares * sizes[None]
        points = jnp.vstack([jnp.stack([y, y0]) * (1 - shares / 64), nearby])
        found = _samples(problem, points)
        is_defined = jnp.isfinite(found).all((1, 2))
        points = jnp.where(is_defined[:, None], points, points[:1])
        matrix = jnp.abs(jnp.where(is_defined[:, None, None], found, found[:1]))
        flux, matrix = jnp.abs(y) @ matrix[0, :-1], matrix.reshape(-1, len(y)).T

        def largest(x: jax.Array, axis: int) -> jax.Array:
            return jnp.where(x.any(axis, keepdims=True), x.max(axis, keepdims=True), 1)

        rows = jnp.ones_like(matrix[:, :1])
        for _ in range(3):
            rows = largest(matrix / largest(matrix / rows, 0), 1)
        # A slow reaction is lost in the rounding of a fast one, and a rare species in that of a
        # common one. So the laws are to decide the entries that are fast and large.
        tiny = jnp.finfo(y.dtype).tiny
        weights = sum(jnp.log(x / rows[:, 0] + tiny) for x in (flux, jnp.abs(y)))
        slowness = jnp.argsort(jnp.argsort(-weights)).astype(y.dtype)
        lengths = jnp.linalg.norm(matrix / largest(matrix / rows, 0) / rows, axis=1, keepdims=True)
        rows *= jnp.where(lengths > 0, lengths, 1) / (1 + slowness[:, None] / len(y))
        found = jnp.where(is_defined[:, None, None], found, found[:1]).reshape(-1, len(y)).T
        return cls(peak, points, rows, Rank.of(found / rows, problem.settings.eps))

    def matrix(self, problem: Problem) -> jax.Array:
        return _samples(problem, self.points).reshape(-1, len(self.row_sizes)).T / self.row_sizes

    def conserved(self, problem: Problem) -> jax.Array:
        """A row for each law, in the place of the entry that it decides. The others are zero."""
        combinations = self.rank.combinations(self.matrix(problem))
        own = jnp.diag(~self.rank.is_independent).astype(combinations.dtype)
        return own - self.row_sizes * combinations / self.row_sizes.T

    def residual(
        self, problem: Problem, conserved: jax.Array, y0: jax.Array, y: jax.Array
    ) -> jax.Array:
        return jnp.where(self.rank.is_independent, slope(problem, y), conserved @ (y0 - y))
