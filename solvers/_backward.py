"""The backward pass: refill the tape, walk a stretch back, undo a discontinuity, and repeat."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp

from adjoint._lanes import loop, read

from ._breaks import Break
from ._checks import all_finite, control_checks
from ._clock import clock_of
from ._continuous import Continuous
from ._discrete import Discrete
from ._forward import Record, Summary, Values
from ._problem import Problem
from ._reverse import Cursor, Stretch, Task, absorb_saves
from ._saltation import BreakSums, undo_event, undo_jump
from ._status import Report, Status, code
from ._stepping import Tally
from ._tape import Anchor, Tape, replay

Walker = Continuous | Discrete


class Account(NamedTuple):
    """How the backward pass of one sample went."""

    report: Report
    """Its status is that of the backward pass alone."""
    status: jax.Array
    steps: jax.Array
    rejected: jax.Array
    evaluations: jax.Array
    replayed: jax.Array
    drift: jax.Array


class _Own(NamedTuple):
    """The cotangents that each sample of a batch has for itself."""

    y0: jax.Array
    ts: jax.Array | None
    jump_times: jax.Array | None
    field: Any


class _Carry(NamedTuple):
    cursor: Cursor
    tape: Tape | None
    entry: jax.Array
    """The row of the discontinuity, or the start, that this smooth piece begins with."""
    piece: jax.Array
    events: jax.Array
    sums: BreakSums
    replayed: jax.Array


def backpropagate(
    problem: Problem, trained: Any, ys: jax.Array, summary: Summary, record: Record, bars: Values
) -> tuple[jax.Array, Problem, Account]:
    """The cotangents of the first state and of the problem, or NaN where they cannot be had."""

    def one(problem: Problem, *sample: Any) -> Any:
        return _one_sample(problem, trained, *sample)

    own, spoiled, account, shared = problem.per_sample(
        one, ys, summary, record, bars, out_axes=(0, 0, 0, None)
    )
    own = jax.tree.map(lambda x: _spoil(spoiled, x), own)
    field, jump_times = own.field, own.jump_times
    if problem.plan.batch:
        field, jump_times = jax.tree.map(lambda x: x.sum(0), (field, jump_times))
    field_part, sums = jax.tree.map(lambda x: _spoil(jnp.any(spoiled), x), shared)

    system = jax.tree.map(lambda _: None, problem.system)
    system = eqx.tree_at(
        lambda s: (s.field, s.jump_times, s.jump, s.conditions, s.react),
        system,
        (eqx.combine(field, field_part), jump_times, sums.jump, sums.conditions, sums.react),
        is_leaf=lambda x: x is None,
    )
    system = jax.tree.map(
        lambda x, bar: None if bar is None else bar.astype(x.dtype), problem.system, system
    )
    blank = jax.tree.map(lambda _: None, problem)
    start = blank.start._replace(ts=own.ts)
    return own.y0, Problem(system, start, blank.forward, blank.backward, problem.plan), account


def _spoil(spoiled: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.where(spoiled.reshape(spoiled.shape + (1,) * (x.ndim - spoiled.ndim)), jnp.nan, x)


def _one_sample(
    problem: Problem, trained: Any, ys: jax.Array, summary: Summary, record: Record, bars: Values
) -> Any:
    clock = clock_of(problem)
    unit = jnp.max(jnp.stack([jnp.max(jnp.abs(x)).astype(ys.dtype) for x in jax.tree.leaves(bars)]))
    finite = all_finite(bars)
    idle = finite & (unit == 0)
    task = Task(problem, clock, trained.system, ys, bars.ys, jnp.where(idle, 1, unit))
    walker = (Discrete if problem.plan.gradient == "discrete" else Continuous)(task)

    # A sample with nothing to pull back takes no step, and adds zero even if it failed.
    solved = summary.tally.status == 0
    tally = Tally.fresh(jnp.where(solved & ~idle, 0, -1)).failing(
        *control_checks(problem.backward, problem.plan.eps),
        (~finite, Status.COTANGENT_NOT_FINITE),
    )
    carry = _walk_all(task, walker, record, bars, _begin(task, walker, summary, record, tally))
    cursor = carry.cursor

    field, shared_field = walker.gradients(cursor.sums)
    y0 = record.breaks.rows.y[0]
    ts_bar = _times_bar(task, summary, carry, y0) if trained.start.ts else None
    own = _Own(cursor.costate, ts_bar, carry.sums.jump_times, field)
    shared = shared_field, carry.sums._replace(jump_times=None)
    tally = cursor.tally.failing(
        (cursor.s > clock.start, Status.MAX_STEPS),
        (~all_finite((own, shared)), Status.DERIVATIVE_NOT_FINITE),
    )
    if not problem.plan.anchors:
        escaped = (tally.status > 0) & (jnp.max(jnp.abs(cursor.y)) > 1e3 * jnp.max(jnp.abs(ys)))
        tally = tally._replace(status=jnp.where(escaped, code(Status.DRIFT), tally.status))
    own = jax.tree.map(lambda x: jnp.where(idle, 0, x), own)
    spoiled = ~idle & (tally.status != 0)
    if summary.event_indices is not None:
        spoiled |= jnp.any((summary.event_indices < 0) & (bars.event_times != 0))

    status = jnp.maximum(tally.status, 0)
    account = Account(
        summary.report._replace(status=status, steps=tally.attempts, t=clock.whole.time(cursor.s)),
        jnp.where(solved, status, summary.tally.status),
        tally.steps,
        tally.rejected,
        walker.cost * tally.attempts + problem.forward.method.cost() * carry.replayed,
        carry.replayed,
        cursor.drift,
    )
    return own, spoiled, account, shared


def _begin(task: Task, walker: Walker, summary: Summary, record: Record, tally: Tally) -> _Carry:
    # The saves that a stopping event cut off all hold the final state.
    cut_off = jnp.arange(len(task.ys)) >= summary.filled
    costate = jnp.sum(jnp.where(cut_off[:, None], task.ys_bar, 0), axis=0)
    index = jnp.int32(0) if record.tape is None else record.tape.steps.total - 1
    sums, zero = walker.begin(summary.step, costate), jnp.zeros_like(task.unit)
    cursor = Cursor(record.s, task.ys[-1], costate, summary.filled, index, tally, zero, sums)
    return _Carry(
        absorb_saves(task, cursor),
        record.tape,
        record.breaks.total - 1,
        record.piece,
        jnp.sum(record.breaks.rows.is_event, dtype=jnp.int32),
        BreakSums.begin(task),
        jnp.int32(0),
    )


def _walk_all(task: Task, walker: Walker, record: Record, bars: Values, carry: _Carry) -> _Carry:
    def unfinished(carry: _Carry) -> jax.Array:
        tally, more = carry.cursor.tally, carry.cursor.s > task.clock.start
        return (tally.status == 0) & (more | (carry.entry > 0))

    def advance(carry: _Carry, active: jax.Array) -> _Carry:
        entry = read(record.breaks.rows, carry.entry)
        carry, stretch = _next_stretch(task, carry, entry, active)
        cursor = walker.walk(carry.cursor, stretch)
        cursor = cursor._replace(
            tally=cursor.tally.failing((cursor.s > stretch.floor, Status.MAX_STEPS))
        )
        arrived = active & (cursor.tally.status == 0) & (cursor.s <= entry.s)
        carry = carry._replace(cursor=walker.restore(cursor, entry.y_after, arrived))
        if task.problem.has_jumps or task.problem.has_events:
            carry = _undo_break(task, carry, entry, bars, arrived & (carry.entry > 0))
        return carry

    return loop(unfinished, advance, carry)


def _next_stretch(
    task: Task, carry: _Carry, entry: Break, active: jax.Array
) -> tuple[_Carry, Stretch]:
    """As much of the present smooth piece as the tape holds, after refilling it if it is spent."""
    problem, cursor, window = task.problem, carry.cursor, task.clock.window(carry.piece)
    if carry.tape is None:
        return carry, Stretch(window, entry.s, None)
    held = carry.tape.steps
    spent = (cursor.behind < held.oldest) | (held.start_of(held.oldest) >= cursor.s)
    needed = active & (cursor.s > entry.s) & spent
    rate, floor = window.rate(problem.system.field), Anchor(entry.s, entry.y_after, entry.h)
    tape, tally = replay(problem, rate, carry.tape, floor, cursor.s, task.clock.span, needed)
    cursor = cursor._replace(
        behind=jnp.where(needed, tape.steps.total - 1, cursor.behind),
        tally=cursor.tally._replace(status=jnp.where(needed, tally.status, cursor.tally.status)),
    )
    reach = jnp.clip(tape.steps.start_of(tape.steps.oldest), entry.s, cursor.s)
    carry = carry._replace(cursor=cursor, tape=tape, replayed=carry.replayed + tally.steps)
    return carry, Stretch(window, reach, tape.steps)


def _undo_break(task: Task, carry: _Carry, entry: Break, bars: Values, due: jax.Array) -> _Carry:
    costate, sums, events = carry.cursor.costate, carry.sums, carry.events
    if task.problem.has_jumps:
        costate, sums = undo_jump(task, entry, due & ~entry.is_event, costate, sums)
    if task.problem.has_events:
        is_due = due & entry.is_event
        events -= is_due
        time_bar, state_bar = read((bars.event_times, bars.event_states), events)
        state_bar = 0 if state_bar is None else state_bar
        costate, sums = undo_event(task, entry, is_due, costate, sums, time_bar, state_bar)
    return carry._replace(
        cursor=carry.cursor._replace(costate=costate, y=jnp.where(due, entry.y, carry.cursor.y)),
        entry=carry.entry - due,
        piece=jnp.where(due, entry.piece, carry.piece),
        events=events,
        sums=sums,
    )


def _times_bar(task: Task, summary: Summary, carry: _Carry, y0: jax.Array) -> jax.Array:
    """A later save sees a later state. A later start holds the whole solution back."""
    clock, field = task.clock, task.problem.system.field

    def power(s: jax.Array, piece: jax.Array, y: jax.Array, bar: jax.Array) -> jax.Array:
        product = jnp.sum(bar * field(clock.window(piece).time(s), y)).astype(s.dtype)
        return jnp.where(jnp.any(bar != 0), product, 0)

    filled = jnp.arange(len(clock.saves)) < summary.filled
    powers = jax.vmap(power)(
        jnp.append(clock.start, clock.saves),
        jnp.append(carry.piece, jax.vmap(clock.piece_at)(clock.saves)),
        jnp.concatenate([y0[None], task.ys]),
        jnp.concatenate([carry.cursor.costate[None], jnp.where(filled[:, None], task.ys_bar, 0)]),
    )
    return powers[1:] - jnp.pad(powers[:1], (0, len(clock.saves) - 1))
