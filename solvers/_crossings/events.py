"""Events: the zeros of the user's conditions. A step ends at one, and its update is applied as a
breakpoint."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from adjoint._tracing.loops import read, select, when
from adjoint._trees import PyTree

from .._methods.stepping import Attempt, Point
from .._problem.problem import Instant, System, Update
from .._problem.status import Status
from .conditioning import Conditioning
from .roots import Along, Cubics, Samples, bisect
from .surfaces import Crossing, Surfaces, Taken


class Signs(NamedTuple):
    """What is known of each condition at the start of a step."""

    side: jax.Array
    """Its sign; or 0 while it lies on zero, from where it cannot cross."""
    offset: jax.Array
    """The rounding error that it was left with on zero. Crossings are measured from there."""
    leaving: jax.Array
    """The side it set out for, if its event has just fired and it has yet to get there."""
    pending: jax.Array
    """Whether it has crossed, and its event has yet to fire."""


def first_signs(value: jax.Array, slope: jax.Array, t: jax.Array, span: jax.Array) -> Signs:
    """A condition lies on zero if it is within a rounding error, in time, of being there."""
    moment = jnp.finfo(value.dtype).eps * (16 * jnp.abs(t) + 4 * jnp.minimum(span, 16))
    speed = jnp.where(jnp.isfinite(slope), jnp.abs(slope), 0)
    on_zero = jnp.abs(value) <= speed * moment.astype(value.dtype)
    side, offset = jnp.where(on_zero, 0, jnp.sign(value)), jnp.where(on_zero, value, 0)
    return Signs(side, offset, jnp.zeros_like(value), jnp.zeros(value.shape, bool))


def signs_after_update(
    old: Signs, fresh: Signs, values: jax.Array, slope: jax.Array, fired: jax.Array
) -> Signs:
    """The signs once an update has taken the conditions from `values[0]` to `values[1]`.

    Being carried across zero by an update is not a crossing. A condition that the update left
    alone keeps its history, so an event that is due at almost the same instant is not missed.
    """
    before, after = values
    stayed = fired & ((jnp.abs(after) <= 2 * jnp.abs(before)) | (fresh.side == 0))
    heading = jnp.sign(jnp.where(jnp.isnan(slope), 0, slope))
    on_zero = Signs(jnp.zeros_like(after), after, heading, fresh.pending)
    old = old._replace(leaving=jnp.abs(old.leaving) * heading)
    return select(stayed, on_zero, select(~fired & (after == before), old, fresh))


def delayed(
    update: Update, y: jax.Array, delay: jax.Array, t: jax.Array, instant: Instant, slopes: PyTree
) -> tuple[jax.Array, jax.Array]:
    """To first order in its `delay`: the result of an update, and that state taken back to the
    time `t`. `slopes` are those of the solution before and after it."""
    shift = delay.astype(y.dtype)
    updated = update(t + delay, y + shift * slopes[0], instant)
    return updated, updated - shift * slopes[1]


def _first(flags: jax.Array, values: jax.Array) -> jax.Array:
    """In each column, the value in the first row that is flagged."""
    return jax.vmap(read, (1, 0))(values, jnp.argmax(flags, axis=0))


class EventSurfaces(Surfaces):
    signs: Signs
    parts = 8

    def values(self, start: Point, s: jax.Array, y: jax.Array) -> jax.Array:
        assert self.problem.system.conditions is not None
        return self.problem.system.conditions(self.clock.whole.time(s), y)

    def probe(self, cubics: Cubics, size: jax.Array) -> jax.Array:
        return cubics.turning_points(jnp.sign(cubics.rise) * jnp.sign(cubics.fall) < 0)

    def first_zero(
        self, along: Along, samples: Samples, start: Point, tried: Attempt, active: jax.Array
    ) -> Crossing:
        offset, allowed = self.signs.offset, np.array(self.problem.system.directions)
        signs = jnp.sign(samples.values[1:] - offset[None])
        previous = jnp.concatenate([self.signs.side[None], signs[:-1]])
        crosses = (previous != 0) & (signs * previous <= 0) & (previous * allowed[None] <= 0)
        hit, side = jnp.any(crosses, axis=0) & active, _first(crosses, previous)
        lows = _first(crosses, samples.s[:-1])
        highs = jnp.where(hit, _first(crosses, samples.s[1:]), jnp.inf)

        def crossed(s: jax.Array) -> jax.Array:
            return hit & (((s > lows) & (jnp.sign(along(s) - offset) != side)) | (s >= highs))

        found = jnp.any(hit)
        high = jnp.where(found, jnp.min(highs), samples.s[-1, 0])
        low = jnp.min(jnp.where(hit, lows, high))
        before, after, due = bisect(crossed, low, high, hit & (highs <= high))
        # Compiled twice, a condition may round to either side of zero. What was found stands.
        return Crossing(found, before, after, after, due | crossed(after), samples)

    def cross(self, step: Taken, crossing: Crossing) -> Taken:
        (start, tried, accepted, point, position), old = step, self.signs
        sampled, allowed = crossing.samples.values[1:], np.array(self.problem.system.directions)
        signs = jnp.sign(sampled - old.offset[None])
        arrived = _first(signs != 0, signs)
        values = jnp.where(crossing.found, self.along(start, tried)(crossing.after), sampled[-1])
        new = Signs(
            side=jnp.sign(values - old.offset),
            offset=jnp.where(jnp.abs(values) > 4 * jnp.abs(old.offset), 0, old.offset),
            leaving=jnp.where(arrived == 0, old.leaving, 0),
            pending=crossing.due,
        )
        # An event that is next seen on the side that it left has come round too soon to locate.
        lost = accepted & jnp.any((arrived * old.leaving < 0) & (old.leaving * allowed <= 0))
        undefined = accepted & ~crossing.found & jnp.any(jnp.isnan(sampled))
        progress = point.progress.failing(
            (undefined, Status.CONDITION_NOT_FINITE), (lost, Status.EVENTS_PILE_UP)
        )
        before = crossing.before, tried.state_at(self.problem, start.s, crossing.before)
        return step._replace(
            point=point._replace(s=select(lost, start.s, point.s), progress=progress),
            position=select(accepted, position._replace(signs=new, before=before), position),
        )

    def weigh(self, step: Taken, crossing: Crossing, so_far: Conditioning) -> Conditioning:
        problem, (start, tried, *_), which = self.problem, step, jnp.argmax(crossing.due)

        def g(s: jax.Array, y: jax.Array) -> jax.Array:
            assert problem.system.conditions is not None
            return read(problem.system.conditions(self.clock.unbounded(s), y), which)

        def note(so_far: Conditioning) -> Conditioning:
            error, rounding = self.relative_error(g, step, crossing.after, so_far)
            times = jnp.stack([crossing.before, crossing.after, start.s, tried.end])
            values = jax.vmap(lambda s: g(s, tried.state_at(problem, start.s, s)))(times)
            noise = 1e3 * rounding + problem.settings.eps**0.5 * jnp.max(jnp.abs(values))
            jumps = jnp.abs(values[1] - values[0]) > noise
            if problem.constraints is not None:
                # An algebraic entry jumps between two steps, at a switch.
                jumps |= jnp.abs(values[1]) > noise + 1e-3 * jnp.max(jnp.abs(values))
            return so_far.noting(crossing.after, select(jumps, jnp.inf, error))

        return when(crossing.found, note, so_far)

    @staticmethod
    def functions(system: System) -> PyTree:
        return system.conditions, system.react

    @staticmethod
    def saltation(functions: PyTree, inputs: jax.Array, at: PyTree) -> PyTree:
        """The event's time, its result, and the state that the solve goes on from. The event moves
        so as to keep its condition at zero, through which that passes at the rate `speed`."""
        (conditions, react), (t, instant, slopes, speed) = functions, at
        value = conditions.one(t, inputs, instant.which)
        delay = ((jax.lax.stop_gradient(value) - value) / speed).astype(t.dtype)
        return delay, *delayed(react, inputs, delay, t, instant, slopes)
