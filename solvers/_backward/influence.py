"""How much the errors of the forward steps matter to the loss. The costate says: an error δy in a
step changes the loss by λ·δy."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from adjoint._tracing.loops import select

from .._lax.reductions import greatest, total, totals
from .._problem.norm import CHAOTIC_ERROR
from .._problem.problem import Problem
from .._problem.status import Status

_NO_DIGIT = 0.1

_GROWTH = 100
"""Errors that grow by more than this, and not just in proportion to the time, suggest chaos."""


class Influence(NamedTuple):
    worths: jax.Array
    """The most that each of these has been worth to the loss: an error of one tolerance, which a
    probe reports; the errors that `rtol` and `atol` can each have let through; the whole state; the
    state in the last tenth of the solve, before chaos has had time to act. The last is the sum
    of all the steps' errors."""
    peak: jax.Array
    """Of each entry of the state."""
    read: jax.Array
    """The sizes of the cotangents that the loss has given to each entry, summed."""

    @classmethod
    def begin(cls, y: jax.Array, costate: jax.Array) -> "Influence":
        return cls(jnp.zeros(6, y.dtype), jnp.abs(y), jnp.abs(costate))

    def after_step(
        self,
        problem: Problem,
        costate: jax.Array,
        y: jax.Array,
        moved: jax.Array,
        is_late: jax.Array,
    ) -> "Influence":
        """A step that `moved` the state only a little, as within a layer, has little error."""
        rules, costate, y, moved = problem.forward, jnp.abs(costate), jnp.abs(y), jnp.abs(moved)
        errors = [rules.rtol * jnp.minimum(y, share * moved) for share in (30, 3)]
        of_rtol, of_motion, of_state = totals([costate * x for x in (*errors, y)])
        of_atol = greatest(costate * jnp.minimum(rules.atol, 30 * moved))
        probed = total(costate * problem.norm.allowed(y)) if problem.settings.probed else of_atol
        worths = jnp.stack(
            [
                probed,
                of_rtol,
                of_atol,
                of_state,
                select(is_late, of_state, 0),
                self.worths[-1] + of_motion,
            ]
        )
        return Influence(jnp.maximum(self.worths, worths), jnp.maximum(self.peak, y), self.read)

    def checks(self, problem: Problem, of_events: jax.Array) -> list[tuple[jax.Array, Status]]:
        """`of_events` is the worth of the event times."""
        _, of_rtol, of_atol, of_state, of_last_states, of_all = self.worths
        result = total(self.read * self.peak) + of_events
        rtol = jnp.max(problem.forward.rtol)
        bound = jnp.clip(_GROWTH * rtol, CHAOTIC_ERROR, jnp.maximum(_NO_DIGIT, 10 * rtol))
        # A state may simply have decayed to nothing. Its error then matters only if it is worth
        # something to a loss of ordinary size.
        noticeable = jnp.sqrt(problem.backward.rtol) / (3 * (problem.settings.samples or 1))
        below = (of_atol > _NO_DIGIT * of_state) & (of_atol > noticeable)
        is_chaotic = of_rtol > bound * jnp.maximum(result, of_last_states)
        adds_up = of_all > jnp.maximum(result, of_last_states / 10)
        return [(is_chaotic | adds_up, Status.ILL_CONDITIONED), (below, Status.BELOW_TOLERANCE)]
