"""Switches, as events whose update leaves the state alone and changes the field.

Each step locks the switches in their cells, so it goes smoothly on past a margin's zero, and is
then cut short. A margin whose zero was predicted needs no search, since the step ends there.
"""

import itertools

import equinox as eqx
import jax
import jax.numpy as jnp

from adjoint._tracing.loops import read, select, when
from adjoint._tracing.varying import vary, varying_axes
from adjoint._trees import PyTree

from .._algebra.constraints import velocities
from .._algebra.jacobian import uneven
from .._methods.control import shortest_step
from .._methods.stepping import Attempt, Point
from .._problem.clock import Mode, Unlock
from .._problem.problem import System
from .._problem.status import Status
from .._switches.boundary import boundary_term
from .._switches.locked import Locking
from .conditioning import Conditioning
from .consistency import consistent
from .modes import mode_from, moved_cells, predicted_due, reading_at, tangent_jump
from .roots import Along, Cubics, Samples, bisect
from .surfaces import Crossing, Surfaces, Taken


def _mode(point: Point) -> Mode:
    assert point.mode is not None
    return point.mode


class SwitchSurfaces(Surfaces):
    """`locate` and `cross` are jitted, so that the forward pass and its replay share a trace."""

    parts = 4

    def _margins(self, s: jax.Array, y: jax.Array, cells: jax.Array) -> jax.Array:
        return reading_at(self.problem, s, y, Locking(cells)).margins

    def values(self, start: Point, s: jax.Array, y: jax.Array) -> jax.Array:
        mode, searched = _mode(start), ~self.problem.switches.traits.predicted
        counts = searched[None] & (mode.unlock < Unlock.SLIDING)
        return jnp.where(counts, self._margins(s, y, mode.cells), jnp.inf).ravel()

    def probe(self, cubics: Cubics, size: jax.Array) -> jax.Array:
        """There may be many margins, so all are probed where one of them dips the lowest."""
        dips = (cubics.rise < 0) & (cubics.fall > 0)
        theta = cubics.turning_points(dips)
        lowest = jnp.argmin(jnp.where(dips, cubics.at(theta) / size, jnp.inf), axis=1)
        return jnp.take_along_axis(theta, lowest[:, None], axis=1)

    @eqx.filter_jit
    def locate(
        self, start: Point, tried: Attempt, reach: jax.Array, active: jax.Array
    ) -> tuple[Attempt, Crossing | None]:
        if self.problem.switches.traits.predicted.all():
            return tried, None
        return Surfaces.locate(self, start, tried, reach, active)

    def first_zero(
        self, along: Along, samples: Samples, start: Point, tried: Attempt, active: jax.Array
    ) -> Crossing:
        # Rounding may have left a margin just below zero. Until it rises, that is its zero.
        risen = jnp.stack(list(itertools.accumulate(samples.values > 0, jnp.logical_or)))
        floors = jnp.where(risen | ~(samples.values[:1] < 0), 0, samples.values[:1])
        outside, times = samples.values < floors, samples.s[:, 0]
        first, found = jnp.argmax(jnp.any(outside, axis=1)), jnp.any(outside) & active
        floor, high = floors[first], select(found, times[first], tried.end)
        low = select(found, times[first - 1], high)
        before, s, due = bisect(lambda s: along(s) < floor, low, high, outside[first])
        s = jnp.minimum(jnp.maximum(s, start.s + shortest_step(start.s)), tried.end)

        # Margins that the state takes no more than a rounding error to reach are crossed together.
        state, eps, h = self.problem.norm.state, self.problem.settings.eps, tried.end - start.s
        change = jnp.max(jnp.abs(state(tried.trial.y - start.y)))
        share = jnp.fmin(8 * eps * (1 + jnp.max(jnp.abs(state(start.y))) / change), eps**0.5)
        moment = self.clock.rounding(s) + h * share.astype(h.dtype)
        reach = select(found, jnp.minimum(s + moment, tried.end), tried.end)
        due = found & (due | (along(reach) < floor))
        return Crossing(found, before, s, reach, due.reshape(2, -1), samples)

    def cross(self, step: Taken, crossing: Crossing | None) -> Taken:
        return step._replace(point=self._cross(step._replace(position=None), crossing))

    @eqx.filter_jit
    def _cross(self, step: Taken, crossing: Crossing | None) -> Point:
        problem, clock, (start, tried, accepted, point, _) = self.problem, self.clock, step
        mode, found = _mode(point), jnp.bool_(False)
        if crossing is not None:
            # A locked branch may have no values beyond its threshold, so that no step can cross it.
            short = tried.end - start.s < problem.settings.eps**0.5 * clock.span
            stuck = jnp.isnan(tried.error) & short & (mode.unlock == Unlock.NONE)
            mode = mode._replace(unlock=_unlock_if(stuck, Unlock.UNTIL_CROSSING, mode.unlock))
            point, found = point._replace(mode=mode), crossing.found
        on_time, at_end = accepted & (point.s >= mode.until), point.s >= clock.end

        def cross(point: Point) -> Point:
            s, y, cells = point.s, point.y, mode.cells
            due = on_time & predicted_due(problem, s, y, cells, 1)
            reach, y_beyond = s, y
            if crossing is not None:
                due |= found & crossing.due
                reach = select(found, crossing.reach, s)
                y_beyond = tried.state_at(problem, start.s, reach)
            # A switch at the very end belongs to this solve if it has switched by then, and
            # otherwise to a solve that goes on from there.
            t = select(at_end, problem.start.ts[-1], clock.unbounded(reach + clock.rounding(s)))
            moved = moved_cells(problem, t, y_beyond, cells, lambda m: due & (~at_end | (m < 0)))
            progress = point.progress._replace(switches=point.progress.switches + 1)
            unlock = _unlock_if(mode.unlock == Unlock.UNTIL_CROSSING, Unlock.NONE, mode.unlock)
            exhausted = progress.switches >= problem.forward.max_steps
            unlock = _unlock_if(exhausted, Unlock.EXHAUSTED, unlock)
            after = mode_from(problem, s, y, moved, unlock)
            settled = consistent(problem, self.window, s, y, after)
            after, progress = settled.mode or after, progress.failing_with(settled.status)
            y_after = settled.y + tangent_jump(problem, s, y, cells, after.cells)
            if problem.constraints is not None and problem.norm.has_tangents:
                y_after = consistent(problem, self.window, s, y_after, after).y
            rate = self.window.within(after).rate(velocities(problem.system.field))
            slope = rate(s, y_after)
            if problem.switches.traits.of_state.any():
                slides = self._slides(point, due, after.cells, y_after, slope)
                unlock = jnp.maximum(unlock, slides * jnp.int32(Unlock.SLIDING))
            memory = problem.forward.method.start(rate, s, y_after, slope)
            return point._replace(
                y=y_after, memory=memory, progress=progress, mode=after._replace(unlock=unlock)
            )

        return when(found | on_time, cross, point)

    def _slides(
        self, point: Point, due: jax.Array, moved: jax.Array, y: jax.Array, slope: jax.Array
    ) -> jax.Array:
        """Whether the new branch drives the state straight back, by more than rounding."""
        problem, mode, at = self.problem, _mode(point), (point.s, point.y)

        def rates(cells: jax.Array, slope: jax.Array) -> jax.Array:
            dots = jnp.ones_like(point.s), slope
            return jax.jvp(lambda s, y: self._margins(s, y, cells), at, dots)[1]

        old = self.window.within(mode._replace(unlock=None)).rate(velocities(problem.system.field))(
            *at
        )
        noise = 256 * problem.settings.eps * jnp.abs(rates(mode.cells, old))
        returning = due & (rates(moved, slope)[::-1] < -jnp.nan_to_num(noise, posinf=0))
        returns = jnp.any(returning & problem.switches.traits.jumps_with_state[None])
        if problem.constraints is not None:
            # An algebraic entry may have jumped clear of the threshold.
            gaps = jnp.abs(self._margins(point.s, y, moved)[::-1])
            drift = jnp.abs(rates(moved, problem.norm.allowed(jnp.abs(y)))[::-1])
            returns &= jnp.any(returning & (gaps <= 100 * drift))
        return returns & jnp.any(problem.norm.state(jnp.abs(slope - old)) > self._negligible(point))

    def _negligible(self, point: Point) -> jax.Array:
        """A jump in the field that would not move the state by its tolerance in the whole solve."""
        allowed = self.problem.norm.state(self.problem.norm.allowed(jnp.abs(point.y)))
        return allowed / self.clock.span.astype(allowed.dtype)

    def weigh(self, step: Taken, crossing: Crossing | None, so_far: Conditioning) -> Conditioning:
        problem, (start, tried, accepted, point, _) = self.problem, step
        traits, state = problem.switches.traits, problem.norm.state
        old, new = _mode(start), _mode(point)
        so_far = so_far.refusing(
            point.s,
            (jnp.asarray(new.unlock == Unlock.SLIDING), Status.SLIDING),
            (jnp.asarray(new.unlock == Unlock.EXHAUSTED), Status.TOO_MANY_SWITCHES),
        )
        if crossing is None:
            return so_far
        crossed = crossing.found & (new.since > start.s)
        # A switch rests on its threshold if it ends the step in a cell that has no width.
        resting = jnp.all(crossing.samples.values[-1].reshape(2, -1) == 0, axis=0)
        resting &= traits.jumps_with_state
        entry = jnp.argmax((crossing.due & ~traits.is_kink[None]).ravel())

        def g(s: jax.Array, y: jax.Array) -> jax.Array:
            return read(self._margins(s, y, old.cells).ravel(), entry)

        def slope(cells: jax.Array) -> jax.Array:
            locked = self.window.within(old._replace(cells=cells, unlock=None))
            field, y = problem.system.field.primal, state(point.y)
            if field.constraints is not None:
                y = field.consistent(locked.time(point.s), y, cells)[0]
            return problem.of_differential(locked.rate(field)(point.s, y))

        def note(so_far: Conditioning) -> Conditioning:
            # An argument that a kink has flattened stays there, whatever the state.
            y = state(point.y)
            push = vary(jnp.asarray(uneven(len(y)), y.dtype), varying_axes(y))
            rates = jax.jvp(lambda y: self._margins(point.s, y, old.cells), (y,), (push,))[1]
            beyond = select(crossed, new.cells, old.cells + (resting & (rates[0] != 0)))
            before, after = jax.lax.map(slope, jnp.stack([old.cells, beyond]))
            h = (tried.end - start.s).astype(before.dtype)
            mean = jnp.abs(state(tried.trial.y - start.y)) / h
            size = jnp.maximum(jnp.maximum(jnp.abs(before), jnp.abs(after)), mean)
            change = jnp.abs(after - before)
            change = jnp.where(change > self._negligible(point), change, 0)
            jump = jnp.max(change / jnp.maximum(size, jnp.finfo(size.dtype).tiny))
            jumps = jump > problem.settings.eps**0.5
            error, rounding = self.relative_error(g, step, point.s, so_far)
            # A margin that leaps over zero has no speed to divide by, whatever its slope.
            times = jnp.stack([start.s, crossing.before, crossing.after])
            first, near, far = jax.vmap(lambda s: g(s, tried.state_at(problem, start.s, s)))(times)
            leaps = jnp.abs(near - far) > 100 * rounding + 0.1 * jnp.abs(first)
            error = select(leaps & (near > 100 * rounding), jnp.inf, error)
            error = select(crossed & jumps, error * jump.astype(error.dtype), 0)
            return so_far.noting(point.s, error).refusing(
                start.s, (~crossed & jumps, Status.SLIDING)
            )

        return when(crossed | (accepted & jnp.any(resting)), note, so_far)

    @staticmethod
    def functions(system: System) -> PyTree:
        return system.field

    @staticmethod
    def saltation(functions: PyTree, inputs: PyTree, at: PyTree) -> jax.Array:
        """The change that one flip makes in the state."""
        (y, offsets), (t, flip) = inputs, at
        return boundary_term(functions, t, y, flip, 1, offsets)


def _unlock_if(flag: jax.Array, reason: Unlock, otherwise: jax.Array) -> jax.Array:
    return select(flag, jnp.int32(reason), otherwise)
