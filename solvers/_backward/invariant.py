"""The adjoint's check on itself, which shows a jump of the field however it was written.

Along any solution, d(λ·f)/dt = λ·∂f/∂t. A jump or a steep layer that the costate did not follow
breaks this by λ·(f⁺ - f⁻), which is the very factor in the boundary term that would be missing.
"""

import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp

from adjoint._tracing.barrier import barrier
from adjoint._tracing.loops import select

from .._lax.reductions import greatest_of_each, totals
from .._problem.norm import magnitude
from .state import AdjointProblem

_LONGEST_WAIT = 1000
"""The drift, in tolerances, up to which the state may go its own way through a layer."""


class End(NamedTuple):
    """One end of a step."""

    y: jax.Array
    f: jax.Array
    costate: jax.Array
    costate_rate: jax.Array
    """(∂f/∂y)ᵀ λ."""


class Invariant:
    """Costates are taken in units of the largest cotangent, so that no product overflows."""

    def __init__(self, adjoint: AdjointProblem) -> None:
        self.problem, self.unit = adjoint.problem, adjoint.unit
        self.eps, self.sizes = self.problem.settings.eps, adjoint.sizes
        self.span = adjoint.clock.span.astype(self.unit.dtype)
        self.least_jump = self.problem.least_jump.astype(self.unit.dtype)

    def _reduce(self, summed: list[jax.Array], spread: list[jax.Array]) -> list[jax.Array]:
        """The sums of some vectors, and then the spreads of others.

        A spread is at least the root of the sum of squares, and no square can underflow. A plain
        sum would hide a jump in one entry of a large state.
        """
        sums, count = self.problem.agreed(totals([*summed, *spread]), jax.lax.psum), len(summed)
        if not spread:
            return list(sums)
        tops = self.problem.agreed(greatest_of_each(spread))
        return [*sums[:count], *(jnp.sqrt(sums[count:]) * jnp.sqrt(tops))]

    def _state_error(self, y: jax.Array) -> jax.Array:
        return jnp.maximum(10 * self.problem.norm.allowed(y), self.least_jump * y)

    def rate(self, ends: tuple[End, End]) -> jax.Array:
        """The costate's, as a geometric mean: a step that only ends in a layer is not stiff."""
        return operator.mul(*(jnp.sqrt(jnp.abs(x.costate_rate / self.unit)) for x in ends))

    def ratio(
        self, ends: tuple[End, End], h: jax.Array, explained: jax.Array, *slacks: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The error ratio of a step, and its residual. λ·f should fall by `explained`, in units.
        The first of the `slacks` is allowed for in each entry of the sum, and the second in all."""
        (start, end), (slack, more) = ends, slacks
        y, f, costate = map(magnitude, start[:3], end[:3])
        # The state's own error counts too. A stiff field magnifies it, and at rest it is all.
        error = self._state_error(y)
        moved = jnp.abs(end.y - start.y) + jnp.abs(h) * f + 8 * self.eps * y
        each = costate / self.unit * (self.least_jump * f + error / self.span)
        each += self.rate(ends) * jnp.minimum(error, moved) + slack
        before, after, allowed = self._reduce([x.costate / self.unit * x.f for x in ends], [each])
        residual, info = jnp.abs(before - after - explained), jnp.finfo(allowed.dtype)
        allowed += more + self.least_jump * (jnp.abs(before) + jnp.abs(explained))
        ratio = residual / (allowed + float(info.tiny / info.eps))
        return barrier(select(jnp.isfinite(ratio), (ratio, residual), (0, 0)))

    def is_blurred(self, end: End, in_time: jax.Array, typical: jax.Array) -> jax.Array:
        """Whether a layer is only a few rounding errors wide. `in_time` is what the rounding of
        the time does to λ·f, and `typical` is the length of a forward step."""
        y, bound = jnp.abs(end.y), self.problem.most_blur.astype(self.unit.dtype)
        blur = self.eps / 2 * jnp.abs(end.costate_rate / self.unit) * y
        speed = jnp.abs(end.f) + jnp.maximum(self.sizes, y) / jnp.minimum(self.span, 1e3 * typical)
        (excess,) = self._reduce([blur - bound * jnp.abs(end.costate / self.unit) * speed], [])
        return excess + in_time > 0

    def judge_reset(
        self, own: End, y: jax.Array, f: jax.Array, drift: jax.Array, is_short: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Whether a step must keep its `own` state, and not take the forward solution's `y`, whose
        field is `f`. And whether it can do neither.

        Within a layer, or beside one, a change of one tolerance would skip part of the layer.
        """
        costate, rate = own.costate / self.unit, own.costate_rate / self.unit
        speed, size, noise = magnitude(f, own.f), jnp.abs(costate), self.eps * jnp.abs(rate * y)
        each = size * (self.least_jump * speed + self._state_error(jnp.abs(y)) / self.span)
        change, linear, motion, allowed, allowed_if_short, whole = self._reduce(
            [costate * (f - own.f), rate * (y - own.y), size * (jnp.abs(own.f) - 1e-3 * speed)],
            [3 * (each + noise), 3 * (each / 10 + noise), size * (speed + self.sizes / self.span)],
        )
        unforeseen = jnp.abs(change - linear) - jnp.abs(linear) / 2
        # A layer takes many short steps, whose resets add up.
        harms = (unforeseen > allowed) | (is_short & (jnp.abs(change) > allowed_if_short))
        # A state at rest would never reach the layer.
        can_wait = (motion > 0) & (drift < jnp.clip(0.2 / self.least_jump, 60, _LONGEST_WAIT))
        return barrier((harms & can_wait, ~can_wait & (unforeseen > 3e-3 * whole + 10 * allowed)))
