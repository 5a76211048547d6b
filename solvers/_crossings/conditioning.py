"""Whether the gradient through each crossing can be trusted.

A boundary term divides by the speed g' at which a margin or a condition passes through zero. An
error δg in it changes that speed by g'' δg / g', so the term's relative error is g'' δg / g'².
It has no bound as a crossing turns into a touch.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from adjoint._tracing.loops import select

from .._methods.stepping import Point
from .._problem.problem import Problem
from .._problem.status import Status, first_failure

_WANTED, _TOLERATED = 20, 200
"""The estimate is high, as the error of a step is. Above the first of these multiples of `rtol` the
solve is done again more tightly, and above the second its gradient is refused."""

_FADING = 0.8


class Conditioning(NamedTuple):
    refusal: jax.Array
    """The status with which a gradient would fail."""
    s: jax.Array
    """The time of that refusal, or else of the least certain crossing."""
    worst: jax.Array
    """The relative error of that crossing's boundary term."""
    total: jax.Array
    """That of all the crossings together."""
    error: jax.Array
    """The size of the recent steps' errors, in each entry of the state."""

    @classmethod
    def begin(cls, problem: Problem, point: Point) -> "Conditioning":
        refusal = jnp.int32(Status.HIDDEN_SWITCH if problem.switches.hidden else 0)
        error = jnp.zeros_like(problem.norm.state(point.y))
        return cls(refusal, point.s, jnp.zeros_like(point.s), jnp.zeros_like(point.s), error)

    def refusing(self, s: jax.Array, *checks: tuple[jax.Array, Status]) -> "Conditioning":
        refusal = first_failure(self.refusal, *checks)
        return self._replace(refusal=refusal, s=select(refusal != self.refusal, s, self.s))

    def noting(self, s: jax.Array, error: jax.Array) -> "Conditioning":
        worse = (error > self.worst) & (self.refusal == 0)
        s, worst = select(worse, (s, error), (self.s, self.worst))
        return self._replace(s=s, worst=worst, total=jnp.fmax(self.total, self.total + error))

    def after_step(
        self, error: jax.Array, accepted: jax.Array, was_cut: jax.Array
    ) -> "Conditioning":
        """Errors hardly fade over a step that a crossing cut short."""
        fading = select(was_cut, 1.0, _FADING).astype(self.error.dtype)
        latest = jnp.maximum(fading * self.error, jnp.abs(error))
        return self._replace(error=select(accepted, latest, self.error))

    def tightening(self, problem: Problem) -> jax.Array:
        """The factor on the tolerances that would make the boundary terms accurate. It is 1 if
        they are, or if none would."""
        factor = _WANTED * problem.backward.rtol / self.total
        helps = (factor < 1) & (factor * problem.backward.rtol > problem.settings.eps / 100)
        return select(helps & (self.refusal == 0), factor / 2, 1).astype(self.error.dtype)

    def verdict(self, problem: Problem) -> jax.Array:
        bound = jnp.maximum(_TOLERATED * problem.backward.rtol, problem.settings.eps**0.5)
        return first_failure(self.refusal, (self.worst > bound, Status.GRAZING))
