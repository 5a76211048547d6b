"""The backward pass of a solve: refill the tape, step back over it, undo a jump or event, and
repeat."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from adjoint._tracing.barrier import barrier
from adjoint._tracing.loops import batched_together, loop, read, select
from adjoint._trees import PyTree, add_cotangents, cotangent_leaves, is_differentiable

from .._compiled import compiled
from .._forward.breakpoints import Breakpoint
from .._forward.integrate import Record, Values
from .._forward.tape import Anchor, Tape, replay
from .._lax.pullback import leading, zeros_for
from .._lax.reductions import all_finite, largest
from .._problem.clock import Window, cells_of
from .._problem.options import PerSample, is_per_sample, marked_leaves, unmarked
from .._problem.problem import Problem, System
from .._problem.status import Report, Status
from .influence import Influence
from .saltation import BreakpointSums
from .state import (
    AdjointProblem,
    AdjointState,
    Stretch,
    absorb_saves,
    save_cotangent,
    time_cotangent,
    undo_constraints,
)
from .stepper import Stepper
from .switching import Switched, field_gradients, step_back_across

BACKWARD_PASS = "backward pass"


class _Own(NamedTuple):
    """The cotangents that each sample of a batch has for itself."""

    y0: jax.Array
    ts: jax.Array | None
    system: System


class _Carry(NamedTuple):
    state: AdjointState
    tape: Tape | None
    entry: jax.Array
    """The row of the discontinuity, or the start, that this smooth piece begins with."""
    sums: BreakpointSums
    replayed: jax.Array
    switched: Switched | None


def backpropagate(
    problem: Problem, ys: jax.Array, record: Record, bars: Values, trained: PyTree
) -> tuple[jax.Array, Problem, Report]:
    """The cotangents of the first state and of the problem, or NaN where they cannot be had."""
    marked, flags = marked_leaves(problem.system), unmarked(trained.system)
    bars, rescaled = loss_scaling(problem, bars)

    def one(problem: Problem, ys: jax.Array, record: Record, bars: Values) -> PyTree:
        given = problem.adjusted(record.adjustment), flags, marked, ys, jax.tree.leaves(bars)
        adjoint = AdjointProblem.of(*given)._replace(cells=record.cells, end=record.point.s)
        return _one_sample(adjoint, flags, trained.start.ts, record, bars)

    # A single solve is compiled whole, by the caller.
    if problem.settings.batch:
        one = functools.partial(compiled, BACKWARD_PASS, one, summed=(False, False, False, True))
    own, spoiled, report, shared = _without_failed_data(problem, record).per_sample(
        one, ys, record, bars, out_axes=(0, 0, 0, None)
    )
    own, shared = rescaled((jax.tree.map(lambda x: _spoil(spoiled, x), own), shared))
    ts = own.ts if own.ts is None or own.ts.ndim == problem.start.ts.ndim else own.ts.sum(0)
    system, each = unmarked(problem.system), own.system
    if problem.settings.batch:
        of_marked, others = _by_mark(system, each, marked)
        each = add_cotangents(system, of_marked, jax.tree.map(lambda x: x.sum(0), others))
    shared = jax.tree.map(lambda x: _spoil(jnp.any(spoiled), x), shared)
    return own.y0, problem_cotangent(problem, add_cotangents(system, shared, each), ts), report


def problem_cotangent(problem: Problem, system_bar: PyTree, ts_bar: jax.Array | None) -> Problem:
    """From that of its system without the marks, and that of its times."""
    leaves, structure = jax.tree.flatten(problem.system)
    pairs = zip(leaves, cotangent_leaves(unmarked(problem.system), system_bar), strict=True)
    system = jax.tree.unflatten(
        structure, [b if b is None else b.astype(x.dtype) for x, b in pairs]
    )
    blank = jax.tree.map(lambda _: None, problem)
    return dataclasses.replace(blank, system=system, start=blank.start._replace(ts=ts_bar))


def loss_scaling(problem: Problem, bars: PyTree) -> tuple[PyTree, Callable[[PyTree], PyTree]]:
    """Cotangents of about 1 if they must pass through float16, where a small one would underflow.
    And the way back."""
    if not problem.system.field.primal.uses_float16:
        return bars, lambda tree: tree
    sizes = (jnp.max(jnp.abs(x), initial=0, where=jnp.isfinite(x)) for x in jax.tree.leaves(bars))
    _, exponent = jnp.frexp(problem.agreed(largest(size.astype(float) for size in sizes)))

    def times(tree: PyTree, power: jax.Array) -> PyTree:
        return jax.tree.map(lambda x: x * jnp.ldexp(jnp.ones((), x.real.dtype), power), tree)

    return times(bars, -exponent), lambda tree: times(tree, exponent)


def _without_failed_data(problem: Problem, record: Record) -> Problem:
    """A zero cotangent does not stop a NaN, so a failed sample borrows the data of another."""
    solved = record.point.progress.status == 0

    def lent(node: PyTree) -> PyTree:
        if not is_per_sample(node) or not is_differentiable(x := node.tree):
            return node
        return PerSample(jnp.where(leading(solved, x), x, x[jnp.argmax(solved)][None]))

    return dataclasses.replace(
        problem, system=jax.tree.map(lent, problem.system, is_leaf=is_per_sample)
    )


def _spoil(spoiled: jax.Array, x: jax.Array) -> jax.Array:
    return select(leading(spoiled, x), jnp.nan, x)


def _one_sample(
    adjoint: AdjointProblem, trained: PyTree, trains_times: bool, record: Record, bars: Values
) -> PyTree:
    problem, marked, ys = adjoint.problem, adjoint.own, adjoint.ys
    # A sample with nothing to pull back takes no step, and adds zero even if it failed.
    stepper, idle = problem.settings.backward_pass(adjoint), adjoint.weight == 0
    carry = _all_pieces(stepper, record, bars, _begin(stepper, record, bars, idle, trains_times))
    state = carry.state

    field, shared_field = field_gradients(stepper, state, carry.switched, trained.field)
    ts_bar = _times_bar(adjoint, record, carry) if trains_times else None
    sums = carry.sums.finished(adjoint, record.breakpoints.rows)
    observe_bar = state.observed and state.observed[0]
    blank = jax.tree.map(lambda _: None, problem.system)
    own_bar = dataclasses.replace(blank, field=field, jump_times=sums.jump_times)
    parts = {"field": shared_field, "jump": sums.jump, "observe": observe_bar}
    parts |= {"conditions": sums.conditions, "react": sums.react}
    of_marked, shared = _by_mark(problem.system, dataclasses.replace(blank, **parts), marked)
    own = _Own(state.costate, ts_bar, add_cotangents(problem.system, own_bar, of_marked))
    state = state.failing(~(all_finite(own) & all_finite(shared)), Status.DERIVATIVE_NOT_FINITE)
    if state.influence is not None and problem.forward.fixed_step is None:
        times = 0 if bars.event_times is None else jnp.sum(jnp.abs(bars.event_times))
        checks = state.influence.checks(problem, (times * problem.clock.span).astype(ys.dtype))
        state = state._replace(progress=state.progress.failing(*checks))
    progress = barrier(state.progress._replace(status=stepper.source.cause_of_failure(state)))
    own = jax.tree.map(lambda x: select(idle, 0, x), own)
    spoiled = ~idle & (progress.status != 0)
    if record.event_indices is not None:
        spoiled |= jnp.any((record.event_indices < 0) & (bars.event_times != 0))
    evaluations = stepper.evaluations(state) + problem.forward.method.cost() * carry.replayed
    crossings = record.conditioning
    s = state.s if crossings is None else select(crossings.refusal != 0, crossings.s, state.s)
    report = progress.report(problem, s, evaluations)._replace(
        status=jnp.maximum(progress.status, 0), replayed=carry.replayed, drift=state.drift
    )
    if problem.settings.probed and state.influence is not None:
        at_saves = adjoint.unit * jnp.max(problem.norm.allowed(adjoint.sizes))
        report = report._replace(amplification=state.influence.worths.tolerance / at_saves)
    return own, spoiled, report, shared


def _by_mark(system: System, bar: PyTree, marked: PyTree) -> list[PyTree]:
    """The cotangents of the marked leaves, and of the others."""
    pairs = list(zip(cotangent_leaves(system, bar), jax.tree.leaves(marked), strict=True))
    halves = ([x if flag == wanted else None for x, flag in pairs] for wanted in (True, False))
    return [jax.tree.unflatten(jax.tree.structure(system), half) for half in halves]


def _after_the_last_step(
    adjoint: AdjointProblem, record: Record, bars: Values, trains_times: bool
) -> tuple[jax.Array, PyTree]:
    """The costate, and `AdjointState.observed`. The saves that a stopping event cut off all hold
    the final state."""
    system, count, y = adjoint.problem.system, len(adjoint.clock.saves), adjoint.ys[-1]
    if bars.final is None:
        if not any(system.stops):
            return jnp.zeros_like(y), None
        cut_off = jnp.arange(count) >= record.filled
        return jnp.sum(select(cut_off[:, None], adjoint.ys_bar, 0), axis=0), None

    def add(carry: PyTree, due: jax.Array) -> PyTree:
        bar, observed = save_cotangent(adjoint, carry[2], carry[1], y, due, reached=False)
        return carry[0] + bar, carry[1] + due, observed

    times_bar = jnp.zeros_like(adjoint.clock.saves) if trains_times else None
    observed = zeros_for(system.observe, adjoint.trained.observe), times_bar
    carry = bars.final, record.filled, observed
    if any(system.stops):
        carry = loop(lambda carry: carry[1] < count, add, carry)
    return carry[0], carry[2]


def _begin(
    stepper: Stepper, record: Record, bars: Values, idle: jax.Array, trains_times: bool
) -> _Carry:
    adjoint, zero = stepper.adjoint, jnp.int32(0)
    costate, observed = _after_the_last_step(adjoint, record, bars, trains_times)
    state = stepper.begin(record.point, record.conditioning, costate, ~idle)
    behind = zero if record.tape is None else record.tape.steps.total - 1
    # A second derivative comes with a gradient, which is checked.
    influence = None if adjoint.problem.norm.has_tangents else Influence.begin(state.y, costate)
    unseen, behind, replayed, influence, _ = batched_together(
        (record.filled, behind, zero, influence, state.s)
    )
    state = state._replace(influence=influence)
    state = absorb_saves(adjoint, state._replace(unseen=unseen, behind=behind, observed=observed))
    sums, switched = BreakpointSums.begin(adjoint), Switched.begin(adjoint, record.point.mode)
    return _Carry(state, record.tape, record.breakpoints.total - 1, sums, replayed, switched)


def _all_pieces(stepper: Stepper, record: Record, bars: Values, carry: _Carry) -> _Carry:
    adjoint, has_breakpoints = stepper.adjoint, stepper.problem.has_breakpoints

    def unfinished(carry: _Carry) -> jax.Array:
        progress, more = carry.state.progress, carry.state.s > adjoint.clock.start
        if has_breakpoints:
            more |= carry.entry > 0
        if (constraints := adjoint.problem.constraints) is not None:
            more |= jnp.any(jnp.abs(constraints.of_algebraic(carry.state.costate)) > 0)
        return (progress.status == 0) & more

    def advance(carry: _Carry, active: jax.Array) -> _Carry:
        entry = read(record.breakpoints.rows, carry.entry)
        piece = entry.piece + (~entry.is_event & (carry.entry > 0))
        window, steps = adjoint.clock.window(piece), carry.tape and carry.tape.steps
        # As much of the present smooth piece as the tape holds.
        floor = jnp.maximum(steps.start_of(steps.oldest), entry.s) if steps else entry.s
        stretch = Stretch(window, floor, steps, cells_of(entry.mode_after))
        state, switched = step_back_across(stepper, carry.state, carry.switched, stretch)
        arrived = active & (state.progress.status == 0) & (state.s <= entry.s)
        state = stepper.source.restore(state, entry.y_after, arrived)
        solved = arrived & ~entry.stops(adjoint.problem)
        state = undo_constraints(adjoint, state, window.time(entry.s), stretch.first_cells, solved)
        carry = _refill(adjoint, window, carry._replace(state=state, switched=switched), entry)
        if has_breakpoints:
            carry = _undo_breakpoint(adjoint, carry, entry, bars, arrived & (carry.entry > 0))
        return carry

    if has_breakpoints or stepper.problem.settings.replays:
        return loop(unfinished, advance, carry)
    return advance(carry, unfinished(carry))


def _refill(adjoint: AdjointProblem, window: Window, carry: _Carry, entry: Breakpoint) -> _Carry:
    """A stretch that ends short of the piece's start has used up the tape."""
    if carry.tape is None or carry.tape.anchors is None:
        return carry
    problem, state = adjoint.problem, carry.state
    floor = barrier(Anchor(entry.s, entry.y_after, entry.h, entry.mode_after))
    status = state.progress.status
    tape, progress = replay(problem, window, carry.tape, floor, state.s, status)
    state = state._replace(
        behind=select(barrier(floor.s < state.s), barrier(tape.steps.total - 1), state.behind),
        progress=state.progress._replace(status=progress.status),
    )
    return carry._replace(state=state, tape=tape, replayed=carry.replayed + progress.steps)


def _undo_breakpoint(
    adjoint: AdjointProblem, carry: _Carry, entry: Breakpoint, bars: Values, due: jax.Array
) -> _Carry:
    costate, sums = carry.state.costate, carry.sums
    if adjoint.problem.has_jumps:
        costate, sums = sums.undo_jump(adjoint, entry, due & ~entry.is_event, costate)
    if adjoint.problem.has_events:
        is_due = due & entry.is_event
        time_bar, state_bar = read((bars.event_times, bars.event_states), entry.fired)
        state_bar = jnp.zeros_like(costate) if state_bar is None else state_bar
        costate, sums = sums.undo_event(adjoint, entry, is_due, (time_bar, state_bar, costate))
    switched = carry.switched
    if switched is not None and entry.mode is not None:
        switched = switched._replace(cells=select(due, entry.mode.cells, switched.cells))
    state = carry.state._replace(costate=costate, y=select(due, entry.y, carry.state.y))
    return carry._replace(state=state, entry=carry.entry - due, sums=sums, switched=switched)


def _times_bar(adjoint: AdjointProblem, record: Record, carry: _Carry) -> jax.Array:
    """A later save sees a later state. A later start holds the whole solution back."""
    problem, clock, start = adjoint.problem, adjoint.clock, read(record.breakpoints.rows, 0)
    t0 = clock.window(start.piece).time(clock.start)
    first = t0, start.y, carry.state.costate, start.cells[0]
    if carry.state.observed is not None:
        of_start, of_saves = time_cotangent(problem, *first)[None], carry.state.observed[1]
    else:
        filled = (jnp.arange(len(clock.saves)) < record.filled)[:, None]
        times = jax.vmap(clock.time_after_jumps)(clock.saves)
        saves = times, adjoint.ys, select(filled, adjoint.ys_bar, 0), record.cells
        rows = jax.tree.map(lambda x, rest: jnp.concatenate([x[None], rest]), first, saves)
        found = jax.vmap(lambda *row: time_cotangent(problem, *row))(*rows)
        of_start, of_saves = found[:1], found[1:]
    return of_saves - jnp.pad(of_start, (0, len(clock.saves) - 1))
