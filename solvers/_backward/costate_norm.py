"""How the error of a costate is measured. It obeys a linear equation, so it has no scale of its
own, and a part that has shrunk may grow again."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from adjoint._tracing.loops import select

from .._lax.reductions import greatest, rms
from .._problem import norm
from .state import AdjointProblem

Arrays = tuple[jax.Array, ...]


class CostateNorm:
    def __init__(self, adjoint: AdjointProblem) -> None:
        self.adjoint, self.rules = adjoint, adjoint.problem.backward
        self.least = norm.least_size(self.rules, adjoint.unit)
        self.units = adjoint.problem.norm.allowed(adjoint.sizes)

    def worth(self, peak: jax.Array) -> jax.Array | None:
        """The size of the costate times the state, in units of the largest cotangent."""
        return greatest(peak / self.adjoint.unit * self.units) / self.rules.rtol

    def allowed(self, size: jax.Array) -> jax.Array:
        """The error of each entry. In the units of a large state, a small costate weighs much."""
        allowed = norm.linear_tolerance(self.rules, size, self.least)
        weighed = norm.scaled(100 * greatest(size * self.units), self.units)
        most = self.rules.rtol * size + self.rules.atol * jnp.maximum(weighed, self.least)
        return jnp.minimum(allowed, most)

    def peak(self, costate: jax.Array) -> jax.Array:
        """The sizes whose running maximum `ratio` needs."""
        return jnp.abs(costate)

    def ratio(self, costates: Arrays, peak: jax.Array, rest: Arrays, h: jax.Array) -> jax.Array:
        """Of a step, from the costate's error and its values before and after. `rest` has the
        required and the desired ratio of the rest of the step, as `capped_ratio` takes them."""
        rules, leaves = self.rules, self.adjoint.problem.settings.leaves
        (error, *ends), size = costates, norm.magnitude(*costates[1:])
        worst = jnp.maximum(rest[0], norm.ratio(error + 0 * size, self.allowed(size), leaves))
        desired = jnp.maximum(rest[1], norm.scale_free_ratio(rules, error, size, peak, leaves))
        desired = jnp.maximum(desired, norm.faded_entries_ratio(rules, error, ends, peak, leaves))
        worst = norm.capped_ratio(rules, worst, desired, h, self.adjoint.clock.span)
        if faded := [(a, b) for a, b in leaves if len(leaves) > 1 or b - a <= norm.SMALL_LEAF]:
            worst = jnp.maximum(
                worst, norm.faded_ratio(rules, error, ends, peak, self.least, faded)
            )
        return worst

    def kept_in_range(
        self, before: jax.Array, costate: jax.Array, regrowth: jax.Array, grown: Callable
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The new costate, its regrowth, and whether it has come back from being lost.

        One that is too small to follow is kept from flushing to zero, so that its return shows.
        `grown(direction)` is the growth that the step has passed over, in e-folds.
        """
        info, negligible = jnp.finfo(costate.dtype), self.rules.atol * self.least
        before, after = (greatest(jnp.abs(x)) for x in (before, costate))
        smallest = jnp.minimum(float(info.tiny / info.eps), negligible)
        matters, direction = float(info.eps) ** 1.5 * self.adjoint.unit, norm.scaled(costate, after)
        was_lost = (regrowth >= 0) & (before <= matters)
        lost = was_lost | ((after > 0) & (after < negligible))
        regrowth = jnp.maximum(select(was_lost, regrowth + grown(direction), 0), 0)
        costate = select(after < smallest, direction * smallest, costate)
        return costate, select(lost, regrowth, -1), was_lost & ((after > matters) | (regrowth > 30))


class ShardedCostateNorm(CostateNorm):
    """For a costate that keeps its norm, but may be zero on any one device that shares it."""

    def __init__(self, adjoint: AdjointProblem) -> None:
        super().__init__(adjoint)
        typical = adjoint.problem.agreed_error(rms(adjoint.ys_bar[-1] / adjoint.unit))
        self.least = jnp.maximum(self.least, typical * adjoint.unit)

    def kept_in_range(
        self, before: jax.Array, costate: jax.Array, regrowth: jax.Array, grown: Callable
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        return costate, regrowth, jnp.bool_(False)


class UnitaryCostateNorm(ShardedCostateNorm):
    """Under a unitary flow no part of an error can grow, so only its norm matters."""

    def peak(self, costate: jax.Array) -> jax.Array:
        return costate[:0]

    def worth(self, peak: jax.Array) -> None:
        return None

    def ratio(self, costates: Arrays, peak: jax.Array, rest: Arrays, h: jax.Array) -> jax.Array:
        worst = jnp.maximum(rest[0], norm.ratio(costates[0], self.rules.rtol * self.least))
        return norm.capped_ratio(self.rules, worst, rest[1], h, self.adjoint.clock.span)
