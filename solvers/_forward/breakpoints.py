"""Crossing a jump or an event forward, and the log from which it is crossed backward."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from adjoint._tracing.loops import blank_rows, read, select, write, write_if

from .._algebra.constraints import velocities
from .._crossings.conditioning import Conditioning
from .._crossings.consistency import consistent
from .._crossings.events import first_signs, signs_after_update
from .._crossings.modes import mode_after_update
from .._crossings.surfaces import Position
from .._lax.reductions import all_finite
from .._methods.stepping import Point
from .._problem.clock import Clock, Mode, cells_of
from .._problem.problem import Instant, Problem
from .._problem.status import Status


class Breakpoint(NamedTuple):
    """A discontinuity, or the start. The smooth piece after it begins from `s`, `y_after`, `h`."""

    s: jax.Array
    h: jax.Array
    y: jax.Array
    y_after: jax.Array
    piece: jax.Array
    """The piece between jumps that it was reached in."""
    fired: jax.Array
    """How many events came before it."""
    is_event: jax.Array
    which: jax.Array
    before: tuple[jax.Array, jax.Array] | None
    mode: Mode | None
    mode_after: Mode | None

    @classmethod
    def at(cls, point: Point, position: Position, is_event: jax.Array) -> "Breakpoint":
        """With no update."""
        where = point.s, point.h, point.y, point.y, position.piece, position.fired
        return cls(*where, is_event, jnp.int32(0), position.before, point.mode, point.mode)

    def stops(self, problem: Problem) -> jax.Array:
        stops = problem.system.stops
        return self.is_event & read(jnp.array(stops), self.which) if stops else jnp.bool_(False)

    @property
    def cells(self) -> tuple[jax.Array | None, jax.Array | None]:
        return cells_of(self.mode), cells_of(self.mode_after)


class Breakpoints(NamedTuple):
    rows: Breakpoint
    total: jax.Array
    event_rows: jax.Array | None
    """The row of each event, and that of the start for those that have not happened."""

    @classmethod
    def begin(cls, problem: Problem, point: Point, position: Position) -> "Breakpoints":
        start = Breakpoint.at(point, position, jnp.bool_(False))
        times, most = problem.system.jump_times, problem.settings.max_events
        capacity = 1 + (0 if times is None else len(times)) + most
        event_rows = jnp.zeros(most, jnp.int32) if problem.has_events else None
        return cls(write(blank_rows(capacity, start), 0, start), jnp.int32(1), event_rows)

    def adding(self, due: jax.Array, entry: Breakpoint) -> "Breakpoints":
        rows = write_if(due, self.rows, self.total, entry)
        event_rows = self.event_rows
        if event_rows is not None:
            event_rows = write_if(due & entry.is_event, event_rows, entry.fired, self.total)
        return Breakpoints(rows, self.total + due, event_rows)

    def events(self) -> Breakpoint:
        return jax.tree.map(lambda x: x[self.event_rows], self.rows)


def jump_instant(clock: Clock, entry: Breakpoint) -> Instant:
    before, after = (clock.window(piece).time(entry.s) for piece in (entry.piece, entry.piece + 1))
    return Instant(entry.which, before, entry.y, after, *entry.cells)


def event_instant(clock: Clock, entry: Breakpoint) -> Instant:
    assert entry.before is not None
    time, (s, y) = clock.window(entry.piece).time, entry.before
    return Instant(entry.which, time(s), y, time(entry.s), *entry.cells)


def _conditions_and_slopes(
    problem: Problem, s: jax.Array, y: jax.Array, slope: jax.Array
) -> tuple[jax.Array, jax.Array]:
    conditions, whole = problem.system.conditions, problem.clock.whole
    assert conditions is not None
    return jax.jvp(conditions, (whole.time(s), y), (whole.sign, slope))


def first_position(problem: Problem, point: Point, slope: jax.Array, weighs: bool) -> Position:
    conditioning, clock = Conditioning.begin(problem, point) if weighs else None, problem.clock
    piece = problem.start.first_piece()
    position = Position(piece, jnp.int32(0), jnp.bool_(False), None, None, conditioning)
    if not problem.has_events:
        return position
    values, slopes = _conditions_and_slopes(problem, point.s, point.y, slope)
    signs = first_signs(values, slopes, clock.whole.time(point.s), clock.span)
    if problem.start.pending is not None:
        signs = signs._replace(pending=problem.start.pending & (signs.side == 0))
    return position._replace(signs=signs, before=(point.s, point.y))


def _event_due(position: Position) -> jax.Array:
    return jnp.bool_(False) if position.signs is None else jnp.any(position.signs.pending)


def due_breakpoint(clock: Clock, point: Point, position: Position) -> jax.Array:
    if clock.jumps is None:
        return _event_due(position) & ~position.stopped
    return (_event_due(position) | (clock.next_jump(position.piece) <= point.s)) & ~position.stopped


def cross_breakpoint(
    problem: Problem, point: Point, position: Position
) -> tuple[Point, Position, Breakpoint, jax.Array]:
    """Cross one discontinuity, and say whether one was due. Events come before jumps, each in the
    order given."""
    is_event, clock = _event_due(position), problem.clock
    due = due_breakpoint(clock, point, position) & (point.progress.status == 0)
    over = due & is_event & (position.fired >= problem.settings.max_events)
    due &= ~over
    entry = _updated(problem, point, position, is_event)
    after = position._replace(piece=position.piece + ~is_event, fired=position.fired + is_event)
    progress = point.progress.failing(
        (over, Status.MAX_EVENTS), (due & ~all_finite(entry.y_after), Status.UPDATE_NOT_FINITE)
    )
    window, jumped = clock.window(after.piece), entry.y_after
    if problem.constraints is not None:
        goes_on = due & ~entry.stops(problem)
        y, mode, status, far = consistent(problem, window, point.s, jumped, entry.mode_after)
        entry = select(goes_on, entry._replace(y_after=y, mode_after=mode), entry)
        progress, jumped = progress.failing_with(goes_on * status), select(goes_on, far, jumped)

    y, rate = entry.y_after, window.within(entry.mode_after).rate(velocities(problem.system.field))
    slope = rate(point.s, y)
    if position.signs is not None:
        values, slopes = jax.vmap(lambda y: _conditions_and_slopes(problem, point.s, y, slope))(
            jnp.stack([point.y, jumped])
        )
        fresh = first_signs(values[1], slopes[1], clock.whole.time(point.s), clock.span)
        fired = is_event & (jnp.arange(len(fresh.side)) == entry.which)
        signs = signs_after_update(position.signs, fresh, values, slopes[1], fired)
        if problem.constraints is not None:
            left_at, _ = _conditions_and_slopes(problem, point.s, y, slope)
            signs = signs._replace(offset=jnp.where(signs.side == 0, left_at, signs.offset))
        after = after._replace(stopped=entry.stops(problem), signs=signs, before=(point.s, y))

    memory = problem.forward.method.start(rate, point.s, y, slope)
    point = select(due, point._replace(y=y, memory=memory, mode=entry.mode_after), point)._replace(
        progress=progress
    )
    return point, select(due, after, position), entry, due


def _updated(problem: Problem, point: Point, position: Position, is_event: jax.Array) -> Breakpoint:
    def updated(entry: Breakpoint) -> Breakpoint:
        system, clock, jump, event = problem.system, problem.clock, entry, entry
        if system.jump is not None:
            jump = entry._replace(which=read(clock.order, position.piece))
            t = read(system.jump_times, jump.which)
            jump = jump._replace(y_after=system.jump(t, point.y, jump_instant(clock, jump)))
        if position.signs is not None and system.react is not None:
            event = entry._replace(which=jnp.argmax(position.signs.pending).astype(jnp.int32))
            t = clock.whole.time(point.s)
            event = event._replace(y_after=system.react(t, point.y, event_instant(clock, event)))
        return select(is_event, event, jump)

    first = updated(Breakpoint.at(point, position, is_event))
    if point.mode is None:
        return first
    mode = mode_after_update(problem, point.s, point.mode, point.y, first.y_after)
    if problem.constraints is not None and problem.norm.has_tangents:
        window = problem.clock.window(position.piece + ~is_event)
        mode = consistent(problem, window, point.s, first.y_after, mode).mode
    entry = first._replace(mode_after=mode)
    # The update of a tangent reads the field after it, whose mode is only now known.
    return updated(entry) if problem.norm.has_tangents else entry
