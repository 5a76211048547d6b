"""The mode of a field that has switches: their cells, and how long those will last.

A margin that is affine in time says beforehand when it will reach zero, in either direction.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from adjoint._tracing.loops import select
from adjoint._trees import PyTree

from .._methods import control
from .._problem.clock import Mode, Unlock, Window, never
from .._problem.problem import Problem
from .._switches.boundary import Flip, boundary_term, over_flips
from .._switches.field import Moving
from .._switches.locked import Locking, Reading


def reading_at(
    problem: Problem, s: jax.Array, y: jax.Array, locking: Locking, moving: Moving = "none"
) -> Reading:
    return problem.system.field.primal.read(problem.clock.unbounded(s), y, locking, moving)


def _waits(problem: Problem, s: jax.Array, y: jax.Array, cells: jax.Array, way: int) -> jax.Array:
    """How long until each predicted margin is zero, going that `way` in `s`."""
    margins, rates = jax.jvp(
        lambda s: reading_at(problem, s, y, Locking(cells)).margins, (s,), (jnp.full_like(s, way),)
    )
    waits = margins / -rates
    closing = problem.switches.traits.predicted[None] & (rates < 0) & ~jnp.isnan(waits)
    return jnp.where(closing, waits, jnp.inf)


def next_crossing(
    problem: Problem, s: jax.Array, y: jax.Array, cells: jax.Array, way: int
) -> jax.Array:
    """A second estimate removes the rounding of the first, so `t < a` is met at `a` itself."""
    if not problem.switches.traits.predicted.any():
        return jnp.full_like(s, way * jnp.inf)
    guess = s + way * jnp.min(_waits(problem, s, y, cells, way))
    exists = jnp.isfinite(guess)
    again = jnp.min(_waits(problem, select(exists, guess, s), y, cells, way))
    return select(exists & jnp.isfinite(again), guess + way * again, guess)


def predicted_due(
    problem: Problem, s: jax.Array, y: jax.Array, cells: jax.Array, way: int
) -> jax.Array:
    """The nearest predicted margin, and those within rounding of it."""
    waits = _waits(problem, s, y, cells, way)
    soonest = jnp.maximum(jnp.min(waits), 0)
    return jnp.isfinite(waits) & (waits <= soonest + problem.clock.rounding(s))


def moved_cells(
    problem: Problem, t: jax.Array, y: jax.Array, cells: jax.Array, due: Callable[..., jax.Array]
) -> jax.Array:
    """With the margins that are `due(margins)` crossed, and the switches that depend on those
    placed anew. `t` and `y` lie just beyond the crossing, where no tie is left to break."""
    field = problem.system.field.primal
    reading = field.read(t, y, Locking(cells))
    (lower, upper), beside = due(reading.margins), reading.neighbours
    moved = jnp.where(lower, beside[0], jnp.where(upper, beside[1], cells))
    if not problem.switches.are_nested:
        return moved
    return field.read(t, y, Locking(moved, reading.arguments), "nested").cells


def mode_from(
    problem: Problem, s: jax.Array, y: jax.Array, cells: jax.Array, unlock: jax.Array
) -> Mode:
    until = jnp.maximum(next_crossing(problem, s, y, cells, 1), s + control.shortest_step(s))
    # What lies beyond the end, such as the far side of a table, may not be defined.
    end = problem.clock.end
    until = select(until >= end - problem.clock.rounding(end), jnp.maximum(until, end), until)
    until = select(unlock == Unlock.EXHAUSTED, never(s), jnp.minimum(until, never(s)))
    return Mode(cells, s, until, unlock)


def first_mode(problem: Problem, window: Window, y0: jax.Array) -> Mode | None:
    if not problem.switches.size:
        return None
    cells = problem.system.field.primal.place(window.time(problem.clock.start), y0)
    return mode_from(problem, problem.clock.start, y0, cells, jnp.int32(Unlock.NONE))


def mode_after_update(
    problem: Problem, s: jax.Array, mode: Mode | None, before: jax.Array, after: jax.Array
) -> Mode | None:
    """A switch whose argument the update left alone stays locked, even on its threshold. If it is
    about to be crossed, that crossing has a boundary term of its own."""
    if mode is None:
        return None
    locking = Locking(mode.cells, reading_at(problem, s, before, Locking(mode.cells)).arguments)
    cells = reading_at(problem, s, after, locking, "state").cells
    return mode_from(problem, s, after, cells, mode.unlock)


def mode_before(
    problem: Problem, s: jax.Array, y: jax.Array, cells: jax.Array, *first: PyTree
) -> tuple[Mode, jax.Array]:
    """Predicted backward: the mode just before `s`, and `y` as it was before any crossing there.
    `first` is the time and the cells that the piece begins with."""
    floor, first_cells = first
    here = next_crossing(problem, s, y, cells, -1) >= s - problem.clock.rounding(s)
    due = here & predicted_due(problem, s, y, cells, -1)
    t = problem.clock.unbounded(s - problem.clock.rounding(s))
    before = select(s > floor, moved_cells(problem, t, y, cells, lambda _: due), first_cells)
    since = jnp.minimum(next_crossing(problem, s, y, before, -1), s)
    since = select(since <= floor + problem.clock.rounding(floor), jnp.minimum(since, floor), since)
    return Mode(before, since, s), y - tangent_jump(problem, s, y, before, cells)


def fold_flips(problem: Problem, s: jax.Array, y: jax.Array, *rest: PyTree) -> PyTree:
    """`over_flips`, given the cells before and after `s`, the function, and its first total."""
    (before, after, add, total), nudge = rest, problem.clock.rounding(s) / 2
    times = problem.clock.unbounded(s - nudge), problem.clock.unbounded(s + nudge)
    whole = Flip(before, after, before, after, jnp.int32(0), *times)
    return over_flips(problem.system.field.primal, y, whole, add, total)


def tangent_jump(
    problem: Problem, s: jax.Array, y: jax.Array, before: jax.Array, after: jax.Array
) -> jax.Array:
    """The state goes on unbroken across a switch, but its tangents jump."""
    field, t = problem.system.field, problem.clock.unbounded(s)
    if not problem.norm.has_tangents:
        return jnp.zeros_like(y)

    def add(total: jax.Array, flip: Flip, active: jax.Array) -> jax.Array:
        return total + select(active, boundary_term(field, t, y, flip, 0), 0)

    return fold_flips(problem, s, y, before, after, add, jnp.zeros_like(y))
