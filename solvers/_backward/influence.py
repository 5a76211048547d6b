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


class Worths(NamedTuple):
    """What each of these has been worth to the loss: the most in any step, or the last two in
    all the steps together."""

    tolerance: jax.Array
    """An error of one tolerance, which a probe reports."""
    rtol: jax.Array
    """The error that `rtol` can have let through."""
    atol: jax.Array
    state: jax.Array
    last_states: jax.Array
    """The state in the last tenth of the solve, before chaos has had time to act."""
    errors: jax.Array
    travel: jax.Array
    """How far the entries that the loss reads have moved, there and back."""


class Influence(NamedTuple):
    stacked: jax.Array
    """The `Worths`, in one array, since each array of a loop costs a kernel."""
    peak: jax.Array
    """Of each entry of the state."""
    read: jax.Array
    """The sizes of the cotangents that the loss has given to each entry, summed."""

    @classmethod
    def begin(cls, y: jax.Array, costate: jax.Array) -> "Influence":
        return cls(jnp.zeros(len(Worths._fields), y.dtype), jnp.abs(y), jnp.abs(costate))

    @property
    def worths(self) -> Worths:
        return Worths(*jnp.unstack(self.stacked))

    def after_step(
        self,
        problem: Problem,
        costate: jax.Array,
        y: jax.Array,
        moved: jax.Array,
        h: jax.Array,
        is_late: jax.Array,
    ) -> "Influence":
        """A step that `moved` the state only a little, as within a layer, has little error."""
        rules, costate, y, moved = problem.forward, jnp.abs(costate), jnp.abs(y), jnp.abs(moved)
        # Half of a stricter tolerance's digits count. The rest are a margin for this estimate.
        rtol = rules.rtol / problem.strictness(h) ** 0.5
        errors = [rtol * jnp.minimum(y, share * moved) for share in (30, 3)]
        products = [*(costate * x for x in (*errors, y)), self.read * moved]
        of_rtol, of_motion, of_state, travel = totals(products)
        of_atol = greatest(costate * jnp.minimum(rules.atol, 30 * moved))
        probed = total(costate * problem.norm.allowed(y)) if problem.settings.probed else of_atol
        sums = self.worths.errors + of_motion, self.worths.travel + travel
        worths = Worths(probed, of_rtol, of_atol, of_state, select(is_late, of_state, 0), *sums)
        stacked = jnp.maximum(self.stacked, jnp.stack(worths))
        return Influence(stacked, jnp.maximum(self.peak, y), self.read)

    def checks(self, problem: Problem, of_events: jax.Array) -> list[tuple[jax.Array, Status]]:
        """`of_events` is the worth of the event times."""
        worth, result = self.worths, total(self.read * self.peak) + of_events
        rtol = jnp.max(problem.forward.rtol)
        bound = jnp.clip(_GROWTH * rtol, CHAOTIC_ERROR, jnp.maximum(_NO_DIGIT, 10 * rtol))
        # A state may simply have decayed to nothing. Its error then matters only if it is worth
        # something to a loss of ordinary size.
        noticeable = jnp.sqrt(problem.backward.rtol) / (3 * (problem.settings.samples or 1))
        below = (worth.atol > _NO_DIGIT * worth.state) & (worth.atol > noticeable)
        is_chaotic = worth.rtol > bound * jnp.maximum(result, worth.last_states)
        adds_up = worth.errors > jnp.maximum(result, worth.last_states / 10)
        # Where an oscillation's period depends on its size, errors add up to a wrong phase.
        oscillates = (worth.travel > 10 * result) & (worth.last_states < 1e3 * result)
        shears = oscillates & (worth.rtol > 15 * rtol * result)
        dephases = shears & (worth.errors > jnp.maximum(2 * _NO_DIGIT, 1e3 * rtol) * result)
        is_lost = is_chaotic | adds_up | dephases
        return [(is_lost, Status.ILL_CONDITIONED), (below, Status.BELOW_TOLERANCE)]
