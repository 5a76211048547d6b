"""Crossing a jump or an event backward, with the effect of its moving in time."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from adjoint._tracing.loops import blank_rows, read, write_if
from adjoint._trees import PyTree

from .._algebra.constraints import velocity
from .._crossings.events import EventSurfaces, delayed
from .._forward.breakpoints import Breakpoint, event_instant, jump_instant
from .._lax.pullback import accumulate, pull_if, zeros_for
from .._lax.tuning import tuning
from .._problem.problem import Instant
from .state import AdjointProblem


class BreakpointSums(NamedTuple):
    """Cotangents of the parts of the system that act at discontinuities."""

    jump_times: jax.Array | None
    jump: PyTree
    conditions: PyTree
    react: PyTree
    costates: jax.Array | None
    """After each jump, if the update's parameters are pulled back for all the jumps at once."""

    @classmethod
    def begin(cls, adjoint: AdjointProblem) -> "BreakpointSums":
        system, settings = adjoint.problem.system, adjoint.problem.settings
        sums = [
            zeros_for(getattr(system, n), getattr(adjoint.trained, n)) for n in cls._fields[:-1]
        ]
        count = 0 if system.jump_times is None else len(system.jump_times)
        # A table with a row for each jump would otherwise be added to whole, at every jump.
        has_table = any(x.size >= count > tuning().few_jumps for x in jax.tree.leaves(sums[1]))
        costates = None
        if has_table and not settings.batch:
            costates = blank_rows(1 + count + settings.max_events, adjoint.ys[-1])
        return cls._make([*sums, costates])

    def finished(self, adjoint: AdjointProblem, rows: Breakpoint) -> "BreakpointSums":
        if self.costates is None:
            return self

        def one(entry: Breakpoint, costate: jax.Array) -> PyTree:
            t = read(adjoint.problem.system.jump_times, entry.which)
            sample = (entry.y, None), (t, jump_instant(adjoint.clock, entry), None), costate
            given = adjoint.problem.system.jump, adjoint.trained.jump, *sample
            return pull_if(jnp.any(costate != 0), True, _jump, *given)[0]

        part = jax.vmap(one, out_axes=None)(rows, self.costates)
        return self._replace(jump=accumulate(self.jump, part))

    def undo_jump(
        self, adjoint: AdjointProblem, entry: Breakpoint, due: jax.Array, costate: jax.Array
    ) -> tuple[jax.Array, "BreakpointSums"]:
        problem, instant = adjoint.problem, jump_instant(adjoint.clock, entry)
        t, delay, slopes = read(problem.system.jump_times, entry.which), None, None
        if self.jump_times is not None:
            delay, slopes = jnp.zeros_like(t), _slopes(adjoint, entry, instant)
        given = problem.system.jump, adjoint.trained.jump, (entry.y, delay), (t, instant, slopes)
        part, (before, t_bar) = pull_if(due, problem.settings.batch, _jump, *given, costate)
        if self.costates is None:
            sums = self._replace(jump=accumulate(self.jump, part))
        else:
            row = 1 + entry.fired + entry.piece - problem.start.first_piece()
            sums = self._replace(costates=write_if(due, self.costates, row, costate))
        if self.jump_times is not None:
            sums = sums._replace(jump_times=write_if(due, self.jump_times, entry.which, t_bar))
        return jnp.where(due, before, costate), sums

    def undo_event(
        self, adjoint: AdjointProblem, entry: Breakpoint, due: jax.Array, bars: PyTree
    ) -> tuple[jax.Array, "BreakpointSums"]:
        """`bars` are the cotangents of this event's time and of its result, and the costate."""
        system, instant = adjoint.problem.system, event_instant(adjoint.clock, entry)
        t, (before, after) = adjoint.clock.whole.time(entry.s), _slopes(adjoint, entry, instant)
        slopes = before, jnp.where(read(jnp.array(system.stops), entry.which), 0, after)
        assert system.conditions is not None
        condition = functools.partial(system.conditions.one, which=entry.which)
        _, speed = jax.jvp(condition, (t, entry.y), (jnp.ones_like(t), before))
        sample = entry.y, (t, instant, slopes, speed), bars
        parts, costate = EventSurfaces.undo(adjoint.problem, adjoint.trained, due, *sample)
        conditions, react = accumulate((self.conditions, self.react), parts)
        return jnp.where(due, costate, bars[2]), self._replace(conditions=conditions, react=react)


def _jump(update: PyTree, inputs: PyTree, at: PyTree) -> jax.Array:
    """Its inputs are the state, and the jump's delay if the times are trained."""
    (y, delay), (t, instant, _) = inputs, at
    return update(t, y, instant) if delay is None else delayed(update, y, delay, *at)[1]


def _slopes(adjoint: AdjointProblem, entry: Breakpoint, at: Instant) -> tuple[jax.Array, jax.Array]:
    field = adjoint.problem.system.field
    before = velocity(field, at.t_before, at.y_before, at.cells_before)
    return before, velocity(field, at.t_after, entry.y_after, at.cells_after)
