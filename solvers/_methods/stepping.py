"""One forward step under error control. The forward pass and its replay both take these.

They are jitted so that the two share one trace.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from adjoint._tracing.barrier import decided_once
from adjoint._tracing.loops import select
from adjoint._trees import PyTree

from .._problem.clock import Mode, Unlock, Window
from .._problem.method import Control, Rate, Trial
from .._problem.problem import Problem
from .._problem.status import Report, Status, first_failure
from . import control
from .constrained import on_constraints
from .explicit import Explicit
from .resolution import bump_ratio, error_per_unit_step, unexplained_change, unstuck, with_defect


class Progress(NamedTuple):
    """How a pass is going."""

    status: jax.Array
    steps: jax.Array
    attempts: jax.Array
    stiffness: jax.Array
    """The share of the recent steps that were as long as stability allows."""
    switches: PyTree = None
    """How many steps ended on a switch, if there are any. They are not held to `max_steps`."""

    @classmethod
    def fresh(cls, problem: Problem, status: ArrayLike = 0) -> "Progress":
        zero = jnp.int32(0)
        switches = zero if problem.switches.size else None
        return cls(jnp.asarray(status, jnp.int32), zero, zero, jnp.float32(0), switches)

    @property
    def stiff(self) -> jax.Array:
        return self.stiffness > 0.5

    def failing(self, *checks: tuple[jax.Array | bool, Status]) -> "Progress":
        return self._replace(status=first_failure(self.status, *checks))

    def failing_with(self, status: jax.Array) -> "Progress":
        return self._replace(status=select(self.status == 0, status, self.status))

    def report(self, problem: Problem, s: jax.Array, evaluations: jax.Array) -> Report:
        """Of a pass that ended at `s`."""
        t, ts = problem.clock.whole.time(s), problem.start.ts
        times = t, ts[0], ts[-1]
        return Report(self.status, self.attempts, *times, self.steps, evaluations, self.stiff)


def judge(
    rules: Control,
    progress: Progress,
    active: jax.Array,
    error: jax.Array,
    cornered: jax.Array,
    not_finite: Status,
    jumps: jax.Array | bool,
) -> tuple[Progress, jax.Array]:
    """Count a step with the ratio `error`, and say whether it is accepted. It is `cornered` if
    no shorter one exists. `jumps` says that the field was seen to jump within it."""
    fixed = rules.fixed_step is not None
    accepted = decided_once(active & (~jnp.isnan(error) if fixed else error <= 1))
    rejected = active & ~accepted
    progress = progress._replace(
        steps=progress.steps + accepted, attempts=progress.attempts + active
    )
    if fixed:
        return progress.failing((rejected, Status.FIXED_STEP_FAILED)), accepted
    stuck = rejected & cornered
    checks = (stuck & jnp.isnan(error), not_finite), (stuck & jumps, Status.HIDDEN_JUMP)
    return progress.failing(*checks, (stuck, Status.STEP_TOO_SMALL)), accepted


def may_step(rules: Control, progress: Progress, at_saves: jax.Array | int = 0) -> jax.Array:
    """Steps that had to end on a switch or at a save are not counted."""
    free = at_saves if progress.switches is None else at_saves + progress.switches
    return (progress.status == 0) & (progress.attempts - free < rules.max_steps)


class Point(NamedTuple):
    """A forward solve between two steps."""

    s: jax.Array
    y: jax.Array
    h: jax.Array
    memory: PyTree
    peak: jax.Array | None
    """The largest size so far of each entry, if a tolerance depends on that."""
    progress: Progress
    mode: Mode | None
    mismatch: jax.Array | None = None
    """How far a derivative that is meant to differ from the true one did so in the last step."""


def first_point(
    problem: Problem,
    rate: Rate,
    s: jax.Array,
    y: jax.Array,
    h: jax.Array,
    progress: Progress,
    mode: Mode | None,
    slope: jax.Array | None = None,
) -> Point:
    memory = problem.forward.method.start(rate, s, y, slope)
    has_tangents, structure = problem.norm.has_tangents, problem.system.field.primal.structure
    peak = jnp.abs(y) if has_tangents or problem.settings.scales_atol else None
    mismatch = jnp.zeros_like(y) if has_tangents and structure.may_differ else None
    return Point(s, y, h, memory, peak, progress, mode, mismatch)


class Attempt(NamedTuple):
    end: jax.Array
    trial: Trial
    error: jax.Array
    """The error ratio: NaN if the step is not finite, and infinite if it did not converge."""
    jumps: jax.Array | bool = False
    """Whether the field was seen to jump."""
    mismatch: jax.Array | None = None

    def state_at(self, problem: Problem, start: jax.Array, s: jax.Array) -> jax.Array:
        return problem.forward.method.interpolate(self.trial.curve, start, self.end, s)


@eqx.filter_jit
def attempt(problem: Problem, window: Window, point: Point, limit: jax.Array) -> Attempt:
    """Try a step that goes no further than `limit`."""
    rules, rate = problem.forward, window.rate(problem.system.field)
    h = control.bounded_step(rules, point.h, point.s)
    # Stretch by a rounding error, sooner than leave a sliver for the next step.
    end = decided_once(select(point.s + h * (1 + 1e-6) >= limit, limit, point.s + h))
    allowed = problem.norm.allowed(jnp.abs(point.y))
    method = rules.method.for_step(end - point.s, jnp.min(rules.rtol), allowed)
    trial = method.step(rate, point.s, end, point.y, point.memory)
    has_layers = problem.may_have_layer and rules.fixed_step is None
    if has_layers and isinstance(method, Explicit):
        trial = trial._replace(error=with_defect(problem, rate, point.s, end, trial))
    elif has_layers and method.implicit:
        trial = unstuck(
            lambda s, y: problem.of_differential(rate(s, y)), point.s, end, point.y, trial
        )
    if problem.constraints is not None:
        trial = on_constraints(problem, rate, point.s, end, point.y, trial)
    error = problem.norm.of_step(point.y, trial, point.peak, end - point.s, problem.clock.span)
    error *= problem.strictness(end - point.s)
    if has_layers and problem.system.field.primal.structure.state_functions:
        error = jnp.maximum(error, bump_ratio(problem, window, point.s, end, trial))
    failed = jnp.inf if rules.fixed_step is None else jnp.nan
    jumps: jax.Array | bool = False
    mismatch = point.mismatch
    if problem.settings.resolves_jumps:
        more = error_per_unit_step(problem, point.s, end - point.s, point.y, trial)
        if problem.norm.has_tangents:
            unexplained, mismatch = unexplained_change(problem, window, point, end, trial)
            more, jumps = jnp.maximum(more, unexplained), unexplained > 1
        # A field that is not locked is stepped across its switches, and its gradient is refused.
        is_locked = point.mode is None or point.mode.unlock == Unlock.NONE
        error = select(is_locked & (more > error), more, error)
    error = problem.agreed_error(select(trial.converged, error, failed))
    return Attempt(end, trial, error, jumps, mismatch)


@eqx.filter_jit
def settle(
    problem: Problem, point: Point, tried: Attempt, active: jax.Array
) -> tuple[Point, jax.Array]:
    """Accept or reject a step, and choose the size of the next."""
    rules, trial = problem.forward, tried.trial
    wanted = control.bounded_step(rules, point.h, point.s)
    cornered = control.is_cornered(wanted, point.s, tried.jumps)
    progress, accepted = judge(
        rules, point.progress, active, tried.error, cornered, Status.FIELD_NOT_FINITE, tried.jumps
    )
    if trial.outside_pattern is not None:
        progress = progress.failing((active & trial.outside_pattern, Status.BAD_SPARSITY))
    stiffness = progress.stiffness + (trial.stiff.astype(jnp.float32) - progress.stiffness) / 32
    progress = progress._replace(stiffness=select(accepted, stiffness, progress.stiffness))
    taken = jnp.minimum(tried.end - point.s, wanted)
    h = select(active, control.next_step(rules, wanted, taken, tried.error), point.h)
    peak = None if point.peak is None else jnp.maximum(point.peak, jnp.abs(trial.y))
    moved = Point(tried.end, trial.y, h, trial.memory, peak, progress, point.mode, tried.mismatch)
    return select(accepted, moved, point._replace(h=h, progress=progress)), accepted
