"""The forward pass: smooth pieces, with a jump or an event between each and the next."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from adjoint._tracing.barrier import barrier
from adjoint._tracing.loops import batched_together, blank_rows, loop, read, select, write_if

from .._algebra.constraints import velocities
from .._crossings.conditioning import Conditioning
from .._crossings.consistency import consistent
from .._crossings.modes import first_mode
from .._crossings.step import take_step
from .._crossings.surfaces import Position, Taken
from .._lax.progress import show_progress
from .._methods import control
from .._methods.stepping import Point, Progress, first_point, may_step
from .._problem.checks import input_status
from .._problem.clock import Mode, as_given, cells_of, endless
from .._problem.problem import Adjustment, Problem, Save
from .._problem.status import Status
from .breakpoints import Breakpoints, cross_breakpoint, due_breakpoint, first_position
from .tape import Anchors, StepBuffer, Tape


class Values(NamedTuple):
    """The results that have a derivative."""

    ys: jax.Array
    event_times: jax.Array | None
    event_states: jax.Array | None
    """The state after each event. Tangent problems read the tangents of event times from it."""
    final: jax.Array | None = None
    """The last state, if `ys` holds observations."""

    @property
    def states(self) -> jax.Array:
        """Those that were kept, of which the last is the final one."""
        return self.ys if self.final is None else self.final[..., None, :]

    def with_final(self, more: jax.Array | None) -> "Values":
        """For cotangents: with `more` added to that of the final state."""
        if more is None:
            return self
        if self.final is None:
            return self._replace(ys=self.ys.at[..., -1, :].add(more))
        return self._replace(final=self.final + more)


class Record(NamedTuple):
    """What the backward pass starts from."""

    tape: Tape | None
    breakpoints: Breakpoints
    point: Point
    """Where the pass ended. A failure's status is still its symptom, and not its cause."""
    piece: jax.Array
    filled: jax.Array
    """How many save times were passed before any stop. The others hold the final state."""
    event_indices: jax.Array | None
    cells: jax.Array | None
    """Those of the switches, at each save."""
    conditioning: Conditioning | None
    dense: StepBuffer | None
    pending: jax.Array | None
    """The events with an update that a stop came before."""
    adjustment: Adjustment = Adjustment()
    """Of the tolerances that it was solved with."""


class _Saves(NamedTuple):
    ys: jax.Array
    cells: jax.Array | None
    filled: jax.Array


class _Carry(NamedTuple):
    point: Point
    position: Position
    saves: _Saves
    steps: StepBuffer | None
    anchors: Anchors | None


def integrate(problem: Problem, y0: jax.Array, keep: bool, weighs: bool) -> tuple[Values, Record]:
    """One pass for one sample. `keep` asks for the tape that a gradient needs, and `weighs` for
    the conditioning of the crossings."""
    problem = problem.for_pass(keep)
    carry = _begin(problem, y0, keep, weighs)
    breakpoints = Breakpoints.begin(problem, carry.point, carry.position)

    def unfinished(state: tuple[_Carry, Breakpoints]) -> jax.Array:
        point, position = state[0].point, state[0].position
        due = due_breakpoint(problem.clock, point, position) & (point.progress.status == 0)
        return due | can_step(problem, point, position)

    def run_piece(
        state: tuple[_Carry, Breakpoints], active: jax.Array
    ) -> tuple[_Carry, Breakpoints]:
        carry, breakpoints = _smooth_piece(problem, state[0]), state[1]
        point, position, entry, due = cross_breakpoint(problem, carry.point, carry.position)
        return carry._replace(point=point, position=position), breakpoints.adding(due, entry)

    if problem.has_breakpoints:
        carry, breakpoints = loop(unfinished, run_piece, (carry, breakpoints))
    else:
        carry = _smooth_piece(problem, carry)

    return _results(problem, carry, breakpoints, keep)


def starting_point(problem: Problem, y0: jax.Array, weighs: bool) -> tuple[Point, Position]:
    rules, s, piece = problem.forward, problem.clock.start, problem.start.first_piece()
    window, given = problem.clock.window(piece), y0
    y0, mode, status, _ = consistent(problem, window, s, y0, first_mode(problem, window, y0))
    rate = window.within(mode).rate(velocities(problem.system.field))
    slope, h = rate(s, y0), problem.start.first_step
    if h is None:
        allowed = problem.norm.allowed(jnp.abs(y0))
        h = control.first_step(y0, slope, allowed, problem.clock.span, rules.method.order())
        h = problem.agreed(h, jax.lax.pmin)
    progress = Progress.fresh(problem, problem.agreed(input_status(problem, given, slope)))
    point = first_point(problem, rate, s, y0, h, progress.failing_with(status), mode, slope)
    return point, first_position(problem, point, slope, weighs)


def _begin(problem: Problem, y0: jax.Array, keep: bool, weighs: bool) -> _Carry:
    point, position = starting_point(problem, y0, weighs)
    settings, rules, s, mode = problem.settings, problem.forward, point.s, point.mode
    capacity = max(settings.dense, settings.anchors * keep)
    saved = jax.eval_shape(lambda: _saved(problem, jnp.int32(0), y0, mode, True))
    ys, cells = blank_rows(len(problem.clock.saves), (saved, cells_of(mode)))
    if problem.system.observe is None and not settings.anchors:
        # XLA would make the constant rows of all the pulses of a circuit before it ran the first.
        ys = jnp.broadcast_to(y0, ys.shape)
    saves = _Saves(ys, cells, jnp.int32(0))
    steps = StepBuffer.blank(capacity, point, rules.method.curve_like(s, y0)) if capacity else None
    anchors = Anchors.blank(settings.anchors, point) if keep and settings.replays else None
    point, *kept = batched_together((point, saves, steps, anchors))
    return _Carry(point, position, *kept)


def _saved(
    problem: Problem, index: jax.Array, y: jax.Array, mode: Mode | None, reached: jax.Array | bool
) -> jax.Array:
    if problem.system.observe is None:
        return y
    t, save = read(problem.start.ts, index), Save(index, cells_of(mode), reached)
    may_be_endless = reached is not True and any(problem.system.stops)
    return problem.system.observe(as_given(t) if may_be_endless else t, y, save)


def can_step(problem: Problem, point: Point, position: Position) -> jax.Array:
    free = ~due_breakpoint(problem.clock, point, position) & ~position.stopped
    return free & may_step(problem.forward, point.progress) & (point.s < problem.clock.end)


def _smooth_piece(problem: Problem, carry: _Carry) -> _Carry:
    """Step until the end, a jump, an event or a failure."""
    window = problem.clock.window(carry.position.piece)
    limit = jnp.minimum(problem.clock.end, problem.clock.next_jump(carry.position.piece))

    def advance(carry: _Carry, active: jax.Array) -> _Carry:
        taken = take_step(problem, window, carry.point, limit, active, carry.position)
        start, point = taken.start, taken.point
        if problem.settings.progress:
            shares = ((x.s - problem.clock.start) / problem.clock.span for x in (start, point))
            show_progress("Forward", *(select(active, x, 1) for x in shares))
        if problem.settings.dense:
            full = point.progress.steps > problem.settings.dense
            point = point._replace(progress=point.progress.failing((full, Status.DENSE_FULL)))
        saves, steps = _save_within(problem, carry.saves, taken), carry.steps
        anchors = carry.anchors and carry.anchors.add(start)
        return _Carry(point, taken.position, saves, steps and steps.add(taken), anchors)

    return loop(lambda carry: can_step(problem, *carry[:2]), advance, carry)


def _save_within(problem: Problem, saves: _Saves, taken: Taken) -> _Saves:
    """Fill the saves before the step's end. One on its end waits, in case the state jumps there."""
    start, tried, end, clock = taken.start, taken.tried, taken.point.s, problem.clock

    def due(saves: _Saves) -> jax.Array:
        return (saves.filled < len(clock.saves)) & (read(clock.saves, saves.filled) < end)

    def save(saves: _Saves, active: jax.Array) -> _Saves:
        y = tried.state_at(problem, start.s, read(clock.saves, saves.filled))
        row = _saved(problem, saves.filled, y, start.mode, True), cells_of(start.mode)
        return _Saves(*write_if(active, saves[:2], saves.filled, row), saves.filled + active)

    return loop(due, save, saves)


def _results(
    problem: Problem, carry: _Carry, breakpoints: Breakpoints, keep: bool
) -> tuple[Values, Record]:
    point, position, ts, clock = carry.point, carry.position, problem.start.ts, problem.clock
    progress = point.progress.failing(((point.s < clock.end) & ~position.stopped, Status.MAX_STEPS))
    if any(problem.system.stops):
        is_endless = (jnp.abs(ts[-1]) == endless(ts)) & ~position.stopped
        progress = progress.failing((is_endless, Status.NO_EVENT))
    progress = barrier(progress)
    ok = progress.status == 0

    index = jnp.arange(len(ts), dtype=jnp.int32)
    last = jax.tree.map(lambda x: x[None], (point.y, cells_of(point.mode)))
    final = None
    if problem.system.observe is not None:
        rest = jax.lax.map(
            lambda k: _saved(problem, k, point.y, point.mode, ~position.stopped), index
        )
        last, final = (rest, last[1]), select(ok, point.y, jnp.nan)
    ys, cells = select((index < carry.saves.filled)[:, None], carry.saves[:2], last)
    event_times = event_states = event_indices = pending = None
    if problem.has_events:
        events = breakpoints.events()
        happened = jnp.arange(problem.settings.max_events) < position.fired
        event_times = select(happened, clock.whole.time(events.s), jnp.nan)
        event_indices = select(happened, events.which, -1)
        if len(set(problem.system.stops)) == 2:
            pending = position.signs.pending & ~jnp.array(problem.system.stops)
        event_states = events.y_after if problem.norm.has_tangents else None
    ys, event_times = barrier(jax.tree.map(lambda x: select(ok, x, jnp.nan), (ys, event_times)))

    filled = select(position.stopped, carry.saves.filled, len(ts))
    point = point._replace(memory=None, progress=progress)
    dense = None
    if carry.steps and problem.settings.dense:
        rows = carry.steps.rows._replace(mode=None)
        # A gradient's tape may be longer, and the result's shape must not depend on that.
        dense = carry.steps._replace(
            rows=jax.tree.map(lambda x: x[: problem.settings.dense + 1], rows)
        )
    taped = keep and problem.settings.anchors
    tape = Tape(carry.steps, carry.anchors) if carry.steps and taped else None
    ends = (
        point,
        position.piece,
        filled,
        event_indices,
        cells,
        position.conditioning,
        dense,
        pending,
    )
    return Values(ys, event_times, event_states, final), Record(tape, breakpoints, *ends)
