"""The results of a forward pass that have no derivative. They are worked out apart from the pass,
so that XLA compiles only those that are read."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from adjoint._tracing.loops import select

from .._lax.reductions import all_finite, every, greatest, largest
from .._methods import control
from .._methods.stepping import Point
from .._problem.problem import Problem
from .._problem.status import Report, Status, code, first_failure
from .integrate import Record
from .tape import StepBuffer


class Summary(NamedTuple):
    report: Report
    filled: jax.Array
    reached: jax.Array
    event_indices: jax.Array | None
    step: jax.Array
    cells: jax.Array | None
    unfinished: tuple[jax.Array, jax.Array | None]
    """`SolverState.jumped` and `SolverState.pending`."""
    dense: StepBuffer | None


def summarise(problem: Problem, y0: jax.Array, record: Record) -> Summary:
    problem, clock, point = problem.adjusted(record.adjustment), problem.clock, record.point
    progress = point.progress._replace(status=_cause_of_failure(problem, point, y0))
    restarts = record.breakpoints.total + (0 if progress.switches is None else progress.switches)
    evaluations = restarts + problem.forward.method.cost() * progress.attempts
    return Summary(
        report=progress.report(problem, point.s, evaluations),
        dense=record.dense,
        filled=record.filled,
        reached=clock.saves <= point.s,
        event_indices=record.event_indices,
        cells=record.cells,
        unfinished=(jnp.asarray(clock.next_jump(record.piece) > point.s), record.pending),
        step=control.bounded_step(problem.forward, point.h, point.s),
    )


def _cause_of_failure(problem: Problem, point: Point, y0: jax.Array) -> jax.Array:
    """The status of a finished forward pass, with a failure's cause in place of its symptom."""
    status, size = point.progress.status, jnp.abs(point.y)

    def among(*statuses: Status) -> jax.Array:
        return largest(status == code(each) for each in statuses)

    stalled = among(Status.STEP_TOO_SMALL, Status.MAX_STEPS)
    cornered = among(Status.STEP_TOO_SMALL, Status.FIELD_NOT_FINITE)
    not_finite = among(Status.FIELD_NOT_FINITE, Status.UPDATE_NOT_FINITE)
    not_finite |= among(Status.CONDITION_NOT_FINITE, Status.FIXED_STEP_FAILED)
    first = greatest(jnp.abs(y0))
    grown = among(Status.STEP_TOO_SMALL) & (greatest(size) > 1e3 * select(first > 0, first, 1))
    huge = greatest(size) > jnp.finfo(size.dtype).max ** 0.25
    unresolved = ~every(problem.norm.allowed(size) >= problem.settings.eps / 2 * size)
    system = problem.system
    parameters = system.field, system.jump, system.conditions, system.react
    cause = first_failure(
        jnp.int32(0),
        (not_finite & ~all_finite(parameters), Status.PARAMETER_NOT_FINITE),
        ((stalled | cornered) & point.progress.stiff, Status.STIFF),
        (cornered & (huge | grown), Status.BLOW_UP),
        (stalled & unresolved, Status.TOLERANCE_TOO_SMALL),
    )
    return select(cause == 0, status, cause)
